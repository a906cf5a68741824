"""multi_linear: two or three linear layers on one input, such as q, k and v, with or without low-rank adapters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_floating, check_same_dtype, widen
from opdock.ops.indices import check_shape
from opdock.ops.llm.matmuls import (
    add_product,
    as_rows,
    cast,
    check_adapter,
    check_input,
    check_layer,
    first_product,
    linear,
    rows_of,
    scaled_product,
    shaped,
)
from opdock.plugin import Call, TensorMeta, Tolerance
from opdock.runtime.base import torch_private
from opdock.runtime.define import define_op

_WEIGHTS, _BIASES, _OF_A, _OF_B = (
    (f"{name}1", f"{name}2", f"{name}3") for name in ("weight", "bias", "lora_a", "lora_b")
)
_ADAPTERS = (*_OF_A, *_OF_B)
_TENSORS = ("x", *_WEIGHTS, *_BIASES, *_ADAPTERS)


def _count(call: Call) -> int:
    return 2 if call["weight3"] is None else 3


def _check(call: Call) -> None:
    check_input(call)
    for name in ("bias3", "lora_a3", "lora_b3"):
        if call["weight3"] is None and call[name] is not None:
            raise call.error(name, "is given without `weight3`", "None")
    layers = list(zip(_WEIGHTS, _BIASES, _OF_A, _OF_B, strict=True))[: _count(call)]
    for weight, bias, *adapter in layers:
        check_layer(call, weight, bias)
        for name in adapter:
            if (call[name] is None) != (call["lora_a1"] is None):
                raise call.error(name, "and `lora_a1` are not given together", "every adapter's two matrices, or none")
    if call["lora_a1"] is None:
        return
    check_floating(call, "lora_a1")
    check_adapter(call, "lora_a1", "lora_b1", is_cast=call["cast_adapters"])
    for weight, _, a, b in layers:
        check_same_dtype(call, a, "lora_a1")
        check_same_dtype(call, b, "lora_a1")
        check_shape(call, a, *call["lora_a1"].shape)
        check_shape(call, b, call[weight].shape[0], call["lora_a1"].shape[0])


def _output(weight: str) -> Callable[[Call], TensorMeta | None]:
    return lambda call: None if call[weight] is None else rows_of(call, weight)


def _adapter_dtype(call: Call) -> torch.dtype:
    return call.dtype if call["cast_adapters"] else call["lora_a1"].dtype


def _stacked(names: tuple[str, ...]) -> Callable[[Call], TensorMeta | None]:
    """The layers' matrices one below another, as they are multiplied."""

    def meta(call: Call) -> TensorMeta | None:
        if call["lora_a1"] is None or not call.needs_grad:
            return None
        rows = sum(call[name].shape[0] for name in names[: _count(call)])
        return TensorMeta.contiguous((rows, call[names[0]].shape[1]), _adapter_dtype(call))

    return meta


def _low(call: Call) -> TensorMeta | None:
    if call.needs_grad.isdisjoint(_OF_B):
        return None
    return TensorMeta.contiguous((*call["x"].shape[:-1], _count(call) * call["lora_a1"].shape[0]), _adapter_dtype(call))


def _by_layer(low: Tensor, stacked_b: Tensor, outs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each layer's columns of `low` and rows of `stacked_b`."""
    columns = low.split_with_sizes([stacked_b.shape[1]] * len(outs), -1)
    return list(zip(columns, stacked_b.split_with_sizes([out.shape[-1] for out in outs]), strict=True))


def _forward(call: Call, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """Each layer's own product comes first and alone, so that an adapter of zeros changes none of its bits."""
    outs = [linear(x, rest[i], rest[3 + i]) for i in range(3) if rest[i] is not None]
    results = outs[0], outs[1], outs[2] if len(outs) > 2 else None
    if rest[6] is None:
        return *results, None, None, None
    scale, dtype = call["scale"], _adapter_dtype(call)
    stacked_a, stacked_b = (cast(torch.cat(rest[start : start + len(outs)]), dtype) for start in (6, 9))
    low = linear(cast(x, dtype), stacked_a)
    for out, (own, matrix) in zip(outs, _by_layer(as_rows(low), stacked_b, outs), strict=True):
        add_product(as_rows(out), own, matrix.T, scale)
    if not call.needs_grad:
        return *results, None, None, None
    return *results, stacked_a, stacked_b, None if call.needs_grad.isdisjoint(_OF_B) else low


def _backward(call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
    x, weights, (stacked_a, stacked_b, low) = tensors[3], tensors[4:7], tensors[-3:]
    grads = [as_rows(grad) for grad in tensors[:3] if grad is not None]
    wanted, found, total = call.needs_grad, dict[str, Tensor](), None
    if stacked_a is not None and ("x" in wanted or not wanted.isdisjoint(_ADAPTERS)):
        found, total = _adapter_gradients(call, grads, x, stacked_a, stacked_b, low)
    rows = x if wanted.isdisjoint(_WEIGHTS) else as_rows(x)
    for grad, weight, name, bias in zip(grads, weights, _WEIGHTS, _BIASES, strict=False):
        if "x" in wanted and total is None:
            total = grad @ weight
        elif total is not None:  # under vmap, only some of the gradients may be batched
            total = total.addmm_(grad, weight) if torch_private.is_plain(grad) else total + grad @ weight
        if name in wanted:
            found[name] = grad.T @ rows
        if bias in wanted:
            found[bias] = grad.sum(0)
    if total is not None:
        found["x"] = shaped(total, x)
    return tuple(map(found.get, _TENSORS))


def _adapter_gradients(
    call: Call, grads: list[Tensor], x: Tensor, stacked_a: Tensor, stacked_b: Tensor, low: Any
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Those of the matrices, and the adapters' part of x's."""
    wanted, scale, own_dtype = call.needs_grad, call["scale"], call["lora_a1"].dtype
    found, of_low, trains_a = {}, [], not wanted.isdisjoint(_OF_A)
    columns = stacked_a.new_zeros(1, stacked_a.shape[0]) if low is None else as_rows(low)
    for grad, name, (own, matrix) in zip(grads, _OF_B, _by_layer(columns, stacked_b, grads), strict=False):
        wide = cast(grad, stacked_a.dtype)
        if name in wanted:
            found[name] = cast(scaled_product(matrix, wide.T, own, scale), own_dtype)
        if trains_a or "x" in wanted:
            of_low.append(scaled_product(own, wide, matrix, scale))
    del wide
    grad_low = torch.cat(of_low, 1) if of_low else low
    if trains_a:
        stacked = grad_low.T @ as_rows(cast(x, stacked_a.dtype))
        parts = zip(_OF_A, stacked.split_with_sizes([stacked_b.shape[1]] * len(grads)), strict=False)
        found |= {name: part.to(own_dtype, copy=True) for name, part in parts if name in wanted}
    return found, first_product(grad_low, stacked_a, x.dtype) if "x" in wanted else None


def _unread(call: Call) -> Iterator[str]:
    yield from _BIASES
    if call.needs_grad.isdisjoint((*_WEIGHTS, *_ADAPTERS)):
        yield "x"


def _layers(make: Callable[..., Tensor], shape: tuple[int, ...], widths: tuple[int, ...], rank: int = 0) -> Any:
    root = max(shape[-1], 1) ** 0.5
    found = {name: make(width, shape[-1]) / root for name, width in zip(_WEIGHTS, widths, strict=False)}
    for a, b, width in zip(_OF_A, _OF_B, widths if rank else (), strict=False):
        found |= {a: make(rank, shape[-1]) / root, b: make(width, rank) / 4}
    return {"x": make(*shape), **found}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", _layers(make, (2, 7, 24), (40, 8, 8))
    yield "adapters", _layers(make, (9, 13), (5, 3, 4), 3) | {"bias1": make(5), "bias3": make(4), "scale": 0.3}
    wide = _layers(make, (6, 16), (8, 8), 2)
    wide |= {name: widen(wide[name]) for name in _ADAPTERS if name in wide}
    yield "two wider adapters", wide
    yield "wider adapters that are cast", wide | {"cast_adapters": True}
    yield "one row", _layers(make, (11,), (7, 2)) | {"bias2": make(2)}
    yield "transposed", _layers(make, (3, 5, 8), (6, 2), 2) | {"x": make(5, 3, 8).transpose(0, 1)}
    yield "empty", _layers(make, (0, 8), (6, 2), 2)


@define_op(
    "llm.multi_linear",
    check=_check,
    outputs={f"out{i}": _output(weight) for i, weight in enumerate(_WEIGHTS, 1)},
    residuals={"stacked_a": _stacked(_OF_A), "stacked_b": _stacked(_OF_B), "low": _low},
    forward=_forward,
    backward=_backward,
    unread=_unread,
    own_inputs={f"out{i}": layer for i, layer in enumerate(zip(_WEIGHTS, _BIASES, _OF_A, _OF_B, strict=True), 1)},
    autocast=("x", *_WEIGHTS, *_BIASES),
    samples=_samples,
    workload=lambda make, rows, width=1024: _layers(make, (rows, width), (min(width, 64),) * 3),
    tolerance=Tolerance(half=4, full=256),  # two products in a row, and x's gradient is rounded after each layer's
    needs_kernel=False,
)
def multi_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    weight3: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    bias3: Tensor | None = None,
    lora_a1: Tensor | None = None,
    lora_a2: Tensor | None = None,
    lora_a3: Tensor | None = None,
    lora_b1: Tensor | None = None,
    lora_b2: Tensor | None = None,
    lora_b3: Tensor | None = None,
    *,
    scale: float = 1.0,
    cast_adapters: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`F.linear(x, weight, bias)` for each weight. Backward sums x's gradient inside the matrix products.

    Either no layer or each has an adapter as in `lora_linear`, all of one rank. Autocast leaves the adapters alone.
    `cast_adapters` multiplies them in x's dtype, with one cast for all.
    """
    layers = (weight1, bias1, lora_a1, lora_b1), (weight2, bias2, lora_a2, lora_b2), (weight3, bias3, lora_a3, lora_b3)
    outs: list[Any] = []
    for weight, bias, a, b in layers:
        out = None if weight is None else F.linear(x, weight, bias)
        if out is not None and a is not None and b is not None:
            dtype = x.dtype if cast_adapters else a.dtype
            out = (out + F.linear(F.linear(x.to(dtype), a.to(dtype)) * scale, b.to(dtype))).to(x.dtype)
        outs.append(out)
    return outs[0], outs[1], outs[2]
