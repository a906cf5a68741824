"""swiglu and geglu."""

from typing import Any, NamedTuple

from torch import Tensor

from opdock.plugin import Call, Chip, Kernel
from opdock_cpu.library import allocate, rows, run


class Plan(NamedTuple):
    call: Call
    width: int
    sizes_and_options: tuple[int, ...]


def plan(call: Call, chip: Chip) -> Plan:
    gate = call["gate"]
    width = gate.shape[-1] if gate.shape else 1
    return Plan(call, width, (gate.numel // width, width, call.op == "llm.geglu"))


def forward(plan: Plan, gate: Tensor, up: Tensor) -> tuple[Tensor]:
    out = allocate(plan.call.outputs[0])
    run("glu", *rows(gate, plan.width), *rows(up, plan.width), out, *plan.sizes_and_options)
    return (out,)


def backward(plan: Plan, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Any, ...]:
    width, gradients = plan.width, tuple(map(allocate, plan.call.gradients))
    inputs = *rows(grad_out, width), *rows(gate, width), *rows(up, width)
    run("glu_backward", *inputs, *gradients, *plan.sizes_and_options)
    return gradients


KERNELS = dict.fromkeys(["llm.swiglu", "llm.geglu"], Kernel(plan, forward, backward))
