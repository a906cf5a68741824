"""The allow-list of transformers' classes, and the checks that a module really is what its name says."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from opdock.integrations import patching
from opdock.integrations.transformers import attention, embedding, experts, layers, loss
from opdock.integrations.transformers.stock_code import StockCode, attribute, unless_changed

OPS = ("llm.rms_norm", "llm.swiglu", "llm.geglu", "llm.rope", "llm.llama4_rope", "moe.experts", embedding.OP, loss.OP)
# transformers' module name, and the prefix of its classes. Other families reuse these names with other meanings.
_WITH_EXPERTS = {"mixtral": "Mixtral", "qwen3_moe": "Qwen3Moe", "gpt_oss": "GptOss"}
_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma2",
    "phi3": "Phi3",
    **_WITH_EXPERTS,
}
_TEXT_ONLY = {"llama4": "Llama4Text", "qwen2_vl": "Qwen2VL text"}  # their vision towers keep their own code
UNKNOWN = f"not a stock class of a known family ({', '.join((_FAMILIES | _TEXT_ONLY).values())})"


def _own_code(stock: Any) -> StockCode:
    return StockCode.of(attribute(stock, name) for name in ("forward", "_norm") if hasattr(stock, name))


def _gated_code(stock: Any) -> StockCode:
    return StockCode.of([attribute(stock, "forward"), *layers.activations()])


@dataclass(frozen=True)
class _Recipe:
    op: str  # empty for an MLP, whose activation decides
    build: Callable[[Any], Callable[..., Any]]  # from the stock class to our forward
    # The attributes and globals that the stock forward may name. With any other, it does more than ours would.
    names: frozenset[str] | None = None
    why_class_unsupported: Callable[[Any], str] = lambda stock: ""
    why_module_unsupported: Callable[[Any, Any], str] = lambda module, stock: ""
    stock_code: Callable[[Any], StockCode] = _own_code


def _recipe(op: str, build: Callable[[Any], Callable[..., Any]], names: str) -> _Recipe:
    code = _own_code if op else _gated_code
    return _Recipe(op, lambda stock: build(stock.forward), frozenset(names.split()), stock_code=code)


def _norm(build: Callable[[Any], Callable[..., Any]]) -> _Recipe:
    return _recipe("llm.rms_norm", build, "dtype to torch float32 pow mean rsqrt variance_epsilon weight")


def _attention(rotation: attention.Rotation) -> _Recipe:
    return _Recipe(
        rotation.op,
        lambda stock: attention.with_opdock_rope(stock.forward, rotation),
        why_class_unsupported=lambda stock: attention.why_unsupported(stock.forward, rotation),
        stock_code=lambda stock: attention.stock_code(stock, rotation),
    )


def _experts(names: str, *, gpt_oss: bool) -> _Recipe:
    loop = "torch zeros_like no_grad nn functional one_hot num_experts permute greater sum nonzero where index_add_ to"
    return _Recipe(
        "moe.experts",
        experts.gpt_oss_experts if gpt_oss else experts.gated_experts,
        frozenset(f"{loop} dtype gate_up_proj down_proj {names}".split()),
        functools.partial(experts.why_class_unsupported, gpt_oss=gpt_oss),
        functools.partial(experts.why_module_unsupported, gpt_oss=gpt_oss),
        lambda stock: StockCode.of(experts.stands_for(stock)),
    )


def _source(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"


_USUAL = {
    "RMSNorm": _norm(layers.llama_norm),
    "MLP": _recipe("", layers.gated_mlp, "down_proj act_fn gate_proj up_proj"),
    "Attention": _attention(attention.USUAL),
}
_USUAL_WITH_EXPERTS = _USUAL | {
    "RMSNorm": _norm(layers.norm_before_experts),
    "Experts": _experts("linear chunk act_fn", gpt_oss=False),
}
_GEMMA_NORM = _Recipe(
    "llm.rms_norm",
    layers.gemma_norm,
    frozenset({"_norm", "float", "type_as", "weight"}),
    why_module_unsupported=layers.why_norm_unsupported,
)
_SPECIAL = {
    "Gemma2RMSNorm": _GEMMA_NORM,
    "Phi3MLP": _recipe("", layers.fused_gated_mlp, "gate_up_proj chunk activation_fn down_proj"),
    "Phi3Attention": _attention(attention.PARTIAL),
    "GptOssRMSNorm": _norm(layers.gpt_oss_norm),
    "GptOssAttention": _attention(attention.HALF_TABLES),
    "GptOssExperts": _experts("device gate_up_proj_bias down_proj_bias _apply_gate", gpt_oss=True),
}
_ROUTES_ONLY = (_source("gpt_oss"), "GptOssMLP")  # despite its name, it just holds the router and the experts
_RECIPES = {
    (_source(family), prefix + suffix): _SPECIAL.get(prefix + suffix, recipe)
    for family, prefix in _FAMILIES.items()
    for suffix, recipe in (_USUAL_WITH_EXPERTS if family in _WITH_EXPERTS else _USUAL).items()
    if (_source(family), prefix + suffix) != _ROUTES_ONLY
}
_LLAMA4_NORM = replace(_GEMMA_NORM, build=layers.llama4_norm, why_class_unsupported=layers.llama4_obstacle)
_RECIPES |= {
    (_source("llama4"), "Llama4TextRMSNorm"): _LLAMA4_NORM,
    (_source("llama4"), "Llama4TextWeightlessRMSNorm"): _LLAMA4_NORM,
    (_source("llama4"), "Llama4TextL2Norm"): _LLAMA4_NORM,  # the same class in transformers 5.17
    (_source("llama4"), "Llama4TextMLP"): _recipe("", layers.llama4_mlp, "down_proj activation_fn gate_proj up_proj"),
    (_source("llama4"), "Llama4TextExperts"): _recipe(
        "", layers.llama4_experts, "view gate_up_proj shape hidden_size torch bmm chunk act_fn down_proj"
    ),
    (_source("llama4"), "Llama4TextAttention"): _attention(attention.LLAMA4),
    (_source("qwen2_vl"), "Qwen2VLRMSNorm"): _USUAL["RMSNorm"],
    (_source("qwen2_vl"), "Qwen2MLP"): _USUAL["MLP"],
    (_source("qwen2_vl"), "Qwen2VLAttention"): _USUAL["Attention"],  # its tables arrive with their sections mixed
    (nn.Embedding.__module__, "Embedding"): _Recipe(
        embedding.OP,
        lambda stock: embedding.plain_embedding(stock.forward),
        frozenset({"F", "embedding", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"}),
        why_module_unsupported=embedding.why_module_unsupported,
    ),
}
# This needs no list of names: the stock forward runs, and whatever it does with the logits counts.
_LOSS = _Recipe(
    loss.OP,
    loss.with_fused_loss,
    None,
    loss.why_class_unsupported,
    loss.why_module_unsupported,
    lambda stock: StockCode.of(loss.stands_for(stock), [attribute(stock, "forward")]),
)
_RECIPES |= {(_source(family), f"{prefix}ForCausalLM"): _LOSS for family, prefix in _FAMILIES.items()}
_RECIPES |= {
    (_source("llama4"), "Llama4ForCausalLM"): _LOSS,
    (_source("qwen2_vl"), "Qwen2VLForConditionalGeneration"): _LOSS,
}


_classes: dict[tuple[Any, ...], type[nn.Module]] = {}


def _recipe_of(cls: type) -> _Recipe | None:
    return _RECIPES.get((cls.__module__, cls.__qualname__))


def _in_family(module: nn.Module, families: Iterable[str]) -> bool:
    sources = [_source(family) for family in families]
    return any(base.__module__ in sources for base in type(module).__mro__)


def inspect_model(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str, str]]:
    """For each module of a kind that has an op: its path, the op, and why that cannot be used, or an empty string."""
    has_experts = any(_in_family(module, _WITH_EXPERTS) for module in modules.values())
    for path, module in modules.items():
        parent = modules[path.rpartition(".")[0]]
        if isinstance(module, nn.Embedding) and not _in_family(parent, _FAMILIES | _TEXT_ONLY):
            continue
        if verdict := _inspect_module(module, has_experts):
            yield path, *verdict


def _inspect_module(module: nn.Module, has_experts: bool) -> tuple[str, str] | None:
    stock = module.opdock_stock if isinstance(module, patching.Patched) else type(module)
    recipe = _recipe_of(stock)
    if recipe is None and isinstance(module, nn.Embedding):
        return embedding.OP, "not a plain nn.Embedding"
    if recipe is None and _holds_head(module):
        return loss.OP, UNKNOWN
    if recipe is None:
        suffixes = tuple(_USUAL_WITH_EXPERTS if has_experts else _USUAL)
        looks_alike = any(base.__name__.endswith(suffixes) for base in stock.__mro__)
        return ("", UNKNOWN) if looks_alike and (stock.__module__, stock.__qualname__) != _ROUTES_ONLY else None
    op = recipe.op
    if not op:
        activation = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
        if (gated := layers.gated_op(activation)) is None:
            return "", f"no op has its activation, {type(activation).__name__}"
        op = gated.opdock_name  # type: ignore[attr-defined]
    if "forward" in vars(module) and not isinstance(module, patching.Patched):
        return op, "another library has set this module's forward; patch the model before that"
    return op, why_class_unsupported(stock) or recipe.why_module_unsupported(module, stock)


def _holds_head(module: nn.Module) -> bool:
    named = any(base.__name__.endswith(("ForCausalLM", "ForConditionalGeneration")) for base in type(module).__mro__)
    return "lm_head" in dict(module.named_children()) or (named and _in_family(module, _TEXT_ONLY))


def why_class_unsupported(stock: Any) -> str:
    """Why this class cannot be patched as it stands now, or an empty string."""
    recipe = _recipe_of(stock)
    if recipe is None:
        return UNKNOWN
    inner = inspect.unwrap(stock.forward)
    if not patching.defined_in(inner, stock.__module__):
        return "another library has replaced its class's forward"
    if recipe.names is not None and not recipe.names.issuperset(inner.__code__.co_names):
        return "its forward differs in this release of transformers"
    return recipe.why_class_unsupported(stock) or recipe.stock_code(stock).why_unsupported()


def patched_class(stock: Any, restore: Callable[[Any], nn.Module]) -> type[nn.Module]:
    """One class for all modules of a kind, while the code that it stands for stays the same."""
    recipe = _RECIPES[stock.__module__, stock.__qualname__]
    code = recipe.stock_code(stock)
    if (key := (stock, code.key)) not in _classes:
        # transformers and peft find out what a model supports, and how to save it, from its module.
        source = stock.__module__ if recipe is _LOSS else patching.__name__
        _classes[key] = patching.subclass(stock, unless_changed(code, stock, recipe.build(stock)), restore, source)
    return _classes[key]
