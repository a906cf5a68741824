"""sddmm: each edge combines two rows, taken from its source, its destination or itself."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from opdock.ops.floats import widen
from opdock.ops.graph import samples
from opdock.ops.graph.csr import DST, SRC, check_grouping, check_ids, require_below, require_grouping
from opdock.ops.graph.edge_chunks import EdgeChunks, Operand, Target
from opdock.ops.graph.messages import (
    LHS,
    RHS,
    BinaryOrDot,
    Message,
    check_operands,
    result_features,
    unread_operands,
    used,
)
from opdock.ops.graph.structure import Graph, edge_list, grouped_for_gradient
from opdock.plugin import Call, RowAccess, TensorMeta
from opdock.runtime.define import define_op
from opdock.runtime.schema.wrappers import wrapper_of


def _check(call: Call) -> None:
    check_ids(call, "edges", 2, "edges")
    rows = {"u": call["num_src"], "v": call["num_dst"], "e": call["edges"].shape[1]}
    left, right = call["lhs_target"], call["rhs_target"]
    check_operands(call, ("lhs", left, rows[left]), ("rhs", right, rows[right]))
    trained = [call[f"{name}_target"] for name in call.needs_grad]
    check_grouping(call, "by_dst", "dst_offsets", rows["e"], rows["v"], "v" in trained)
    check_grouping(call, "by_src", "src_offsets", rows["e"], rows["u"], "u" in trained)


def _check_indices(
    call: Call, lhs: Any, rhs: Any, edges: Tensor, by_dst: Any, dst_offsets: Any, by_src: Any, src_offsets: Any, *_: Any
) -> None:
    require_below(call, "edges", edges[SRC], call["num_src"])
    require_below(call, "edges", edges[DST], call["num_dst"])
    require_grouping(call, "by_dst", by_dst, dst_offsets, call["num_src"])
    require_grouping(call, "by_src", by_src, src_offsets, call["num_dst"])


def _out(call: Call) -> TensorMeta:
    return TensorMeta.contiguous((call["edges"].shape[1], *result_features(call, "lhs", "rhs")), call.dtype)


def _describe(call: Call) -> list[RowAccess]:
    count = call["edges"].shape[1]
    tables = [call[name] for name in ("lhs", "rhs") if call[name] is not None and call[f"{name}_target"] != "e"]
    return [RowAccess("gather", meta.shape[0], math.prod(meta.shape[1:]), count, meta.dtype) for meta in tables]


def _values(walk: EdgeChunks, message: Message) -> Tensor:
    return walk.each(partial(message.values, walk), message.features, message.dtype)


def _message(call: Call, lhs: Tensor | None, rhs: Tensor | None) -> Message:
    return Message.of(call["op"], lhs, call["lhs_target"], rhs, call["rhs_target"])


def _backward(
    call: Call,
    grad_out: Tensor,
    lhs: Any,
    rhs: Any,
    edges: Tensor,
    by_dst: Any,
    dst_offsets: Any,
    by_src: Any,
    src_offsets: Any,
) -> tuple[Tensor | None, Tensor | None]:
    message, groupings = _message(call, lhs, rhs), {"u": (by_src, src_offsets), "v": (by_dst, dst_offsets)}

    def gradient(name: str, side: int, like: Tensor) -> Tensor | None:
        if name not in call.needs_grad:
            return None
        at = call[f"{name}_target"]
        walk = EdgeChunks.by_id(edges) if at == "e" else EdgeChunks.grouped(*groupings[at], at)
        return message.gradient(walk, side, Operand(grad_out, "e"), like)

    return gradient("lhs", LHS, lhs), gradient("rhs", RHS, rhs)


@define_op(
    "graph.sddmm",
    check=_check,
    check_indices=_check_indices,
    outputs={"out": _out},
    describe=_describe,
    forward=lambda call, lhs, rhs, edges, *rest: (_values(EdgeChunks.by_id(edges), _message(call, lhs, rhs)),),
    backward=_backward,
    differentiable=["lhs", "rhs"],
    unread=lambda call: unread_operands(call, "lhs", "rhs"),
    samples=samples.sddmm,
    workload=samples.sddmm_workload,
)
def _sddmm(
    lhs: Tensor | None,
    rhs: Tensor | None,
    edges: Tensor,
    by_dst: Tensor | None,
    dst_offsets: Tensor | None,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    num_dst: int,
    op: BinaryOrDot,
    lhs_target: Target = "u",
    rhs_target: Target = "v",
) -> Tensor:
    """sddmm on a graph's tensors. A grouping is there when an operand on its nodes needs a gradient."""
    left, right = (None if data is None else widen(data) for data in (lhs, rhs))
    out = _values(EdgeChunks.by_id(edges).at_once(), Message.of(op, left, lhs_target, right, rhs_target))
    return out.to(next(data.dtype for data in (lhs, rhs) if data is not None))


def _lower(
    g: Graph,
    op: BinaryOrDot,
    lhs: Tensor | None = None,
    rhs: Tensor | None = None,
    lhs_target: Target = "u",
    rhs_target: Target = "v",
) -> tuple[Any, ...]:
    edges, (lhs, rhs) = edge_list("graph.sddmm", g), used(op, lhs, rhs)
    by_dst = grouped_for_gradient(g, DST, lhs if lhs_target == "v" else None, rhs if rhs_target == "v" else None)
    by_src = grouped_for_gradient(g, SRC, lhs if lhs_target == "u" else None, rhs if rhs_target == "u" else None)
    return lhs, rhs, edges, *by_dst, *by_src, g.num_src, g.num_dst, op, lhs_target, rhs_target


@wrapper_of(_sddmm, _lower)
def sddmm(
    g: Graph,
    op: BinaryOrDot,
    lhs: Tensor | None = None,
    rhs: Tensor | None = None,
    lhs_target: Target = "u",
    rhs_target: Target = "v",
) -> Tensor:
    """For each edge, `op` of a row of `lhs` and one of `rhs`: its source's "u", its destination's "v" or its own "e".

    The dimensions after the first broadcast from the right. "dot" sums the last one, and keeps it with size 1. The
    result has the dtype of `lhs`, or for "copy_rhs" of `rhs`.
    """
    return _sddmm(*_lower(g, op, lhs, rhs, lhs_target, rhs_target))
