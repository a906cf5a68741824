"""gated_rms_norm. Its rows are heads, so one tile holds each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal
from opdock_ascend.kernels.device.gated_rms_norm import gated_norm_backward, gated_norm_forward
from opdock_ascend.kernels.launch import Launch, Tiling
from opdock_ascend.kernels.layouts import as_floats, as_rows
from opdock_ascend.kernels.rms_norm import weight_parts

_BLOCKS = (128, 1024)
FORWARD = Tiling(gated_norm_forward, _BLOCKS, 48)
BACKWARD = Tiling(gated_norm_backward, _BLOCKS, 96)


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: Launch
    rows: int
    width: int
    parts: int  # of the weight's gradient
    options: tuple[int, int, int]  # the kernels' silu, rounds_normed and rounds_weighted


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    width, blocks = call["x"].shape[-1], BACKWARD.tiles(chip)
    if width > max(blocks):
        return Refusal(f"takes rows of at most {max(blocks)} elements")
    rows, block = call["x"].numel // width, min(block for block in blocks if block >= width)
    forward = FORWARD.launch(chip, rows, min(wider for wider in FORWARD.tiles(chip) if wider >= block))
    backward, rounds = BACKWARD.launch(chip, rows, block), call["casting"] == "llama" and call.dtype != torch.float32
    options = int(call["activation"] == "silu"), int(rounds), int(rounds and call["weight"].dtype == call.dtype)
    return Plan(forward, backward, rows, width, weight_parts(backward, rows), options)


def forward(
    plan: Plan, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, casting: str
) -> tuple[Tensor, Tensor]:
    y, rstd = x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)
    inputs = *as_rows(x, plan.width), *as_rows(gate, plan.width), as_floats(weight), rstd
    plan.forward(*inputs, y, float(eps), plan.rows, plan.width, *plan.options)
    return y, rstd


def backward(
    plan: Plan, grad_y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    width, grad_x, grad_gate = plan.width, x.new_empty(x.shape), x.new_empty(x.shape)
    inputs = *as_rows(x, width), *as_rows(gate, width), as_floats(weight), rstd.contiguous(), *as_rows(grad_y, width)
    parts = rstd.new_empty(plan.parts, width)
    plan.backward(*inputs, grad_x, grad_gate, parts, plan.parts, plan.rows, width, *plan.options)
    return grad_x, grad_gate, parts.sum(0).to(weight.dtype)
