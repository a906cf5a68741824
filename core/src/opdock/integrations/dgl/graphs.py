"""Converts DGL's graphs to Graphs, once each.

A conversion is cached on the graph's index, the C++ structure that copies and `local_var` share. DGL gives a graph a
new index when it adds or removes anything, but an index shares memory with the id tensors of its user.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from opdock.integrations.dgl.function import ALL
from opdock.ops.graph import Graph, ids, structure
from opdock.ops.graph.stream_cache import is_keepable, is_readable
from opdock.ops.indices import INT32_MAX
from opdock.runtime.schema.call import argument_error
from opdock.runtime.schema.signature import check_choice

T = TypeVar("T")


@dataclass(frozen=True)
class GraphIndex:
    """The index of opdock's own DGLGraph, with as much as `dgl.ops` asks of one before it calls a kernel."""

    structure: Graph

    def number_of_etypes(self) -> int:
        return 1

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a function of DGL's wants `{name}`, which DGL's graphs have and opdock's DGLGraph lacks")


class _Conversion(NamedTuple):
    graph: Graph
    copies: list[Tensor]  # of the ids that it was made from
    views: list[Tensor] | None  # of those ids, where DGL holds them as they are, which saves asking it again


@dataclass
class _Slot:
    conversion: _Conversion | None = None


def from_dgl(g: Any) -> Graph:
    """The edges of a graph or block with one edge type, under their ids. Features are not taken."""
    if not hasattr(g, "canonical_etypes"):
        raise argument_error("from_dgl", "g", f"has type {type(g).__name__}", "a DGLGraph", TypeError)
    if len(g.canonical_etypes) != 1:
        found = f"has {len(g.canonical_etypes)} edge types"
        raise argument_error("from_dgl", "g", found, "one; pick it with g[etype]", ValueError)
    return from_index(g._graph)


def as_graph(where: str, name: str, g: Any) -> Graph:
    if isinstance(g, Graph):
        return g
    if not hasattr(g, "canonical_etypes"):
        raise argument_error(where, name, f"has type {type(g).__name__}", "a Graph or a DGLGraph", TypeError)
    return from_dgl(g)


def from_index(index: Any) -> Graph:
    if isinstance(index, GraphIndex):
        return index.structure
    return eagerly(_converted)(index)


def eagerly(function: Callable[..., T]) -> Callable[..., T]:
    """Kept from torch.compile, which cannot trace DGL's index anyway. As a decorator, `disable` would import Dynamo."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def chosen_ids(where: str, name: str, which: ids.Ids | str, count: int, device: torch.device) -> Tensor | None:
    """Some of `count` nodes or edges, or None for `dgl.ALL`."""
    if isinstance(which, str):
        check_choice(where, name, which, (ALL,))
        return None
    chosen = ids.as_ids(where, name, which, device)
    ids.check_ranges(where, (name, chosen, count))
    return chosen


def edge_subset(g: Graph, chosen: Tensor) -> Graph:
    """Those edges, in that order, between all the nodes."""
    src, dst = (end.index_select(0, chosen) for end in g.edges())
    return structure.unchecked(src, dst, (g.num_src, g.num_dst))


def is_convertible(index: Any) -> bool:
    """A Graph's node ids are int32."""
    return _slot(index, 0).conversion is not None or max(_sizes(index)) < INT32_MAX


def share_conversion(index: Any, etype: int, relation: Any) -> None:
    """`relation` is a new index for one edge type of `index`. DGL makes one for each `update_all`."""
    relation._cache["opdock", 0] = _slot(index, etype)


def share_conversions(index: Any, moved: Any) -> None:
    """`to` makes a new index even where the graph is on that device already."""
    if moved.ctx == index.ctx:
        moved._cache = index._cache


def _slot(index: Any, etype: int) -> _Slot:
    slot: _Slot = index._cache.setdefault(("opdock", etype), _Slot())
    return slot


def _sizes(index: Any) -> tuple[int, int]:
    source, destination = index.metagraph.find_edge(0)
    return index.num_nodes(source), index.num_nodes(destination)


def _converted(index: Any) -> Graph:
    slot = _slot(index, 0)
    known = slot.conversion
    stored = known.views if known and known.views else _stored_ids(index)
    is_comparable = known is not None and len(stored) == len(known.copies) and is_readable(stored[0])
    if known and is_comparable and all(map(torch.equal, stored, known.copies)):
        return known.graph
    copies = [each.clone() for each in stored]  # first, so that they are complete once Graph has waited for the device
    src, dst, *order = stored
    if order:
        src, dst = (torch.empty_like(end).index_copy_(0, order[0].long(), end) for end in (src, dst))
    graph = Graph(src, dst, _sizes(index))
    if is_keepable(src):
        slot.conversion = _Conversion(graph, copies, None if order else stored)
    return graph


def _stored_ids(index: Any) -> list[Tensor]:
    """Sources and destinations, and edge ids unless they are in that order. No format is built: it may be forbidden."""
    if "coo" in index.formats()["created"]:
        return list(index.edges(0, "eid")[:2])
    return list(index.edges(0))
