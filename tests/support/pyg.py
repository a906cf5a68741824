"""Small inputs for PyG's layers, and the comparison of a patched layer with a stock one."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils import _pytree
from torch_geometric import nn as gnn

import opdock
from opdock.integrations import pyg
from opdock.integrations.pyg import utilities

NODES, EDGES, WIDTH = 9, 30, 5
LAYERS = {
    "gcn": lambda **options: gnn.GCNConv(WIDTH, WIDTH, **options),
    "sage": lambda **options: gnn.SAGEConv(options.pop("inputs", WIDTH), WIDTH, **options),
    "gin": lambda **options: gnn.GINConv(nn.Linear(WIDTH, WIDTH), **options),
    "graph": lambda **options: gnn.GraphConv(options.pop("inputs", WIDTH), WIDTH, **options),
    "gat": lambda **options: gnn.GATConv(options.pop("inputs", WIDTH), 4, **{"heads": 3, **options}),
    "gat_v2": lambda **options: gnn.GATv2Conv(options.pop("inputs", WIDTH), 4, **{"heads": 3, **options}),
}


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index)[:, :WIDTH].tanh()
        return x


def floats(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def weights(*shape, dtype=torch.float64):
    return (torch.rand(shape or EDGES, dtype=dtype) + 0.5).requires_grad_()


def edges(num_src=NODES, num_dst=NODES, count=EDGES):
    """With a parallel edge, a self-loop, a doubled self-loop, and a last node that receives nothing."""
    edge_index = torch.stack([torch.randint(num_src, (count,)), torch.randint(num_dst - 1, (count,))])
    edge_index[:, 3:13:2] = torch.tensor([[0, 0, 1, 2, 2], [3, 3, 1, 2, 2]])
    return edge_index


def twins(stock, dtype=torch.float64):
    """The model, with no parameter left at zero, and a patched copy."""
    stock = stock.to(dtype)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.5)
    patched = copy.deepcopy(stock)
    pyg.patch(patched)
    return stock, patched


def outcome(model, *args, **kwargs):
    """The results, and the gradients of the inputs and the parameters."""
    torch.manual_seed(1)
    results = _pytree.tree_leaves(model(*args, **kwargs))
    leaves = [*_pytree.tree_leaves((args, kwargs)), *model.parameters()]
    trained = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    loss = sum(
        (out * torch.arange(out.numel(), device=out.device).view(out.shape).cos()).sum()
        for out in results
        if out.requires_grad
    )
    return results, torch.autograd.grad(loss, trained, allow_unused=True)


FUSED, STEPS, STOCK = "fused", "steps", "stock"


@contextlib.contextmanager
def watching():
    """Yields a function that says how the block ran, and on which graph ops.

    With STEPS, PyG gathered the messages and opdock only reduced them or took their softmax.
    """

    def noting(function):
        def replacement(*args, **kwargs):
            steps.append((result := function(*args, **kwargs)) is not None)
            return result

        return replacement

    def how():
        ops = {call.op for call in calls if call.op.startswith("graph.")}
        return STEPS if any(steps) else FUSED if ops else STOCK, ops

    steps, noted = [], {name: noting(utilities.REPLACEMENTS[name]) for name in ("scatter", "softmax")}
    with mock.patch.dict(utilities.REPLACEMENTS, noted), opdock.record() as calls:
        yield how


def assert_same(stock, patched, *args, runs=FUSED, **kwargs):
    """`runs` is one way, or several that would all do. It returns the way, and the ops that ran."""
    expected = outcome(stock, *args, **kwargs)
    with watching() as how:
        found = outcome(patched, *args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-11)
    assert how()[0] in ([runs] if isinstance(runs, str) else runs)
    return how()


@pytest.fixture(autouse=True)
def on_references():
    """Naming a back end runs opdock's ops even on graphs as small as these."""
    opdock.set_default("reference")
