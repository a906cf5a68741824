"""swiglu, on blocks of elements."""

from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_tpu import bridge, steps
from opdock_tpu.plans import GluPlan
from opdock_tpu.steps import HALF_ROWS

_WIDEST = 8192
_ELEMENTS = HALF_ROWS * _WIDEST  # in a block. The compiler unrolls a block's arithmetic
_ELEMENT_BYTES = 4 * (2 * 5 + 6)  # of VMEM: two of each of backward's five blocks, and its intermediate values


def plan(call: Call, chip: Chip) -> GluPlan:
    gate = call["gate"]
    width = gate.shape[-1] if gate.ndim else 1
    columns = min(steps.round_up(width, steps.LANES), _WIDEST)
    rows = min(_ELEMENTS // columns // HALF_ROWS * HALF_ROWS, steps.round_up(gate.numel // width, HALF_ROWS))
    steps.require_vmem(rows * columns * _ELEMENT_BYTES, chip)
    return GluPlan(chip["device_kind"], (rows, columns))


def forward(plan: GluPlan, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import glu

    return bridge.run(glu.forward, plan, gate, up)


def backward(plan: GluPlan, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import glu

    return bridge.run(glu.backward, plan, grad_out, gate, up, wanted=(True, True))
