"""segment_reduce, a sorted scatter; and spmm, a gather and a sorted scatter in one kernel."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, RowAccess
from opdock_tpu import bridge, steps
from opdock_tpu.plans import SegmentPlan, SpmmPlan

_EXACT_IN_FP32 = 2**24


def plan_segment_reduce(call: Call, chip: Chip) -> SegmentPlan:
    (access,) = call.accesses
    _require_flat(call, access)
    forward, splits, winners = steps.segments(access, chip), call["ties"] == "split", None
    if call.needs_grad and forward.combine != "sum":
        access = replace(access, dtype=torch.float32)
        steps.require_small(access, f"the gradient of a {forward.combine} is found in fp32")
        if access.count > _EXACT_IN_FP32:
            raise steps.NoPlan(f"the gradient of a {forward.combine} numbers its {access.count} rows in fp32")
        winners = steps.segments(replace(access, combine="sum" if splits else "min"), chip)
    backward = steps.gather(steps.transposed(access), chip) if call.needs_grad else None
    return SegmentPlan(chip["device_kind"], forward, backward, winners, access.combine == "mean", splits, access.count)


def segment_reduce(plan: SegmentPlan, lengths: Tensor, values: Tensor, reduce: str, ties: str) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import spmm as programs

    wanted = True, bool(plan.winners), bool(plan.winners) and plan.splits
    return bridge.run(programs.segment_reduce, plan, bridge.as_ids(lengths), values, wanted=wanted)


def segment_reduce_backward(
    plan: SegmentPlan,
    grad_out: Tensor,
    lengths: Tensor,
    values: Tensor,
    winners: Tensor | None,
    extremes: Tensor | None,
) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import spmm as programs

    tensors = grad_out, bridge.as_ids(lengths), None if extremes is None else values, winners, extremes
    return bridge.run(programs.segment_reduce_backward, plan, *tensors)


def plan_spmm(call: Call, chip: Chip) -> SpmmPlan:
    source, *_, target = call.accesses  # the first gather brings the rows, and a second their weights
    if target.combine not in ("sum", "mean"):
        raise steps.NoPlan(f"it takes a sum or a mean, not a {target.combine}")
    if call["op"] not in ("copy_lhs", "copy_rhs", "mul"):
        raise steps.NoPlan(f"it copies or multiplies, and takes no {call['op']!r}")
    if call["op"] == "mul":
        _require_heads(call["x"].shape[1:], call["w"].shape[1:], call.outputs[0].shape[1:])
    _require_flat(call, source)
    _require_flat(call, target)
    forward, back = steps.segments(target, chip, source), steps.transposed(target)
    outward = replace(steps.transposed(source), order="sorted")  # the op holds its edges sorted by source too
    grad_x = steps.segments(outward, chip, back) if "x" in call.needs_grad else None
    grad_w: steps.Dots | steps.Gather | None = None
    if "w" in call.needs_grad:
        grad_w = steps.dots(source, back, chip) if call["op"] == "mul" else steps.gather(back, chip)
    return SpmmPlan(chip["device_kind"], forward, grad_x, grad_w, target.combine == "mean")


def spmm(
    plan: SpmmPlan, x: Tensor | None, w: Tensor | None, by_dst: Tensor, dst_offsets: Tensor, by_src: Tensor | None,
    src_offsets: Tensor | None, num_src: int, op: str, reduce: str, ties: str,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    from opdock_tpu.pallas import spmm as programs

    return *bridge.run(programs.spmm, plan, x, w, by_dst, dst_offsets), None, None


def spmm_backward(
    plan: SpmmPlan, grad_out: Tensor, x: Tensor | None, w: Tensor | None, by_dst: Tensor, dst_offsets: Tensor,
    by_src: Tensor | None, src_offsets: Tensor | None, winners: None, extremes: None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    from opdock_tpu.pallas import spmm as programs

    grad_x = grad_w = None  # an operand that a gradient does not read has no values here, so it is not passed on
    if plan.grad_x:
        (grad_x,) = bridge.run(programs.spmm_grad_x, plan, grad_out, w, by_src, src_offsets, dst_offsets)
    if plan.grad_w:
        assert w is not None
        like_w = None if x is None else w.new_empty(1, *w.shape[1:])
        (grad_w,) = bridge.run(programs.spmm_grad_w, plan, grad_out, x, like_w, by_dst, dst_offsets)
    return grad_x, grad_w


def _require_flat(call: Call, table: RowAccess) -> None:
    if call.outputs[0].ndim > 2:  # a TPU tiles the last two dimensions, so joining them moves every element
        steps.require_small(table, "the features have several dimensions")


def _require_heads(x: tuple[int, ...], w: tuple[int, ...], out: tuple[int, ...]) -> None:
    """Each weight must serve a run of consecutive features."""
    w = (1,) * (len(x) - len(w)) + w
    leading = next((end for end in range(len(w), 0, -1) if w[end - 1] != 1), 0)
    if out != x or w[:leading] != x[:leading] or math.prod(w) > steps.MOST_HEADS:
        raise steps.NoPlan(f"it takes one weight for each edge, or for each of up to {steps.MOST_HEADS} heads")
