"""The allow-list of transformers' classes, and the checks that a module really is what its name says."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from opdock.integrations import patching
from opdock.integrations.transformers import attention, layers

OPS = ("llm.rms_norm", "llm.swiglu", "llm.geglu", "llm.rope")
# transformers' module name, and the prefix of its classes. Other families reuse these names with other meanings.
_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma2",
    "phi3": "Phi3",
}
UNKNOWN = f"not a stock class of a known family ({', '.join(_FAMILIES.values())})"


@dataclass(frozen=True)
class _Recipe:
    op: str  # empty for an MLP, whose activation decides
    build: Callable[[Any], Callable[..., Any]]  # from the stock forward to ours
    # The attributes and globals that the stock forward may name. With any other, it does more than ours would.
    names: frozenset[str] | None = None


def _recipe(op: str, build: Callable[[Any], Callable[..., Any]], names: str) -> _Recipe:
    return _Recipe(op, build, frozenset(names.split()))


_USUAL = {
    "RMSNorm": _recipe(
        "llm.rms_norm", layers.llama_norm, "dtype to torch float32 pow mean rsqrt variance_epsilon weight"
    ),
    "MLP": _recipe("", layers.gated_mlp, "down_proj act_fn gate_proj up_proj"),
    "Attention": _Recipe("llm.rope", attention.with_opdock_rope),
}
_SPECIAL = {
    "Gemma2RMSNorm": _recipe("llm.rms_norm", layers.gemma_norm, "_norm float weight type_as"),
    "Phi3MLP": _recipe("", layers.fused_gated_mlp, "gate_up_proj chunk activation_fn down_proj"),
}
_RECIPES = {
    (f"transformers.models.{family}.modeling_{family}", prefix + suffix): _SPECIAL.get(prefix + suffix, recipe)
    for family, prefix in _FAMILIES.items()
    for suffix, recipe in _USUAL.items()
}


def _recipe_of(cls: type) -> _Recipe | None:
    return _RECIPES.get((cls.__module__, cls.__qualname__))


def inspect_module(module: nn.Module) -> tuple[str, str] | None:
    """The op for this module and why it cannot be used, which is empty if it can. None for modules of other kinds."""
    stock = module.opdock_stock if isinstance(module, patching.Patched) else type(module)
    recipe = _recipe_of(stock)
    if recipe is None:
        looks_alike = any(base.__name__.endswith(tuple(_USUAL)) for base in stock.__mro__)
        return ("", UNKNOWN) if looks_alike else None
    op = recipe.op
    if not op:
        activation = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
        if (gated := layers.gated_op(type(activation))) is None:
            return "", f"no op has its activation, {type(activation).__name__}"
        op = gated.opdock_name  # type: ignore[attr-defined]
    if isinstance(module, patching.Patched):
        return op, ""
    if "forward" in vars(module):
        return op, "another library has set this module's forward; patch the model before that"
    return op, class_obstacle(stock)


def class_obstacle(stock: Any) -> str:
    """Why this class cannot be patched as it stands now, or an empty string."""
    recipe = _recipe_of(stock)
    if recipe is None:
        return UNKNOWN
    inner = inspect.unwrap(stock.forward)
    if not inspect.isfunction(inner) or inner.__globals__.get("__name__") != stock.__module__:
        return "another library has replaced its class's forward"
    if recipe.names is None:
        return attention.obstacle(stock.forward)
    return (
        ""
        if recipe.names.issuperset(inner.__code__.co_names)
        else "its forward differs in this release of transformers"
    )


def patched_class(stock: Any, restore: Callable[[Any], nn.Module]) -> type[nn.Module]:
    """One class for all modules of a kind, while the stock forward and the globals it names stay the same."""
    inner = inspect.unwrap(stock.forward)
    named = tuple(id(inner.__globals__.get(name)) for name in inner.__code__.co_names)
    return _build(stock, restore, stock.forward, named)


@functools.cache
def _build(stock: Any, restore: Callable[[Any], nn.Module], forward: Any, named: tuple[int, ...]) -> type[nn.Module]:
    recipe = _RECIPES[stock.__module__, stock.__qualname__]
    return patching.subclass(stock, recipe.build(forward), restore)
