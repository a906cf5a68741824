"""Graph ops. Data on edges is always in the order of the edge ids."""

from opdock.ops.graph import edge_index_op as edge_index_op  # registers the op that an exported PyG model holds
from opdock.ops.graph.coo import Coo, coo_row_entries, coo_row_nnz, coo_slice_rows, coo_sort
from opdock.ops.graph.dot_attention import dot_attention
from opdock.ops.graph.edge_softmax import edge_softmax
from opdock.ops.graph.gat_attention import gat_attention
from opdock.ops.graph.gatv2_attention import gatv2_attention
from opdock.ops.graph.reduce_by_degree import reduce_by_degree
from opdock.ops.graph.sddmm import sddmm
from opdock.ops.graph.segments import segment_reduce, segment_softmax
from opdock.ops.graph.spmm import spmm
from opdock.ops.graph.structure import Graph

__all__ = [
    "Coo",
    "Graph",
    "coo_row_entries",
    "coo_row_nnz",
    "coo_slice_rows",
    "coo_sort",
    "dot_attention",
    "edge_softmax",
    "gat_attention",
    "gatv2_attention",
    "reduce_by_degree",
    "sddmm",
    "segment_reduce",
    "segment_softmax",
    "spmm",
]
