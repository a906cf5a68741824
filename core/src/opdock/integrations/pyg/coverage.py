"""Which layers and calls the patch covers. The rest run PyG's own code, which also raises for what is wrong."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn.aggr import MaxAggregation, MeanAggregation, MinAggregation, SumAggregation

from opdock.integrations.pyg import originals
from opdock.ops.graph.edge_index import Layout
from opdock.ops.graph.reductions import Reduce
from opdock.runtime.base import torch_private

REDUCERS: dict[type, Reduce] = {
    SumAggregation: "sum",
    MeanAggregation: "mean",
    MaxAggregation: "max",
    MinAggregation: "min",
}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def why_layer_unsupported(layer: Any, stock: Any) -> str:
    """Why this layer must run its own code as it stands now, or an empty string. Every call asks."""
    aggregation = layer.aggr_module
    if type(aggregation) not in REDUCERS:
        return "its aggregation is not sum, mean, max or min"
    if layer.explain:
        return "it is being explained"
    if layer.decomposed_layers != 1:
        return "it has decomposed_layers"
    if layer.node_dim not in (0, -2):
        return "its node_dim is not that of [nodes, features]"
    if (
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or aggregation._forward_pre_hooks
        or aggregation._forward_hooks
        or aggregation._backward_pre_hooks
        or aggregation._backward_hooks
    ):
        return "it has a hook on a step of message passing"
    if name := originals.replaced(layer, stock):
        return f"its {name} has been replaced"
    if name := originals.replaced(aggregation, type(aggregation)):
        return f"its aggregation's {name} has been replaced"
    # Only the generated `propagate`, which comes with `collect`, reads sources from the first of a pair in this flow.
    if layer.flow != "source_to_target" and not (layer.flow == "target_to_source" and hasattr(layer, "collect")):
        return "PyG could not generate its propagate for this flow"
    return ""


def layout_of(layer: Any, x: Any, edge_index: Any, size: Any = None, *, loops: bool = False) -> Layout | None:
    """How this call reads `edge_index`, or None if it is not covered. `x` is a tensor or a pair."""
    if not _is_edge_list(edge_index) or torch_private.has_global_module_hooks() or _needs_aten_ops():
        return None
    if not isinstance(x, (tuple, list)):
        if not _is_table(x, edge_index):
            return None
        num_src = num_dst = x.shape[0]
    elif len(x) == 2 and _is_table(x[0], edge_index) and (x[1] is None or _is_table(x[1], edge_index)):
        num_src, num_dst = x[0].shape[0], None if x[1] is None else x[1].shape[0]
    else:
        return None
    if size is not None:
        if not isinstance(size, (tuple, list)) or len(size) != 2:
            return None
        for given, found in zip(size, (num_src, num_dst), strict=True):
            if given is not None and (not isinstance(given, int) or (found is not None and given != found)):
                return None
        num_dst = size[1] if num_dst is None else num_dst
    num_dst = num_src if num_dst is None else num_dst
    flipped = layer.flow == "target_to_source"
    if num_dst <= 0 or (flipped and num_src != num_dst):  # PyG then sizes the result by the sources
        return None
    return Layout(num_src, num_dst, flipped, bool(loops))


def is_edge_data(data: Any, edge_index: Tensor) -> bool:
    """Whether `data` is absent, or has a row for each edge."""
    return data is None or (_is_floats(data, edge_index) and data.ndim > 0 and data.shape[0] == edge_index.shape[1])


def is_edge_weight(weight: Any, edge_index: Tensor) -> bool:
    return weight is None or (is_edge_data(weight, edge_index) and weight.shape[1:] in ((), (1,)))


def _is_edge_list(value: Any) -> bool:
    """Not a subclass such as EdgeIndex, whose sizes and order change what PyG does."""
    if not _is_dense(value) or value.dtype not in (torch.int64, torch.int32):
        return False
    return bool(value.ndim == 2 and value.shape[0] == 2 and value.shape[1] > 0)


def _is_table(value: Any, edge_index: Tensor) -> bool:
    return _is_floats(value, edge_index) and value.ndim == 2 and value.shape[0] > 0 and value.shape[1] > 0


def _is_floats(value: Any, edge_index: Tensor) -> bool:
    return _is_dense(value) and value.dtype in _FLOATS and value.device == edge_index.device


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta


def _needs_aten_ops() -> bool:
    """torch.func, and the tracers that would record a kept graph as a constant."""
    if torch.compiler.is_compiling():
        return torch_private.transforms_active()
    return torch_private.transforms_active() or torch_private.jit_tracing() or torch_private.tracing()
