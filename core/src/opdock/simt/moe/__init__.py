"""The mixture-of-experts kernels."""

from collections.abc import Callable
from typing import Any

from opdock.simt.moe import counting, routing, sorting, spreading

# For each op: its plan, its forward and, if it has one, its backward.
KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any] | None]] = {
    "moe.route": (routing.plan, routing.route, None),
    "moe.sort": (sorting.plan, sorting.sort, None),
    "moe.histogram": (counting.plan_histogram, counting.histogram, None),
    "moe.inclusive_cumsum": (counting.plan_cumsum, counting.cumsum, None),
    "moe.exclusive_cumsum": (counting.plan_cumsum, counting.cumsum, None),
    "moe.replicate": (spreading.plan_replicate, spreading.replicate, spreading.replicate_backward),
    "moe.topology": (spreading.plan_topology, spreading.topology, None),
}
