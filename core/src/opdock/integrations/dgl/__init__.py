"""Runs DGL programs on opdock's graph ops: with DGL after `install()`, or without it on the classes here.

Only `install` and `import_dgl` import DGL.
"""

from opdock.integrations.dgl import function, ops
from opdock.integrations.dgl.builders import create_block, graph
from opdock.integrations.dgl.dgl_graph import DGLError, DGLGraph, expand_as_pair
from opdock.integrations.dgl.graphs import from_dgl
from opdock.integrations.dgl.importing import import_dgl
from opdock.integrations.dgl.installation import install, uninstall

add_self_loop, remove_self_loop, reverse = DGLGraph.add_self_loop, DGLGraph.remove_self_loop, DGLGraph.reverse

__all__ = [
    "DGLError",
    "DGLGraph",
    "add_self_loop",
    "create_block",
    "expand_as_pair",
    "from_dgl",
    "function",
    "graph",
    "import_dgl",
    "install",
    "ops",
    "remove_self_loop",
    "reverse",
    "uninstall",
]
