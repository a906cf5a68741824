"""What `pyg.patch` changes, what it leaves, and what the change survives."""

import copy
import inspect
import os
import pickle
import subprocess
import sys

import pytest
import torch

pytest.importorskip("torch_geometric")

import torch_geometric
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid

import opdock
from examples import train_gnn
from opdock.integrations import pyg
from support.pyg import LAYERS, NODES, WIDTH, Stack, assert_same, edges, floats, twins

CORA = os.environ.get("CORA_NPZ")


def every_layer():
    return Stack(*[build() for build in LAYERS.values()])


def test_only_that_model_changes():
    model, other = every_layer(), every_layer()
    classes = [type(layer) for layer in model.layers]

    def facts():
        layers = [(inspect.signature(layer.forward), set(vars(layer))) for layer in model.layers]
        namespaces = [dict(vars(owner)) for cls in classes for owner in (cls, sys.modules[cls.__module__])]
        return repr(model), list(model.state_dict()), layers, namespaces

    before, report = facts(), pyg.patch(model)
    assert [entry.path for entry in report.replaced] == [f"layers.{i}" for i in range(6)] and not report.skipped
    assert "GATv2Conv" in str(report)
    assert facts() == before
    assert [type(layer) for layer in other.layers] == classes
    assert all(
        isinstance(layer, cls) and type(layer) is not cls for layer, cls in zip(model.layers, classes, strict=True)
    )
    assert pyg.patch(model) == report
    pyg.unpatch(model)
    assert [type(layer) for layer in model.layers] == classes


class Mine(gnn.GCNConv):
    pass


def test_the_report_says_why_a_layer_is_left():
    hooked, wrapped = LAYERS["sage"](), LAYERS["sage"]()
    hooked.register_message_forward_hook(lambda *_: None)
    wrapped.forward = wrapped.forward
    layers = {
        "not exactly one of": Mine(2, 2),
        "not exactly one of GCNConv": gnn.EdgeConv(torch.nn.Identity()),
        "aggregation": LAYERS["sage"](aggr=["mean", "max"]),
        "decomposed_layers": LAYERS["gcn"](decomposed_layers=2),
        "node_dim": LAYERS["gin"](node_dim=1),
        "hook": hooked,
        "another library": wrapped,
    }
    classes, report = [type(layer) for layer in layers.values()], pyg.patch(Stack(*layers.values()))
    assert not report.replaced and classes == [type(layer) for layer in layers.values()]
    assert all(words in entry.reason for words, entry in zip(layers, report.skipped, strict=True))
    assert "no message passing" in pyg.patch(torch.nn.Linear(1, 1)).skipped[0].reason
    with pytest.raises(TypeError, match="`model` has type str"):
        pyg.patch("gcn")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (torch_geometric, "__version__", "3.0.0", "PyG is 3.0.0"),
        (gnn.SAGEConv, "message", lambda self, x_j: -x_j, "replaced its class's message"),
    ],
    ids=["release", "method"],
)
def test_an_unknown_pyg_is_left_alone(monkeypatch, owner, name, value, reason):
    layer, saved = LAYERS["sage"](), pickle.dumps(twins(LAYERS["sage"]())[1])
    monkeypatch.setattr(owner, name, value)
    assert reason in pyg.patch(layer).skipped[0].reason
    assert type(layer) is type(pickle.loads(saved)) is gnn.SAGEConv


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), lambda model: model.to("cpu", torch.float64)],
    ids=["deepcopy", "pickle", "to"],
)
def test_the_patch_survives(change):
    stock, patched = twins(every_layer())
    changed = change(patched)
    assert [type(layer) for layer in changed.layers] == [type(layer) for layer in patched.layers]
    assert_same(stock, changed, floats(NODES, WIDTH), edges())


LOAD = """
import sys, torch, opdock
opdock.integrations.pyg.patch, opdock.integrations.dgl.ops.u_mul_e_sum
assert "torch_geometric" not in sys.modules and "dgl" not in sys.modules
import torch_geometric.nn as gnn
class GINConv(gnn.GINConv):
    def forward(self, x, edge_index): return x
    def message(self, x_j): return -x_j
gnn.GINConv = GINConv  # before opdock first reads PyG's names
assert not opdock.integrations.pyg.patch(GINConv(torch.nn.Identity())).replaced
model, inputs, expected = torch.load(sys.argv[1], weights_only=False)
with opdock.record() as calls:
    torch.testing.assert_close(model(*inputs), expected)
assert any(call.op == "graph.spmm" for call in calls)
opdock.integrations.pyg.unpatch(model)
torch.testing.assert_close(model(*inputs), expected)
"""


def test_another_process_imports_pyg_only_to_load_a_model(tmp_path):
    """In this flow, the result also shows whether the stock class got its generated `propagate`."""
    stock, patched = twins(LAYERS["sage"](project=True, flow="target_to_source"))
    inputs = floats(NODES, WIDTH), edges()
    torch.save((patched, inputs, stock(*inputs)), tmp_path / "model.pt")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path / "model.pt"], check=True)


def test_lazy_layers():
    stock, patched, inputs = gnn.GraphSAGE(-1, 4, 2), gnn.GraphSAGE(-1, 4, 2), (torch.randn(NODES, WIDTH), edges())
    pyg.patch(patched)
    found = patched(*inputs)
    stock.load_state_dict(patched.state_dict())
    torch.testing.assert_close(found, stock(*inputs))


@pytest.mark.parametrize("family", ["GCN", "GraphSAGE", "GIN", "GAT"])
def test_pygs_own_models(family):
    assert_same(*twins(getattr(gnn, family)(WIDTH, 4, 2)), floats(NODES, WIDTH), edges())


def test_a_heterogeneous_model():
    relations = {("a", "to", "b"): edges(NODES, 6), ("b", "back", "a"): edges(6, NODES)}
    pair = twins(gnn.HeteroConv({relation: LAYERS["sage"]() for relation in relations}))
    assert_same(*pair, {"a": floats(NODES, WIDTH), "b": floats(6, WIDTH)}, relations)


@pytest.mark.parametrize("name", train_gnn.MODELS)
def test_the_example_learns_communities(name, tmp_path):
    numpy, labels = pytest.importorskip("numpy"), torch.arange(60) % 2
    src, is_known = torch.randint(60, (400,)), torch.arange(60) < 20
    arrays = {
        "x": torch.eye(2)[labels] * is_known[:, None],  # the other nodes are known only by their neighbours
        "y": labels,
        "edge_index": torch.stack([src % 20, 2 * torch.randint(30, (400,)) + src % 2]),
        "train_mask": is_known,
        "val_mask": is_known,
        "test_mask": ~is_known,
    }
    numpy.savez(tmp_path / "graph.npz", **{key: value.numpy() for key, value in arrays.items()})
    with opdock.record() as calls:
        assert train_gnn.train(name, train_gnn.read_npz(tmp_path / "graph.npz"), patched=True, epochs=15) > 0.95
    assert any(call.op == "graph.spmm" for call in calls)


def test_the_example_reads_planetoids_folder(tmp_path, monkeypatch):
    """The folder is filled here, so that nothing is downloaded."""
    numpy, mask = pytest.importorskip("numpy"), torch.ones(NODES, dtype=torch.bool)
    nodes = train_gnn.Nodes(torch.randn(NODES, WIDTH), torch.arange(NODES), edges(), mask, ~mask, mask)
    monkeypatch.setattr(Planetoid, "download", lambda self: None)
    monkeypatch.setattr(
        Planetoid, "process", lambda self: self.save([Data(**nodes._asdict())], self.processed_paths[0])
    )
    torch.testing.assert_close(train_gnn.read_cora(tmp_path), nodes)
    numpy.savez(tmp_path / "whole.npz", **Planetoid(str(tmp_path), "Cora")[0].to_dict())
    torch.testing.assert_close(train_gnn.read_npz(tmp_path / "whole.npz"), nodes)
    numpy.savez(tmp_path / "part.npz", x=nodes.x)
    with pytest.raises(ValueError, match="lacks y, edge_index"):
        train_gnn.read_npz(tmp_path / "part.npz")


@pytest.mark.skipif(not CORA, reason="needs Cora: set CORA_NPZ to an .npz of it, as docs/guides/pyg.md describes")
def test_gcn_reaches_80_percent_on_cora():
    data = train_gnn.read_npz(CORA)
    stock, patched = (train_gnn.train("gcn", data, patched=patched) for patched in (False, True))
    assert min(stock, patched) >= 0.8
    assert abs(stock - patched) <= 0.01
