"""DGLGraph: a Graph with features and DGL's methods, which needs no DGL and lives on any device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from opdock.integrations.dgl import message_passing
from opdock.integrations.dgl.features import Features
from opdock.integrations.dgl.function import ALL
from opdock.integrations.dgl.graphs import GraphIndex, chosen_ids, edge_subset, from_dgl
from opdock.integrations.dgl.message_passing import NodeBatch
from opdock.ops.graph import Graph, ids
from opdock.runtime.schema.call import argument_error
from opdock.runtime.schema.signature import check_choice, is_int

Kind = Literal["homogeneous", "bipartite", "block"]
Which = ids.Ids | str


class DGLError(Exception):
    """For the layers that raise it."""


class DGLGraph:
    """A graph with one edge type, whose edges never change. `graph`, `create_block` and `from_dgl` also make one.

    A block is a bipartite graph whose destinations are also its first sources.
    """

    canonical_etypes = (("_N", "_E", "_N"),)

    def __init__(self, structure: Graph, kind: Kind = "homogeneous") -> None:
        if not isinstance(structure, Graph):
            found = f"has type {type(structure).__name__}"
            raise argument_error("DGLGraph", "structure", found, "an opdock.ops.graph.Graph", TypeError)
        check_choice("DGLGraph", "kind", kind, ("homogeneous", "bipartite", "block"))
        sources, destinations, device = structure.num_src, structure.num_dst, structure.device
        if kind == "homogeneous" and sources != destinations:
            found = f"has {sources} sources and {destinations} destinations"
            raise argument_error("DGLGraph", "structure", found, "as many of each, or another `kind`", ValueError)
        self._graph, self._kind = GraphIndex(structure), kind
        source = Features("ndata" if self.is_homogeneous else "srcdata", sources, device)
        destination = source if self.is_homogeneous else Features("dstdata", destinations, device)
        self._data = {"u": source, "v": destination, "e": Features("edata", structure.num_edges, device)}

    @staticmethod
    def from_dgl(g: Any) -> DGLGraph:
        """One of DGL's graphs or blocks with one edge type, and its features."""
        structure = from_dgl(g)
        g = g if isinstance(g, DGLGraph) else g[g.canonical_etypes[0]]  # without node types that have no edges
        kind: Kind = "block" if g.is_block else "homogeneous" if g.is_homogeneous else "bipartite"
        return DGLGraph(structure, kind)._filled(g.srcdata, g.dstdata, g.edata)

    @property
    def structure(self) -> Graph:
        return self._graph.structure

    @property
    def is_homogeneous(self) -> bool:
        return self._kind == "homogeneous"

    @property
    def is_block(self) -> bool:
        return self._kind == "block"

    @property
    def device(self) -> torch.device:
        return self.structure.device

    @property
    def idtype(self) -> torch.dtype:
        return self.structure._id_dtype

    @property
    def ndata(self) -> Features:
        self._check_homogeneous("ndata", "; use `srcdata` and `dstdata`")
        return self._data["u"]

    @property
    def srcdata(self) -> Features:
        return self._data["u"]

    @property
    def dstdata(self) -> Features:
        return self._data["v"]

    @property
    def edata(self) -> Features:
        return self._data["e"]

    def num_nodes(self) -> int:
        return self.structure.num_src + (0 if self.is_homogeneous else self.structure.num_dst)

    def num_src_nodes(self) -> int:
        return self.structure.num_src

    def num_dst_nodes(self) -> int:
        return self.structure.num_dst

    def num_edges(self) -> int:
        return self.structure.num_edges

    number_of_nodes, number_of_edges = num_nodes, num_edges
    number_of_src_nodes, number_of_dst_nodes = num_src_nodes, num_dst_nodes

    def nodes(self) -> Tensor:
        self._check_homogeneous("nodes", "; use `srcnodes` and `dstnodes`")
        return self.srcnodes()

    def srcnodes(self) -> Tensor:
        return self._range(self.num_src_nodes())

    def dstnodes(self) -> Tensor:
        return self._range(self.num_dst_nodes())

    def edges(self, form: Literal["uv", "eid", "all"] = "uv", order: Literal["eid"] = "eid") -> Any:
        """(src, dst), the edge ids, or (src, dst, ids)."""
        check_choice("edges", "form", form, ("uv", "eid", "all"))
        check_choice("edges", "order", order, ("eid",))
        if form == "uv":
            return self.structure.edges()
        edge = self._range(self.num_edges())
        return edge if form == "eid" else (*self.structure.edges(), edge)

    def in_edges(self, v: ids.Ids, form: Literal["uv", "eid", "all"] = "uv") -> Any:
        return self.structure.in_edges(v, form)

    def in_degrees(self, v: Which = ALL) -> Any:
        return self._degrees("in_degrees", "v", v, self.structure.in_degrees())

    def out_degrees(self, u: Which = ALL) -> Any:
        return self._degrees("out_degrees", "u", u, self.structure.out_degrees())

    def update_all(self, message_func: Any, reduce_func: Any, apply_node_func: Any = None) -> None:
        """Send a message along each edge, and reduce them into `dstdata`.

        `apply_node_func` sees those results beside the nodes' features, and only what it returns is stored.
        """
        results = message_passing.reduced(message_func, reduce_func, self.structure, self._data)
        if apply_node_func is not None:
            data = Features(self.dstdata.name, self.num_dst_nodes(), self.device, {**self.dstdata.tensors, **results})
            batch = NodeBatch(data, message_passing.node_ids(data, self.dstnodes))
            results = message_passing.call("update_all", "apply_node_func", apply_node_func, batch)
        self.dstdata.write(results)

    def apply_edges(self, func: Any, edges: Which = ALL) -> None:
        """Store a message function's results in `edata`, for all edges or those with these ids."""
        if isinstance(edges, tuple):  # in DGL that is (sources, destinations)
            raise argument_error("apply_edges", "edges", "is a tuple", "edge ids, in a list or a tensor", TypeError)
        g, data, chosen = self.structure, self._data, self._chosen("apply_edges", "edges", edges, self.num_edges())
        if chosen is not None:
            g, data = edge_subset(g, chosen), {**data, "e": self.edata.at(chosen)}
        self.edata.write(message_passing.messages("apply_edges", "func", func, g, data, chosen), chosen)

    def apply_nodes(self, func: Callable[[NodeBatch], Mapping[str, Tensor]], v: Which = ALL) -> None:
        """Store a function's results in `ndata`, for all nodes or those with these ids."""
        self._check_homogeneous("apply_nodes")
        chosen = self._chosen("apply_nodes", "v", v, self.num_nodes())
        batch = NodeBatch(self.ndata, self.nodes) if chosen is None else NodeBatch(self.ndata.at(chosen), chosen.clone)
        self.ndata.write(message_passing.call("apply_nodes", "func", func, batch), chosen)

    @contextlib.contextmanager
    def local_scope(self) -> Iterator[None]:
        """Features that are set or deleted inside it are restored at its end. Edits in place are not undone."""
        before = [(data, dict(data.tensors)) for data in self._data.values()]
        try:
            yield
        finally:
            for data, tensors in before:
                data.tensors = tensors

    def local_var(self) -> DGLGraph:
        """The same edges and features, in a graph whose features can be set without changing this one's."""
        return DGLGraph(self.structure, self._kind)._filled(self.srcdata, self.dstdata, self.edata)

    def to(self, device: str | torch.device, **kwargs: Any) -> DGLGraph:
        """With its features, whose `to` gets the other arguments."""
        if (structure := self.structure.to(device)) is self.structure:
            return self
        owners = self.srcdata, {} if self.is_homogeneous else self.dstdata, self.edata
        moved = [{key: tensor.to(structure.device, **kwargs) for key, tensor in data.items()} for data in owners]
        return DGLGraph(structure, self._kind)._filled(*moved)

    def reverse(self, copy_ndata: bool = True, copy_edata: bool = False) -> DGLGraph:
        """Every edge turned round, with its id."""
        if self.is_block:
            raise argument_error("reverse", "g", "is a block", "a homogeneous or bipartite graph", ValueError)
        nodes: tuple[Any, Any] = (self.dstdata, self.srcdata) if copy_ndata else ({}, {})
        return DGLGraph(self.structure.reverse(), self._kind)._filled(*nodes, self.edata if copy_edata else {})

    def add_self_loop(self, *, fill_data: float = 1.0) -> DGLGraph:
        """With a new edge from each node to itself. They come last, and their features are `fill_data`."""
        self._check_homogeneous("add_self_loop")
        if not isinstance(fill_data, (int, float)):
            raise argument_error("add_self_loop", "fill_data", f"is {fill_data!r}", "a number", TypeError)
        count = self.num_nodes()
        edata = {key: torch.cat([t, t.new_full((count, *t.shape[1:]), fill_data)]) for key, t in self.edata.items()}
        return DGLGraph(self.structure.add_self_loops())._filled(self.ndata, {}, edata)

    def remove_self_loop(self) -> DGLGraph:
        """The other edges keep their order and their features."""
        self._check_homogeneous("remove_self_loop")
        kept = torch.ne(*self.structure.edges()).nonzero().flatten()
        return DGLGraph(edge_subset(self.structure, kept))._filled(self.ndata, {}, self.edata.at(kept))

    def __repr__(self) -> str:
        features = {data.name: list(data) for data in self._data.values()}
        return f"DGLGraph({self.structure}, {self._kind!r}, {', '.join(f'{k}={v}' for k, v in features.items())})"

    def __getstate__(self) -> tuple[Any, ...]:
        return self.structure, self._kind, *(data.tensors for data in self._data.values())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        DGLGraph.__init__(self, *state[:2])
        self._filled(*state[2:])

    def _filled(self, *features: Mapping[str, Tensor]) -> DGLGraph:
        for data, tensors in zip(self._data.values(), features, strict=True):
            data.write(tensors)
        return self

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=self.idtype, device=self.device)

    def _chosen(self, where: str, name: str, which: Which, count: int) -> Tensor | None:
        chosen = chosen_ids(where, name, which, count, self.device)
        return None if chosen is None else chosen.to(self.idtype)

    def _degrees(self, where: str, name: str, which: Which, degrees: Tensor) -> Tensor | int:
        chosen = self._chosen(where, name, which, degrees.shape[0])
        found = degrees if chosen is None else degrees.index_select(0, chosen)
        return int(found) if is_int(which) else found

    def _check_homogeneous(self, where: str, advice: str = "") -> None:
        if not self.is_homogeneous:
            found = "is a block" if self.is_block else "is bipartite"
            raise argument_error(where, "g", found, f"a homogeneous graph{advice}", ValueError)


def expand_as_pair(input_: Any, g: Any = None) -> tuple[Any, ...]:
    """A layer's input as the features of the sources and of the destinations, as `dgl.utils.expand_as_pair` gives."""
    if isinstance(input_, tuple):
        return input_
    return input_, input_[: g.num_dst_nodes()] if g is not None and g.is_block else input_
