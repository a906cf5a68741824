"""Attention layers: the forwards of GATConv and GATv2Conv, and the messages of TransformerConv, HGTConv and HANConv.

Each runs a fused op, or where that cannot serve, sddmm, edge_softmax and spmm. On a small graph the first three gather
and scatter as PyG does. Each returns None for a call that it does not cover.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv import gat_conv, gatv2_conv

from opdock.integrations.pyg import coverage, cutoffs, small
from opdock.integrations.pyg.convolutions import aggregated, ends, is_slower
from opdock.integrations.pyg.propagate import InOwnForward, Messages
from opdock.integrations.pyg.utilities import softmax_dtype
from opdock.ops.graph import Graph, dot_attention, edge_softmax, gat_attention, gatv2_attention, sddmm, spmm
from opdock.ops.graph.edge_index import Edges, Layout, with_loops
from opdock.ops.graph.edge_index_op import find
from opdock.runtime.base import torch_private

# Elements. On an accelerator, passes over fewer take less time than the host needs for `_HeadDots`.
_FEW_FOR_A_MATMUL = 2**22


def gat(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None, return_attention_weights: Any = None
) -> Any:
    if (call := _read_call(layer, x, edge_index, edge_attr, size, return_attention_weights)) is None:
        return None
    graph, edge_attr = _edges(gat_conv, layer, *call, None if layer.lin_edge is None else edge_attr)
    scores = _plain_scores if call[2] else _scores
    sources, roots = ends(x)
    residual = None if layer.res is None or roots is None else layer.res(roots)

    shared = layer.lin
    values = _by_head(layer, (layer.lin_src if shared is None else shared)(sources))
    if roots is None:
        sent = scores(values, layer.att_src)[0]
        received = sent.new_zeros(graph.num_dst, layer.heads)
    elif shared is not None and isinstance(x, Tensor):
        sent, received = scores(values, layer.att_src, layer.att_dst)
    else:
        queries = _by_head(layer, (layer.lin_dst if shared is None else shared)(roots))
        sent, received = scores(values, layer.att_src)[0], scores(queries, layer.att_dst)[0]
    of_edges = None if edge_attr is None else scores(_by_head(layer, layer.lin_edge(edge_attr)), layer.att_edge)[0]

    if isinstance(graph, Graph):
        out, weights = _additive(layer, graph, sent, received, values, of_edges, bool(return_attention_weights))
    elif rows := small.gathered(graph, sent, received):
        logits = F.leaky_relu(_added(*rows, of_edges), layer.negative_slope)
        out, weights = small.attend(layer, graph, logits, values.index_select(0, graph.src))
    else:
        return None
    out = _finished(layer, out, residual)
    return (out, (_attended(edge_index, graph, call[1]), weights)) if return_attention_weights else out


def gat_v2(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Any:
    call = _read_call(layer, x, edge_index, edge_attr, None, return_attention_weights)
    if call is None or ends(x)[1] is None or (edge_attr is not None and layer.lin_edge is None):
        return None
    graph, edge_attr = _edges(gatv2_conv, layer, *call, edge_attr)
    sources, roots = ends(x)
    residual = None if layer.res is None else layer.res(roots)

    values = _by_head(layer, layer.lin_l(sources))
    queries = values if layer.share_weights and isinstance(x, Tensor) else _by_head(layer, layer.lin_r(roots))
    of_edges = None if edge_attr is None else _by_head(layer, layer.lin_edge(edge_attr))
    if not isinstance(graph, Graph):
        if (rows := small.gathered(graph, values, queries)) is None:
            return None
        pairs = F.leaky_relu(_added(*rows, of_edges), layer.negative_slope)
        out, weights = small.attend(layer, graph, _plain_scores(pairs, layer.att)[0], rows[0])
    elif not return_attention_weights and _fuses(layer, "graph.gatv2_attention", values):
        options: dict[str, Any] = {"negative_slope": float(layer.negative_slope), "dropout": _dropout(layer)}
        dtype = _promoted(values, att := layer.att)
        operands = _operands(dtype, values, queries, att.squeeze(0), of_edges)  # indexing's gradient would copy
        out, weights = _as(dtype, gatv2_attention(graph, *operands, **options)), None
    else:
        pairs = _added(sddmm(graph, "add", values, queries), of_edges)
        # In place, backward keeps one edges x features tensor and not two. That needs the sign to survive.
        pairs = F.leaky_relu(pairs, layer.negative_slope, inplace=layer.negative_slope > 0)
        out, weights = _attend(layer, graph, _scores(pairs, layer.att)[0], values)
    out = _finished(layer, out, residual)
    return (out, (_attended(edge_index, graph, call[1]), weights)) if return_attention_weights else out


def transformer(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Any:
    if return_attention_weights is not None:
        return None
    stand_in = InOwnForward(layer)
    has_good_attributes = edge_attr is None if layer.lin_edge is None else getattr(edge_attr, "ndim", 0) == 2
    if has_good_attributes and not torch.compiler.is_compiling():
        call = _read_call(layer, x, edge_index, edge_attr, None, None)
        stand_in = _SmallTransformer(layer, small.unsorted(call[0].ids[0], call[1])) if call and call[2] else stand_in
    out = layer.opdock_stock.forward(stand_in, x, edge_index, edge_attr)
    if layer._alpha is not None:  # a module's `__setattr__` is slow
        layer._alpha = None
    return out


class _SmallTransformer(InOwnForward):
    def __init__(self, layer: Any, graph: small.Unsorted) -> None:
        self._layer, self._graph = layer, graph

    def propagate(self, *args: Any, **kwargs: Any) -> Any:
        layer, graph = self._layer, self._graph
        if (rows := small.gathered(graph, kwargs["key"], kwargs["query"])) is None:
            return super().propagate(*args, **kwargs)
        attributes = kwargs["edge_attr"]
        edge = None if attributes is None else _by_head(layer, layer.lin_edge(attributes))
        logits = (rows[1] * _added(rows[0], edge)).sum(-1) / math.sqrt(layer.out_channels)
        return small.attend(layer, graph, logits, _added(kwargs["value"].index_select(0, graph.src), edge))[0]


def hgt(layer: Any, x_dict: Any, edge_index_dict: Any) -> Any:
    return layer.opdock_stock.forward(InOwnForward(layer), x_dict, edge_index_dict)


def hgt_declines(layer: Any, x_dict: Any = None, edge_index_dict: Any = None, *_: Any, **__: Any) -> bool:
    if not isinstance(x_dict, dict) or not isinstance(edge_index_dict, dict) or not x_dict:
        return False
    tables, relations = list(x_dict.values()), edge_index_dict.values()
    if not all(type(each) is Tensor and each.ndim == 2 for each in (*tables, *relations)):
        return False
    # Each relation has a copy of its sources.
    edges, nodes = sum(ids.numel() for ids in relations), sum(x.shape[0] for x in tables) * len(relations)
    return type(edges) is int and cutoffs.is_small(layer, "attention", tables[0], edges, layer.out_channels, nodes)


def transformer_messages(messages: Messages) -> Tensor | None:
    layer, attributes = messages.layer, messages.arguments["edge_attr"]
    query, key, value = (messages.arguments[name] for name in ("query_i", "key_j", "value_j"))
    if not _are_by_head((layer.heads, layer.out_channels), query, key, value):
        return None
    if (attributes is None) != (layer.lin_edge is None) or not coverage.is_edge_data(attributes, messages.edges):
        return None
    if attributes is not None and (attributes.ndim != 2 or not _fuses(layer, "graph.dot_attention", value)):
        return None
    graph = find(messages.edges, messages.layout).graph
    if not _fuses(layer, "graph.dot_attention", value):
        weights = edge_softmax(graph, _dots(graph, key, query) / math.sqrt(layer.out_channels))
        layer._alpha = weights
        return aggregated(layer, graph, value, F.dropout(weights, layer.dropout, layer.training)[:, :, None])
    edge = None if attributes is None else _by_head(layer, layer.lin_edge(attributes))
    options: dict[str, Any] = {"dropout": _dropout(layer), "return_weights": not messages.by_forward}
    dtype = _promoted(value)
    query, key, value, edge = _operands(dtype, query, key, value, edge)
    out = dot_attention(graph, query, key, value, edge, edge, **options)
    if not messages.by_forward:
        out, weights = out
        layer._alpha = weights.to(dtype)
    return _as(dtype, out)


def hgt_messages(messages: Messages) -> Tensor | None:
    layer = messages.layer
    query, key, value, priors = (messages.arguments[name] for name in ("q_i", "k_j", "v_j", "edge_attr"))
    if not _are_by_head((layer.heads, layer.out_channels // layer.heads), query, key, value) or not _sums(layer):
        return None
    if not coverage.is_rows(priors, messages.edges) or priors.shape != (coverage.count_of(messages.edges), layer.heads):
        return None
    graph = find(messages.edges, messages.layout).graph
    if messages.by_forward and _fuses(layer, "graph.dot_attention", value):
        # There a row of keys serves one relation, so all its edges have that relation's prior.
        key = key * spmm(graph.prepare().reverse(), "copy_rhs", "mean", w=priors)[:, :, None]
        dtype = _promoted(value, priors)
        return dot_attention(graph, *_operands(dtype, query, key, value)).flatten(1).to(dtype)  # type: ignore[no-any-return]
    weights = edge_softmax(graph, _dots(graph, key, query) * priors / math.sqrt(query.shape[2]))
    return aggregated(layer, graph, value, weights[:, :, None]).flatten(1)


def han_messages(messages: Messages) -> Tensor | None:
    layer = messages.layer
    values, sent, received = (messages.arguments[name] for name in ("x_j", "alpha_j", "alpha_i"))
    if not _are_by_head((layer.heads, layer.out_channels // layer.heads), values) or not _sums(layer):
        return None
    if not _are_by_head((layer.heads,), sent, received):
        return None
    graph = find(messages.edges, messages.layout).graph
    return _additive(layer, graph, sent, received, values, None, False)[0].flatten(1)


def _read_call(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any, size: Any, returns_edges: Any
) -> tuple[Edges, Layout, bool] | None:
    """The edges, how they are read, and whether they are too few to sort."""
    loops = layer.opdock_known != "TransformerConv" and layer.add_self_loops
    call = coverage.read_call(layer, x, edge_index, size, loops=loops)
    if call is None or layer.node_dim != 0 or (size is not None and (size[0] is None or size[1] is None)):
        return None
    if not coverage.is_edge_data(edge_attr, call[0]) or (returns_edges and type(edge_index) is not Tensor):
        return None
    if (reduce := coverage.REDUCERS.get(coverage.class_of(layer.aggr_module))) is None:
        return None
    if not is_slower(layer, "attention", x, call, layer.out_channels, layer.heads):
        return *call, False
    if reduce != "sum" or torch.compiler.is_compiling():
        return None
    # On a CPU, spmm may still pay for the weighted sum alone.
    if call[0].ids[0].is_cpu and not is_slower(layer, "messages", x, call, layer.out_channels, layer.heads):
        return None
    return *call, True


def _edges(
    home: Any, layer: Any, edges: Edges, layout: Layout, is_small: bool, edge_attr: Tensor | None
) -> tuple[Graph | small.Unsorted, Tensor | None]:
    """The graph to attend over, and a row of attributes for each of its edges. `home` is the layer's module in PyG."""
    graph: Graph | small.Unsorted
    ids, fills = edges.ids[0], layout.loops and edge_attr is not None
    if not is_small:
        graph, _, kept, _ = find(edges, layout, positions=fills)
        if edge_attr is not None and kept is not None:
            others = ids.index_select(1, kept), edge_attr.index_select(0, kept)
            edge_attr = home.add_self_loops(*others, fill_value=layer.fill_value, num_nodes=layout.num_loops)[1]
    elif fills:
        others = home.remove_self_loops(ids, edge_attr)
        ids, edge_attr = home.add_self_loops(*others, fill_value=layer.fill_value, num_nodes=layout.num_loops)
        graph = small.unsorted(ids, layout)
    else:
        graph = small.unsorted(with_loops(ids, layout.num_loops) if layout.loops else ids, layout)
    return graph, edge_attr[:, None] if edge_attr is not None and edge_attr.ndim == 1 else edge_attr


def _are_by_head(features: tuple[int, ...], *tables: Any) -> bool:
    return all(isinstance(t, Tensor) and t.shape[1:] == features and t.dtype == tables[0].dtype for t in tables)


def _sums(layer: Any) -> bool:
    return coverage.REDUCERS.get(coverage.class_of(layer.aggr_module)) == "sum"


def _fuses(layer: Any, op: str, values: Tensor) -> bool:
    return _sums(layer) and bool(cutoffs.fuses(op, values.device.type, values.dtype, cutoffs.policy_of(layer)))


def _operands(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    """For a result of that dtype. bfloat16 is read as it is, which halves the traffic. A float16 sum could overflow."""
    kept = (dtype, torch.bfloat16) if dtype == torch.float32 else (dtype,)
    return [t if t is None or t.dtype in kept else t.to(dtype) for t in tensors]


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _added(total: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        total = total if term is None else total + term
    return total


def _promoted(first: Tensor, *others: Tensor) -> torch.dtype:
    """The dtype of PyG's weighted sum. Some devices' autocast takes a softmax in fp32."""
    dtype = first.dtype
    for other in others:
        dtype = dtype if other.dtype == dtype else torch.promote_types(dtype, other.dtype)
    return softmax_dtype(first, dtype)


def _dropout(layer: Any) -> float:
    return float(layer.dropout) if layer.training else 0.0


def _dots(graph: Graph, key: Tensor, query: Tensor) -> Tensor:
    return sddmm(graph, "dot", key, query)[:, :, 0].to(_promoted(key))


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
    if torch.compiler.is_compiling() or (not rows.is_cpu and rows.numel() < _FEW_FOR_A_MATMUL):
        return _plain_scores(rows, *vectors)
    dtype = torch.promote_types(rows.dtype, vectors[0].dtype)
    if torch_private.transforms_active() or dtype not in (torch.float32, torch.float64):
        return _plain_scores(rows, *vectors)
    return list(_HeadDots.apply(_as(dtype, rows), _as(dtype, torch.cat(vectors))).unbind())


def _plain_scores(rows: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [(rows * vector).sum(-1) for vector in vectors]


def _additive(
    layer: Any, graph: Graph, sent: Tensor, received: Tensor, values: Tensor, of_edges: Tensor | None, weighs: bool
) -> tuple[Tensor, Tensor | None]:
    """GAT's sums, and with `weighs` its weights."""
    if not weighs and _fuses(layer, "graph.gat_attention", values):
        options: dict[str, Any] = {"negative_slope": float(layer.negative_slope), "dropout": _dropout(layer)}
        dtype = _promoted(values, sent)
        return _as(dtype, gat_attention(graph, *_operands(dtype, sent, received, values, of_edges), **options)), None
    logits = _added(sddmm(graph, "add", sent, received), of_edges)
    return _attend(layer, graph, F.leaky_relu(logits, layer.negative_slope), values)


def _attend(layer: Any, graph: Graph, logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The aggregated values, and the weights after dropout."""
    weights = F.dropout(edge_softmax(graph, logits), p=layer.dropout, training=layer.training)
    return aggregated(layer, graph, values, weights[:, :, None]), weights


def _finished(layer: Any, out: Tensor, residual: Tensor | None) -> Tensor:
    return _added(out.flatten(1) if layer.concat or layer.heads == 1 else out.mean(1), residual, layer.bias)


def _attended(edge_index: Tensor, graph: Graph | small.Unsorted, layout: Layout) -> Tensor:
    """The edges to which the weights belong."""
    if not layout.loops:
        return edge_index
    src, dst = graph.edges()
    return torch.stack([dst, src] if layout.flipped else [src, dst]).long()
