"""rms_norm and fused_add_rms_norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_ascend.kernels.device.rms_norm import norm_backward, norm_dots, norm_forward
from opdock_ascend.kernels.launch import Launch, Tiling, ceil_div
from opdock_ascend.kernels.layouts import as_floats, as_rows, unused

_BLOCKS = (128, 1024, 4096, 8192)
FORWARD = Tiling(norm_forward, _BLOCKS, 24, {"FUSED": False})
FUSED_FORWARD = Tiling(norm_forward, _BLOCKS, 24, {"FUSED": True})
DOTS = Tiling(norm_dots, (512,), 48)
BACKWARD = Tiling(norm_backward, (128, 1024, 2048), 96)
# With single buffers a row of twice the width fits, and is read once.
WIDE_BACKWARD = Tiling(norm_backward, (4096,), 48, multibuffer=False)
_MOST_TERMS = 128  # tiles that one part of the weight's gradient adds in turn; a longer sum loses precision


@dataclass(frozen=True)
class Plan:
    forward: Launch
    dots: Launch | None
    backward: Launch
    rows: int
    width: int
    parts: int  # of the weight's gradient
    offset: float
    rounds: int
    trains_weight: bool


def weight_parts(backward: Launch, rows: int) -> int:
    tiles = ceil_div(rows, backward.rows)
    return min(tiles, backward.programs * ceil_div(tiles, backward.programs * _MOST_TERMS))


def plan(call: Call, chip: Chip) -> Plan:
    width = call["x"].shape[-1]
    rows, tiling = call["x"].numel // width, FUSED_FORWARD if "residual" in call.args else FORWARD
    forward = tiling.launch(chip, rows, tiling.block_for(chip, width, rereads=True))
    tiling = WIDE_BACKWARD if max(BACKWARD.tiles(chip)) < width <= max(WIDE_BACKWARD.tiles(chip)) else BACKWARD
    block = tiling.block_for(chip, width, rereads=True)
    backward = tiling.launch(chip, rows, block, ceil_div(width, block))
    dots = DOTS.launch(chip, rows, DOTS.block_for(chip, width)) if width > block else None
    parts = weight_parts(backward, rows)
    rounds = call["casting"] == "llama" and call["weight"] is not None and call.dtype != torch.float32
    return Plan(forward, dots, backward, rows, width, parts, call["offset"], int(rounds), "weight" in call.needs_grad)


def _factor(plan: Plan, weight: Tensor | None, otherwise: Tensor) -> Tensor:
    if weight is None:
        return otherwise
    return as_floats(weight) + plan.offset if plan.offset else as_floats(weight)


def _forward(
    plan: Plan, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    y, rstd = x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)
    total, first = y if residual is None else x.new_empty(x.shape), as_rows(x, plan.width)
    inputs = *first, *(first if residual is None else as_rows(residual, plan.width)), _factor(plan, weight, rstd)
    plan.forward(*inputs, y, total, rstd, plan.rows, plan.width, float(eps), int(weight is not None), plan.rounds)
    return y, total, rstd


def rms_norm(
    plan: Plan, x: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
) -> tuple[Tensor, Tensor]:
    y, _, rstd = _forward(plan, x, None, weight, eps)
    return y, rstd


def fused_add_rms_norm(
    plan: Plan, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
) -> tuple[Tensor, Tensor, Tensor]:
    return _forward(plan, x, residual, weight, eps)


def fused_add_rms_norm_backward(
    plan: Plan, grad_y: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor | None, rstd: Tensor
) -> tuple[Tensor, Tensor | None]:
    rows, width, weighted = plan.rows, plan.width, int(weight is not None)
    rstd, grad = rstd.contiguous(), as_rows(grad_y, width)
    inputs = *grad, *as_rows(total, width), _factor(plan, weight, rstd), rstd
    dots = rstd.new_empty(rows) if plan.dots else unused(rstd)
    if plan.dots:
        plan.dots(*inputs, dots, rows, width, weighted)
    grad_x, parts = total.new_empty(total.shape), rstd.new_empty(plan.parts, width)
    added, options = (
        grad if grad_total is None else as_rows(grad_total, width),
        (plan.rounds, int(grad_total is not None)),
    )
    plan.backward(*inputs, dots, *added, grad_x, parts, rows, width, plan.parts, weighted, *options)
    return grad_x, parts.sum(0).to(weight.dtype) if weight is not None and plan.trains_weight else None


def rms_norm_backward(
    plan: Plan, grad_y: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor
) -> tuple[Tensor, Tensor | None]:
    return fused_add_rms_norm_backward(plan, grad_y, None, x, weight, rstd)
