"""reduce_by_degree: a user's own reduction, run on all the nodes of one in-degree at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opdock.ops.graph.csr import DST
from opdock.ops.graph.in_edges import expanded
from opdock.ops.graph.structure import Graph, grouped
from opdock.ops.indices import sort_ids
from opdock.runtime.schema.call import argument_error

_NAME = "graph.reduce_by_degree"


def reduce_by_degree(g: Graph, messages: Tensor | Mapping[str, Tensor], fn: Callable[[Tensor, Any], Any]) -> Any:
    """Call `fn(nodes, mailbox)` for each in-degree above 0 in ascending order, and put its rows at their nodes.

    `messages` is [edges, ...] or a dict of such, and `mailbox` the same with [nodes, degree, ...], by ascending edge
    id. `fn` returns [nodes, ...] or a dict of such. A node without edges gets zeros; with no edges at all, `fn` is not
    called and the zeros are shaped like the messages. It reads the degrees on the host, so it cannot be compiled.
    """
    table, offsets = grouped(_NAME, g, DST)
    inputs = _by_key("messages", messages, g.num_edges, g.device)
    if not callable(fn):
        raise argument_error(_NAME, "fn", f"has type {type(fn).__name__}", "a function", TypeError)
    degrees = g.in_degrees()
    ordered, nodes = sort_ids(degrees.long(), g.num_edges)
    buckets = [pair for pair in zip(*(t.tolist() for t in ordered.unique(return_counts=True)), strict=True) if pair[0]]
    sizes = [degree * count for degree, count in buckets]
    if sum(sizes) != g.num_edges:
        raise argument_error(_NAME, "g", "has a destination out of range", f"ids below {g.num_dst}", IndexError)
    if not buckets:  # a sum of no rows, which keeps the messages in the autograd graph
        return _like(
            messages,
            {key: t.sum(0, dtype=t.dtype).expand(g.num_dst, *t.shape[1:]).clone() for key, t in inputs.items()},
        )

    # One gather and one split, so that backward costs one pass however many degrees there are.
    order = table[2].index_select(0, expanded((offsets.long().index_select(0, nodes), ordered), g.num_edges)[1])
    mail = {key: tensor.index_select(0, order).split(sizes) for key, tensor in inputs.items()}
    nodes = nodes[g.num_dst - sum(count for _, count in buckets) :]
    results: list[dict[Any, Tensor]] = []
    start = 0
    for bucket, (degree, count) in enumerate(buckets):
        # Copies, which `fn` may write to: autograd forbids that on the views that `split` makes.
        mailbox = {key: parts[bucket].unflatten(0, (count, degree)).clone() for key, parts in mail.items()}
        returned = fn(nodes[start : start + count].to(degrees.dtype, copy=True), _like(messages, mailbox))
        results.append(_by_key("fn's result", returned, count, g.device))
        if _layout(results[-1]) != _layout(results[0]):
            found, expected = f"is {_layout(results[-1])} for degree {degree}", f"{_layout(results[0])}, as before"
            raise argument_error(_NAME, "fn's result", found, expected, ValueError)
        start += count
    rows = {key: torch.cat([result[key] for result in results]) for key in results[0]}
    return _like(
        returned, {key: t.new_zeros(g.num_dst, *t.shape[1:]).index_copy(0, nodes, t) for key, t in rows.items()}
    )


def _by_key(name: str, value: Any, rows: int, device: torch.device) -> dict[Any, Tensor]:
    tensors = dict(value) if isinstance(value, Mapping) else {None: value}
    for key, tensor in tensors.items():
        label = name if key is None else f"{name}[{key!r}]"
        if not isinstance(tensor, Tensor):
            raise argument_error(_NAME, label, f"has type {type(tensor).__name__}", "a tensor", TypeError)
        if tensor.shape[:1] != (rows,):
            raise argument_error(_NAME, label, f"has shape {list(tensor.shape)}", f"[{rows}, ...]", ValueError)
        if tensor.device != device:
            raise argument_error(_NAME, label, f"is on {tensor.device}", f"{device}, as the graph is", ValueError)
    return tensors


def _like(model: Any, tensors: dict[Any, Tensor]) -> Any:
    return tensors if isinstance(model, Mapping) else tensors[None]


def _layout(tensors: Mapping[Any, Tensor]) -> Any:
    layouts = {key: (list(tensor.shape[1:]), tensor.dtype) for key, tensor in tensors.items()}
    return layouts.get(None, layouts)
