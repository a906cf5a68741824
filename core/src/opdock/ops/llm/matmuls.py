"""What the linear ops share: their checks, and matrix products that have each scaling and sum inside."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_floating, check_same_dtype, working_dtype
from opdock.ops.indices import check_shape
from opdock.plugin import Call, TensorMeta
from opdock.runtime.base import torch_private


def check_input(call: Call) -> None:
    check_floating(call, "x")
    if call["x"].ndim == 0:
        raise call.error("x", "has shape []", "[..., in_features]")


def check_layer(call: Call, weight: str, bias: str = "") -> None:
    check_same_dtype(call, weight, "x")
    check_shape(call, weight, "out_features", call["x"].shape[-1])
    if bias and call[bias] is not None:
        check_same_dtype(call, bias, "x")
        check_shape(call, bias, call[weight].shape[0])


def check_adapter(call: Call, a: str = "lora_a", b: str = "lora_b", *, is_cast: bool = False) -> None:
    if not is_cast and call[a].dtype not in (call.dtype, working_dtype(call.dtype)):
        raise call.error(a, f"has dtype {call[a].dtype}", "x's, or float32 for a half type", TypeError)
    check_shape(call, a, "rank", call["x"].shape[-1])
    check_same_dtype(call, b, a)
    if not math.isfinite(call["scale"]):
        raise call.error("scale", f"is {call['scale']}", "a finite number")


def rows_of(call: Call, weight: str) -> TensorMeta:
    """What that weight makes of x."""
    return TensorMeta.contiguous((*call["x"].shape[:-1], call[weight].shape[0]), call[weight].dtype)


def as_rows(tensor: Tensor) -> Tensor:
    shape = tensor.shape
    return tensor if len(shape) == 2 else tensor.reshape(math.prod(shape[:-1]), shape[-1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Never a view, as autograd would then forbid the op's caller to write to it."""
    out = F.linear(x, weight, bias).contiguous()
    return out.detach() if torch_private.is_view(out) else out


def shaped(rows: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_rows`. Core would check every call of an op that returns a view, and vmap cannot detach one."""
    return rows.view(*like.shape).detach() if torch_private.is_plain(rows) else rows.view(*like.shape)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` costs the host as much as a launch


def scaled_product(like: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Scaled before it is rounded, so that fp16 neither overflows nor underflows sooner than it must.

    `like` is any finite tensor that broadcasts to the result. It is not read, and spares a launch for a zero.
    """
    return torch.addmm(like, a, b, beta=0, alpha=scale)


def _needs_range(dtype: torch.dtype, low: Tensor) -> bool:
    """A wider product is taken in bf16, which has fp32's range. fp16 would lose small gradients, or overflow."""
    return dtype == torch.float16 and low.dtype != dtype


def add_product(total: Tensor, low: Tensor, matrix: Tensor, scale: float) -> None:
    if _needs_range(total.dtype, low):
        total.add_(low @ matrix, alpha=scale)
    else:
        total.addmm_(cast(low, total.dtype), cast(matrix, total.dtype), alpha=scale)


def first_product(low: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """An adapter's part of a sum. It comes first, as the full products that follow read it at no cost."""
    return (low @ matrix).to(dtype) if _needs_range(dtype, low) else cast(low, dtype) @ cast(matrix, dtype)
