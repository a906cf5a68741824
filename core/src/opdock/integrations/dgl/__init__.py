"""DGL's graphs and op names on opdock's graph ops. Nothing here imports DGL."""

from opdock.integrations.dgl import ops
from opdock.integrations.dgl.graphs import from_dgl

__all__ = ["from_dgl", "ops"]
