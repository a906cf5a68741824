"""What `pyg.patch` changes, what it leaves, and what the change survives."""

import contextlib
import copy
import inspect
import os
import pickle
import subprocess
import sys
import textwrap
from unittest import mock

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
from opdock.integrations.pyg import coverage, originals
from support.pyg import FUSED, LAYERS, NODES, STEPS, STOCK, WIDTH, Stack, assert_same, edges, floats, twins
from support.pyg import on_references as on_references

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


def test_the_report_says_why_a_layer_is_not_fused():
    hooked = LAYERS["sage"]()
    hooked.register_message_forward_hook(lambda *_: None)
    layers = {
        "EdgeConv gathers its own messages: its message is not linear": gnn.EdgeConv(torch.nn.Identity()),
        "GINConv gathers its own messages: its aggregation is not sum": LAYERS["gin"](aggr=["mean", "std"]),
        "GCNConv gathers its own messages: it has decomposed_layers": LAYERS["gcn"](decomposed_layers=2),
        "SAGEConv gathers its own messages: it has a hook": hooked,
        "kept 1 SAGEConv: its aggregation calls neither scatter nor softmax": LAYERS["sage"](aggr="lstm"),
    }
    report = pyg.patch(Stack(*layers.values()))
    assert [words for words in layers if words not in str(report)] == []
    assert [entry.op for entry in report.replaced] == ["graph.spmm"] * 4
    assert "no message passing" in pyg.patch(torch.nn.Linear(1, 1)).skipped[0].reason
    with pytest.raises(TypeError, match="`model` has type str"):
        pyg.patch("gcn")


def test_unpatch_leaves_nothing_of_opdock():
    model = every_layer()
    pyg.patch(model)
    model.layers[0].explain = True
    model.layers[0].explain = False
    pyg.unpatch(model)
    assert b"opdock" not in pickle.dumps(model)
    assert not any("propagate" in vars(layer) for layer in model.layers)


def rewrite(monkeypatch, function, old, new):
    """As another release would: other code in the same function of the same file."""
    source, scope = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    assert old in source
    exec(compile(source.replace(old, new), function.__code__.co_filename, "exec"), scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


@pytest.fixture
def new_release(monkeypatch):
    monkeypatch.setattr(torch_geometric, "__version__", "3.0.0")
    states = coverage.accepted, originals._seen, originals.layers, originals.aggregations, originals.utilities
    with contextlib.ExitStack() as stack:
        for state in states:
            stack.enter_context(mock.patch.dict(state, clear=state is coverage.accepted))
        yield


@pytest.mark.usefixtures("new_release")
class TestAnotherRelease:
    def test_one_that_computes_the_same_is_accepted(self, monkeypatch):
        rewrite(monkeypatch, gnn.GATConv.edge_update, "alpha_j + alpha_i", "alpha_i + alpha_j")
        assert "graph.gat_attention" in assert_same(*twins(LAYERS["gat"]()), floats(NODES, WIDTH), edges())[1]

    @pytest.mark.parametrize(
        ("kind", "function", "old", "new", "runs"),
        [
            ("gat", gnn.GATConv.edge_update, "alpha_j + alpha_i", "alpha_j - alpha_i", STEPS),
            ("gcn", gnn.conv.gcn_conv.gcn_norm, "-0.5", "-1.0", FUSED),
            ("sage", torch_geometric.utils.scatter, "count.clamp(min=1)", "count + 1", STOCK),
        ],
        ids=["edge_update", "gcn_norm", "scatter"],
    )
    def test_one_that_does_not_keeps_that_code(self, kind, function, old, new, runs, monkeypatch):
        rewrite(monkeypatch, function, old, new)
        assert_same(*twins(LAYERS[kind]()), floats(NODES, WIDTH), edges(), runs=runs)

    def test_so_does_a_layer_with_a_new_option(self, monkeypatch):
        build = gnn.GATConv.__init__
        monkeypatch.setattr(
            gnn.GATConv, "__init__", lambda self, *args, gate=False, **kwargs: build(self, *args, **kwargs)
        )
        assert_same(*twins(LAYERS["gat"]()), floats(NODES, WIDTH), edges(), runs=STEPS)

    def test_the_trial_is_neither_seen_nor_disturbed(self):
        layer, state = LAYERS["gat"](), torch.get_rng_state()
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), opdock.record() as calls:
            assert pyg.patch(layer).replaced[0].op == "graph.gat_attention"
        assert not calls and torch.equal(torch.get_rng_state(), state)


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
assert "not linear" in opdock.integrations.pyg.patch(GINConv(torch.nn.Identity())).note
opdock.set_default("reference")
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


def test_to_hetero_of_a_patched_model():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = LAYERS["sage"]()

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    relations = {("a", "to", "b"): edges(NODES, 6), ("b", "back", "a"): edges(6, NODES)}
    stock, patched = (gnn.to_hetero(model, (["a", "b"], list(relations))) for model in twins(Net()))
    patched.load_state_dict(stock.state_dict())
    assert_same(stock, patched, {"a": floats(NODES, WIDTH), "b": floats(6, WIDTH)}, relations)


@pytest.mark.parametrize("name", train_gnn.MODELS)
@pytest.mark.thorough(only="gatv2|transformer")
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
    assert any(call.op.startswith("graph.") for call in calls)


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
@pytest.mark.parametrize(("name", "least"), [("gcn", 0.8), ("gatv2", 0.8), ("transformer", 0.75)])
def test_accuracy_on_cora_equals_stocks(name, least):
    data = train_gnn.read_npz(CORA)
    with opdock.record() as calls:
        stock, patched = (train_gnn.train(name, data, patched=patched) for patched in (False, True))
    assert calls and min(stock, patched) >= least
    assert abs(stock - patched) <= 0.005
