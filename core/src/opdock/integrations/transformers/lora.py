"""peft's LoRA on a linear layer, while exactly one plain adapter is active there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from opdock.integrations import patching
from opdock.integrations.transformers import fusion, numerics
from opdock.integrations.transformers.guards import are_plain, is_altered, why_op_declines
from opdock.integrations.transformers.replacement import OTHER_ARGUMENTS, Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute
from opdock.ops import llm
from opdock.ops.floats import working_dtype
from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.function import autocast_dtype
from opdock.runtime.schema.spec import find_spec

_OP, _HOME = "llm.lora_linear", "peft.tuners.lora.layer"
_SHARES_INPUT = "shares its input"
# The methods that the op stands for, and all that each may name. One more name could be an option that it lacks.
_NAMES = {
    "forward": """_check_forward_args pop VARIANT_KWARG_KEYS disable_adapters merged unmerge base_layer
        _mixed_batch_forward dtype lora_A keys active_adapters lora_B lora_dropout scaling _cast_input_dtype weight
        lora_variant forward to""",
    "_cast_input_dtype": "getattr dtype to",
}


def _looks_like(module: nn.Module) -> bool:
    return any((cls.__module__, cls.__name__) == (_HOME, "Linear") for cls in type(module).__mro__)


def _active(module: Any) -> list[str]:
    adapters = module.lora_A
    return [name for name in module.active_adapters if name in adapters]


def _applies(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Not where only the base layer runs, nor in an exported or jit-traced program, which keeps peft's code."""
    if patching.is_exporting() or (not is_dynamo_compiling() and torch_private.jit_tracing()):
        return False
    return not (module.disable_adapters or module.merged) and len(_active(module)) > 0


def setting(parent: nn.Module) -> Any:
    """peft may keep a copy of a layer's input, which leaves its caller free to write to the input. The op keeps the
    input itself, as nn.Linear does. transformers' own code allows for that, and any other's input is copied."""
    return _SHARES_INPUT if patching.own_class(parent).__module__.startswith("transformers.") else True


class _Adapted(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    dropout: Any  # None unless it drops anything


class _PlainLora:
    """The form of every layer that matches."""


def _adapter(module: Any, names: list[str]) -> _Adapted | str:
    """The one active adapter, or why the op cannot stand for it. A look-up in a module is slow, so none is repeated."""
    if len(names) != 1:
        return "it has several active adapters" * (len(names) > 0)
    if (name := names[0]) in module.lora_variant:
        return "its adapter is DoRA or another variant"
    base, all_a, all_b, dropout = module.base_layer, module.lora_A, module.lora_B, module.lora_dropout[name]
    first, second, scale = all_a[name], all_b[name], module.scaling[name]
    if type(base) is not nn.Linear:
        return f"its base layer is a {type(base).__name__}, not a plain nn.Linear"
    if type(first) is not nn.Linear or type(second) is not nn.Linear:
        return "its adapter's layers are wrapped"
    if nn.Linear.__call__ is not nn.Module.__call__:
        return "another library has replaced Linear.__call__"
    if is_altered(base, first, second):
        return "one of its layers has a hook or another forward"
    if first.bias is not None or second.bias is not None:
        return "its adapter has a bias"
    may_drop = type(dropout) is nn.Dropout and not dropout.inplace
    if not (may_drop or type(dropout) is nn.Identity) or is_altered(dropout):
        return "its dropout is not peft's own"
    lora_a, lora_b = first.weight, second.weight
    # For all of a layer's adapters alike, as DPO compares two of them.
    pairs = [(lora_a, lora_b)] if len(all_b) == 1 else [(all_a[key].weight, b.weight) for key, b in all_b.items()]
    for a, b in pairs:
        if b.requires_grad > a.requires_grad:
            return "only its lora_B is trained, for which peft's code keeps less memory"
    if type(scale) not in (float, int):
        return "its scaling is not a number"
    drops = may_drop and dropout.training and dropout.p
    return _Adapted(base.weight, base.bias, lora_a, lora_b, float(scale), dropout if drops else None)


def _inspect(module: Any) -> tuple[str, str]:
    return _OP, found if isinstance(found := _adapter(module, _active(module)), str) else ""


def _has_usual_dtypes(module: Any, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> bool:
    if autocast_dtype(x):
        return torch.float64 not in (weight.dtype, lora_a.dtype, lora_b.dtype)
    is_widened = lora_a.dtype == working_dtype(x.dtype) and getattr(module, "cast_input_dtype_enabled", True)
    return x.dtype == weight.dtype and lora_a.dtype == lora_b.dtype and (lora_a.dtype == x.dtype or is_widened)


def _parts(module: Any, x: Tensor) -> _Adapted | str:
    """Or why the op cannot serve this call."""
    if isinstance(found := _adapter(module, _active(module)), str):
        return found
    weight, bias, lora_a, lora_b, _, _ = found
    if reason := why_op_declines(llm.lora_linear, x, weight, lora_a, lora_b, bias):
        return reason
    if not _has_usual_dtypes(module, x, weight, lora_a, lora_b):
        return "its input, its weight and its adapter differ in dtype"
    if not x.layout == weight.layout == lora_a.layout == lora_b.layout == torch.strided:
        return "it is given a sparse tensor"
    return found


def _as_kept(module: Any, x: Tensor) -> Tensor:
    is_shared = getattr(module, patching.SETTING) == _SHARES_INPUT and (is_dynamo_compiling() or not x.is_inference())
    return x if is_shared or not torch.is_grad_enabled() else x.clone()


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not isinstance(x := args[0], Tensor):
        return OTHER_ARGUMENTS
    parts: Any = _parts(self, x)
    reason = parts if isinstance(parts, str) else ""
    if reason := patching.as_in_forward(self, _OP, reason) or reason:
        return reason
    weight, bias, lora_a, lora_b, scale, dropout = parts
    if dropout is None:
        return llm.lora_linear(_as_kept(self, x), weight, lora_a, lora_b, bias, scale=scale)
    dropped = dropout(self._cast_input_dtype(x, lora_a.dtype))  # in peft's dtype, so that it draws the same mask
    return llm.lora_linear(x, weight, lora_a, lora_b, bias, dropped, scale=scale)


def _alike(x: Any, layers: Sequence[Any]) -> list[Any] | None:
    """Each field of `_Adapted` for all the layers, if their adapters are alike and drop nothing."""
    found: list[_Adapted] = []
    for layer in layers:
        if not fusion.form_of(layer, _PlainLora) or not _applies(layer, (), {}):
            return None
        if isinstance(parts := _parts(layer, x), str) or parts.dropout:
            return None
        found.append(parts)
    weights, _, of_a, of_b, scales, _ = fields = list(zip(*found, strict=True))
    kinds = {(a.shape, a.dtype, a.requires_grad, b.requires_grad) for a, b in zip(of_a, of_b, strict=True)}
    return fields if len(kinds) == len(set(scales)) == 1 and are_plain(*weights, *of_a, *of_b) else None


def project(owner: nn.Module, x: Any, layers: Sequence[Any]) -> list[Any] | None:
    """The results of two or three layers, or None if they must be called."""
    found: Any = are_plain(x) and _alike(x, layers)
    if not fusion.runs(fusion.PROJECTIONS, owner, x, found):
        return None
    weights, biases, of_a, of_b, scales, _ = found
    absent, is_cast = [None] * (3 - len(layers)), autocast_dtype(x) is not None
    tensors: list[Any] = [_as_kept(layers[0], x), *weights, *absent, *biases, *absent, *of_a, *absent, *of_b, *absent]
    return list(llm.multi_linear(*tensors, scale=scales[0], cast_adapters=is_cast)[: len(layers)])


def _require_same_values(module: Any, stock: Any) -> None:
    x, weight, lora_a, lora_b = numerics.numbers((5, 8), (7, 8), (3, 8), (7, 3))

    def layer(matrix: Tensor) -> nn.Linear:
        linear = nn.Linear(1, 1, bias=False, device="meta")
        linear.weight = nn.Parameter(matrix)
        return linear

    parts = {"lora_A": layer(lora_a), "lora_B": layer(lora_b), "lora_dropout": torch.sin, "scaling": 0.7}
    state = {"active_adapters": ["a"], "disable_adapters": False, "merged": False, "lora_variant": {}}
    values = {name: {"a": part} for name, part in parts.items()} | state | {"base_layer": layer(weight)}
    expected = find_spec(llm.lora_linear).reference(x, weight, lora_a, lora_b, None, x.sin(), scale=0.7)
    if not numerics.agrees(numerics.result_of(stock.forward, numerics.StandIn(module, values), x), expected):
        raise NoMatch("its values differ from those of a low-rank adapter")


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    for name, known in _NAMES.items():
        assumptions.watch(method := attribute(stock, name))
        is_pefts = hasattr(method.value, "__globals__") and patching.home_of(method.value).startswith("peft.")
        is_pefts = is_pefts and (name == "forward" or not assumptions.is_overridden(module, method))
        if not is_pefts or not set(known.split()).issuperset(method.value.__code__.co_names):
            raise NoMatch(f"its {name} has been changed, or differs in this release of peft")
    assumptions.trust(*(attribute(kind, "forward") for kind in (nn.Linear, nn.Identity, nn.Dropout)))
    _require_same_values(module, stock)
    return Replacement(
        lambda fall_back: _forward,
        _inspect,
        applies=_applies,
        form=_PlainLora(),
    )


KIND = Kind("LoRA", (_OP,), _match, _looks_like, is_optional=True, is_inlined=True)
