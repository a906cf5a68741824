"""Turns a DGLGraph into a Graph."""

from typing import Any

from opdock.ops.graph import Graph
from opdock.runtime.schema.call import argument_error


def from_dgl(g: Any) -> Graph:
    """The edges of a graph or block with one edge type, under their ids. Features are not taken."""
    if not hasattr(g, "canonical_etypes"):
        raise argument_error("from_dgl", "g", f"has type {type(g).__name__}", "a DGLGraph", TypeError)
    if len(g.canonical_etypes) != 1:
        found = f"has {len(g.canonical_etypes)} edge types"
        raise argument_error("from_dgl", "g", found, "one; pick it with g[etype]", ValueError)
    ((source, _, destination),) = g.canonical_etypes
    src, dst = g.edges(form="uv", order="eid")
    return Graph(src, dst, (g.num_src_nodes(source), g.num_dst_nodes(destination)))


def as_graph(where: str, name: str, g: Any) -> Graph:
    if isinstance(g, Graph):
        return g
    if not hasattr(g, "canonical_etypes"):
        raise argument_error(where, name, f"has type {type(g).__name__}", "a Graph or a DGLGraph", TypeError)
    return from_dgl(g)
