"""Layers on a graph that is too small to sort: PyG's gather and scatter, in fewer aten calls and less Python.

Each returns None for a bad id on the CPU, so that PyG raises its own error.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import aggr

from opdock.integrations.pyg import coverage, cutoffs, originals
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


def aggregated(
    layer: Any, inputs: Any = None, index: Any = None, ptr: Any = None, dim_size: Any = None, *more: Any, **named: Any
) -> Tensor | None:
    """PyG's `aggregate`, with its arithmetic. Not calling the module pays for the patched steps around it."""
    module = layer._modules.get("aggr_module")
    kind = type(module).__dict__.get("opdock_stock", type(None))
    reduce = coverage.REDUCERS.get(kind)
    if reduce is None or ptr is not None or type(dim_size) is not int or type(index) is not Tensor or more or named:
        return None
    if not cutoffs.has_few_rows(module, inputs) or not coverage.accepted.get("propagate"):
        return None
    if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
        return None
    if torch_private.has_global_module_hooks() or originals.replaced(module, originals.aggregations[kind]):
        return None
    dim, shape = layer.node_dim, inputs.shape
    try:
        if reduce in ("max", "min") or len(shape) != 2 or dim not in (0, -2) or index.ndim != 1:
            return aggr.base.scatter(inputs, index, dim, dim_size, reduce)  # type: ignore[no-any-return]
        if reduce == "mean":
            counts = inputs.new_zeros(dim_size).scatter_add_(0, index, inputs.new_ones(shape[0])).clamp(min=1)
        spread = index.view(-1, 1).expand_as(inputs)
        out: Tensor = inputs.new_zeros(dim_size, shape[1]).scatter_add_(0, spread, inputs)
        return out if reduce == "sum" else out / counts.view(-1, 1)
    except (IndexError, RuntimeError, ValueError):
        return None


def softmax(src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: Any = 0) -> Tensor | None:
    """PyG's, bit for bit. It adds 1e-16 to each sum, which is at least 1 and so stays as it is."""
    if type(src) is not Tensor or type(index) is not Tensor or ptr is not None or type(num_nodes) is not int:
        return None
    shape = src.shape
    if not src.is_floating_point() or not shape or dim not in (0, -len(shape)) or index.shape != shape[:1]:
        return None
    try:
        spread = index if len(shape) == 1 else index.view(-1, *[1] * (len(shape) - 1)).expand(shape)
        return _softmax(src, index, spread, (num_nodes, *shape[1:]))
    except (IndexError, RuntimeError):
        return None


def _softmax(logits: Tensor, index: Tensor, spread: Tensor, shape: tuple[int, ...]) -> Tensor:
    tops = logits.new_full(shape, -torch.inf).scatter_reduce_(0, spread, logits.detach(), "amax")
    powers = (logits - tops.index_select(0, index)).exp()
    return powers / powers.new_zeros(shape).scatter_add_(0, spread, powers).index_select(0, index)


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


def neighbours(layer: Any, x: Any, edge_index: Any) -> Tensor | None:
    """`reduced` for the commonest call, with the fewest questions asked. None too unless the graph is small."""
    if type(x) is not Tensor or type(edge_index) is not Tensor or edge_index.dtype != torch.int64:
        return None
    rows, ids, reduce = x.shape, edge_index.shape, coverage.REDUCERS.get(coverage.class_of(layer.aggr_module))
    if reduce is None or len(rows) != 2 or len(ids) != 2 or ids[0] != 2:
        return None
    if not (x.layout == edge_index.layout == torch.strided and x.is_floating_point()):
        return None
    if not cutoffs.is_small(layer, "messages", x, ids[1], rows[1], rows[0]):
        return None
    src, dst = _ends(layer, edge_index)
    return reduced(Unsorted(src, dst, rows[0]), x, reduce)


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
    by_head, shape = graph.dst.unsqueeze(1).expand_as(logits), (graph.num_dst, logits.shape[1])
    weights = _softmax(logits, graph.dst, by_head, shape)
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
