"""Graph ops. Data on edges is always in the order of the edge ids."""

from opdock.ops.graph import lookup as lookup  # registers the op that an exported PyG model holds
from opdock.ops.graph.aggregate import spmm
from opdock.ops.graph.buckets import reduce_by_degree
from opdock.ops.graph.coo import Coo, coo_row_entries, coo_row_nnz, coo_slice_rows, coo_sort
from opdock.ops.graph.edgewise import sddmm
from opdock.ops.graph.segments import segment_reduce, segment_softmax
from opdock.ops.graph.softmax import edge_softmax
from opdock.ops.graph.structure import Graph

__all__ = [
    "Coo",
    "Graph",
    "coo_row_entries",
    "coo_row_nnz",
    "coo_slice_rows",
    "coo_sort",
    "edge_softmax",
    "reduce_by_degree",
    "sddmm",
    "segment_reduce",
    "segment_softmax",
    "spmm",
]
