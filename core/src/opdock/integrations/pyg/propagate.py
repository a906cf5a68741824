"""Fuses a layer's gather, message and aggregation.

PyG's own `propagate` runs, on a stand-in for the layer that puts off the first two until the third. So sizes, flows,
errors and `update` stay PyG's, and whatever turns out not to be covered is computed there as usual.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.integrations.pyg import coverage, cutoffs, linear, originals
from opdock.integrations.pyg.convolutions import over_edges
from opdock.ops.graph.edge_index import Edges, Layout


class Rows:
    """`table[index]`, not yet gathered."""

    def __init__(self, table: Tensor, index: Tensor) -> None:
        self.table, self.index = table, index


class Messages(NamedTuple):
    """One call of `message`. Its arguments that end in `_i` and `_j` hold a row for each node, not for each edge."""

    layer: Any
    arguments: dict[str, Any]
    edges: Edges
    layout: Layout
    dim: int  # of the nodes and edges. Only linear messages may have another than 0
    by_forward: bool  # PyG's own forward made the call, and wants no attention weights


class Fusion(NamedTuple):
    op: str
    work: cutoffs.Work
    source: str  # the argument of `message` that says how wide the messages are
    run: Callable[[Messages], Tensor | None]  # the aggregated messages, or None if it does not cover them


def copies_or_scales(messages: Messages) -> Tensor | None:
    arguments, code = messages.arguments, originals.function_of(messages.layer, "message").__code__
    given = tuple(name for name, value in arguments.items() if value is not None)
    form = linear.weight_of(code, given, tuple(name for name in arguments if name not in given))
    if form is None:
        return None
    weight: Any = None
    (name, steps), x = form, arguments[linear.source_of(code)]
    if name:
        if name.endswith(("_i", "_j")) or not coverage.is_rows(weight := arguments[name], messages.edges):
            return None
        for method, args in steps:
            weight = getattr(weight, method)(*args)
        if weight.ndim > x.ndim:
            return None
        weight = weight[(None,) * (x.ndim - weight.ndim)].movedim(messages.dim, 0) if messages.dim else weight
        if weight.ndim != x.ndim or weight.shape[0] != coverage.count_of(messages.edges):
            return None
        if not all(a == b or a == 1 or b == 1 for a, b in zip(weight.shape[1:], x.shape[1:], strict=True)):
            return None
    out = reduced(messages, x, weight)
    return out.movedim(0, messages.dim).contiguous() if messages.dim else out


def reduced(messages: Messages, x: Tensor, weight: Tensor | None = None) -> Tensor:
    layer, reducers = messages.layer, coverage.reducers_of(messages.layer.aggr_module)
    # These gradients keep `x`, to which PyG's code leaves its caller free to write before backward.
    of_extremes = x.requires_grad and ("max" in reducers or "min" in reducers)
    if torch.is_grad_enabled() and (of_extremes or (weight is not None and weight.requires_grad)):
        x = x.clone()
    return over_edges(layer, messages.edges, messages.layout, x, weight)


def fusion_of(layer: Any, stock: Any) -> tuple[Fusion | None, str]:
    """How this layer's messages may be fused as it stands now, or why they cannot be."""
    name, fusion, reason = layer.opdock_known, layer.opdock_fusion, "its message is not linear"
    if fusion is not None and not (reason := coverage.why_message_unsupported(layer, stock, name)):
        return fusion, ""
    code = getattr(originals.function_of(layer, "message"), "__code__", None)
    if code is not None and (source := linear.source_of(code)):
        return Fusion("graph.spmm", "messages", source, copies_or_scales), ""
    return None, reason


def propagate(
    layer: Any, stock: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], by_forward: bool = False
) -> Any:
    edge_index: Any = args[0] if args else kwargs.get("edge_index")
    if not coverage.is_on(layer):
        return stock.propagate(layer, *args, **kwargs)
    fusion, reason = fusion_of(layer, stock)
    edges = _edges_of(layer, edge_index) if fusion is not None else None
    if fusion is not None and edges is not None and not _is_slower(layer, fusion, edges, kwargs):
        reason = coverage.why_propagate_unsupported(layer, stock)
        if not reason:
            flipped = edge_index.layout != torch.strided or layer.flow != "source_to_target"
            return stock.propagate(_Deferring(layer, fusion, edges, flipped, by_forward), *args, **kwargs)
    if reason:
        cutoffs.say_why(type(layer).__name__, f"{reason}, so only its aggregation and softmax can be replaced")
    return stock.propagate(layer, *args, **kwargs)


def is_small(layer: Any, work: cutoffs.Work, edge_index: Any, x: Any) -> bool:
    """A shortcut for `_is_slower`, from unchecked arguments. Each id counts as an edge, as in a sparse matrix."""
    if type(x) is tuple and x:
        x = x[0]
    if type(x) is not Tensor or not isinstance(edge_index, Tensor) or type(edges := edge_index.numel()) is not int:
        return False
    shape, dim = x.shape, layer.node_dim
    nodes = shape[dim] if -len(shape) <= dim < len(shape) else 0
    return nodes > 0 and cutoffs.is_small(layer, work, x, edges, shape.numel() // nodes, nodes)


def _edges_of(layer: Any, edge_index: Any) -> Edges | None:
    """None too where PyG would call `message_and_aggregate`. A sparse matrix has the destinations as its rows."""
    fuses = getattr(layer, "fuse", True)
    if (edges := coverage.edge_list_of(edge_index)) is not None:
        return None if fuses and edges.sorted_row == 1 and getattr(layer, "SUPPORTS_FUSED_EDGE_INDEX", True) else edges
    edges = None if fuses else coverage.entries_of(edge_index)
    return None if edges is None or edge_index.layout == torch.sparse_csc else edges


def _is_slower(layer: Any, fusion: Fusion, edges: Edges, kwargs: Mapping[str, Any]) -> bool:
    x: Any = kwargs.get(fusion.source[:-2])
    x = x[0] if isinstance(x, (tuple, list)) and x else x
    if not coverage.is_rows(x, edges) or not -x.ndim <= layer.node_dim < x.ndim:
        return True
    nodes = x.shape[layer.node_dim]
    return cutoffs.is_slower(layer, fusion.work, x, coverage.count_of(edges), x.numel() // nodes, x.shape[-1], nodes)


class _Deferring:
    """Stands for a layer in its `propagate`."""

    def __init__(self, layer: Any, fusion: Fusion, edges: Edges, flipped: bool, by_forward: bool) -> None:
        self._layer, self._fusion, self._edges = layer, fusion, edges
        self._flipped, self._by_forward = flipped, by_forward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def collect(self, *args: Any) -> Any:
        return self._layer.opdock_stock.collect(self, *args)

    def _collect(self, *args: Any) -> Any:
        return self._layer.opdock_stock._collect(self, *args)

    def _lift(self, *args: Any) -> Any:
        return self._layer.opdock_stock._lift(self, *args)

    def _index_select(self, table: Tensor, index: Tensor) -> Rows:
        return Rows(table, index)

    def message(self, **arguments: Any) -> dict[str, Any]:
        return arguments

    def aggregate(self, arguments: dict[str, Any], **options: Any) -> Any:
        messages = self._messages(arguments, options.get("dim_size"))
        if messages is not None and (out := self._fusion.run(messages)) is not None:
            return out
        layer = self._layer
        cutoffs.say_why(type(layer).__name__, "its message is not linear in these arguments")
        return layer.aggregate(layer.message(**self._gathered(arguments)), **options)

    def update(self, inputs: Any, **arguments: Any) -> Any:
        layer, arguments = self._layer, self._gathered(arguments)
        function = originals.function_of(layer, "update")
        # Dynamo guards a function that it finds on a class, but not a module's method.
        if torch.compiler.is_compiling() and function is layer.opdock_stock.update:
            return layer.opdock_stock.update(layer, inputs, **arguments)
        return layer.update(inputs, **arguments)

    def _gathered(self, arguments: dict[str, Any]) -> dict[str, Any]:
        select = self._layer._index_select
        return {name: select(x.table, x.index) if isinstance(x, Rows) else x for name, x in arguments.items()}

    def _messages(self, arguments: dict[str, Any], num_dst: Any) -> Messages | None:
        source, node_dim = arguments.get(self._fusion.source), self._layer.node_dim
        if not isinstance(source, Rows) or type(num_dst) not in (int, torch.SymInt) or num_dst <= 0:
            return None
        ndim, tables = source.table.ndim, dict(arguments)
        dim = node_dim % ndim
        is_single = coverage.class_of(self._layer.aggr_module) in coverage.REDUCERS
        if dim and not (is_single and self._fusion.run is copies_or_scales):
            return None
        num_src = source.table.shape[dim]
        for name, value in arguments.items():
            if isinstance(value, Rows):
                table = value.table
                if not coverage.is_rows(table, self._edges) or node_dim % table.ndim != dim:
                    return None
                if table.shape[dim] != (num_src if name.endswith("_j") else num_dst):
                    return None
                tables[name] = table.movedim(dim, 0) if dim else table
        layout = Layout(num_src, num_dst, self._flipped, False)
        return Messages(self._layer, tables, self._edges, layout, dim, self._by_forward)


class InOwnForward:
    """Stands for a layer in PyG's own forward, so that a fusion knows who calls it."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def propagate(self, *args: Any, **kwargs: Any) -> Any:
        return propagate(self._layer, self._layer.opdock_stock, args, kwargs, True)
