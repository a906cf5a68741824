"""embedding. Backward sorts the ids, and sums each row's gradients as a graph's node sums its edges."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.gather_rows import plan_lookup
from opdock.simt.common.launch import Launch, Profile, ceil_div
from opdock.simt.common.search import bins_before
from opdock.simt.graph.formulas import Sizes, message
from opdock.simt.graph.steps import AtNodes
from opdock.simt.moe.sort import SortPlan, plan_sort, sort

_BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["count", "rows", "steps"])
def group_by_row(
    IDS: tl.tensor, ORDER: tl.tensor, TABLE: tl.tensor, OFFSETS: tl.tensor,
    count: tl.tensor, rows: tl.tensor, steps: tl.tensor, MASK: tl.constexpr,
) -> None:  # fmt: skip
    """From ids that are sorted by their bits in MASK. Bad ones, -1 or `rows`, lie past the offsets, which gives NaN."""
    index = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    live = index < count
    position = tl.load(ORDER + index, live)
    tl.store(TABLE + index, tl.load(IDS + index, live), live)
    tl.store(TABLE + index + count, position, live)
    tl.store(TABLE + index + count + count, position, live)
    tl.store(OFFSETS + index, bins_before(IDS, 1, count, steps, index - 1, MASK), index <= rows)


@dataclass(frozen=True)
class _Backward:
    sort: SortPlan
    group: Launch
    sums: AtNodes


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: _Backward | None
    padding_idx: int | None


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    weight, count = call["weight"], call["indices"].numel
    (rows, width), backward = weight.shape, None
    if call.needs_grad:
        sizes, grads = Sizes(0, rows, count), TensorMeta.contiguous((count, width), call.dtype)
        described = message("copy_lhs", grads, None, "eev", weight, sizes)
        if isinstance(described, Refusal):
            return described
        ids = TensorMeta.contiguous((count,), torch.promote_types(call["indices"].dtype, torch.int32))
        bits, grid = int(rows.bit_length()), (ceil_div(max(count, rows + 1), _BLOCK.value), 1, 1)
        scalars, warps = (count, rows, count.bit_length()), profile.warps(_BLOCK.value, 2)
        backward = _Backward(
            plan_sort(ids, bits, profile),
            profile.launch(group_by_row, grid, scalars, {"MASK": 2**bits - 1}, warps),
            AtNodes.plan(described[0], "v", sizes, weight, profile),
        )
    return Plan(plan_lookup(count, rows, width, weight.strides, profile, checks=True), backward, call["padding_idx"])


def embedding(plan: Plan, indices: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor]:
    out = weight.new_empty(*indices.shape, weight.shape[1])
    plan.forward(indices.contiguous(), weight, out)
    return (out,)


def embedding_backward(plan: Plan, grad_out: Tensor, indices: Tensor) -> tuple[Tensor]:
    steps = plan.backward
    assert steps
    ids, rows = indices.flatten(), steps.sums.out.shape[0]
    ids, order = sort(steps.sort, (ids if ids.itemsize >= 4 else ids.int()).clamp(-1, rows), None)
    table = ids.new_empty(3, ids.shape[0], dtype=torch.int32)
    offsets = table.new_empty(rows + 1)
    steps.group(ids, order, table, offsets)
    grad = steps.sums(table, offsets, grad_out)[0]
    if plan.padding_idx is not None:
        grad[plan.padding_idx].zero_()
    return (grad,)
