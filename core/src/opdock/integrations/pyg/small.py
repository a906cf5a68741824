"""Layers on a graph that is too small to sort: PyG's gather and scatter, in fewer aten calls and less Python.

Each returns None for a bad id on the CPU, so that PyG raises its own error.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import aggr

from opdock.integrations.pyg import coverage
from opdock.ops.graph.edge_index import Layout
from opdock.ops.graph.reductions import Reduce
from opdock.runtime.base import torch_private


class Unsorted(NamedTuple):
    """Stands for a Graph."""

    src: Tensor
    dst: Tensor
    num_dst: int

    def edges(self) -> tuple[Tensor, Tensor]:
        return self.src, self.dst


def covers(layer: Any, x: Any, edge_index: Any) -> bool:
    """For `gcn` and `gin`. Half types and autocast keep PyG's roundings, and a compiler needs no help."""
    if torch.compiler.is_compiling() or type(edge_index) is not Tensor or edge_index.dtype != torch.int64:
        return False
    if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.float64) or torch_private.any_autocast():
        return False
    if not (x.is_cpu or x.is_cuda):  # it has been timed on no other
        return False
    return x.is_contiguous() and coverage.REDUCERS.get(coverage.class_of(layer.aggr_module)) == "sum"


def _ends(layer: Any, edge_index: Tensor) -> tuple[Tensor, ...]:
    return edge_index.unbind() if layer.flow == "source_to_target" else edge_index.unbind()[::-1]


def _added(out: Tensor, dst: Tensor, messages: Tensor) -> Tensor:
    return out.scatter_add_(0, dst.unsqueeze(1).expand_as(messages), messages)


def gcn(layer: Any, x: Tensor, edge_index: Tensor) -> Tensor | None:
    """Without edge weights. A self-loop's message is cleared, as removing the loop would wait for the device."""
    src, dst = _ends(layer, edge_index.clone())  # PyG's backward keeps a copy too
    others = src != dst
    try:
        scales = x.new_ones(x.shape[0]).scatter_add_(0, dst, others.to(x.dtype)).rsqrt_()
        weights = scales.index_select(0, src).mul_(scales.index_select(0, dst))
    except (IndexError, RuntimeError):
        return None
    rows, own = layer.lin(x), scales.square_()[:, None]
    out = rows * own if layer.bias is None else torch.addcmul(layer.bias, rows, own)
    return _added(out, dst, torch.where(others[:, None], rows.index_select(0, src) * weights[:, None], 0))


def gin(layer: Any, x: Tensor, edge_index: Tensor) -> Any:
    src, dst = _ends(layer, edge_index)
    try:
        out = _added(x * (layer.eps + 1), dst, x.index_select(0, src))
    except (IndexError, RuntimeError):
        return None
    return layer.nn(out)


def unsorted(ids: Tensor, layout: Layout) -> Unsorted:
    """For [2, edges] ids that have whichever self-loops they should."""
    first, second = (ids if ids.dtype == torch.int64 else ids.long()).unbind()
    return Unsorted(second, first, layout.num_dst) if layout.flipped else Unsorted(first, second, layout.num_dst)


def gathered(graph: Unsorted, of_sources: Tensor, of_destinations: Tensor) -> tuple[Tensor, Tensor] | None:
    try:
        return of_sources.index_select(0, graph.src), of_destinations.index_select(0, graph.dst)
    except (IndexError, RuntimeError):
        return None


def attend(layer: Any, graph: Unsorted, logits: Tensor, messages: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sums of [edges, heads, channels] messages, and the weights after dropout. It rounds as PyG does."""
    dst, shape = graph.dst, (graph.num_dst, logits.shape[1])
    by_head = dst.unsqueeze(1).expand_as(logits)
    tops = logits.new_full(shape, -torch.inf).scatter_reduce_(0, by_head, logits.detach(), "amax")
    powers = (logits - tops.index_select(0, dst)).exp()
    weights = powers / powers.new_zeros(shape).scatter_add_(0, by_head, powers).index_select(0, dst)
    if layer.dropout:
        weights = F.dropout(weights, layer.dropout, layer.training)
    messages = weights.unsqueeze(2) * messages
    index = by_head.unsqueeze(2).expand_as(messages)
    return messages.new_zeros(*shape, messages.shape[2]).scatter_add_(0, index, messages), weights


def reduced(graph: Unsorted, x: Tensor, reduce: Reduce) -> Tensor | None:
    """Of the rows of each node's sources. It rounds as PyG does."""
    src, dst, num_dst = graph
    try:
        if reduce in ("max", "min"):
            return aggr.base.scatter(x.index_select(0, src), dst, 0, num_dst, reduce)  # type: ignore[no-any-return]
        out = _added(x.new_zeros(num_dst, x.shape[1]), dst, x.index_select(0, src))
    except (IndexError, RuntimeError):
        return None
    if reduce == "sum":
        return out
    return out / x.new_zeros(num_dst).scatter_add_(0, dst, x.new_ones(dst.shape)).clamp_(min=1).unsqueeze(1)
