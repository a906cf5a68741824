"""grouped_mm, on npu_grouped_matmul. Bad offsets never reach that op, and make every result NaN."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal, TensorMeta
from opdock_ascend.composites.offsets import checked
from opdock_ascend.fused.groups import Groups, refusal


@dataclass(frozen=True)
class Plan:
    wanted: frozenset[str]  # the inputs to differentiate
    transposed: frozenset[str]  # the weights whose gradients have contiguous columns

    @classmethod
    def of(cls, call: Call, **gradients: TensorMeta | None) -> "Plan":
        return cls(
            call.needs_grad, frozenset(name for name, meta in gradients.items() if meta and meta.strides[1] == 1)
        )


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    experts, inner, width = call["weight"].shape
    return refusal(experts, call["x"].shape[0], inner, width) or Plan.of(call, weight=call.gradients[1])


def forward(plan: Plan, x: Tensor, weight: Tensor, bins: Tensor, bias: Tensor | None) -> tuple[Tensor]:
    ends, bad = checked(bins, x.shape[0])
    return (Groups.of(ends, x.shape[0]).products(x, weight, bias).masked_fill_(bad, torch.nan),)


def backward(
    plan: Plan, grad_out: Tensor, x: Tensor, weight: Tensor, bins: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    ends, bad = checked(bins, x.shape[0])
    groups = Groups.of(ends, x.shape[0])
    grad_out = grad_out.masked_fill(groups.spare, 0)
    grad_x = grad_weight = grad_bias = None
    if "x" in plan.wanted:
        grad_x = groups.products(grad_out, weight.mT)
    if "weight" in plan.wanted:
        rows = x.masked_fill(groups.spare, 0)
        grad_weight = groups.outer_products(rows, grad_out, transposed="weight" in plan.transposed)
    if bias is not None and "bias" in plan.wanted:
        grad_bias = groups.sums(grad_out).to(bias.dtype)
    return tuple(
        None if grad is None else grad.masked_fill_(bad, torch.nan) for grad in (grad_x, grad_weight, grad_bias)
    )
