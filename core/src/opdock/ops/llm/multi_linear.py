"""multi_linear: two or three linear layers on one input, such as q, k and v, with or without low-rank adapters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import working_dtype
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

_WEIGHTS, _BIASES = ("weight1", "weight2", "weight3"), ("bias1", "bias2", "bias3")
_TENSORS = ("x", *_WEIGHTS, *_BIASES, "lora_a", "lora_b")


def _check(call: Call) -> None:
    check_input(call)
    if call["weight3"] is None and call["bias3"] is not None:
        raise call.error("bias3", "is given without `weight3`", "None")
    widths = [call[weight].shape[:1] for weight in _WEIGHTS if call[weight] is not None]
    for weight, bias in zip(_WEIGHTS[: len(widths)], _BIASES, strict=False):
        check_layer(call, weight, bias)
    if (call["lora_a"] is None) != (call["lora_b"] is None):
        raise call.error("lora_b", "and `lora_a` are not given together", "both or neither")
    if call["lora_a"] is not None:
        check_adapter(call)
        check_shape(call, "lora_b", sum(width for (width,) in widths), "rank")
        check_shape(call, "lora_a", len(widths) * call["lora_b"].shape[1], call["x"].shape[-1])


def _output(weight: str) -> Callable[[Call], TensorMeta | None]:
    return lambda call: None if call[weight] is None else rows_of(call, weight)


def _by_layer(low: Tensor, lora_b: Tensor, outs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each layer's columns of `low` and rows of `lora_b`."""
    columns = low.split_with_sizes([lora_b.shape[1]] * len(outs), -1)
    return list(zip(columns, lora_b.split_with_sizes([out.shape[-1] for out in outs]), strict=True))


def _forward(call: Call, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """Each layer's own product comes first and alone, so that an adapter of zeros changes none of its bits."""
    lora_a, lora_b, scale = rest[6:]
    outs = [linear(x, rest[i], rest[3 + i]) for i in range(3) if rest[i] is not None]
    low = None
    if lora_a is not None:
        low = linear(cast(x, lora_a.dtype), lora_a)
        for out, (own, matrix) in zip(outs, _by_layer(as_rows(low), lora_b, outs), strict=True):
            add_product(as_rows(out), own, matrix.T, scale)
    return outs[0], outs[1], outs[2] if len(outs) > 2 else None, low if "lora_b" in call.needs_grad else None


def _backward(call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
    x, weights, (lora_a, lora_b, low) = tensors[3], tensors[4:7], tensors[10:]
    grads = [as_rows(grad) for grad in tensors[:3] if grad is not None]
    wanted, found, total = call.needs_grad, dict[str, Tensor](), None
    if lora_a is not None and not wanted.isdisjoint(("x", "lora_a", "lora_b")):
        found, total = _adapter_gradients(call, grads, x, lora_a, lora_b, low)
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
    call: Call, grads: list[Tensor], x: Tensor, lora_a: Tensor, lora_b: Tensor, low: Any
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Those of the two matrices, and the adapters' part of x's."""
    wanted, scale, of_b, of_low = call.needs_grad, call["scale"], [], []
    columns = lora_a.new_zeros(1, lora_a.shape[0]) if low is None else as_rows(low)
    for grad, (own, matrix) in zip(grads, _by_layer(columns, lora_b, grads), strict=True):
        wide = cast(grad, lora_a.dtype)
        if "lora_b" in wanted:
            of_b.append(scaled_product(matrix, wide.T, own, scale))
        if "lora_a" in wanted or "x" in wanted:
            of_low.append(scaled_product(own, wide, matrix, scale))
    del wide
    found, grad_low = {"lora_b": torch.cat(of_b)} if of_b else {}, torch.cat(of_low, 1) if of_low else low
    if "lora_a" in wanted:
        found["lora_a"] = grad_low.T @ as_rows(cast(x, lora_a.dtype))
    return found, first_product(grad_low, lora_a, x.dtype) if "x" in wanted else None


def _unread(call: Call) -> Iterator[str]:
    yield from _BIASES
    if call.needs_grad.isdisjoint((*_WEIGHTS, "lora_a", "lora_b")):
        yield "x"


def _layers(make: Callable[..., Tensor], shape: tuple[int, ...], widths: tuple[int, ...], rank: int = 0) -> Any:
    root = max(shape[-1], 1) ** 0.5
    found = {name: make(width, shape[-1]) / root for name, width in zip(_WEIGHTS, widths, strict=False)}
    if rank:
        found |= {"lora_a": make(len(widths) * rank, shape[-1]) / root, "lora_b": make(sum(widths), rank) / 4}
    return {"x": make(*shape), **found}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", _layers(make, (2, 7, 24), (40, 8, 8))
    yield "adapters", _layers(make, (9, 13), (5, 3, 4), 3) | {"bias1": make(5), "bias3": make(4), "scale": 0.3}
    wide = _layers(make, (6, 16), (8, 8), 2)
    yield "two wider adapters", wide | {name: wide[name].to(working_dtype(wide[name].dtype)) for name in _TENSORS[-2:]}
    yield "one row", _layers(make, (11,), (7, 2)) | {"bias2": make(2)}
    yield "transposed", _layers(make, (3, 5, 8), (6, 2), 2) | {"x": make(5, 3, 8).transpose(0, 1)}
    yield "empty", _layers(make, (0, 8), (6, 2), 2)


@define_op(
    "llm.multi_linear",
    check=_check,
    outputs={f"out{i}": _output(weight) for i, weight in enumerate(_WEIGHTS, 1)},
    residuals={"low": lambda call: rows_of(call, "lora_a") if "lora_b" in call.needs_grad else None},
    forward=_forward,
    backward=_backward,
    unread=_unread,
    own_inputs={f"out{i}": layer for i, layer in enumerate(zip(_WEIGHTS, _BIASES, strict=True), 1)},
    autocast=_TENSORS,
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
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`F.linear(x, weight, bias)` for each weight. Backward sums x's gradient inside the matrix products.

    `lora_a` and `lora_b` give each layer an adapter as in `lora_linear`, all of one rank. Each is the layers' matrices
    concatenated along dimension 0.
    """
    layers = [
        (w, bias) for w, bias in zip((weight1, weight2, weight3), (bias1, bias2, bias3), strict=True) if w is not None
    ]
    outs = [F.linear(x, *layer) for layer in layers]
    if lora_a is not None and lora_b is not None:
        parts = _by_layer(F.linear(x.to(lora_a.dtype), lora_a) * scale, lora_b, outs)
        outs = [(out + F.linear(*part)).to(x.dtype) for out, part in zip(outs, parts, strict=True)]
    return outs[0], outs[1], outs[2] if len(outs) > 2 else None
