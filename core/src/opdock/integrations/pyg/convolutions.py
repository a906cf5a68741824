"""The forwards of the layers whose message is a source's features, weighted or not."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv import gcn_conv

from opdock.integrations.pyg import coverage
from opdock.ops.graph import Graph, sddmm, spmm
from opdock.ops.graph.edge_index import Layout, apply
from opdock.ops.graph.edge_index_op import find


def aggregated(layer: Any, graph: Graph, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """The layer's aggregation of `x * weight`, plus `bias`, in the dtype to which PyTorch promotes them."""
    reduce = coverage.REDUCERS[type(layer.aggr_module)]
    if weight is None:
        out = spmm(graph, "copy_lhs", reduce, x, ties="split")
    elif x.dtype == weight.dtype:
        out = spmm(graph, "mul", reduce, x, weight, ties="split")
    else:
        dtype = torch.promote_types(x.dtype, weight.dtype)
        # Under autocast, bfloat16 rows are read as they are, which halves the traffic. A float16 sum could overflow.
        narrow = x.dtype == torch.bfloat16 and dtype == torch.float32
        out = spmm(graph, "mul", reduce, x if narrow else x.to(dtype), weight.to(dtype), ties="split")
        if bias is None or bias.dtype != dtype:
            out = out.to(dtype)
    return out if bias is None else out + bias


def _over_edges(layer: Any, edge_index: Tensor, layout: Layout, x: Tensor, weight: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling():
        return aggregated(layer, find(edge_index, layout).graph, x, weight)
    return apply(lambda graph: aggregated(layer, graph, x, weight), edge_index, layout)


def ends(x: Any) -> tuple[Tensor, Tensor | None]:
    """The features of the sources and of the destinations."""
    return (x, x) if isinstance(x, Tensor) else (x[0], x[1])


def gcn(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    stored = layer._cached_edge_index if layer.normalize and isinstance(edge_index, Tensor) else None
    edges, weight = (edge_index, edge_weight) if stored is None else stored
    normalises = layer.normalize and stored is None
    loops = normalises and layer.add_self_loops and not layer.cached
    layout = coverage.layout_of(layer, x, edges, loops=loops) if isinstance(x, Tensor) else None
    if layout is None or not coverage.is_edge_weight(weight, edges):
        return layer.opdock_stock.forward(layer, x, edge_index, edge_weight)

    if normalises and layer.cached:  # it runs once, and leaves what PyG's own forward would
        options = layer.improved, layer.add_self_loops, layer.flow, x.dtype
        layer._cached_edge_index = edges, weight = gcn_conv.gcn_norm(edges, weight, x.shape[0], *options)
        normalises = False
    if not normalises:
        graph = find(edges, layout).graph
    elif weight is None:  # PyG ignores `improved` here
        graph, weight, _, _ = find(edges, layout, norm=x.dtype)
    else:
        graph, weight = _normalised(edges, weight, layout, 2.0 if layer.improved else 1.0)
    return aggregated(layer, graph, layer.lin(x), weight, layer.bias)


def _normalised(edge_index: Tensor, weight: Tensor, layout: Layout, loop_weight: float) -> tuple[Graph, Tensor]:
    """Each weight over the root of its ends' weighted in-degrees. A node that had a self-loop keeps its weight."""
    graph, _, kept, dropped = find(edge_index, layout, positions=layout.loops)
    if kept is not None and dropped is not None:
        loops = weight.new_full((layout.num_dst, *weight.shape[1:]), loop_weight)
        loops = loops.index_put((edge_index[0].index_select(0, dropped),), weight.index_select(0, dropped))
        weight = torch.cat([weight.index_select(0, kept), loops])
    scales = spmm(graph, "copy_rhs", "sum", w=weight).pow(-0.5).to(weight.dtype)  # autocast may widen a power
    scales = scales.masked_fill(scales == torch.inf, 0)
    return graph, sddmm(graph, "mul", sddmm(graph, "mul", scales, weight, "u", "e"), scales, "e", "v")


def sage(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    if (layout := coverage.layout_of(layer, x, edge_index, size)) is None:
        return layer.opdock_stock.forward(layer, x, edge_index, size)
    sources, roots = ends(x)
    if layer.project and hasattr(layer, "lin"):
        sources = layer.lin(sources).relu()
    out = layer.lin_l(_over_edges(layer, edge_index, layout, sources))
    if roots is not None and layer.root_weight:
        out = out + layer.lin_r(roots)
    return F.normalize(out, p=2.0, dim=-1) if layer.normalize else out


def gin(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    if (layout := coverage.layout_of(layer, x, edge_index, size)) is None:
        return layer.opdock_stock.forward(layer, x, edge_index, size)
    sources, roots = ends(x)
    out = _over_edges(layer, edge_index, layout, sources)
    if roots is None:
        return layer.nn(out)
    scale = layer.eps + 1
    # addcmul saves a pass. Autocast has its own rules for it, so half types take the plain form.
    fuses = out.dtype == roots.dtype == scale.dtype and out.dtype in (torch.float32, torch.float64)
    return layer.nn(torch.addcmul(out, roots, scale) if fuses else out + roots * scale)


def graph_conv(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Any:
    layout = coverage.layout_of(layer, x, edge_index, size)
    if layout is None or not coverage.is_edge_weight(edge_weight, edge_index):
        return layer.opdock_stock.forward(layer, x, edge_index, edge_weight, size)
    sources, roots = ends(x)
    out = layer.lin_rel(_over_edges(layer, edge_index, layout, sources, edge_weight))
    return out if roots is None else out + layer.lin_root(roots)
