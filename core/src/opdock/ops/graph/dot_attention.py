"""dot_attention: scaled dot-product attention along a graph's edges. `attention` has the kernels' contract."""

from typing import Any

from torch import Tensor

from opdock.ops.floats import widen
from opdock.ops.graph import attention, samples
from opdock.ops.graph.attention import Attention, Operands, outer_products, summed, weighted_sums
from opdock.ops.graph.edge_chunks import EdgeChunks
from opdock.ops.graph.structure import Graph
from opdock.plugin import Call
from opdock.runtime.define import define_op
from opdock.runtime.schema.wrappers import wrapper_of

_NAME = "graph.dot_attention"
_OPERANDS = Operands(
    {
        "query": ("v", "heads", "width"),
        "key": ("u", "heads", "width"),
        "value": ("u", "heads", "value width"),
        "edge_key": ("e", "heads", "width"),
        "edge_value": ("e", "heads", "value width"),
    },
    value="value",
    scored=("query", "key", "edge_key"),
    option="scale",
)


def scale_of(scale: float | None, width: int) -> float:
    return float(max(width, 1) ** -0.5) if scale is None else scale


def _attention(walk: EdgeChunks, operands: Any, keep: Tensor | None, scale: float | None, dropout: float) -> Attention:
    query, key, value, edge_key, edge_value = operands

    def score(part: slice) -> Tensor:
        products = summed(walk, part, (query, "v")) * summed(walk, part, (key, "u"), (edge_key, "e"))
        return products.sum(2) * scale_of(scale, query.shape[2])

    return Attention(walk, score, (query, key, edge_key), value, edge_value, keep, dropout)


def _forward(call: Call, *arguments: Any) -> tuple[Any, ...]:
    keep, by_dst, dst_offsets = arguments[5:8]
    walk = EdgeChunks.grouped(by_dst, dst_offsets, "v")
    return _attention(walk, arguments[:5], keep, call["scale"], call["dropout"]).forward(call["return_weights"])


def _backward(call: Call, grad_out: Tensor, grad_weights: Tensor | None, *saved: Any) -> tuple[Tensor | None, ...]:
    *operands, keep, by_dst, dst_offsets, by_src, src_offsets, stats = saved
    inward, outward = EdgeChunks.grouped(by_dst, dst_offsets, "v"), EdgeChunks.grouped(by_src, src_offsets, "u")
    query, key, _, edge_key, _ = operands
    forward = _attention(inward, operands, keep, call["scale"], call["dropout"])
    kept, grad = forward.backward(grad_out, grad_weights, stats)
    grad = grad * scale_of(call["scale"], query.shape[2])

    def of_query() -> Tensor:
        total = weighted_sums(inward, key, "u", grad)
        return total if edge_key is None else total + weighted_sums(inward, edge_key, "e", grad)

    return attention.gradients(
        call,
        query=of_query,
        key=lambda: weighted_sums(outward, query, "v", grad),
        value=lambda: weighted_sums(outward, grad_out, "v", kept),
        edge_key=lambda: outer_products(inward, query, grad, call["edge_key"].dtype),
        edge_value=lambda: outer_products(inward, grad_out, kept, call["edge_value"].dtype),
    )


@define_op(
    _NAME,
    **_OPERANDS.declaration(),
    forward=_forward,
    backward=_backward,
    samples=samples.dot_attention,
    workload=samples.dot_attention_workload,
)
def _dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_key: Tensor | None,
    edge_value: Tensor | None,
    keep: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """dot_attention on a graph's tensors. A `scale` of None stands for `width ** -0.5`.

    The score is `scale * (query[v] . (key[u] + edge_key[e]))`, and the value `value[u] + edge_value[e]`.
    """
    walk = EdgeChunks.grouped(by_dst, dst_offsets, "v").at_once()
    wide = [None if tensor is None else widen(tensor) for tensor in (query, key, value, edge_key, edge_value)]
    out, weights, _ = _attention(walk, wide, keep, scale, dropout).forward(return_weights)
    return out.to(value.dtype), None if weights is None else weights.to(attention.promoted((query, key, edge_key)))


def _lower(
    g: Graph,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
    draw: bool = False,
) -> tuple[Any, ...]:
    operands = query, key, value, edge_key, edge_value
    graph = attention.graph_arguments(_NAME, g, *operands)
    keep = attention.dropout_mask(g, dropout, (query, key, edge_key), draw)
    return *operands, keep, *graph, scale, dropout, return_weights


@wrapper_of(_dot_attention, _lower)
def dot_attention(
    g: Graph,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """Scaled dot-product attention of each node over its incoming edges.

    Edge e from u to v has the score `scale * query[v] . (key[u] + edge_key[e])` and the value
    `value[u] + edge_value[e]`. All are [rows, heads, width], the values with a width of their own, and `scale` defaults
    to the keys' `width ** -0.5`. The result is [num_dst, heads, value width], and 0 for a node without edges. With
    `return_weights` it is followed by the [edges, heads] weights, before dropout.
    """
    options: dict[str, Any] = {"scale": scale, "dropout": dropout, "return_weights": return_weights}
    arguments = _lower(g, query, key, value, edge_key, edge_value, **options, draw=True)
    return attention.returned(_dot_attention(*arguments))
