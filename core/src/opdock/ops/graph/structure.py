"""Graph: a list of edges that is checked once and sorted once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from opdock.ops.graph import ids, serialization
from opdock.ops.graph.csr import DST, SRC, Grouping, Sort, Sorted, group, group_both, group_in_order, sort_keys
from opdock.ops.graph.in_edges import edges_into
from opdock.ops.graph.stream_cache import StreamCached, is_keepable, is_readable
from opdock.ops.indices import INT32_MAX, owners_of
from opdock.ops.moe.route import route
from opdock.runtime.base import environment, torch_private
from opdock.runtime.execution import assertions
from opdock.runtime.kernel_lookup import has_kernel
from opdock.runtime.schema.call import argument_error, dtype_name
from opdock.runtime.schema.signature import check_choice
from opdock.runtime.selection import policy

_PUBLIC_NAME = "opdock.ops.graph.Graph"  # pickles and exported programs hold it
_LEAVES = ("edges", "by_src", "src_offsets", "by_dst", "dst_offsets")
_SMALL = 2**19  # edges and nodes. Below it a sort costs its launches, and above it its memory


class Graph:
    """A directed graph that never changes. Edge i runs from `src[i]` to `dst[i]`; the graph copies both.

    `num_nodes` is an int, or (num_src, num_dst) for a bipartite graph. Checking the ids waits for the device once.
    With `validate=False` an accelerator checks them without that wait, and a bad id stops the program a little later.
    """

    def __init__(self, src: Tensor, dst: Tensor, num_nodes: int | tuple[int, int], *, validate: bool = True) -> None:
        _check_ends(src, dst)
        pair = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(pair) != 2:
            raise argument_error("Graph", "num_nodes", f"is {num_nodes}", "an int or (num_src, num_dst)", ValueError)
        sizes = ids.checked_count("Graph", "num_nodes", pair[0]), ids.checked_count("Graph", "num_nodes", pair[1])
        with torch_private.outside_inference():
            edges = torch.stack([src, dst])  # a plain tensor, even from PyG's subclasses
            may_wait = validate or environment.DEBUG or src.device.type == "cpu"
            if may_wait and is_readable(edges) and not torch_private.jit_tracing():
                if sizes[SRC] == sizes[DST] and ids.are_below(edges, sizes[SRC]):  # the usual case, in fewer launches
                    edges = edges.int()
                else:
                    ids.check_ranges("Graph", ("src", edges[SRC], sizes[SRC]), ("dst", edges[DST], sizes[DST]))
            else:
                good = (torch.minimum(*edges.unbind()) >= 0) & (edges[SRC] < sizes[SRC]) & (edges[DST] < sizes[DST])
                edges = assertions.checked(edges, good, "Graph: `src` or `dst` names a node that does not exist")
            self._fill(StreamCached(_as_int32(edges)), sizes, src.dtype, [None, None])

    def _fill(
        self,
        edges: StreamCached,
        sizes: tuple[int, int] | None,
        id_dtype: torch.dtype,
        groupings: list[StreamCached | None],
    ) -> Graph:
        self._edges, self._sizes, self._id_dtype, self._groupings = edges, sizes, id_dtype, groupings
        return self

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        *,
        flow: Literal["source_to_target", "target_to_source"] = "source_to_target",
    ) -> Graph:
        """From PyG's [2, edges] tensor. With "target_to_source", its second row holds the sources."""
        where = "Graph.from_edge_index"
        check_choice(where, "flow", flow, ("source_to_target", "target_to_source"))
        ids.check_id_tensor(where, "edge_index", edge_index, 2)
        if edge_index.shape[0] != 2:
            raise argument_error(where, "edge_index", f"has shape {list(edge_index.shape)}", "[2, edges]", ValueError)
        first = int(flow == "target_to_source")
        return cls(edge_index[first], edge_index[1 - first], num_nodes)

    @classmethod
    def from_sparse(cls, adj: Tensor, *, rows: Literal["src", "dst"]) -> Graph:
        """From a COO, CSR or CSC matrix whose rows are the sources, or the destinations.

        The edges are in the order of `adj.values()`, for COO after `adj.coalesce()`.
        """
        check_choice("Graph.from_sparse", "rows", rows, ("src", "dst"))
        row, column = _entries(adj)
        height, width = adj.shape[:2]
        return cls(row, column, (height, width)) if rows == "src" else cls(column, row, (width, height))

    @property
    def num_src(self) -> int:
        return self._size(SRC)

    @property
    def num_dst(self) -> int:
        return self._size(DST)

    @property
    def num_edges(self) -> int:
        return self._edge_list().shape[1]

    @property
    def device(self) -> torch.device:
        return self._edge_list().device

    def edges(self) -> tuple[Tensor, Tensor]:
        """Copies of `src` and `dst`."""
        edges = self._edge_list()
        return edges[SRC].to(self._id_dtype, copy=True), edges[DST].to(self._id_dtype, copy=True)

    def in_degrees(self) -> Tensor:
        return self._grouping(DST)[1].diff().to(self._id_dtype)

    def out_degrees(self) -> Tensor:
        return self._grouping(SRC)[1].diff().to(self._id_dtype)

    def in_edges(self, nodes: ids.Ids, form: Literal["uv", "eid", "all"] = "uv") -> Any:
        """The edges into each of `nodes` in turn, by ascending id: (src, dst), their ids, or (src, dst, ids)."""
        check_choice("graph.in_edges", "form", form, ("uv", "eid", "all"))
        wanted = ids.as_ids("graph.in_edges", "nodes", nodes, self.device)
        ids.check_ranges("graph.in_edges", ("nodes", wanted, self.num_dst))
        src, dst, edge = (found.to(self._id_dtype) for found in edges_into(*self._grouping(DST), wanted))
        return edge if form == "eid" else (src, dst) if form == "uv" else (src, dst, edge)

    def reverse(self) -> Graph:
        """Every edge turned round, with its id. What has been sorted is shared."""
        with torch_private.outside_inference():
            return self._derived(self._edge_list().flip(0), (self.num_dst, self.num_src), self._groupings[::-1])

    def add_self_loops(self) -> Graph:
        """With a new edge from each node to itself, whether or not it has one. The new edges come last."""
        if self.num_src != self.num_dst:
            found = f"has {self.num_src} sources and {self.num_dst} destinations"
            raise argument_error("Graph.add_self_loops", "self", found, "as many of each", ValueError)
        ids.checked_count("Graph.add_self_loops", "num_edges", self.num_edges + self.num_src)
        with torch_private.outside_inference():
            loops = torch.arange(self.num_src, dtype=torch.int32, device=self.device).expand(2, -1)
            return self._derived(torch.cat([self._edge_list(), loops], 1), (self.num_src, self.num_dst), [None, None])

    def to(self, device: str | torch.device) -> Graph:
        with torch_private.outside_inference():
            edges = self._edge_list()
            moved = edges.to(torch.device(device))
        return self if moved is edges else self._derived(moved, (self.num_src, self.num_dst), [None, None])

    def prepare(self) -> Graph:
        """Sort now rather than at first use. Compiled or captured code would otherwise sort on every run."""
        sort_both_if_small(self)
        self._grouping(SRC)
        self._grouping(DST)
        return self

    def __repr__(self) -> str:
        return (
            f"Graph(num_src={self.num_src}, num_dst={self.num_dst}, num_edges={self.num_edges}, device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return serialization.state_of(self._edge_list(), (self.num_src, self.num_dst), self._id_dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fill(*serialization.read_state(state), [None, None])

    def _derived(self, edges: Tensor, sizes: tuple[int, int], groupings: list[StreamCached | None]) -> Graph:
        return object.__new__(Graph)._fill(StreamCached(edges), sizes, self._id_dtype, groupings)

    def _size(self, end: int) -> int:
        return self._grouping(end)[1].shape[0] - 1 if self._sizes is None else self._sizes[end]

    def _edge_list(self) -> Tensor:
        return self._edges.get()[0]

    def _grouping(self, end: int) -> Grouping:
        kept = self._groupings[end]
        if kept is not None:
            table, offsets = kept.get()
            return table, offsets
        edges = self._edge_list()
        if not is_keepable(edges):
            return group(edges, end, self._size(end))
        with torch_private.outside_inference():
            grouping = group(edges, end, self._size(end), _sort_for(edges))
        self._groupings[end] = StreamCached(*grouping)
        return grouping


def sort_both_if_small(g: Graph) -> None:
    """For a graph that will need gradients: one sort now is cheaper than one now and another later."""
    if g._groupings[SRC] is not None or g._groupings[DST] is not None or not is_keepable(edges := g._edge_list()):
        return
    if max(edges.shape[1], *(sizes := (g.num_src, g.num_dst))) <= _SMALL:
        with torch_private.outside_inference():
            g._groupings = [*StreamCached.together(*group_both(edges, sizes, _sort_for(edges)))]


def take_order(g: Graph, end: int) -> None:
    """For a caller who has seen that the edges are sorted by that end."""
    with torch_private.outside_inference():
        g._groupings[end] = StreamCached(*group_in_order(g._edge_list(), end, g._size(end)))


def _sort_for(edges: Tensor) -> Sort:
    """On a CPU a plugin's counting sort beats torch's. An accelerator's has room for too few bins."""
    text = policy.current()
    counts = edges.device.type == "cpu" and policy.Policy.decode(text).backend_for("moe.route") == policy.AUTO
    return (
        _counting_sort if counts and edges.numel() and has_kernel("moe.route", "cpu", torch.int32, text) else sort_keys
    )


def _counting_sort(keys: Tensor, owners: int) -> Sorted:
    order, ordered, _, ends = route(keys, owners)
    return ordered, order, torch.constant_pad_nd(ends, (1, 0))


def unchecked(src: Tensor, dst: Tensor, sizes: tuple[int, int]) -> Graph:
    """For a caller who knows that the ids are good, or checks them before any result is used. Bad ones give NaN."""
    _check_ends(src, dst)
    with torch_private.outside_inference():
        edges = _as_int32(torch.stack([src, dst]))
    return object.__new__(Graph)._fill(StreamCached(edges), sizes, src.dtype, [None, None])


def from_pairs(edges: Tensor, sizes: tuple[int, int], *, are_good: bool, sorts: bool) -> Graph:
    """`unchecked` for [2, edges] ids, and with `sorts` also `sort_both_if_small`, in fewer calls than those take."""
    count, id_dtype = ids.checked_count("Graph", "num_edges", edges.shape[1]), edges.dtype
    with torch_private.outside_inference():
        edges = edges if are_good or id_dtype == torch.int32 else edges.clamp(-1, INT32_MAX)
        edges = edges.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        if not (sorts and max(count, *sizes) <= _SMALL and is_keepable(edges)):
            return object.__new__(Graph)._fill(StreamCached(edges), sizes, id_dtype, [None, None])
        kept, by_src, by_dst = StreamCached.together((edges,), *group_both(edges, sizes, _sort_for(edges)))
    return object.__new__(Graph)._fill(kept, sizes, id_dtype, [by_src, by_dst])


def _as_int32(edges: Tensor) -> Tensor:
    """A bad id must not wrap round to a good one."""
    return edges if edges.dtype == torch.int32 else edges.clamp_(-1, INT32_MAX).int()


def edge_list(where: str, g: Graph) -> Tensor:
    return checked_graph(where, g)._edge_list()


def grouped(where: str, g: Graph, end: int) -> Grouping:
    return checked_graph(where, g)._grouping(end)


def grouped_for_gradient(g: Graph, end: int, *operands: Any) -> Grouping | tuple[None, None]:
    """The grouping, if one of `operands` may be differentiated. An exported program may be trained later."""
    trains = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in operands)
    exported = torch.compiler.is_exporting() and any(t is not None for t in operands)
    return g._grouping(end) if trains or exported else (None, None)


def checked_graph(where: str, g: Graph) -> Graph:
    if not isinstance(g, Graph):
        raise argument_error(where, "g", f"has type {type(g).__name__}", "an opdock.ops.graph.Graph", TypeError)
    return g


def _check_ends(src: Tensor, dst: Tensor) -> None:
    ids.check_id_tensor("Graph", "src", src)
    ids.check_id_tensor("Graph", "dst", dst)
    if dst.dtype != src.dtype:
        raise argument_error("Graph", "dst", f"has dtype {dst.dtype}", f"{src.dtype}, as `src` has", TypeError)
    if dst.device != src.device:
        raise argument_error("Graph", "dst", f"is on {dst.device}", f"{src.device}, as `src` is", ValueError)
    if dst.shape != src.shape:
        raise argument_error("Graph", "dst", f"has {dst.shape[0]} ids", f"{src.shape[0]}, as `src` has", ValueError)
    ids.checked_count("Graph", "num_edges", src.shape[0])


def _entries(adj: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each stored value."""
    if not isinstance(adj, Tensor) or adj.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        found = f"has layout {adj.layout}" if isinstance(adj, Tensor) else f"has type {type(adj).__name__}"
        raise argument_error("Graph.from_sparse", "adj", found, "a sparse COO, CSR or CSC tensor", TypeError)
    if adj.ndim - adj.dense_dim() != 2:
        raise argument_error("Graph.from_sparse", "adj", f"has shape {list(adj.shape)}", "one matrix", ValueError)
    if adj.layout == torch.sparse_coo:
        row, column = adj.coalesce().indices()
        return row, column
    by_rows = adj.layout == torch.sparse_csr
    offsets, minor = (adj.crow_indices(), adj.col_indices()) if by_rows else (adj.ccol_indices(), adj.row_indices())
    major = owners_of(offsets[1:], minor.shape[0]).to(minor.dtype)
    return (major, minor) if by_rows else (minor, major)


def _flatten(g: Graph) -> tuple[list[Tensor], str]:
    """Always with both groupings, so that a program traced with one graph takes any other and sorts neither."""
    g.prepare()
    return [g._edge_list(), *g._grouping(SRC), *g._grouping(DST)], dtype_name(g._id_dtype)


def _unflatten(leaves: Iterable[Any], id_dtype: str) -> Graph:
    """Leaves need not be tensors, so nothing here looks at them."""
    edges, *rest = leaves
    groupings: list[StreamCached | None] = [
        StreamCached(*rest[:2], just_made=False),
        StreamCached(*rest[2:], just_made=False),
    ]
    return object.__new__(Graph)._fill(StreamCached(edges, just_made=False), None, getattr(torch, id_dtype), groupings)


torch_private.register_pytree(Graph, _PUBLIC_NAME, _LEAVES, _flatten, _unflatten)
torch.serialization.add_safe_globals([Graph])
