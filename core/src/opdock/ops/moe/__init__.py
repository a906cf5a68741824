"""Mixture-of-experts ops."""

from opdock.ops.moe.expert_layer import experts
from opdock.ops.moe.grouped import grouped_mm
from opdock.ops.moe.permute import binned_gather, binned_scatter, gather, padded_gather, padded_scatter, scatter
from opdock.ops.moe.routing import Routing, route

__all__ = [
    "Routing",
    "binned_gather",
    "binned_scatter",
    "experts",
    "gather",
    "grouped_mm",
    "padded_gather",
    "padded_scatter",
    "route",
    "scatter",
]
