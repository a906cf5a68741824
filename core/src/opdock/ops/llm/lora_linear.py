"""lora_linear: a linear layer and its low-rank adapter, with every scaling and sum inside a matrix product."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_floating, check_same_dtype, working_dtype
from opdock.ops.indices import check_shape
from opdock.plugin import Call, TensorMeta, Tolerance
from opdock.runtime.define import define_op

_TENSORS = ("x", "weight", "lora_a", "lora_b", "bias", "adapter_x")


def _check(call: Call) -> None:
    check_floating(call, "x")
    if call["x"].ndim == 0:
        raise call.error("x", "has shape []", "[..., in_features]")
    check_same_dtype(call, "weight", "x")
    check_shape(call, "weight", "out_features", call["x"].shape[-1])
    if call["lora_a"].dtype not in (call.dtype, working_dtype(call.dtype)):
        raise call.error("lora_a", f"has dtype {call['lora_a'].dtype}", "x's, or float32 for a half type", TypeError)
    check_shape(call, "lora_a", "rank", call["x"].shape[-1])
    check_same_dtype(call, "lora_b", "lora_a")
    check_shape(call, "lora_b", call["weight"].shape[0], call["lora_a"].shape[0])
    if call["bias"] is not None:
        check_same_dtype(call, "bias", "x")
        check_shape(call, "bias", call["weight"].shape[0])
    if call["adapter_x"] is not None:
        check_same_dtype(call, "adapter_x", "lora_a")
        check_shape(call, "adapter_x", *call["x"].shape)
    if not math.isfinite(call["scale"]):
        raise call.error("scale", f"is {call['scale']}", "a finite number")


def _with_width(call: Call, of: str) -> TensorMeta:
    return TensorMeta.contiguous((*call["x"].shape[:-1], call[of].shape[0]), call[of].dtype)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` costs the host as much as a launch


def _product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Scaled before it is rounded, so that fp16 neither overflows nor underflows sooner than it must."""
    return torch.addmm(a.new_zeros(()), a, b, beta=0, alpha=scale)


def _add_product(total: Tensor, low: Tensor, matrix: Tensor, scale: float = 1.0) -> None:
    """A wider product is taken in bf16, which has fp32's range. fp16 would lose small gradients, or overflow."""
    if total.dtype == torch.float16 and low.dtype != torch.float16:
        total.add_(low @ matrix, alpha=scale)
    else:
        total.addmm_(_as(low, total.dtype), _as(matrix, total.dtype), alpha=scale)


def _forward(
    call: Call, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Any, adapter_x: Any, scale: float
) -> tuple[Tensor, Tensor | None]:
    """The layer's own product comes first and alone, so that an adapter of zeros changes none of its bits."""
    out = F.linear(x, weight, bias).contiguous()
    low = F.linear(_as(x, lora_a.dtype) if adapter_x is None else adapter_x, lora_a).contiguous()
    _add_product(_rows(out), _rows(low), lora_b.T, scale)
    return out, low if "lora_b" in call.needs_grad else None


def _backward(
    call: Call, grad_out: Tensor, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Any, adapter_x: Any,
    low: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    grad, wanted, found = _rows(grad_out), call.needs_grad, dict[str, Tensor]()
    source = "x" if adapter_x is None else "adapter_x"
    if not wanted.isdisjoint(("lora_a", "lora_b", source)):
        wide = _as(grad, lora_a.dtype)
        if "lora_b" in wanted:
            found["lora_b"] = _product(wide.T, _rows(low), call["scale"])
        if "lora_a" in wanted or source in wanted:
            grad_low = _product(wide, lora_b, call["scale"])
        del wide
    if "lora_a" in wanted:
        found["lora_a"] = grad_low.T @ _rows(_as(x, lora_a.dtype) if adapter_x is None else adapter_x)
    if "adapter_x" in wanted:
        found["adapter_x"] = (grad_low @ lora_a).view(x.shape)
    if "x" in wanted:
        total = grad @ weight
        if adapter_x is None:
            _add_product(total, grad_low, lora_a)
        found["x"] = total.view(x.shape)
    if "weight" in wanted:
        found["weight"] = grad.T @ _rows(x)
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
    outputs={"out": lambda call: _with_width(call, "weight")},
    residuals={"low": lambda call: _with_width(call, "lora_a") if "lora_b" in call.needs_grad else None},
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
