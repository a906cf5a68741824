"""edge_softmax, and the steps that segment_softmax shares with it."""

import math
from typing import Any, Literal

from torch import Tensor

from opdock.ops.floats import widen
from opdock.ops.graph import samples
from opdock.ops.graph.csr import DST, SRC, check_grouping, check_ids, require_below, require_grouping
from opdock.ops.graph.edge_chunks import EdgeChunks, Operand
from opdock.ops.graph.messages import check_rows
from opdock.ops.graph.structure import Graph, edge_list, grouped
from opdock.plugin import Call, RowAccess, like
from opdock.runtime.define import define_op
from opdock.runtime.schema.wrappers import wrapper_of

End = Literal["dst", "src"]


def softmax(walk: EdgeChunks, logits: Tensor) -> Tensor:
    features, constant = logits.shape[1:], Operand(logits.detach(), "e")
    tops = Operand(walk.fold(lambda part: walk.read(constant, part), features, "max"), "v")

    def power(part: slice) -> Tensor:
        return (walk.read(Operand(logits, "e"), part) - walk.read(tops, part)).exp()

    totals = Operand(walk.fold(power, features, "sum"), "v")
    return walk.each(lambda part: power(part) / walk.read(totals, part), features, logits.dtype)


def softmax_gradient(walk: EdgeChunks, grad_out: Tensor, out: Tensor) -> Tensor:
    """The mean of the gradient is divided by the sum of `out`, which is 1 only before it is rounded."""
    features, grad, weights = out.shape[1:], Operand(grad_out, "e"), Operand(out, "e")
    weighted = walk.fold(lambda part: walk.read(grad, part) * walk.read(weights, part), features, "sum")
    totals = walk.fold(lambda part: walk.read(weights, part), features, "sum")
    means = Operand(weighted / totals.masked_fill(totals == 0, 1), "v")

    def term(part: slice) -> Tensor:
        return walk.read(weights, part) * (walk.read(grad, part) - walk.read(means, part))

    return walk.each(term, features, out.dtype)


def _check(call: Call) -> None:
    check_ids(call, "edges", 2, "edges")
    check_rows(call, "logits", "e", call["edges"].shape[1])
    check_grouping(call, "grouped", "offsets", call["edges"].shape[1], None, True)


def _check_indices(call: Call, logits: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor, norm_by: End) -> None:
    require_below(call, "edges", edges[DST if norm_by == "dst" else SRC], offsets.shape[0] - 1)
    require_grouping(call, "grouped", grouped, offsets, None)


def _describe(call: Call) -> list[RowAccess]:
    (count, *features), nodes = call["logits"].shape, call["offsets"].shape[0] - 1
    return [
        RowAccess("gather", count, math.prod(features), count, call.dtype, order="unique"),
        RowAccess("scatter", nodes, math.prod(features), count, call.dtype, "sum", "sorted"),
    ]


def _forward(
    call: Call, logits: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor, norm_by: End
) -> tuple[Tensor]:
    return (softmax(EdgeChunks.grouped(grouped, offsets, "v"), logits),)


def _backward(
    call: Call, grad_out: Tensor, out: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor
) -> tuple[Tensor]:
    return (softmax_gradient(EdgeChunks.grouped(grouped, offsets, "v"), grad_out, out),)


@define_op(
    "graph.edge_softmax",
    check=_check,
    check_indices=_check_indices,
    outputs={"out": like("logits")},
    describe=_describe,
    forward=_forward,
    backward=_backward,
    differentiable=["logits"],
    saves=["out", "edges", "grouped", "offsets"],
    differentiable_backward=True,
    samples=samples.edge_softmax,
    workload=samples.edge_softmax_workload,
)
def _edge_softmax(logits: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor, norm_by: End = "dst") -> Tensor:
    """edge_softmax on a graph's tensors. The grouping is by the end that `norm_by` names."""
    return softmax(EdgeChunks.grouped(grouped, offsets, "v").at_once(), widen(logits)).to(logits.dtype)


def _lower(g: Graph, logits: Tensor, *, norm_by: End = "dst") -> tuple[Any, ...]:
    name = "graph.edge_softmax"
    return logits, edge_list(name, g), *grouped(name, g, SRC if norm_by == "src" else DST), norm_by


@wrapper_of(_edge_softmax, _lower)
def edge_softmax(g: Graph, logits: Tensor, *, norm_by: End = "dst") -> Tensor:
    """A softmax of [edges, ...] over the edges that share a destination, or a source, for each feature.

    There is no epsilon: a logit of -inf gives 0, and a node whose logits are all -inf gives NaN.
    """
    return _edge_softmax(*_lower(g, logits, norm_by=norm_by))
