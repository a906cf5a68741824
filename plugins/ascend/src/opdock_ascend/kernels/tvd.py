"""tvd."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.ops.llm.tvd import quarter
from opdock.plugin import Call, Chip
from opdock_ascend.kernels.device.tvd import distance_backward, distance_forward
from opdock_ascend.kernels.launch import Launch, Tiling
from opdock_ascend.kernels.layouts import as_rows, unused

FORWARD = Tiling(distance_forward, (128, 256), 96)  # the cast to int8 takes UB by the width, and overflows it at 512
BACKWARD = Tiling(distance_backward, (128, 4096), 48)


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: Launch
    reduction: str
    ignore_index: int
    trains: bool


def plan(call: Call, chip: Chip) -> Plan:
    rows, width = call["p"].shape
    forward, backward = (tiling.by_tiles(chip, rows, quarter(width)) for tiling in (FORWARD, BACKWARD))
    return Plan(forward, backward, call["reduction"], call["ignore_index"], bool(call.needs_grad))


def _kept_and_divisor(plan: Plan, p: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor | float]:
    kept = unused(p) if labels is None else (labels.long() != plan.ignore_index).float()
    if plan.reduction in ("none", "sum"):
        return kept, 2.0
    per_row = 2.0 * (p.shape[1] if plan.reduction == "mean" else 1)
    return kept, per_row * (p.shape[0] if labels is None else kept.sum().clamp(min=1))


def forward(
    plan: Plan, p: Tensor, q: Tensor, labels: Tensor | None, reduction: str, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    (rows, width), each = p.shape, reduction == "none"
    if p.dtype != q.dtype:
        p, q = p.float(), q.float()
    kept, divisor = _kept_and_divisor(plan, p, labels)
    out = kept.new_empty(p.shape if each else (plan.forward.programs, plan.forward.block))
    signs = p.new_empty((rows, quarter(width)), dtype=torch.int8) if plan.trains else unused(p, torch.int8)
    options = int(labels is not None), int(each), int(plan.trains)
    plan.forward(*as_rows(p, width), *as_rows(q, width), kept, out, signs, rows, width, quarter(width), *options)
    return out if each else out.sum() / divisor, signs if plan.trains else None


def backward(
    plan: Plan, grad_loss: Tensor, p: Tensor, q: Tensor, labels: Tensor | None, signs: Tensor
) -> tuple[Tensor]:
    (rows, width), each, out = p.shape, plan.reduction == "none", p.new_empty(p.shape)
    kept, divisor = _kept_and_divisor(plan, p, labels)
    grad = as_rows(grad_loss, width) if each else (grad_loss / divisor, 0)
    plan.backward(*grad, signs.contiguous(), kept, out, rows, width, quarter(width), int(labels is not None), int(each))
    return (out,)
