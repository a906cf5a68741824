"""spmm, and segment_reduce as an spmm whose edges are in order already."""

from dataclasses import dataclass

from torch import Tensor

from opdock.plugin import Call, Chip, Refusal, TensorMeta
from opdock_ascend.kernels.graph.edge_orders import EdgeOrder
from opdock_ascend.kernels.graph.steps import Steps
from opdock_ascend.kernels.graph.terms import Features, Operand, Term, features_of, operand

_Results = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Plan:
    steps: Steps
    features: list[Features]  # of x and w
    out: TensorMeta
    op: str
    reduce: str
    ties: str
    wanted: tuple[bool, bool]  # the gradients of x and w


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    op, x, w = (call["op"], call["x"], call["w"]) if "op" in call.args else ("copy_rhs", None, call["values"])
    features = features_of(op, x, w)
    if isinstance(features, Refusal):
        return features
    heads, columns = map(max, *features)
    steps = Steps.plan(chip, call.accesses[-1].count, heads, columns, call.accesses)
    wanted = "x" in call.needs_grad, bool(call.needs_grad - {"x"})
    return Plan(steps, features, call.outputs[0], op, call["reduce"], call["ties"], wanted)


def _operands(plan: Plan, x: Tensor | None, w: Tensor | None) -> tuple[Operand | None, Operand | None]:
    return operand(x, plan.features[0], "u"), operand(w, plan.features[1], "e")


def _forward(plan: Plan, walk: EdgeOrder, x: Tensor | None, w: Tensor | None) -> _Results:
    term, results = Term.of(plan.op, *_operands(plan, x, w)), _Results()
    if plan.reduce in ("sum", "mean"):
        results = plan.steps.sums(walk, term, plan.out.dtype, mean=plan.reduce == "mean"), None, None
    else:
        results = plan.steps.extremes(walk, term, plan.out.dtype, plan.reduce, plan.ties if any(plan.wanted) else None)
    return tuple(None if result is None else result.view(plan.out.shape) for result in results)


def _backward(
    plan: Plan,
    walks: tuple[EdgeOrder | None, EdgeOrder],
    grad: Tensor,
    inputs: tuple[Tensor | None, Tensor | None],
    winners: Tensor | None,
    extremes: Tensor | None,
) -> _Results:
    """`walks` is by source, if x needs a gradient, and by destination."""
    shape, offsets = (-1, plan.steps.heads, plan.steps.columns), walks[1].offsets
    grad = grad.reshape(shape)
    if plan.reduce == "mean" and offsets is not None:
        grad = grad.float() / (offsets[1:] - offsets[:-1]).clamp(min=1).view(-1, 1, 1)
    elif winners is not None and extremes is not None:
        grad = grad.float() / winners.reshape(shape).clamp(min=1)
    operands, marks = _operands(plan, *inputs), winners if extremes is None else extremes
    message = Term.of(plan.op, *operands)

    def gradient(side: int) -> Tensor | None:
        walk, own, like = walks[side], operands[side], inputs[side]
        if not plan.wanted[side] or walk is None or own is None or like is None:
            return None
        return plan.steps.gradient(walk, message.gradient(side, Operand(grad, "v"), marks), own).view(like.shape)

    return gradient(0), gradient(1)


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
) -> _Results:
    return _forward(plan, EdgeOrder.grouped(by_dst, dst_offsets, "v"), x, w)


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
) -> _Results:
    walks = (
        EdgeOrder.grouped(by_src, src_offsets, "u") if plan.wanted[0] else None,
        EdgeOrder.grouped(by_dst, dst_offsets, "v"),
    )
    return _backward(plan, walks, grad_out, (x, w), winners, extremes)


def segment_reduce(plan: Plan, lengths: Tensor, values: Tensor, reduce: str, ties: str) -> _Results:
    return _forward(plan, EdgeOrder.segments(lengths, values.shape[0]), None, values)


def segment_reduce_backward(
    plan: Plan, grad_out: Tensor, lengths: Tensor, values: Tensor, winners: Tensor | None, extremes: Tensor | None
) -> _Results:
    walks = None, EdgeOrder.segments(lengths, values.shape[0])
    return _backward(plan, walks, grad_out, (None, values), winners, extremes)[1:]
