"""rms_norm, on blocks of whole rows."""

from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_tpu import bridge, steps
from opdock_tpu.plans import RmsNormPlan
from opdock_tpu.steps import HALF_ROWS

_MOST_ROWS = 256
_ELEMENTS = 2**17  # in a block, unless its rows are wider. The compiler unrolls a block's arithmetic
_SPILLS = 4  # blocks in fp32, left to the compiler for intermediate values
_VECTORS = 6 * 8 * 4  # bytes for each column: the weight, its gradient and their sums each fill 8 rows of a register


def plan(call: Call, chip: Chip) -> RmsNormPlan:
    x = call["x"]
    width, blocks = steps.round_up(x.shape[-1], steps.LANES), 3 if call.needs_grad else 2
    row_bytes = width * (2 * blocks * x.dtype.itemsize + 4 * _SPILLS) + 2 * 4 * steps.LANES  # the last is rstd's
    steps.require_vmem(HALF_ROWS * row_bytes + width * _VECTORS, chip)
    fit = (chip["vmem_bytes"] - width * _VECTORS) // row_bytes
    rows = min(fit, _ELEMENTS // width, _MOST_ROWS, steps.round_up(x.numel // x.shape[-1], HALF_ROWS))
    rows = max(rows - rows % HALF_ROWS, HALF_ROWS)
    return RmsNormPlan(
        chip["device_kind"], rows, call["eps"], call["offset"], call["casting"] == "llama", call.needs_grad
    )


def forward(
    plan: RmsNormPlan, x: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
) -> tuple[Tensor | None, ...]:
    from opdock_tpu.pallas import rms_norm

    return bridge.run(rms_norm.forward, plan, x, weight, wanted=(True, bool(plan.needs_grad)))


def backward(
    plan: RmsNormPlan, grad_y: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor
) -> tuple[Tensor | None, ...]:
    from opdock_tpu.pallas import rms_norm

    wanted = "x" in plan.needs_grad, "weight" in plan.needs_grad
    return bridge.run(rms_norm.backward, plan, grad_y, x, weight, rstd, wanted=wanted)
