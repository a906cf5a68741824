"""Mixture-of-experts ops."""

from opdock.ops.moe.experts import experts
from opdock.ops.moe.gather_scatter import binned_gather, binned_scatter, gather, padded_gather, padded_scatter, scatter
from opdock.ops.moe.grouped_mm import grouped_mm
from opdock.ops.moe.histogram_cumsum import exclusive_cumsum, histogram, inclusive_cumsum, round_up
from opdock.ops.moe.replicate_topology import replicate, topology
from opdock.ops.moe.route import Routing, route
from opdock.ops.moe.sort import sort
from opdock.ops.moe.topk_softmax import topk_softmax

__all__ = [
    "Routing",
    "binned_gather",
    "binned_scatter",
    "exclusive_cumsum",
    "experts",
    "gather",
    "grouped_mm",
    "histogram",
    "inclusive_cumsum",
    "padded_gather",
    "padded_scatter",
    "replicate",
    "round_up",
    "route",
    "scatter",
    "sort",
    "topk_softmax",
    "topology",
]
