"""The functions of `dgl.ops`, with its names and arguments.

A graph is a Graph or a DGLGraph, be it DGL's or opdock's.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from opdock.integrations.dgl.function import ALL, publish
from opdock.integrations.dgl.graphs import as_graph, chosen_ids, edge_subset
from opdock.integrations.dgl.matmuls import gather_mm, segment_mm
from opdock.ops import graph as graph_ops
from opdock.ops.graph import ids
from opdock.ops.graph.edge_chunks import Target
from opdock.ops.graph.edge_softmax import End
from opdock.ops.graph.messages import Binary, BinaryOrDot
from opdock.ops.graph.reductions import Reduce

__all__ = [
    "copy_e",
    "copy_u",
    "copy_v",
    "edge_softmax",
    "gather_mm",
    "gsddmm",
    "gspmm",
    "segment_mm",
    "segment_reduce",
    "segment_softmax",
]


def gspmm(g: Any, op: Binary, reduce_op: Reduce, lhs_data: Tensor | None, rhs_data: Tensor | None) -> Tensor:
    """`graph.spmm`."""
    return graph_ops.spmm(as_graph("gspmm", "g", g), op, reduce_op, lhs_data, rhs_data)


def gsddmm(
    g: Any,
    op: BinaryOrDot,
    lhs_data: Tensor | None,
    rhs_data: Tensor | None,
    lhs_target: Target = "u",
    rhs_target: Target = "v",
) -> Tensor:
    """`graph.sddmm`."""
    return graph_ops.sddmm(as_graph("gsddmm", "g", g), op, lhs_data, rhs_data, lhs_target, rhs_target)


def edge_softmax(graph: Any, logits: Tensor, eids: ids.Ids | str = ALL, norm_by: End = "dst") -> Tensor:
    """`graph.edge_softmax`. With `eids`, only those edges take part, and `logits` and the result are in their order."""
    g = as_graph("edge_softmax", "graph", graph)
    chosen = chosen_ids("edge_softmax", "eids", eids, g.num_edges, g.device)
    return graph_ops.edge_softmax(g if chosen is None else edge_subset(g, chosen), logits, norm_by=norm_by)


def segment_reduce(seglen: Tensor, value: Tensor, reducer: Reduce = "sum") -> Tensor:
    """`graph.segment_reduce`."""
    return graph_ops.segment_reduce(seglen, value, reducer)


def segment_softmax(seglen: Tensor, value: Tensor) -> Tensor:
    """`graph.segment_softmax`."""
    return graph_ops.segment_softmax(seglen, value)


def copy_u(g: Any, x: Tensor) -> Tensor:
    """For each edge, its source's row."""
    return gsddmm(g, "copy_lhs", x, None)


def copy_v(g: Any, x: Tensor) -> Tensor:
    """For each edge, its destination's row."""
    return gsddmm(g, "copy_rhs", None, x)


def copy_e(g: Any, x: Tensor) -> Tensor:
    """`x` itself, as in DGL."""
    return x


_publish = functools.partial(publish, globals())


def _publish_reductions(reduce: Any) -> None:
    def combining(op: Any) -> Callable[..., Tensor]:
        return lambda g, x, y: gspmm(g, op, reduce, x, y)

    doc = f"For each node, the {reduce} over its incoming edges of"
    for op in ("add", "sub", "mul", "div"):
        _publish(f"u_{op}_e_{reduce}", f"{doc} {op}(x[source], y[edge]).", combining(op))
    _publish(f"copy_u_{reduce}", f"{doc} x[source].", lambda g, x: gspmm(g, "copy_lhs", reduce, x, None))
    _publish(f"copy_e_{reduce}", f"{doc} x[edge].", lambda g, x: gspmm(g, "copy_rhs", reduce, None, x))


def _publish_edgewise(op: Any, lhs: Any, rhs: Any) -> None:
    doc = f"For each edge e from u to v, {op}(x[{lhs}], y[{rhs}])."
    _publish(f"{lhs}_{op}_{rhs}", doc, lambda g, x, y: gsddmm(g, op, x, y, lhs, rhs))


for _reduce in ("sum", "mean", "max", "min"):
    _publish_reductions(_reduce)
for _op, _targets in itertools.product(("add", "sub", "mul", "div", "dot"), itertools.permutations("uve", 2)):
    _publish_edgewise(_op, *_targets)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Tensor]: ...
