"""swiglu and geglu. Contiguous tensors count as one long row, and the halves of a projection are read in place."""

from dataclasses import dataclass

from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_ascend.kernels.device.glu import glu_backward, glu_forward
from opdock_ascend.kernels.launch import MOST, Launch, Tiling
from opdock_ascend.kernels.layouts import as_rows

FORWARD = Tiling(glu_forward, (256, 4096), 48)
BACKWARD = Tiling(glu_backward, (256, 4096), 48)


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: Launch
    rows: int
    width: int
    gelu: int


def plan(call: Call, chip: Chip) -> Plan:
    gate, up = call["gate"], call["up"]
    is_flat = gate.strides == up.strides == gate.dense().strides and gate.numel <= MOST
    width = gate.numel if is_flat else gate.shape[-1]
    rows = gate.numel // width
    forward, backward = (tiling.by_tiles(chip, rows, width) for tiling in (FORWARD, BACKWARD))
    return Plan(forward, backward, rows, width, int(call.op == "llm.geglu"))


def forward(plan: Plan, gate: Tensor, up: Tensor) -> tuple[Tensor]:
    out = gate.new_empty(gate.shape)
    plan.forward(*as_rows(gate, plan.width), *as_rows(up, plan.width), out, plan.rows, plan.width, plan.gelu)
    return (out,)


def backward(plan: Plan, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    inputs = *as_rows(grad_out, plan.width), *as_rows(gate, plan.width), *as_rows(up, plan.width)
    plan.backward(*inputs, *grads, plan.rows, plan.width, plan.gelu)
    return grads
