"""embedding. Backward sorts the ids, and sums each row's gradients as a node sums its edges."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal
from opdock_ascend.composites.offsets import counts
from opdock_ascend.composites.sort import stable_order
from opdock_ascend.kernels.gather_scatter import TAKE
from opdock_ascend.kernels.graph.edge_orders import EdgeOrder
from opdock_ascend.kernels.graph.steps import Steps
from opdock_ascend.kernels.graph.terms import LEFT, Operand, Term
from opdock_ascend.kernels.launch import Launch
from opdock_ascend.kernels.layouts import as_ids, as_table, unused

_SMALL_TABLE = 2**22  # elements, whose copy costs about as much as a launch


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: Steps
    rows: int
    width: int
    padding_idx: int | None


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    (access,) = call.accesses
    rows, width, count = access.rows, access.width, access.count
    if width < (least := min(TAKE.tiles(chip))) and rows > count and rows * width > _SMALL_TABLE:
        return Refusal(f"its narrowest gather is {least} wide, so each call would copy this large table")
    forward = TAKE.by_tiles(chip, count, width, call.accesses)
    return Plan(forward, Steps.plan(chip, count, 1, width), rows, width, call["padding_idx"])


def forward(plan: Plan, indices: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor]:
    out = weight.new_empty(*indices.shape, plan.width)
    inputs = *as_table(weight, plan.width, plan.forward.block), as_ids(indices, plan.rows), unused(weight)
    plan.forward(*inputs, out, indices.numel(), plan.width, plan.rows, 1, 0, 0)
    return (out,)


def backward(plan: Plan, grad_out: Tensor, indices: Tensor) -> tuple[Tensor]:
    ids = as_ids(indices, plan.rows).view(-1).clamp(-1, plan.rows)
    order = stable_order(ids + 1, (plan.rows + 1).bit_length())
    offsets = counts(ids + 1, plan.rows + 2)[:-1].cumsum(0, dtype=torch.int32)
    walk = EdgeOrder(ids.shape[0], {"v": ids.index_select(0, order), "e": order.int()}, "v", offsets)
    grad = plan.backward.sums(walk, Term(LEFT, Operand(grad_out.reshape(-1, 1, plan.width), "e")), grad_out.dtype)
    if plan.padding_idx is not None:
        grad[plan.padding_idx].zero_()
    return (grad.view(plan.rows, plan.width),)
