"""The forwards of GATConv and GATv2Conv."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv import gat_conv, gatv2_conv

from opdock.integrations.pyg import coverage
from opdock.integrations.pyg.convolutions import aggregated, ends
from opdock.ops.graph import Graph, edge_softmax, sddmm
from opdock.ops.graph.edge_index import Layout
from opdock.ops.graph.edge_index_op import find
from opdock.runtime.base import torch_private


def gat(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None, return_attention_weights: Any = None
) -> Any:
    layout = _layout(layer, x, edge_index, edge_attr, size)
    if layout is None:
        return layer.opdock_stock.forward(layer, x, edge_index, edge_attr, size, return_attention_weights)
    graph, edge_attr = _edges(gat_conv, layer, edge_index, None if layer.lin_edge is None else edge_attr, layout)
    sources, roots = ends(x)
    residual = None if layer.res is None or roots is None else layer.res(roots)

    values = _by_head(layer, (layer.lin_src if layer.lin is None else layer.lin)(sources))
    if roots is None:
        logits = sddmm(graph, "copy_lhs", _scores(values, layer.att_src)[0])
    elif layer.lin is not None and isinstance(x, Tensor):
        sent, received = _scores(values, layer.att_src, layer.att_dst)
        logits = sddmm(graph, "add", sent, received)
    else:
        queries = _by_head(layer, (layer.lin_dst if layer.lin is None else layer.lin)(roots))
        logits = sddmm(graph, "add", _scores(values, layer.att_src)[0], _scores(queries, layer.att_dst)[0])
    if edge_attr is not None:
        logits = logits + _scores(_by_head(layer, layer.lin_edge(edge_attr)), layer.att_edge)[0]

    out, weights = _attend(layer, graph, F.leaky_relu(logits, layer.negative_slope), values, residual)
    return (out, (_attended(edge_index, graph, layout), weights)) if return_attention_weights else out


def gat_v2(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Any:
    layout = _layout(layer, x, edge_index, edge_attr, None)
    if layout is None or ends(x)[1] is None or (edge_attr is not None and layer.lin_edge is None):
        return layer.opdock_stock.forward(layer, x, edge_index, edge_attr, return_attention_weights)
    graph, edge_attr = _edges(gatv2_conv, layer, edge_index, edge_attr, layout)
    sources, roots = ends(x)
    residual = None if layer.res is None else layer.res(roots)

    values = _by_head(layer, layer.lin_l(sources))
    queries = values if layer.share_weights and isinstance(x, Tensor) else _by_head(layer, layer.lin_r(roots))
    pairs = sddmm(graph, "add", values, queries)
    if edge_attr is not None:
        pairs = pairs + _by_head(layer, layer.lin_edge(edge_attr))
    # In place, backward keeps one edges x features tensor and not two. That needs the sign to survive.
    pairs = F.leaky_relu(pairs, layer.negative_slope, inplace=layer.negative_slope > 0)

    out, weights = _attend(layer, graph, _scores(pairs, layer.att)[0], values, residual)
    return (out, (_attended(edge_index, graph, layout), weights)) if return_attention_weights else out


def _layout(layer: Any, x: Any, edge_index: Any, edge_attr: Any, size: Any) -> Layout | None:
    layout = coverage.layout_of(layer, x, edge_index, size, loops=layer.add_self_loops)
    if layout is None or layer.node_dim != 0 or (size is not None and (size[0] is None or size[1] is None)):
        return None
    return layout if coverage.is_edge_data(edge_attr, edge_index) else None


def _edges(
    home: Any, layer: Any, edge_index: Tensor, edge_attr: Tensor | None, layout: Layout
) -> tuple[Graph, Tensor | None]:
    """The graph to attend over, and a row of attributes for each of its edges. `home` is the layer's module in PyG."""
    graph, _, kept, _ = find(edge_index, layout, positions=layout.loops and edge_attr is not None)
    if edge_attr is None:
        return graph, None
    if kept is not None:
        others = edge_index.index_select(1, kept), edge_attr.index_select(0, kept)
        edge_attr = home.add_self_loops(*others, fill_value=layer.fill_value, num_nodes=layout.num_loops)[1]
    return graph, edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr


def _by_head(layer: Any, rows: Tensor) -> Tensor:
    return rows.view(rows.shape[0], layer.heads, layer.out_channels)


class _HeadDots(torch.autograd.Function):
    """From [rows, heads, channels] and [vectors, heads, channels] to [vectors, rows, heads].

    No head is multiplied by another's zeros, as in a block-diagonal product, which would spread an infinity as NaN.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(rows, vectors)
        with torch_private.without_autocast():
            return (rows.transpose(0, 1) @ vectors.permute(1, 2, 0)).permute(2, 1, 0).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, vectors), of_rows, of_vectors = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            of_rows = grad[0, :, :, None] * vectors[0]
            for each, vector in zip(grad[1:], vectors[1:], strict=True):
                of_rows.addcmul_(each[:, :, None], vector)
        if ctx.needs_input_grad[1]:  # one product for all pairs of heads, as a batched one cannot split its long sums
            with torch_private.without_autocast():
                pairs = grad.transpose(0, 1).flatten(1).T @ rows.flatten(1)
            of_vectors = pairs.view(len(vectors), rows.shape[1], *rows.shape[1:]).diagonal(0, 1, 2).mT
        return of_rows, of_vectors


def _scores(rows: Tensor, *vectors: Tensor) -> list[Tensor]:
    """For each [1, heads, channels] vector, its [rows, heads] dot products with `rows`.

    A matrix product reads `rows` once and writes nothing of their size. A compiler fuses the plain form as well, and
    in half precision only that form has PyG's dtype under each device's autocast.
    """
    dtype = torch.promote_types(rows.dtype, vectors[0].dtype)
    if (
        torch.compiler.is_compiling()
        or torch_private.transforms_active()
        or dtype not in (torch.float32, torch.float64)
    ):
        return [(rows * vector).sum(-1) for vector in vectors]
    return list(_HeadDots.apply(rows.to(dtype), torch.cat(vectors).to(dtype)))


def _attend(layer: Any, graph: Graph, logits: Tensor, values: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """The layer's result, and the weights after dropout."""
    weights = F.dropout(edge_softmax(graph, logits), p=layer.dropout, training=layer.training)
    out = aggregated(layer, graph, values, weights[:, :, None])
    out = out.flatten(1) if layer.concat or layer.heads == 1 else out.mean(1)
    for term in (residual, layer.bias):
        out = out if term is None else out + term
    return out, weights


def _attended(edge_index: Tensor, graph: Graph, layout: Layout) -> Tensor:
    """The edges to which the weights belong."""
    if not layout.loops:
        return edge_index
    src, dst = graph.edges()
    return torch.stack([dst, src] if layout.flipped else [src, dst]).long()
