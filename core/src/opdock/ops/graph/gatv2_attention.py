"""gatv2_attention: GATv2's scores, their softmax and the weighted sum. `attention` has the kernels' contract."""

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

_NAME = "graph.gatv2_attention"
_OPERANDS = Operands(
    {
        "src": ("u", "heads", "width"),
        "dst": ("v", "heads", "width"),
        "att": ("heads", "width"),
        "edge": ("e", "heads", "width"),
    },
    value="src",
    scored=("src", "dst", "att", "edge"),
    option="negative_slope",
)


def _sums(walk: EdgeChunks, operands: Any, part: slice) -> Tensor:
    src, dst, _, edge = operands
    return summed(walk, part, (src, "u"), (dst, "v"), (edge, "e"))


def _attention(walk: EdgeChunks, operands: Any, keep: Tensor | None, slope: float, dropout: float) -> Attention:
    att: Tensor = operands[2]

    def score(part: slice) -> Tensor:
        return (F.leaky_relu(_sums(walk, operands, part), slope) * att).sum(2)

    return Attention(walk, score, operands, operands[0], None, keep, dropout)


def _forward(call: Call, *arguments: Any) -> tuple[Any, ...]:
    keep, by_dst, dst_offsets = arguments[4:7]
    walk = EdgeChunks.grouped(by_dst, dst_offsets, "v")
    return _attention(walk, arguments[:4], keep, call["negative_slope"], call["dropout"]).forward(
        call["return_weights"]
    )


def _backward(call: Call, grad_out: Tensor, grad_weights: Tensor | None, *saved: Any) -> tuple[Tensor | None, ...]:
    *operands, keep, by_dst, dst_offsets, by_src, src_offsets, stats = saved
    inward, outward = EdgeChunks.grouped(by_dst, dst_offsets, "v"), EdgeChunks.grouped(by_src, src_offsets, "u")
    slope, att, features = call["negative_slope"], operands[2], grad_out.shape[1:]
    kept, grad = _attention(inward, operands, keep, slope, call["dropout"]).backward(grad_out, grad_weights, stats)
    by_edge = Operand(grad[:, :, None], "e")

    def of_sums(walk: EdgeChunks, part: slice) -> Tensor:
        found = walk.read(by_edge, part) * att
        return torch.where(_sums(walk, operands, part) > 0, found, found * slope)

    def of_att(part: slice) -> Tensor:
        return inward.read(by_edge, part) * F.leaky_relu(_sums(inward, operands, part), slope)

    def at_nodes(walk: EdgeChunks) -> Tensor:
        return walk.checked(walk.fold(partial(of_sums, walk), features, "sum"))

    return attention.gradients(
        call,
        src=lambda: at_nodes(outward) + weighted_sums(outward, grad_out, "v", kept),
        dst=lambda: at_nodes(inward),
        att=lambda: torch.stack([of_att(part).sum(0) for part in inward.parts(features)]).sum(0),
        edge=lambda: inward.each(partial(of_sums, inward), features, call["edge"].dtype),
    )


@define_op(
    _NAME,
    **_OPERANDS.declaration(),
    forward=_forward,
    backward=_backward,
    samples=samples.gatv2_attention,
    workload=samples.gatv2_attention_workload,
)
def _gatv2_attention(
    src: Tensor,
    dst: Tensor,
    att: Tensor,
    edge: Tensor | None,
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
    """gatv2_attention on a graph's tensors. The gradient of `src` is that of the score plus that of the value.

    The score is `att . leaky_relu((src[u] + dst[v]) + edge[e])`, whose derivative at 0 is the slope.
    """
    given = src, dst, att, edge
    walk = EdgeChunks.grouped(by_dst, dst_offsets, "v").at_once()
    wide = [None if tensor is None else widen(tensor) for tensor in given]
    out, weights, _ = _attention(walk, wide, keep, negative_slope, dropout).forward(return_weights)
    return out.to(src.dtype), None if weights is None else weights.to(attention.promoted(given))


def _lower(
    g: Graph,
    src: Tensor,
    dst: Tensor,
    att: Tensor,
    edge: Tensor | None = None,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
    draw: bool = False,
) -> tuple[Any, ...]:
    operands = src, dst, att, edge
    graph = attention.graph_arguments(_NAME, g, *operands)
    keep = attention.dropout_mask(g, dropout, operands, draw)
    return *operands, keep, *graph, negative_slope, dropout, return_weights


@wrapper_of(_gatv2_attention, _lower)
def gatv2_attention(
    g: Graph,
    src: Tensor,
    dst: Tensor,
    att: Tensor,
    edge: Tensor | None = None,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """GATv2's attention: each node sums `src[u]` over its incoming edges, weighted by a softmax of their scores.

    The score of edge e from u to v is `att . leaky_relu(src[u] + dst[v] + edge[e])`. `att` is [heads, width] and the
    others are [rows, heads, width]. The result is [num_dst, heads, width], and 0 for a node without edges. With
    `return_weights` it is followed by the [edges, heads] weights, before dropout.
    """
    options: dict[str, Any] = {"negative_slope": negative_slope, "dropout": dropout, "return_weights": return_weights}
    return attention.returned(_gatv2_attention(*_lower(g, src, dst, att, edge, **options, draw=True)))
