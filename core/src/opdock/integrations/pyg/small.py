"""GCNConv and GINConv on a graph that is too small to sort: PyG's gather and scatter, in fewer aten calls.

Each returns None for a bad id on the CPU, so that PyG raises its own error.
"""

from typing import Any

import torch
from torch import Tensor

from opdock.integrations.pyg import coverage
from opdock.runtime.base import torch_private


def covers(layer: Any, x: Any, edge_index: Any) -> bool:
    """Half types and autocast keep PyG's roundings, and a compiler needs no help."""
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
    return out.scatter_add_(0, dst[:, None].expand_as(messages), messages)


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
