"""spmm, and segment_reduce, whose rows are messages on edges that are already sorted."""

from typing import Any, NamedTuple

from torch import Tensor

from opdock.plugin import Call, Chip, Kernel, Refusal
from opdock_cpu.graph import terms
from opdock_cpu.graph.terms import EDGE, LHS, OTHER, OWNER, POSITION, RHS, Formula, Layout, Operand, Strides, Walk
from opdock_cpu.library import allocate, run

_ONE_FOR_EACH_ROW: Strides = (1, 0, 0)


class Plan(NamedTuple):
    call: Call
    op: str
    layout: Layout


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    is_spmm = call.op == "graph.spmm"
    layout = terms.layout(call["x"], call["w"]) if is_spmm else terms.layout(None, call["values"])
    return layout if isinstance(layout, Refusal) else Plan(call, call["op"] if is_spmm else "copy_rhs", layout)


def _operands(plan: Plan, x: Tensor | None, x_at: int, w: Tensor | None, w_at: int) -> tuple[Any, Any]:
    lhs = None if x is None else Operand(x, plan.layout.lhs, x_at)
    return lhs, None if w is None else Operand(w, plan.layout.rhs, w_at)


def _reduce(plan: Plan, walk: Walk, x: Tensor | None, w: Tensor | None) -> tuple[Any, ...]:
    call, op, layout = plan
    formula, reduce = terms.message(op, *_operands(plan, x, OTHER, w, walk.edge_at)), call["reduce"]
    out, winners, extremes = map(allocate, call.outputs + call.residuals)
    if reduce in ("sum", "mean"):
        terms.node_sums(formula, walk, layout.features, out, layout.out, is_mean=reduce == "mean")
    else:
        run("node_extremes", *formula, *walk, *layout.features, out, winners, extremes, reduce == "min")
    return out, winners, extremes


class _Upstream:
    """The gradient that each winning message gets."""

    def __init__(
        self, plan: Plan, grad_out: Tensor, offsets: Any, winners: Tensor | None, extremes: Tensor | None
    ) -> None:
        self._plan, self._winners, self._extremes, self._scales = plan, winners, extremes, None
        if plan.call["reduce"] == "mean":
            degrees = offsets.diff().clamp_(min=1)
            if plan.op.startswith("copy"):  # the kernel then scales each row as it reads it
                self._scales = degrees.float().reciprocal_()
            else:
                grad_out = grad_out.float() / degrees.view(-1, *[1] * (grad_out.ndim - 1))
        elif winners is not None and extremes is not None:
            grad_out = grad_out.float() / winners.clamp(min=1)
        self._grad = grad_out.contiguous()

    def formula(self, side: int, lhs: Operand | None, rhs: Operand | None, at: int) -> Formula:
        """`at` is where the walk has the destinations."""
        strides = self._plan.layout.out
        grad = Operand(self._grad, strides, at)
        if self._scales is not None:
            return terms.message("mul", grad, Operand(self._scales, _ONE_FOR_EACH_ROW, at))
        best = (None if tensor is None else Operand(tensor, strides, at) for tensor in (self._winners, self._extremes))
        return terms.gradient(self._plan.op, side, lhs, rhs, grad, *best)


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
) -> tuple[Any, ...]:
    return _reduce(plan, Walk.grouped(by_dst, dst_offsets), x, w)


def spmm_backward(
    plan: Plan,
    grad_out: Tensor,
    x: Tensor | None,
    w: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Any,
    src_offsets: Any,
    winners: Tensor | None,
    extremes: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    layout, upstream = plan.layout, _Upstream(plan, grad_out, dst_offsets, winners, extremes)
    grad_x, grad_w = map(allocate, plan.call.gradients)
    if grad_x is not None:
        formula = upstream.formula(LHS, *_operands(plan, x, OWNER, w, EDGE), OTHER)
        terms.node_sums(formula, Walk.grouped(by_src, src_offsets), layout.features, grad_x, layout.lhs)
    if grad_w is not None:
        formula = upstream.formula(RHS, *_operands(plan, x, OTHER, w, EDGE), OWNER)
        terms.edge_terms(formula, Walk.grouped(by_dst, dst_offsets), layout.features, grad_w, layout.rhs)
    return grad_x, grad_w


def segment_reduce(plan: Plan, lengths: Tensor, values: Tensor, reduce: str, ties: str) -> tuple[Any, ...]:
    return _reduce(plan, Walk.segments(lengths, values.shape[0], with_owners=False), None, values)


def segment_reduce_backward(
    plan: Plan, grad_out: Tensor, lengths: Tensor, values: Tensor, winners: Tensor | None, extremes: Tensor | None
) -> tuple[Tensor]:
    layout, walk = plan.layout, Walk.segments(lengths, values.shape[0], with_owners=True)
    upstream = _Upstream(plan, grad_out, walk.offsets, winners, extremes)
    formula = upstream.formula(RHS, None, Operand(values, layout.rhs, POSITION), OWNER)
    return (terms.edge_terms(formula, walk, layout.features, allocate(plan.call.gradients[0]), layout.rhs),)


KERNELS = {
    "graph.spmm": Kernel(plan, spmm, spmm_backward, checks_indices=True),
    "graph.segment_reduce": Kernel(plan, segment_reduce, segment_reduce_backward, checks_indices=True),
}
