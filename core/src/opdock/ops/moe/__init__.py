"""Mixture-of-experts ops."""

from opdock.ops.moe.counting import exclusive_cumsum, histogram, inclusive_cumsum, round_up
from opdock.ops.moe.expert_layer import experts
from opdock.ops.moe.grouped import grouped_mm
from opdock.ops.moe.permute import binned_gather, binned_scatter, gather, padded_gather, padded_scatter, scatter
from opdock.ops.moe.routing import Routing, route
from opdock.ops.moe.sorting import sort
from opdock.ops.moe.spreading import replicate, topology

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
    "topology",
]
