"""fused_linear_cross_entropy: torch's matrix products on the cube cores, around the cross-entropy's two kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_ascend.kernels import cross_entropy
from opdock_ascend.kernels.launch import ceil_div

_INPUTS = ("x", "weight", "bias")
_CHUNK = 2**27  # logits at a time. Each chunk reads and writes the weight's whole gradient, so they must be few
_MOST_ROWS = 4096  # a product that sums more of them loses precision
_Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    loss: cross_entropy.Plan
    wanted: tuple[bool, ...]


def plan(call: Call, chip: Chip) -> Plan:
    rows, classes = call["x"].shape[0], call["weight"].shape[0]
    chunks = max(ceil_div(rows, max(1, min(_CHUNK // classes, _MOST_ROWS))), 2)  # never all the logits at once
    chunk = ceil_div(rows, chunks)
    return Plan(
        chunk, cross_entropy.plan_rows(call, chip, chunk, classes), tuple(n in call.needs_grad for n in _INPUTS)
    )


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part.float() if total is None else total.add_(part)


def _sweep(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, targets: cross_entropy.Targets, upstream: Tensor | None
) -> tuple[Tensor, _Gradients]:
    """Each row's loss and, unless they must wait for `upstream`, the fp32 gradients of x, weight and bias."""
    waits = plan.loss.reduction == "none" and upstream is None
    wants_x, wants_weight, wants_bias = wanted = [want and not waits for want in plan.wanted]
    # A mean's gradients are too small for fp16, and a gradient scaler's factor comes only in backward.
    dtype = torch.float32 if x.dtype == torch.float16 and any(wanted) else x.dtype
    matrix = weight.to(dtype) if wants_x else weight
    losses, of_weight, of_bias = [], None, None
    of_x = x.new_empty(x.shape, dtype=torch.float32) if wants_x else None
    for rows in (slice(start, start + plan.chunk) for start in range(0, x.shape[0], plan.chunk)):
        logits = F.linear(x[rows], weight, bias).to(dtype).contiguous()
        loss, stats = targets.losses(logits, rows)
        losses.append(loss)
        if any(wanted):
            grad = targets.gradient(logits, rows, stats, None if upstream is None else upstream[rows], logits)
            if of_x is not None:
                of_x[rows].copy_(grad @ matrix)
            if wants_weight:
                of_weight = _added(of_weight, grad.T @ x[rows].to(dtype))
            if wants_bias:
                of_bias = _added(of_bias, grad.sum(0, dtype=torch.float32))
    return torch.cat(losses), (of_x, of_weight, of_bias)


def forward(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    class_weight: Tensor | None,
) -> _Gradients:
    losses, units = _sweep(plan, x, weight, bias, cross_entropy.Targets.of(plan.loss, target, class_weight), None)
    return losses if reduction == "none" else losses.sum(), *units


def backward(
    plan: Plan,
    grad_loss: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    unit_x: Tensor | None,
    unit_weight: Tensor | None,
    unit_bias: Tensor | None,
) -> _Gradients:
    if plan.loss.reduction == "none":
        _, gradients = _sweep(
            plan, x, weight, bias, cross_entropy.Targets.of(plan.loss, target, class_weight), grad_loss
        )
        return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
    units = unit_x, unit_weight, unit_bias
    return tuple(None if unit is None else torch.mul(unit, grad_loss, out=x.new_empty(unit.shape)) for unit in units)
