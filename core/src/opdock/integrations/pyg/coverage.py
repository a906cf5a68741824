"""Which layers and calls each replacement covers. The rest run PyG's own code, which also raises for what is wrong."""

from typing import Any

import torch
import torch_geometric
from torch import Tensor, nn
from torch_geometric.nn import aggr
from torch_geometric.nn.aggr.fused import FusedAggregation

from opdock.integrations import patching
from opdock.integrations.pyg import originals
from opdock.ops.graph.edge_index import Edges, Layout
from opdock.ops.graph.reductions import Reduce
from opdock.runtime.base import torch_private

REDUCERS: dict[type, Reduce] = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
WATCHED_AGGREGATIONS = (*REDUCERS, aggr.MultiAggregation, FusedAggregation)
# By the name of a layer or function of this release of PyG, whether opdock's code for it has been seen to agree.
accepted: dict[str, bool] = {}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def class_of(module: Any) -> Any:
    """`patching.stock_class`, in a form that Dynamo traces."""
    cls: Any = type(module)
    return cls.opdock_stock if isinstance(module, patching.Patched) and cls is cls.opdock_patched else cls


def why_not_accepted(name: str) -> str:
    return "" if accepted.get(name, False) else f"opdock's {name} could not be shown to agree with this PyG's"


def why_propagate_unsupported(layer: Any, stock: Any) -> str:
    """Why this layer must gather its messages itself as it stands now, or an empty string. Every call asks."""
    if getattr(layer, "explain", False):
        return "it is being explained"
    if getattr(layer, "decomposed_layers", 1) != 1:
        return "it has decomposed_layers"
    if name := originals.replaced(layer, originals.layers[stock].propagate):
        return f"its {name} is not PyG's"
    if reason := why_not_accepted("propagate") or _why_aggregation_unsupported(layer.aggr_module):
        return reason
    if (
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or torch_private.has_global_module_hooks()
    ):
        return "it has a hook on a step of message passing"
    return ""


def why_message_unsupported(layer: Any, stock: Any, name: str) -> str:
    """The same for opdock's code for the `message` of PyG's layer of that name, once `propagate` is supported."""
    if changed := originals.replaced(layer, originals.layers[stock].message):
        return f"its {changed} is not PyG's"
    return why_not_accepted(name)


def why_forward_unsupported(layer: Any, stock: Any, name: str) -> str:
    if changed := originals.replaced(layer, originals.layers[stock].forward):
        return f"its {changed} is not PyG's"
    if reason := why_propagate_unsupported(layer, stock) or why_message_unsupported(layer, stock, name):
        return reason
    if layer.node_dim not in (0, -2):
        return "its node_dim is not that of [nodes, features]"
    if layer._edge_update_forward_pre_hooks or layer._edge_update_forward_hooks:
        return "it has a hook on a step of message passing"
    # Only the generated `propagate`, which comes with `collect`, reads sources from the first of a pair in this flow.
    if layer.flow != "source_to_target" and not (layer.flow == "target_to_source" and hasattr(layer, "collect")):
        return "PyG could not generate its propagate for this flow"
    return ""


def reducers_of(aggregation: Any) -> list[Reduce]:
    """Empty unless it is sum, mean, max or min, or several of those."""
    if (kind := class_of(aggregation)) is not aggr.MultiAggregation:
        return [REDUCERS[kind]] if kind in REDUCERS else []
    parts = list(aggregation.aggrs)
    return [REDUCERS[class_of(part)] for part in parts] if all(class_of(part) in REDUCERS for part in parts) else []


def _why_aggregation_unsupported(aggregation: Any) -> str:
    parts = [aggregation]
    if class_of(aggregation) not in REDUCERS:
        if not reducers_of(aggregation):
            return "its aggregation is not sum, mean, max or min"
        fused, names = aggregation.fused_aggr, [class_of(part).__name__ for part in aggregation.aggrs]
        if class_of(fused) is not FusedAggregation or fused.aggr_names != names:
            return "its list of aggregations has been edited"
        parts += [fused, *aggregation.aggrs]
    for part in parts:
        if part._forward_pre_hooks or part._forward_hooks or part._backward_pre_hooks or part._backward_hooks:
            return "it has a hook on its aggregation"
        if name := originals.replaced(part, originals.aggregations[class_of(part)]):
            return f"its aggregation's {name} is not PyG's"
    return ""


def edge_list_of(value: Any) -> Edges | None:
    """For a [2, edges] tensor with an edge, or outside compiled code an EdgeIndex."""
    sorted_row = None
    if type(value) is torch_geometric.EdgeIndex and not torch.compiler.is_compiling():
        value, sorted_row = value.as_tensor(), 0 if value.is_sorted_by_row else 1 if value.is_sorted_by_col else None
    if is_ids(value) and value.ndim == 2 and value.shape[0] == 2 and value.shape[1] > 0:
        return Edges((value,), value, sorted_row)
    return None


def entries_of(matrix: Any) -> Edges | None:
    """For a sparse matrix with an entry. The first row of ids holds its rows, or for CSC its columns."""
    if torch.compiler.is_compiling() or type(matrix) not in (Tensor, nn.Parameter) or matrix.layout == torch.strided:
        return None
    if matrix.layout == torch.sparse_csr:
        ids: tuple[Tensor, ...] = matrix.crow_indices(), matrix.col_indices()
    elif matrix.layout == torch.sparse_csc:
        ids = matrix.ccol_indices(), matrix.row_indices()
    elif matrix.layout == torch.sparse_coo and matrix.is_coalesced():
        ids = (matrix.indices(),)
    else:
        return None
    is_plain = matrix.ndim == 2 and matrix.dense_dim() == 0 and is_ids(ids[-1]) and ids[-1].numel() > 0
    return Edges(ids, matrix, 0) if is_plain else None


def count_of(edges: Edges) -> int:
    return edges.ids[-1].shape[-1]


def read_call(
    layer: Any, x: Any, edge_index: Any, size: Any = None, *, loops: bool = False
) -> tuple[Edges, Layout] | None:
    """How a forward reads `edge_index`, or None if the call is not covered. `x` is a tensor or a pair."""
    if (edges := edge_list_of(edge_index)) is None:
        return None
    if not isinstance(x, (tuple, list)):
        if not _is_table(x, edges):
            return None
        num_src = num_dst = x.shape[0]
    elif len(x) == 2 and _is_table(x[0], edges) and (x[1] is None or _is_table(x[1], edges)):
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
    if type(edge_index) is torch_geometric.EdgeIndex:  # its own sizes take the place of `size`
        rows, columns = edge_index.sparse_size()
        if size is not None or rows not in (None, num_src) or columns not in (None, num_dst):
            return None
    return edges, Layout(num_src, num_dst, flipped, bool(loops))


def is_edge_data(data: Any, edges: Edges) -> bool:
    """Whether `data` is absent, or has a row for each edge."""
    return data is None or (is_rows(data, edges) and data.shape[0] == count_of(edges))


def is_edge_weight(weight: Any, edges: Edges) -> bool:
    return weight is None or (is_edge_data(weight, edges) and weight.shape[1:] in ((), (1,)))


def is_rows(value: Any, edges: Edges) -> bool:
    """Whether it has floating-point rows, on the device of `edges`."""
    if not _is_dense(value) or value.dtype not in _FLOATS or value.device != edges.ids[0].device:
        return False
    return not (value.ndim == 0 or value.numel() == 0)  # torch 2.7 cannot trace `bool` of a symbolic size


def is_ids(value: Any) -> bool:
    return _is_dense(value) and value.dtype in (torch.int64, torch.int32)


def _is_table(value: Any, edges: Edges) -> bool:
    return is_rows(value, edges) and value.ndim == 2


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta


def is_on(module: Any) -> bool:
    """False once it is unpatched, and wherever PyG's own aten ops must be seen."""
    return getattr(module, patching.SETTING, False) and not _needs_aten_ops() and not patching.under_users_mode(module)


def _needs_aten_ops() -> bool:
    """torch.func, and the tracers that would record a kept graph as a constant."""
    if torch.compiler.is_dynamo_compiling():
        return torch_private.transforms_active()
    return torch_private.transforms_active() or torch_private.jit_tracing() or torch_private.tracing()
