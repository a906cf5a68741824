"""spmm, and segment_reduce as an spmm whose edges are already in order."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Profile
from opdock.simt.graph.formulas import LHS, RHS, Sizes, message
from opdock.simt.graph.offsets import Offsets
from opdock.simt.graph.scale_grad import ScaleGrad
from opdock.simt.graph.steps import AtEdges, AtNodes, NodeGradient


@dataclass(frozen=True)
class Plan:
    forward: AtNodes
    shares: ScaleGrad | None = None
    grad_x: NodeGradient | None = None
    grad_w: AtEdges | None = None
    offsets: Offsets | None = None


def _plan(
    call: Call, profile: Profile, op: str, x: TensorMeta | None, w: TensorMeta | None, sizes: Sizes
) -> Plan | Refusal:
    out, reduce = call.outputs[0], call["reduce"]
    described = message(op, x, w, "uev", out, sizes)
    if isinstance(described, Refusal):
        return described
    term, grad = described
    ties = call["ties"] if reduce in ("max", "min") else None
    kind = "sum" if ties is None else ties if call.needs_grad else "top"
    forward = AtNodes.plan(term, "v", sizes, out, profile, kind, reduce)
    if not call.needs_grad:
        return Plan(forward)
    shares = grad_x = grad_w = None
    if reduce == "mean" or ties == "split":
        shares, grad = ScaleGrad.plan(sizes.v, term.heads * term.columns, profile), grad._replace(itemsize=4)
    if x and term.a and "x" in call.needs_grad:
        grad_x = NodeGradient.plan(term.gradient(LHS, grad, ties), term.a, sizes, x, profile)
    if w and term.b and call.needs_grad - {"x"}:
        grad_w = AtEdges.plan(term.gradient(RHS, grad, ties), term.b, sizes, w, profile, by_destination=True)
    return Plan(forward, shares, grad_x, grad_w)


def _shares_and_marks(plan: Plan, grad_out: Tensor, offsets: Tensor, winners: Any, extremes: Any) -> tuple[Tensor, Any]:
    shares = plan.shares(grad_out, offsets, winners) if plan.shares else grad_out.contiguous()
    return shares, winners if extremes is None else extremes


def plan_spmm(call: Call, profile: Profile) -> Plan | Refusal:
    sizes = Sizes(call["num_src"], call.outputs[0].shape[0], call["by_dst"].shape[1])
    if not all(sizes):
        return Refusal("the graph has no nodes on one side")
    return _plan(call, profile, call["op"], call["x"], call["w"], sizes)


def spmm(
    plan: Plan,
    x: Tensor | None,
    w: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    op: str,
    reduce: str,
    ties: str,
) -> tuple[Tensor | None, ...]:
    return plan.forward(by_dst, dst_offsets, x, w)


def spmm_backward(
    plan: Plan,
    grad_out: Tensor,
    x: Tensor | None,
    w: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    winners: Tensor | None,
    extremes: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    operands = x, w, *_shares_and_marks(plan, grad_out, dst_offsets, winners, extremes)
    return (
        plan.grad_x(by_src, src_offsets, *operands) if plan.grad_x else None,
        plan.grad_w(by_dst, None, *operands) if plan.grad_w else None,
    )


def plan_segments(call: Call, profile: Profile) -> Plan | Refusal:
    sizes = Sizes(0, call["lengths"].shape[0], call["values"].shape[0])
    plan = _plan(call, profile, "copy_rhs", None, call["values"], sizes)
    return plan if isinstance(plan, Refusal) else replace(plan, offsets=Offsets.plan(sizes.v, sizes.e, profile))


def segment_reduce(plan: Plan, lengths: Tensor, values: Tensor, reduce: str, ties: str) -> tuple[Tensor | None, ...]:
    assert plan.offsets
    return plan.forward(None, plan.offsets(lengths), None, values)


def segment_reduce_backward(
    plan: Plan, grad_out: Tensor, lengths: Tensor, values: Tensor, winners: Tensor | None, extremes: Tensor | None
) -> tuple[Tensor]:
    assert plan.offsets and plan.grad_w
    offsets = plan.offsets(lengths)
    return (plan.grad_w(None, offsets, None, values, *_shares_and_marks(plan, grad_out, offsets, winners, extremes)),)
