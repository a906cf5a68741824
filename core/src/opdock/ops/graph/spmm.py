"""spmm: each node reduces the messages of its incoming edges."""

import math
from typing import Any

from torch import Tensor

from opdock.ops.floats import widen
from opdock.ops.graph import reductions, samples
from opdock.ops.graph.csr import DST, SRC, check_grouping, require_grouping
from opdock.ops.graph.edge_chunks import EdgeChunks
from opdock.ops.graph.messages import LHS, RHS, Binary, Message, check_operands, result_features, unread_operands, used
from opdock.ops.graph.reductions import Reduce, Ties
from opdock.ops.graph.structure import Graph, grouped, grouped_for_gradient
from opdock.plugin import Call, RowAccess, TensorMeta
from opdock.runtime.define import define_op
from opdock.runtime.schema.wrappers import wrapper_of


def _check(call: Call) -> None:
    check_grouping(call, "by_dst", "dst_offsets", "edges", None, True)
    count, sources = call["by_dst"].shape[1], call["num_src"]
    check_operands(call, ("x", "u", sources), ("w", "e", count))
    check_grouping(call, "by_src", "src_offsets", count, sources, "x" in call.needs_grad)


def _check_indices(
    call: Call, x: Any, w: Any, by_dst: Tensor, dst_offsets: Tensor, by_src: Any, src_offsets: Any, *options: Any
) -> None:
    require_grouping(call, "by_dst", by_dst, dst_offsets, call["num_src"])
    require_grouping(call, "by_src", by_src, src_offsets, dst_offsets.shape[0] - 1)


def _out(call: Call) -> TensorMeta:
    return TensorMeta.contiguous((call["dst_offsets"].shape[0] - 1, *result_features(call, "x", "w")), call.dtype)


def _describe(call: Call) -> list[RowAccess]:
    count, (rows, *features) = call["by_dst"].shape[1], _out(call).shape
    operands = [call[name] for name in ("x", "w") if call[name] is not None]
    reads = [RowAccess("gather", meta.shape[0], math.prod(meta.shape[1:]), count, meta.dtype) for meta in operands]
    return [*reads, RowAccess("scatter", rows, math.prod(features), count, call.dtype, call["reduce"], "sorted")]


def _forward(call: Call, x: Any, w: Any, by_dst: Tensor, dst_offsets: Tensor, *rest: Any) -> tuple[Any, ...]:
    walk, message = EdgeChunks.grouped(by_dst, dst_offsets, "v"), Message.of(call["op"], x, "u", w, "e")
    return reductions.reduced(walk, message, call["reduce"], call["ties"], bool(call.needs_grad))


def _backward(
    call: Call,
    grad_out: Tensor,
    x: Any,
    w: Any,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Any,
    src_offsets: Any,
    winners: Tensor | None,
    extremes: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    inward, message = EdgeChunks.grouped(by_dst, dst_offsets, "v"), Message.of(call["op"], x, "u", w, "e")
    shares = reductions.shares(inward, grad_out, call["reduce"], call["ties"], winners)

    def gradient(walk: EdgeChunks, side: int, like: Tensor) -> Tensor:
        return message.gradient(walk, side, shares, like, reductions.winning(walk, message, winners, extremes))

    return (
        gradient(EdgeChunks.grouped(by_src, src_offsets, "u"), LHS, x) if "x" in call.needs_grad else None,
        gradient(inward, RHS, w) if "w" in call.needs_grad else None,
    )


@define_op(
    "graph.spmm",
    check=_check,
    check_indices=_check_indices,
    outputs={"out": _out},
    residuals=reductions.residuals(_out),
    describe=_describe,
    forward=_forward,
    backward=_backward,
    differentiable=["x", "w"],
    unread=lambda call: unread_operands(call, "x", "w"),
    samples=samples.spmm,
    workload=samples.spmm_workload,
)
def _spmm(
    x: Tensor | None,
    w: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    op: Binary,
    reduce: Reduce,
    ties: Ties = "first",
) -> Tensor:
    """spmm on a graph's tensors. `by_src` is there when `x` needs a gradient."""
    lhs, rhs = (None if data is None else widen(data) for data in (x, w))
    message = Message.of(op, lhs, "u", rhs, "e")
    out = reductions.differentiably(EdgeChunks.grouped(by_dst, dst_offsets, "v"), message, reduce, ties)
    return out.to(next(data.dtype for data in (x, w) if data is not None))


def _lower(
    g: Graph, op: Binary, reduce: Reduce, x: Tensor | None = None, w: Tensor | None = None, *, ties: Ties = "first"
) -> tuple[Any, ...]:
    x, w = used(op, x, w)
    return x, w, *grouped("graph.spmm", g, DST), *grouped_for_gradient(g, SRC, x), g.num_src, op, reduce, ties


@wrapper_of(_spmm, _lower)
def spmm(
    g: Graph, op: Binary, reduce: Reduce, x: Tensor | None = None, w: Tensor | None = None, *, ties: Ties = "first"
) -> Tensor:
    """For each destination node, `reduce` over its incoming edges of `op(x[source], w[edge])`; 0 if it has none.

    The dimensions after the first broadcast from the right. The result has the dtype of `x`, or for "copy_rhs" of `w`.
    The gradient of a maximum or minimum goes to the lowest edge id that reached it, or with "split" to all equally.
    """
    return _spmm(*_lower(g, op, reduce, x, w, ties=ties))
