"""The steps of `update_all` and `apply_edges`, for built-in functions and for users' own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdock.integrations.dgl.features import Features, Gathered
from opdock.ops import graph
from opdock.runtime.schema.call import argument_error

_ORIGINAL_IDS = "_ID"  # dgl.NID and dgl.EID, under which a sampled graph keeps its ids in the whole graph
Fields = Mapping[str, Tensor]


@dataclass(frozen=True)
class EdgeBatch:
    """What a message function gets: the features of the edges, and of their two ends."""

    src: Features
    dst: Features
    data: Features
    edges: Callable[[], tuple[Tensor, Tensor, Tensor]]  # sources, destinations and ids

    def batch_size(self) -> int:
        return self.data.rows

    __len__ = batch_size


@dataclass(frozen=True)
class NodeBatch:
    """What a function of nodes gets. A reduce function also has the messages, as [nodes, degree, ...]."""

    data: Features
    nodes: Callable[[], Tensor]
    mailbox: Fields | None = None

    def batch_size(self) -> int:
        return self.data.rows

    __len__ = batch_size


def messages(
    where: str, name: str, func: Any, g: graph.Graph, data: Mapping[str, Features], ids: Tensor | None
) -> Fields:
    """`data` has the features of "u", "v" and "e". `ids` are the edges' own, if they are part of a graph."""
    if _is_message(func):
        op, lhs, rhs, *targets = _operands(func, data)
        return {func.out_field: lhs if func.name == "copy_e" else graph.sddmm(g, op, lhs, rhs, *targets)}

    def edges() -> tuple[Tensor, Tensor, Tensor]:
        src, dst = g.edges()
        return src, dst, torch.arange(g.num_edges, dtype=src.dtype, device=g.device) if ids is None else ids

    batch = EdgeBatch(_on_edges(g, data["u"], "u"), _on_edges(g, data["v"], "v"), data["e"], edges)
    return call(where, name, func, batch)


def reduced(message_func: Any, reduce_func: Any, g: graph.Graph, data: Mapping[str, Features]) -> Fields:
    is_builtin = hasattr(reduce_func, "msg_field")
    if not is_builtin and not callable(reduce_func):
        found = f"has type {type(reduce_func).__name__}"
        raise argument_error("update_all", "reduce_func", found, "a reduce function such as sum('m', 'h')", TypeError)
    if is_builtin and _is_message(message_func) and (fused := _fused(*_operands(message_func, data))):
        _check_field(reduce_func, [message_func.out_field])
        return _spmm(g, reduce_func, *fused)
    sent = messages("update_all", "message_func", message_func, g, data, data["e"].get(_ORIGINAL_IDS))
    if is_builtin:
        _check_field(reduce_func, list(sent))
        return _spmm(g, reduce_func, "copy_rhs", None, sent[reduce_func.msg_field])

    def reduce(nodes: Tensor, mailbox: Fields) -> Fields:
        own = data["v"].at(nodes)
        return call("update_all", "reduce_func", reduce_func, NodeBatch(own, node_ids(own, lambda: nodes), mailbox))

    results: Fields = graph.reduce_by_degree(g, sent, reduce) if g.num_edges else {}
    return results


def node_ids(data: Features, positions: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Within `update_all`, DGL tells a function the ids that its nodes have in the graph that was sampled."""
    return lambda: data[_ORIGINAL_IDS] if _ORIGINAL_IDS in data else positions()


def call(where: str, name: str, func: Any, batch: EdgeBatch | NodeBatch) -> Fields:
    if not callable(func):
        raise argument_error(where, name, f"has type {type(func).__name__}", "a function of this step", TypeError)
    result = func(batch)
    if not isinstance(result, Mapping):
        raise argument_error(where, name, f"returned a {type(result).__name__}", "a dict of tensors", TypeError)
    return Features(f"{where}: the result of `{name}`", len(batch), batch.data.device, result).tensors


def _is_message(func: Any) -> bool:
    return hasattr(func, "out_field") and not hasattr(func, "msg_field")


def _operands(func: Any, data: Mapping[str, Features]) -> tuple[Any, ...]:
    """The arguments of `sddmm`."""
    if func.name.startswith("copy_"):
        return "copy_lhs", data[func.name[-1]][func.in_field], None, func.name[-1], "v"
    left, op, right = func.name.split("_")
    return op, data[left][func.lhs_field], data[right][func.rhs_field], left, right


def _fused(op: str, lhs: Tensor, rhs: Any, left: str, right: str) -> tuple[Any, ...] | None:
    """The op and the operands of an `spmm` that computes this message without storing it."""
    if op == "copy_lhs":
        return (op, lhs, None) if left == "u" else ("copy_rhs", None, lhs)
    if (left, right) == ("u", "e") and op != "dot":
        return op, lhs, rhs
    if (left, right) == ("e", "u") and op in ("add", "mul") and lhs.dtype == rhs.dtype:
        return op, rhs, lhs
    return None


def _spmm(g: graph.Graph, reduce_func: Any, op: Any, x: Tensor | None, w: Tensor | None) -> Fields:
    out = graph.spmm(g, op, reduce_func.name, x, w)
    if reduce_func.name in ("max", "min"):  # as in DGL, where a node whose messages are all masked out gets 0
        out = out.masked_fill(out.isinf(), 0)
    return {reduce_func.out_field: out}


def _check_field(reduce_func: Any, sent: list[str]) -> None:
    if reduce_func.msg_field not in sent:
        found = f"reads the message {reduce_func.msg_field!r}"
        raise argument_error("update_all", "reduce_func", found, f"one that is sent: {sent}", ValueError)


def _on_edges(g: graph.Graph, data: Features, end: Any) -> Features:
    def gather(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():  # its gradient needs no atomics
            return graph.sddmm(g, "copy_lhs", tensor, None, end)
        return tensor.index_select(0, g.edges()[end == "v"])

    return Gathered(data, g.num_edges, gather)
