"""The mixture-of-experts kernels."""

from collections.abc import Callable
from typing import Any

from opdock.simt.moe import gather_scatter, histogram_cumsum, replicate_topology, route, sort

# For each op without a matrix product: its plan, its forward and, if it has one, its backward.
KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any] | None]] = {
    "moe.route": (route.plan, route.route, None),
    "moe.sort": (sort.plan, sort.sort, None),
    "moe.histogram": (histogram_cumsum.plan_histogram, histogram_cumsum.histogram, None),
    "moe.inclusive_cumsum": (histogram_cumsum.plan_cumsum, histogram_cumsum.cumsum, None),
    "moe.exclusive_cumsum": (histogram_cumsum.plan_cumsum, histogram_cumsum.cumsum, None),
    "moe.replicate": (
        replicate_topology.plan_replicate,
        replicate_topology.replicate,
        replicate_topology.replicate_backward,
    ),
    "moe.topology": (replicate_topology.plan_topology, replicate_topology.topology, None),
    "moe.gather": (gather_scatter.plan, gather_scatter.gather, gather_scatter.gather_backward),
    "moe.padded_gather": (gather_scatter.plan, gather_scatter.padded_gather, gather_scatter.padded_gather_backward),
    "moe.binned_gather": (gather_scatter.plan, gather_scatter.binned_gather, gather_scatter.binned_gather_backward),
    "moe.scatter": (gather_scatter.plan, gather_scatter.scatter, gather_scatter.scatter_backward),
    "moe.padded_scatter": (gather_scatter.plan, gather_scatter.padded_scatter, gather_scatter.padded_scatter_backward),
    "moe.binned_scatter": (gather_scatter.plan, gather_scatter.binned_scatter, gather_scatter.binned_scatter_backward),
}
