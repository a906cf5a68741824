"""rms_norm, fused_add_rms_norm and gated_rms_norm."""

from typing import Any, NamedTuple

from torch import Tensor

from opdock.plugin import Call, Chip, Kernel
from opdock_cpu.library import allocate, dense, rows, run


class Plan(NamedTuple):
    call: Call
    width: int
    sizes_and_options: tuple[Any, ...]  # the rows, then a `Norm`


def plan(call: Call, chip: Chip) -> Plan:
    width, options = call["x"].shape[-1], call.args
    norm = call["eps"], options.get("offset", 0.0), call["casting"] == "llama", options.get("activation") == "silu"
    return Plan(call, width, (call["x"].numel // width, width, *norm))


def _forward(plan: Plan, x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor | None) -> Any:
    call, width = plan.call, plan.width
    y, rstd = allocate(call.outputs[0]), allocate(call.residuals[0])
    total = None if residual is None else allocate(call.outputs[1])
    inputs = *rows(x, width), *rows(residual, width), *rows(gate, width), dense(weight)
    run("rms_norm", *inputs, y, total, rstd, *plan.sizes_and_options)
    return (y, rstd) if total is None else (y, total, rstd)


def _backward(
    plan: Plan,
    grad_y: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    rstd: Tensor,
) -> tuple[Any, ...]:
    width, gradients = plan.width, tuple(map(allocate, plan.call.gradients))
    inputs = *rows(grad_y, width), *rows(grad_total, width), *rows(x, width), *rows(gate, width)
    results = gradients[0], None if gate is None else gradients[1], gradients[-1]
    run("rms_norm_backward", *inputs, dense(weight), dense(rstd), *results, *plan.sizes_and_options)
    return gradients


KERNELS = {
    "llm.rms_norm": Kernel(
        plan,
        lambda plan, x, weight, eps, offset, casting: _forward(plan, x, None, None, weight),
        lambda plan, grad_y, x, weight, rstd: _backward(plan, grad_y, None, x, None, weight, rstd),
    ),
    "llm.fused_add_rms_norm": Kernel(
        plan,
        lambda plan, x, residual, weight, eps, offset, casting: _forward(plan, x, residual, None, weight),
        lambda plan, grad_y, grad_total, total, weight, rstd: _backward(
            plan, grad_y, grad_total, total, None, weight, rstd
        ),
    ),
    "llm.gated_rms_norm": Kernel(
        plan,
        lambda plan, x, gate, weight, eps, activation, casting: _forward(plan, x, None, gate, weight),
        lambda plan, grad_y, x, gate, weight, rstd: _backward(plan, grad_y, None, x, gate, weight, rstd),
    ),
}
