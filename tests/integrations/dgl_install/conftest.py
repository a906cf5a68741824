"""DGL, its graphs, and `install` undone after each test."""

import importlib

import pytest
import torch

import opdock
from opdock.integrations import dgl as ours
from support.dgl import load, ring_with_chords
from support.dgl_install import EDGES, NODES, WIDTH, floats


@pytest.fixture
def dgl():
    dgl = load()
    importlib.import_module("dgl.nn")
    yield dgl
    ours.uninstall()


@pytest.fixture
def g(dgl):
    return dgl.graph(ring_with_chords(NODES, EDGES - NODES))


@pytest.fixture
def hetero(dgl):
    """Item 0 hears only from users, item 1 only from shops, item 2 from both and item 3 from nobody."""
    edges = {("user", "buys", "item"): ([0, 1, 2], [0, 0, 2]), ("shop", "sells", "item"): ([0, 1, 1], [1, 2, 1])}
    g = dgl.heterograph(edges, {"user": 3, "shop": 2, "item": 4})
    for kind in g.ntypes:
        g.nodes[kind].data["x"] = (-floats(g.num_nodes(kind), WIDTH)).detach().requires_grad_()
    return g


@pytest.fixture
def installed(dgl):
    opdock.set_default("reference")
    ours.install()


@pytest.fixture
def in_fp64():
    """Some layers make tensors of the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
