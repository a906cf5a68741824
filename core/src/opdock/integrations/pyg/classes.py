"""The allow-list of PyG's classes, and their patched subclasses."""

import functools
from collections.abc import Callable
from typing import Any

import torch_geometric
from torch import nn
from torch_geometric.nn import MessagePassing

from opdock.integrations import patching
from opdock.integrations.pyg import attention, convolutions, coverage, originals

_RELEASES = ("2.8",)  # the forwards here compute what these releases' do
_SUMS, _ATTENDS = "graph.spmm", "graph.sddmm, graph.edge_softmax, graph.spmm"
_LAYERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "GCNConv": (_SUMS, convolutions.gcn),
    "SAGEConv": (_SUMS, convolutions.sage),
    "GINConv": (_SUMS, convolutions.gin),
    "GraphConv": (_SUMS, convolutions.graph_conv),
    "GATConv": (_ATTENDS, attention.gat),
    "GATv2Conv": (_ATTENDS, attention.gat_v2),
}
_UNKNOWN = f"not exactly one of {', '.join(_LAYERS)}"


def inspect_module(module: nn.Module) -> tuple[str, str] | None:
    """The ops for this layer and why they cannot be used, which is empty if they can. None for other modules."""
    if not isinstance(module, MessagePassing):
        return None
    stock = patching.stock_class(module)
    ops = _LAYERS[stock.__name__][0] if _is_known(stock) else ""
    if ops and "forward" in vars(module) and stock is type(module):
        return ops, "another library has set this module's forward; patch the model before that"
    return ops, why_class_unsupported(stock) or coverage.why_layer_unsupported(module, stock)


def why_class_unsupported(stock: Any) -> str:
    """Why this class cannot be patched as it stands now, or an empty string."""
    if not _is_known(stock):
        return _UNKNOWN
    if ".".join(torch_geometric.__version__.split(".")[:2]) not in _RELEASES:
        return f"PyG is {torch_geometric.__version__}; the patch is for {' and '.join(_RELEASES)}"
    originals.remember_layer(stock)
    for kind in coverage.REDUCERS:
        originals.remember_aggregation(kind)
    name = originals.replaced_in_class(stock)
    return f"another library has replaced its class's {name}" if name else ""


def _is_known(stock: Any) -> bool:
    """By where it is defined, as another library may have put its own class under PyG's name."""
    return stock.__name__ in _LAYERS and bool(stock.__module__.startswith("torch_geometric.nn.conv."))


def _build(stock: Any, restore: Callable[[Any], nn.Module]) -> type[nn.Module]:
    on_graph_ops = _LAYERS[stock.__name__][1]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_on = getattr(self, patching.SETTING, False)
        if not is_on or patching.under_users_mode(self) or coverage.why_layer_unsupported(self, stock):
            return stock.forward(self, *args, **kwargs)
        return on_graph_ops(self, *args, **kwargs)

    # The compiler limits the programs that it keeps for one code object, so each class has its own.
    forward.__code__ = forward.__code__.replace(co_name=on_graph_ops.__name__)
    patched: Any = patching.subclass(stock, patching.with_signature_of(stock.forward, forward), restore)
    patched._set_jittable_templates = _generate_as_stock
    return patched  # type: ignore[no-any-return]


patched_class: Callable[[Any, Callable[[Any], nn.Module]], type[nn.Module]] = functools.cache(_build)


def _generate_as_stock(layer: Any, *args: Any, **kwargs: Any) -> None:
    """On loading a layer, PyG generates its class's `propagate`. That belongs on the stock class, for `unpatch`."""
    patched = type(layer)
    layer.__class__ = layer.opdock_stock
    try:
        layer._set_jittable_templates(*args, **kwargs)
    finally:
        layer.__class__ = patched
    originals.remember_layer(layer.opdock_stock)
