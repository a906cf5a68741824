"""The layers of PyG for which opdock has code of its own, beyond what any layer gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from opdock.integrations.pyg import attention, convolutions, propagate
from opdock.integrations.pyg.propagate import Fusion, Messages


class Known(NamedTuple):
    op: str
    options: str  # all that its constructor may take. One more could change what it computes
    forward: Callable[..., Any] | None = None
    fusion: Fusion | None = None
    declines: Callable[..., bool] | None = None  # tells cheaply, from any arguments, that `forward` would gain nothing


def _rgcn_messages(messages: Messages) -> Tensor | None:
    """One relation's sources, as they are."""
    arguments = messages.arguments
    return propagate.reduced(messages, arguments["x_j"]) if arguments["edge_type_ptr"] is None else None


_GAT = "in_channels out_channels heads concat negative_slope dropout add_self_loops edge_dim fill_value bias residual"
LAYERS = {
    "GCNConv": Known(
        "graph.spmm",
        "in_channels out_channels improved cached add_self_loops normalize bias",
        convolutions.gcn,
        declines=convolutions.gcn_declines,
    ),
    "GINConv": Known("graph.spmm", "nn eps train_eps", convolutions.gin),
    "SAGEConv": Known(
        "graph.spmm", "in_channels out_channels aggr normalize root_weight project bias", convolutions.sage
    ),
    "GATConv": Known("graph.gat_attention", _GAT, attention.gat),
    "GATv2Conv": Known("graph.gatv2_attention", f"{_GAT} share_weights", attention.gat_v2),
    "TransformerConv": Known(
        "graph.dot_attention",
        "in_channels out_channels heads concat beta dropout edge_dim bias root_weight",
        attention.transformer,
        Fusion("graph.dot_attention", "attention", "value_j", attention.transformer_messages),
    ),
    "HGTConv": Known(
        "graph.dot_attention",
        "in_channels out_channels metadata heads",
        attention.hgt,
        Fusion("graph.dot_attention", "attention", "v_j", attention.hgt_messages),
        attention.hgt_declines,
    ),
    "HANConv": Known(
        "graph.gat_attention",
        "in_channels out_channels metadata heads negative_slope dropout",
        fusion=Fusion("graph.gat_attention", "attention", "x_j", attention.han_messages),
    ),
    "RGCNConv": Known(
        "graph.spmm",
        "in_channels out_channels num_relations num_bases num_blocks aggr root_weight is_sorted bias",
        fusion=Fusion("graph.spmm", "messages", "x_j", _rgcn_messages),
    ),
}


def base_of(stock: type) -> type | None:
    """The known class that it is or derives from. By where it is defined, as others may take PyG's names."""
    return next(
        (c for c in stock.__mro__ if c.__name__ in LAYERS and c.__module__.startswith("torch_geometric.nn.conv.")), None
    )
