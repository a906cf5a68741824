"""Gives one attention class opdock's rope.

Its forward finds the rotary function among its module's globals, and rebinding that would change every model in the
process. So the patched class runs the same code object over a copy of those globals.
"""

import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdock.integrations.transformers.layers import keeps_dtype
from opdock.integrations.transformers.stock_code import StockCode, attribute
from opdock.ops import llm
from opdock.runtime.schema.spec import find_spec

_Function = Callable[..., Any]


@dataclass(frozen=True)
class Rotation:
    """One meaning of a family's rotary function."""

    op: str
    name: str  # among the globals of the family's module
    replace: Callable[[_Function], _Function]  # from the stock function to ours
    example: Callable[[Tensor, Tensor, Tensor], tuple[Any, Any]]  # from q, k and angles to arguments and their result


def _rope(*, half_tables: bool = False, partial: bool = False) -> Rotation:
    """With `half_tables`, a table has one column for each pair of features. With `partial`, it may cover only some."""

    def fits(q: Tensor, cos: Tensor, sin: Tensor) -> bool:
        """Stock broadcasts other shapes, or raises."""
        if q.ndim != 4 or cos.ndim != 3 or cos.shape != sin.shape or cos.shape[0] not in (1, q.shape[0]):
            return False
        width = cos.shape[2] * (2 if half_tables else 1)
        return (
            cos.shape[1] == q.shape[2] and width % 2 == 0 and (width <= q.shape[3] if partial else width == q.shape[3])
        )

    def replace(stock_rope: _Function) -> _Function:
        def apply_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
            learns_tables = cos.requires_grad or sin.requires_grad
            if unsqueeze_dim != 1 or learns_tables or q.dtype != k.dtype or not keeps_dtype(q, cos):
                return stock_rope(q, k, cos, sin, unsqueeze_dim)
            if not fits(q, cos, sin) or cos.dtype != sin.dtype:
                return stock_rope(q, k, cos, sin, unsqueeze_dim)
            return llm.rope(q, k, cos, sin, rotary_dim=q.shape[-1] if half_tables else cos.shape[-1])

        return apply_rotary_pos_emb

    def example(q: Tensor, k: Tensor, angles: Tensor) -> tuple[Any, Any]:
        if not half_tables:  # halves that differ expose a function that reads only the first
            angles = torch.cat([angles, angles + 1], -1)
        arguments = q, k, angles.cos(), angles.sin()
        return arguments, find_spec(llm.rope).reference(*arguments, rotary_dim=q.shape[-1])

    return Rotation("llm.rope", "apply_rotary_pos_emb", replace, example)


def _replace_llama4(stock_rope: _Function) -> _Function:
    def apply_rotary_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Any:
        if freqs_cis.requires_grad or not freqs_cis.is_complex() or xq.dtype != xk.dtype:
            return stock_rope(xq, xk, freqs_cis)
        if freqs_cis.ndim != 3 or freqs_cis.shape[1] != xq.shape[1]:  # stock broadcasts those
            return stock_rope(xq, xk, freqs_cis)
        return llm.llama4_rope(xq, xk, freqs_cis)

    return apply_rotary_emb


def _llama4_example(q: Tensor, k: Tensor, angles: Tensor) -> tuple[Any, Any]:
    arguments = q.transpose(1, 2), k.transpose(1, 2), torch.complex(angles.cos(), angles.sin())
    return arguments, find_spec(llm.llama4_rope).reference(*arguments)


USUAL, PARTIAL, HALF_TABLES = _rope(), _rope(partial=True), _rope(half_tables=True)
LLAMA4 = Rotation("llm.llama4_rope", "apply_rotary_emb", _replace_llama4, _llama4_example)


def why_unsupported(forward: Any, rotation: Rotation) -> str:
    """Why this forward cannot be given opdock's rope, or an empty string."""
    inner = inspect.unwrap(forward)
    if rotation.name not in inner.__code__.co_names or _rebuilt(forward, inner) is None:
        return "its forward differs in this release of transformers"
    if not _computes(inner.__globals__.get(rotation.name), rotation):
        return f"its module's {rotation.name} does not compute the usual rotation"
    return ""


def stock_code(stock: Any, rotation: Rotation) -> StockCode:
    module, inner = sys.modules[stock.__module__], inspect.unwrap(stock.forward)
    copied = [attribute(module, name) for name in inner.__code__.co_names if name in vars(module)]
    return StockCode.of([attribute(module, rotation.name)], [attribute(stock, "forward"), *copied])


def with_opdock_rope(forward: Any, rotation: Rotation) -> Callable[..., Any]:
    inner = inspect.unwrap(forward)
    ours = {rotation.name: rotation.replace(inner.__globals__[rotation.name])}
    # Without `__name__`: Dynamo would look these globals up in the module of that name.
    scope = {name: value for name, value in inner.__globals__.items() if name != "__name__"}
    rebuilt = _rebuilt(forward, _copy(inner, scope | ours, inner.__closure__))
    assert rebuilt is not None  # `obstacle` checked
    return rebuilt


def _rebuilt(function: Any, inner: Callable[..., Any]) -> Callable[..., Any] | None:
    """`function`'s decorators again, around `inner`. None if one does not hold what it wraps in its closure."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return inner
    replacement, cells = _rebuilt(wrapped, inner), getattr(function, "__closure__", None) or ()
    if replacement is None or not any(cell.cell_contents is wrapped for cell in cells):
        return None
    closure = tuple(types.CellType(replacement) if cell.cell_contents is wrapped else cell for cell in cells)
    copy = _copy(function, function.__globals__, closure)
    copy.__wrapped__ = replacement
    return copy  # type: ignore[no-any-return]


def _copy(function: Any, scope: dict[str, Any], closure: Any) -> Any:
    # A code object of its own, as Dynamo keeps compiled graphs on code objects.
    copy = types.FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__qualname__", "__module__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def _computes(function: Any, rotation: Rotation) -> bool:
    """Try it on a small input: a user or another library may have rebound the name."""
    numbers = torch.arange(2 * 2 * 3 * 8, dtype=torch.float32, device="cpu").sin().view(2, 2, 3, 8)
    arguments, expected = rotation.example(numbers, numbers[:, :1].flip(-1), numbers[:, 0, :, :4])
    try:
        found = function(*(tensor.clone() for tensor in arguments))
        return all(torch.allclose(a, b, atol=1e-5) for a, b in zip(found, expected, strict=True))
    except Exception:  # such as a replacement that runs only on a GPU
        return False
