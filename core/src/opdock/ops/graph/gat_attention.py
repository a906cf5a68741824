"""gat_attention: GAT's additive scores, their softmax and the weighted sum. `attention` has the kernels' contract."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import widen
from opdock.ops.graph import attention, samples
from opdock.ops.graph.attention import Attention, Operands, summed, weighted_sums
from opdock.ops.graph.edge_chunks import EdgeChunks, Operand
from opdock.ops.graph.structure import Graph
from opdock.plugin import Call
from opdock.runtime.define import define_op
from opdock.runtime.schema.wrappers import wrapper_of

_NAME = "graph.gat_attention"
_OPERANDS = Operands(
    {
        "value": ("u", "heads", "width"),
        "src_score": ("u", "heads"),
        "dst_score": ("v", "heads"),
        "edge_score": ("e", "heads"),
    },
    value="value",
    scored=("src_score", "dst_score", "edge_score"),
    option="negative_slope",
)


def _sums(walk: EdgeChunks, scores: Any, part: slice) -> Tensor:
    return summed(walk, part, (scores[0], "u"), (scores[1], "v"), (scores[2], "e"))


def _attention(walk: EdgeChunks, operands: Any, keep: Tensor | None, slope: float, dropout: float) -> Attention:
    value, *scores = operands
    return Attention(
        walk, lambda part: F.leaky_relu(_sums(walk, scores, part), slope), scores, value, None, keep, dropout
    )


def _forward(call: Call, *arguments: Any) -> tuple[Any, ...]:
    keep, by_dst, dst_offsets = arguments[4:7]
    walk = EdgeChunks.grouped(by_dst, dst_offsets, "v")
    return _attention(walk, arguments[:4], keep, call["negative_slope"], call["dropout"]).forward(
        call["return_weights"]
    )


def _backward(call: Call, grad_out: Tensor, grad_weights: Tensor | None, *saved: Any) -> tuple[Tensor | None, ...]:
    *operands, keep, by_dst, dst_offsets, by_src, src_offsets, stats = saved
    inward, outward = EdgeChunks.grouped(by_dst, dst_offsets, "v"), EdgeChunks.grouped(by_src, src_offsets, "u")
    slope, heads = call["negative_slope"], grad_out.shape[1:2]
    kept, grad = _attention(inward, operands, keep, slope, call["dropout"]).backward(grad_out, grad_weights, stats)
    grad = torch.where(inward.each(partial(_sums, inward, operands[1:]), heads, grad.dtype) > 0, grad, grad * slope)

    def at_nodes(walk: EdgeChunks) -> Tensor:
        return walk.checked(walk.fold(partial(walk.read, Operand(grad, "e")), heads, "sum"))

    return attention.gradients(
        call,
        value=lambda: weighted_sums(outward, grad_out, "v", kept),
        src_score=lambda: at_nodes(outward),
        dst_score=lambda: at_nodes(inward),
        edge_score=lambda: grad,
    )


@define_op(
    _NAME,
    **_OPERANDS.declaration(),
    forward=_forward,
    backward=_backward,
    samples=samples.gat_attention,
    workload=samples.gat_attention_workload,
)
def _gat_attention(
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    edge_score: Tensor | None,
    keep: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """gat_attention on a graph's tensors. `value` comes first, as its dtype is the call's.

    The score is `leaky_relu((src_score[u] + dst_score[v]) + edge_score[e])`, whose derivative at 0 is the slope.
    """
    given = value, src_score, dst_score, edge_score
    walk = EdgeChunks.grouped(by_dst, dst_offsets, "v").at_once()
    wide = [None if tensor is None else widen(tensor) for tensor in given]
    out, weights, _ = _attention(walk, wide, keep, negative_slope, dropout).forward(return_weights)
    return out.to(value.dtype), None if weights is None else weights.to(attention.promoted(given[1:]))


def _lower(
    g: Graph,
    src_score: Tensor,
    dst_score: Tensor,
    value: Tensor,
    edge_score: Tensor | None = None,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
    draw: bool = False,
) -> tuple[Any, ...]:
    operands = value, src_score, dst_score, edge_score
    graph = attention.graph_arguments(_NAME, g, *operands)
    keep = attention.dropout_mask(g, dropout, operands[1:], draw)
    return *operands, keep, *graph, negative_slope, dropout, return_weights


@wrapper_of(_gat_attention, _lower)
def gat_attention(
    g: Graph,
    src_score: Tensor,
    dst_score: Tensor,
    value: Tensor,
    edge_score: Tensor | None = None,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """GAT's attention: each node sums `value[u]` over its incoming edges, weighted by a softmax of their scores.

    The score of edge e from u to v is `leaky_relu(src_score[u] + dst_score[v] + edge_score[e])`. Scores are
    [rows, heads] and `value` is [num_src, heads, width]. The result is [num_dst, heads, width], and 0 for a node
    without edges. With `return_weights` it is followed by the [edges, heads] weights, before dropout.
    """
    options: dict[str, Any] = {"negative_slope": negative_slope, "dropout": dropout, "return_weights": return_weights}
    return attention.returned(_gat_attention(*_lower(g, src_score, dst_score, value, edge_score, **options, draw=True)))
