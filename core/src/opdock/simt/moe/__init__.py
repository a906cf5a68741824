"""The mixture-of-experts kernels."""

from collections.abc import Callable
from typing import Any

from opdock.simt.moe import counting, permute, routing, sorting, spreading

# For each op without a matrix product: its plan, its forward and, if it has one, its backward.
KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any] | None]] = {
    "moe.route": (routing.plan, routing.route, None),
    "moe.sort": (sorting.plan, sorting.sort, None),
    "moe.histogram": (counting.plan_histogram, counting.histogram, None),
    "moe.inclusive_cumsum": (counting.plan_cumsum, counting.cumsum, None),
    "moe.exclusive_cumsum": (counting.plan_cumsum, counting.cumsum, None),
    "moe.replicate": (spreading.plan_replicate, spreading.replicate, spreading.replicate_backward),
    "moe.topology": (spreading.plan_topology, spreading.topology, None),
    "moe.gather": (permute.plan, permute.gather, permute.gather_backward),
    "moe.padded_gather": (permute.plan, permute.padded_gather, permute.padded_gather_backward),
    "moe.binned_gather": (permute.plan, permute.binned_gather, permute.binned_gather_backward),
    "moe.scatter": (permute.plan, permute.scatter, permute.scatter_backward),
    "moe.padded_scatter": (permute.plan, permute.padded_scatter, permute.padded_scatter_backward),
    "moe.binned_scatter": (permute.plan, permute.binned_scatter, permute.binned_scatter_backward),
}
