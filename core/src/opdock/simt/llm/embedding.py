"""embedding. Backward sorts the ids, and sums each row's gradients as a graph's node sums its edges."""

from dataclasses import dataclass

from torch import Tensor

from opdock.ops.llm.embedding import positions_by_row
from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.gather_rows import plan_lookup
from opdock.simt.common.launch import Launch, Profile
from opdock.simt.graph.formulas import Sizes, message
from opdock.simt.graph.steps import AtNodes


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: AtNodes | None
    padding_idx: int | None


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    weight, count = call["weight"], call["indices"].numel
    (rows, width), sums = weight.shape, None
    if call.needs_grad:
        sizes, grads = Sizes(0, rows, count), TensorMeta.contiguous((count, width), call.dtype)
        described = message("copy_lhs", grads, None, "eev", weight, sizes)
        if isinstance(described, Refusal):
            return described
        sums = AtNodes.plan(described[0], "v", sizes, weight, profile)
    return Plan(plan_lookup(count, rows, width, weight.strides, profile, checks=True), sums, call["padding_idx"])


def embedding(plan: Plan, indices: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor]:
    out = weight.new_empty(*indices.shape, weight.shape[1])
    plan.forward(indices.contiguous(), weight, out)
    return (out,)


def embedding_backward(plan: Plan, grad_out: Tensor, indices: Tensor) -> tuple[Tensor]:
    assert plan.backward
    grad = plan.backward(*positions_by_row(indices, plan.backward.out.shape[0]), grad_out)[0]
    if plan.padding_idx is not None:
        grad[plan.padding_idx].zero_()
    return (grad,)
