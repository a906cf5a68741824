"""The graph kernels. Every op is made of two steps: a reduction at each node, and a value for each edge."""

from collections.abc import Callable
from typing import Any

from opdock.simt.graph import aggregate, edgewise, softmax

# For each op: its plan, its forward and its backward.
KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any] | None]] = {
    "graph.spmm": (aggregate.plan_spmm, aggregate.spmm, aggregate.spmm_backward),
    "graph.segment_reduce": (aggregate.plan_segments, aggregate.segment_reduce, aggregate.segment_reduce_backward),
    "graph.sddmm": (edgewise.plan, edgewise.sddmm, edgewise.sddmm_backward),
    "graph.edge_softmax": (softmax.plan_edges, softmax.edge_softmax, softmax.edge_softmax_backward),
    "graph.segment_softmax": (softmax.plan_segments, softmax.segment_softmax, softmax.segment_softmax_backward),
}
