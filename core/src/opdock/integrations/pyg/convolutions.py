"""The aggregation of weighted rows, and the forwards of GCNConv, GINConv and SAGEConv, which save work around it.

A forward returns None for a call that it does not cover.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opdock.integrations.pyg import coverage, cutoffs, small
from opdock.ops.graph import Graph, sddmm, spmm
from opdock.ops.graph.edge_index import Edges, Layout, apply
from opdock.ops.graph.edge_index_op import find
from opdock.ops.graph.reductions import Reduce


def aggregated(layer: Any, graph: Graph, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """The layer's aggregation of `x * weight`, plus `bias`, in the dtype to which PyTorch promotes them."""
    reducers = coverage.reducers_of(layer.aggr_module)
    if _is_single(layer):
        return _reduced(graph, reducers[0], x, weight, bias)
    out: Tensor = layer.aggr_module.combine([_reduced(graph, reduce, x, weight, None) for reduce in reducers])
    return out if bias is None else out + bias


def _is_single(layer: Any) -> bool:
    return coverage.class_of(layer.aggr_module) in coverage.REDUCERS


def _reduced(graph: Graph, reduce: Reduce, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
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


def over_edges(layer: Any, edges: Edges, layout: Layout, x: Tensor, weight: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling() or not _is_single(layer):  # combining several may have side effects
        return aggregated(layer, find(edges, layout).graph, x, weight)
    return apply(lambda graph: aggregated(layer, graph, x, weight), edges, layout)


def ends(x: Any) -> tuple[Tensor, Tensor | None]:
    """The features of the sources and of the destinations."""
    return (x, x) if isinstance(x, Tensor) else (x[0], x[1])


def is_slower(layer: Any, work: cutoffs.Work, x: Any, call: tuple[Edges, Layout], width: int, heads: int = 1) -> bool:
    """Not in compiled code with self-loops, for which PyG's own code breaks the graph."""
    if call[1].loops and torch.compiler.is_compiling():
        return False
    like, edges, nodes = ends(x)[0], coverage.count_of(call[0]), call[1].num_dst
    if not is_dynamo_compiling() and cutoffs.is_small(layer, work, like, edges, heads * width, nodes):
        return True
    return cutoffs.is_slower(layer, work, like, edges, heads * width, width, nodes)


def gcn_declines(
    layer: Any, x: Any = None, edge_index: Any = None, edge_weight: Any = None, *_: Any, **__: Any
) -> bool:
    if not layer.normalize or layer.cached:
        return True
    if edge_weight is None or type(x) is not Tensor or not isinstance(edge_index, Tensor) or x.ndim != 2:
        return False
    ids = edge_index.numel()
    return type(ids) is int and cutoffs.is_small(layer, "normalised", x, ids // 2, layer.out_channels, x.shape[0])


def gcn(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    if not layer.normalize or layer.cached or layer._cached_edge_index is not None or not isinstance(x, Tensor):
        return None  # `propagate` is all that there is to replace
    if (call := coverage.read_call(layer, x, edge_index, loops=layer.add_self_loops)) is None:
        return None
    (edges, layout), weight = call, edge_weight
    if not coverage.is_edge_weight(weight, edges):
        return None
    if is_slower(layer, "normalised", x, call, layer.out_channels):
        is_covered = weight is None and layout.loops and small.covers(layer, x, edge_index)
        return small.gcn(layer, x, edge_index) if is_covered else None
    if weight is None:  # PyG ignores `improved` here
        graph, weight, _, _ = find(edges, layout, norm=x.dtype)
    else:
        graph, weight = _normalised(edges, weight, layout, 2.0 if layer.improved else 1.0)
    return aggregated(layer, graph, layer.lin(x), weight, layer.bias)


def _normalised(edges: Edges, weight: Tensor, layout: Layout, loop_weight: float) -> tuple[Graph, Tensor]:
    """Each weight over the root of its ends' weighted in-degrees. A node that had a self-loop keeps its weight."""
    graph, _, kept, dropped = find(edges, layout, positions=layout.loops)
    if kept is not None and dropped is not None:
        loops = weight.new_full((layout.num_dst, *weight.shape[1:]), loop_weight)
        loops = loops.index_put((edges.ids[0][0].index_select(0, dropped),), weight.index_select(0, dropped))
        weight = torch.cat([weight.index_select(0, kept), loops])
    scales = spmm(graph, "copy_rhs", "sum", w=weight).pow(-0.5).to(weight.dtype)  # autocast may widen a power
    scales = scales.masked_fill(scales == torch.inf, 0)
    return graph, sddmm(graph, "mul", sddmm(graph, "mul", scales, weight, "u", "e"), scales, "e", "v")


def gin(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    call = _read_plain_call(layer, x, edge_index, size)
    sources, roots = ends(x)
    is_small = call is not None and is_slower(layer, "messages", x, call, sources.shape[1])
    if is_small and size is None and small.covers(layer, x, edge_index):
        return small.gin(layer, x, edge_index)
    out = _propagated(layer, sources, call, is_small)
    out = layer.propagate(edge_index, x=(sources, roots), size=size) if out is None else out
    if roots is None:
        return layer.nn(out)
    scale = layer.eps + 1
    # addcmul saves a pass. Autocast has its own rules for it, so half types take the plain form.
    fuses = out.dtype == roots.dtype == scale.dtype and out.dtype in (torch.float32, torch.float64)
    return layer.nn(torch.addcmul(out, roots, scale) if fuses else out + roots * scale)


def sage(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    is_plain = size is None and not layer.project and not is_dynamo_compiling()
    out, roots = small.neighbours(layer, x, edge_index) if is_plain else None, x
    if out is None:
        if (call := _read_plain_call(layer, x, edge_index, size)) is None:
            return None
        sources, roots = ends(x)
        if layer.project and hasattr(layer, "lin"):
            sources = layer.lin(sources).relu()
            call = _read_plain_call(layer, (sources, roots), edge_index, size)
        is_small = call is not None and is_slower(layer, "messages", sources, call, sources.shape[1])
        out = _propagated(layer, sources, call, is_small)
        out = layer.propagate(edge_index, x=(sources, roots), size=size) if out is None else out
    out = layer.lin_l(out)
    if layer.root_weight and roots is not None:
        out = out + layer.lin_r(roots)
    return F.normalize(out, p=2.0, dim=-1) if layer.normalize else out


def _read_plain_call(layer: Any, x: Any, edge_index: Any, size: Any) -> tuple[Edges, Layout] | None:
    """In compiled code `propagate` costs the host nothing."""
    if torch.compiler.is_compiling() or type(edge_index) is not Tensor:
        return None
    return coverage.read_call(layer, x, edge_index, size)


def _propagated(layer: Any, x: Tensor, call: tuple[Edges, Layout] | None, is_small: bool) -> Tensor | None:
    """What `propagate` gives where the messages are the sources' rows, without its Python. None if it must run."""
    if call is None or (reduce := coverage.REDUCERS.get(coverage.class_of(layer.aggr_module))) is None:
        return None
    if is_small:
        return small.reduced(small.unsorted(call[0].ids[0], call[1]), x, reduce)
    if reduce in ("max", "min"):  # their gradients need a copy of `x`
        return None
    return apply(lambda graph: _reduced(graph, reduce, x, None, None), *call)
