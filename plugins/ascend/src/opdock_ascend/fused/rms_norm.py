"""rms_norm and fused_add_rms_norm, on npu_rms_norm and npu_add_rms_norm. Those get rows, as they take 2 to 8 axes."""

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal


def plan(call: Call, chip: Chip) -> Refusal | None:
    weight = call["weight"]
    if weight is None:
        return Refusal("npu_rms_norm needs a weight")
    if weight.dtype != call["x"].dtype:
        return Refusal(f"npu_rms_norm needs the weight in the data's dtype, not {weight.dtype}")
    if call["offset"] != 0:
        return Refusal("npu_rms_norm has no offset, and adding it to the weight would round that")
    return None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])


def forward(plan: None, x: Tensor, weight: Tensor, eps: float, offset: float, casting: str) -> tuple[Tensor, Tensor]:
    y, rstd = torch.ops.npu.npu_rms_norm(_rows(x), weight, eps)
    return y.view(x.shape), rstd.view(x.shape[:-1])


def backward(plan: None, grad_y: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = torch.ops.npu.npu_rms_norm_backward(_rows(grad_y), _rows(x), weight, rstd.view(-1, 1))
    return grad_x.view(x.shape), grad_weight.to(weight.dtype)


def fused_forward(
    plan: None, x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, casting: str
) -> tuple[Tensor, Tensor, Tensor]:
    y, rstd, total = torch.ops.npu.npu_add_rms_norm(_rows(x), _rows(residual), weight, eps)
    return y.view(x.shape), total.view(x.shape), rstd.view(x.shape[:-1])


def fused_backward(
    plan: None, grad_y: Tensor, grad_total: Tensor, total: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = backward(plan, grad_y, total, weight, rstd)
    return grad_x.add_(grad_total), grad_weight
