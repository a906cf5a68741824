"""The graph kernels. Every op is made of two steps: a reduction at each node, and a value for each edge."""

from collections.abc import Callable
from typing import Any

from opdock.simt.graph import edge_softmax, sddmm, spmm

# For each op: its plan, its forward and its backward.
KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any] | None]] = {
    "graph.spmm": (spmm.plan_spmm, spmm.spmm, spmm.spmm_backward),
    "graph.segment_reduce": (spmm.plan_segments, spmm.segment_reduce, spmm.segment_reduce_backward),
    "graph.sddmm": (sddmm.plan, sddmm.sddmm, sddmm.sddmm_backward),
    "graph.edge_softmax": (edge_softmax.plan_edges, edge_softmax.edge_softmax, edge_softmax.edge_softmax_backward),
    "graph.segment_softmax": (
        edge_softmax.plan_segments,
        edge_softmax.segment_softmax,
        edge_softmax.segment_softmax_backward,
    ),
}
