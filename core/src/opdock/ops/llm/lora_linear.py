"""lora_linear: a linear layer and its low-rank adapter, with every scaling and sum inside a matrix product."""

from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_same_dtype, working_dtype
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
from opdock.plugin import Call, Tolerance
from opdock.runtime.define import define_op

_TENSORS = ("x", "weight", "lora_a", "lora_b", "bias", "adapter_x")


def _check(call: Call) -> None:
    check_input(call)
    check_layer(call, "weight", "bias")
    check_adapter(call)
    check_shape(call, "lora_b", call["weight"].shape[0], call["lora_a"].shape[0])
    if call["adapter_x"] is not None:
        check_same_dtype(call, "adapter_x", "lora_a")
        check_shape(call, "adapter_x", *call["x"].shape)


def _forward(
    call: Call, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Any, adapter_x: Any, scale: float
) -> tuple[Tensor, Tensor | None]:
    """The layer's own product comes first and alone, so that an adapter of zeros changes none of its bits."""
    out = linear(x, weight, bias)
    low = linear(cast(x, lora_a.dtype) if adapter_x is None else adapter_x, lora_a)
    add_product(as_rows(out), as_rows(low), lora_b.T, scale)
    return out, low if "lora_b" in call.needs_grad else None


def _backward(
    call: Call, grad_out: Tensor, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Any, adapter_x: Any,
    low: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    grad, wanted, found = as_rows(grad_out), call.needs_grad, dict[str, Tensor]()
    source = "x" if adapter_x is None else "adapter_x"
    if not wanted.isdisjoint(("lora_a", "lora_b", source)):
        wide = cast(grad, lora_a.dtype)
        if "lora_b" in wanted:
            found["lora_b"] = scaled_product(lora_b, wide.T, as_rows(low), call["scale"])
        if "lora_a" in wanted or source in wanted:
            grad_low = scaled_product(
                lora_a.new_zeros(()) if low is None else as_rows(low), wide, lora_b, call["scale"]
            )
        del wide
    if "lora_a" in wanted:
        found["lora_a"] = grad_low.T @ as_rows(cast(x, lora_a.dtype) if adapter_x is None else adapter_x)
    if "adapter_x" in wanted:
        found["adapter_x"] = shaped(grad_low @ lora_a, x)
    if "x" in wanted:
        total = first_product(grad_low, lora_a, x.dtype).addmm_(grad, weight) if adapter_x is None else grad @ weight
        found["x"] = shaped(total, x)
    if "weight" in wanted:
        found["weight"] = grad.T @ as_rows(x)
    if "bias" in wanted:
        found["bias"] = grad.sum(0)
    return tuple(map(found.get, _TENSORS))


def _unread(call: Call) -> Iterator[str]:
    """The gradient of `lora_b` rests on the adapter's input too, which `create_graph` needs in place of `low`."""
    trains = not call.needs_grad.isdisjoint(("lora_a", "lora_b"))
    if call["bias"] is not None:
        yield "bias"
    if "weight" not in call.needs_grad and (call["adapter_x"] is not None or not trains):
        yield "x"


def _layer(make: Callable[..., Tensor], shape: tuple[int, ...], width: int, rank: int) -> dict[str, Any]:
    root = max(shape[-1], 1) ** 0.5
    matrices = {"weight": make(width, shape[-1]) / root, "lora_a": make(rank, shape[-1]) / root}
    return {"x": make(*shape), **matrices, "lora_b": make(width, rank) / 4}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", _layer(make, (2, 7, 24), 40, 4) | {"scale": 2.0}
    yield "a bias and dropout", _layer(make, (9, 13), 5, 3) | {"bias": make(5), "adapter_x": make(9, 13), "scale": 0.3}
    wide = _layer(make, (6, 16), 8, 2)
    yield (
        "wider adapters",
        wide | {name: wide[name].to(working_dtype(wide[name].dtype)) for name in ("lora_a", "lora_b")},
    )
    yield "one row", _layer(make, (11,), 7, 5)
    yield "transposed", _layer(make, (3, 5, 8), 6, 2) | {"x": make(5, 3, 8).transpose(0, 1)}
    yield "empty", _layer(make, (0, 8), 6, 2)


@define_op(
    "llm.lora_linear",
    check=_check,
    outputs={"out": lambda call: rows_of(call, "weight")},
    residuals={"low": lambda call: rows_of(call, "lora_a") if "lora_b" in call.needs_grad else None},
    forward=_forward,
    backward=_backward,
    unread=_unread,
    autocast=_TENSORS,
    samples=_samples,
    workload=lambda make, rows, width=1024: _layer(make, (rows, width), 64 if width > 1024 else width, 16),
    tolerance=Tolerance(half=4, full=256),  # two products in a row, with rounded operands
    needs_kernel=False,
)
def lora_linear(
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    bias: Tensor | None = None,
    adapter_x: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> Tensor:
    """`x @ weight.T + bias + scale * x @ lora_a.T @ lora_b.T`, in x's dtype.

    The adapter may be fp32 beside a half type. It takes `adapter_x` in place of x if that is given, as after dropout.
    """
    low = F.linear(x.to(lora_a.dtype) if adapter_x is None else adapter_x, lora_a) * scale
    return (F.linear(x, weight, bias) + F.linear(low, lora_b)).to(x.dtype)
