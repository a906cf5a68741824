"""A change to a function that a patched layer stands for takes effect, whenever it is made."""

import copy
import functools
import pickle
import sys
import types

import pytest
import torch

pytest.importorskip("torch_geometric")

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric.nn.aggr import base
from torch_geometric.nn.conv import gat_conv, gatv2_conv, gcn_conv

from opdock.integrations import pyg
from support.pyg import FUSED, LAYERS, NODES, STEPS, STOCK, WIDTH, assert_same, edges, floats, outcome, twins, weights
from support.pyg import on_references as on_references

ANY_WAY = FUSED, STEPS, STOCK
CHANGES = {
    "forward": ("gin", gnn.GINConv, "forward"),
    "message": ("sage", gnn.SAGEConv, "message"),
    "propagate": ("graph", gnn.GraphConv, "propagate"),
    "inherited aggregate": ("gcn", gnn.MessagePassing, "aggregate"),
    "inherited update": ("sage", gnn.MessagePassing, "update"),
    "edge_update": ("gat", gnn.GATConv, "edge_update"),
    "edge_updater": ("gat_v2", gnn.GATv2Conv, "edge_updater"),
    "aggregation": ("sage", gnn.MeanAggregation, "forward"),
    "aggregation's call": ("gin", gnn.Aggregation, "__call__"),
    "scatter": ("gin", base, "scatter"),
    "gcn_norm": ("gcn", gcn_conv, "gcn_norm"),
    "softmax": ("gat", gat_conv, "softmax"),
    "torch's": ("gat_v2", F, "leaky_relu"),
}
# These only classify arguments or read a setting.
QUESTIONS = {"is_compiling", "is_sparse", "is_torch_sparse_tensor", "is_experimental_mode_enabled", "is_in_onnx_export"}
QUESTIONS |= {"get_options", "explain", "decomposed_layers"}


def doubled(function):
    """As other libraries wrap a function: under its own names."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0], 2 * result[1]) if isinstance(result, tuple) else 2 * result

    return wrapper


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("kind", "owner", "name"), CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_and_can_be_undone(kind, owner, name, when, monkeypatch):
    (stock, patched), inputs = twins(LAYERS[kind]()), (floats(NODES, WIDTH), edges())
    unchanged = stock(*inputs)
    with monkeypatch.context() as changes:
        changes.setattr(owner, name, doubled(getattr(owner, name)))
        if when == "before":
            patched = copy.deepcopy(stock)
            assert name in pyg.patch(patched).note or name == "update"  # which is never skipped
        assert not torch.allclose(stock(*inputs), unchanged)
        assert_same(stock, patched, *inputs, runs=ANY_WAY)
        assert_same(stock, pickle.loads(pickle.dumps(patched)), *inputs, runs=ANY_WAY)
    if when == "before":
        pyg.patch(patched)
    assert_same(stock, patched, *inputs)


def functions_run_by(layer, *inputs):
    """The code of each of PyG's functions that a call runs, less the layer's own linear maps."""
    found = {}

    def note(frame, event, arg):
        home = frame.f_globals.get("__name__", "")
        if event == "call" and home.startswith("torch_geometric") and not home.endswith("linear"):
            found[frame.f_code] = None

    sys.setprofile(note)
    try:
        layer(*inputs)
    finally:
        sys.setprofile(None)
    return [code for code in found if code.co_name not in QUESTIONS and code.co_name.isidentifier()]


@pytest.mark.parametrize("kind", LAYERS)
def test_every_function_that_pyg_runs_is_watched(kind, monkeypatch):
    """Each gets a copy of its code, which is how a hot patch changes a function under all its names."""
    stock, patched = twins(LAYERS[kind]())
    inputs = floats(NODES, WIDTH), edges(), *([weights()] if kind == "gcn" else [])
    modules = [module for name, module in sys.modules.items() if name.startswith("torch_geometric")]
    owners = [*modules, *type(stock).__mro__, *type(stock.aggr_module).__mro__]
    functions = [value for owner in owners for value in vars(owner).values() if type(value) is types.FunctionType]
    functions += [gnn.Aggregation.__call__]
    by_code = {id(function.__code__): function for function in functions}
    run = [by_code[id(code)] for code in functions_run_by(stock, *inputs) if id(code) in by_code]
    assert len(run) >= 14
    for function in (function for function in run if function.__name__ != "message"):  # which is read, not assumed
        with monkeypatch.context() as changes:
            changes.setattr(function, "__code__", function.__code__.replace(co_filename="<patch>"))
            assert function.__code__ in functions_run_by(patched, *inputs), function
    assert_same(stock, patched, *inputs)


@pytest.mark.parametrize(
    ("kind", "owner", "name", "value"),
    [
        ("sage", gnn.MeanAggregation, "forward", gnn.MaxAggregation.forward),
        ("gcn", gcn_conv, "add_remaining_self_loops", gcn_conv.add_self_loops_fn),
        ("gat", gat_conv, "remove_self_loops", lambda *edges: edges),
        ("gat_v2", gatv2_conv, "add_self_loops", lambda *edges, **options: edges),
    ],
    ids=["one of PyG's own", "another of PyG's own", "remove_self_loops", "add_self_loops"],
)
def test_a_function_of_another_kind(kind, owner, name, value, monkeypatch):
    (stock, patched), inputs = twins(LAYERS[kind]()), (floats(NODES, WIDTH), edges())
    unchanged = stock(*inputs)
    monkeypatch.setattr(owner, name, value)
    assert not torch.allclose(stock(*inputs), unchanged)
    for layer in (patched, twins(copy.deepcopy(stock))[1]):
        layer.load_state_dict(stock.state_dict())
        assert_same(stock, layer, *inputs, runs=ANY_WAY)


def test_a_new_forward_may_take_other_arguments(monkeypatch):
    pair, forward = twins(LAYERS["sage"]()), gnn.SAGEConv.forward
    monkeypatch.setattr(gnn.SAGEConv, "forward", lambda self, h, links, *, gain: gain * forward(self, h, links))
    assert_same(*pair, h=floats(NODES, WIDTH), links=edges(), gain=3)


def test_message_and_aggregate_gets_the_inputs_that_it_gets_in_pyg(monkeypatch):
    (stock, patched), x = twins(LAYERS["gin"]()), floats(NODES, WIDTH)
    adjacency = torch.eye(NODES, dtype=x.dtype).roll(1, 0).to_sparse_csr()
    unchanged = stock(x, adjacency)
    monkeypatch.setattr(gnn.GINConv, "message_and_aggregate", doubled(gnn.GINConv.message_and_aggregate))
    assert not torch.allclose(stock(x, adjacency), unchanged)
    assert_same(stock, patched, x, adjacency, runs=STOCK)


class FunctionDoubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is torch.Tensor.scatter_add_ else result


class DispatchDoubling(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result.mul_(2) if op is torch.ops.aten.scatter_add_.default else result


@pytest.mark.parametrize("mode", [FunctionDoubling, DispatchDoubling])
def test_a_users_mode_gets_pygs_code(mode):
    (stock, patched), inputs = twins(LAYERS["gin"]()), (floats(NODES, WIDTH), edges())
    unchanged = stock(*inputs)
    with mode():
        assert not torch.allclose(stock(*inputs), unchanged)
        assert_same(stock, patched, *inputs, runs=STOCK)
    with torch.device("cpu"):
        assert_same(stock, patched, *inputs)


def test_so_does_a_checkpoint_that_is_run_again_after_the_mode():
    pair, x, edge_index = twins(LAYERS["gin"]()), floats(NODES, WIDTH), edges()
    with FunctionDoubling():
        sums = [checkpoint(layer, x, edge_index, use_reentrant=False).sum() for layer in pair]
    torch.testing.assert_close(*(torch.autograd.grad(total, x) for total in sums))


def test_a_hook_on_every_module_sees_the_aggregation():
    def double_sums(module, args, out):
        return 2 * out if isinstance(module, gnn.Aggregation) else out

    pair = twins(LAYERS["gcn"]())
    with torch.nn.modules.module.register_module_forward_hook(double_sums):
        assert_same(*pair, floats(NODES, WIDTH), edges(), runs=STEPS)


@pytest.mark.parametrize(("kind", "name"), [("gat", "linear"), ("sage", "relu"), ("gat", "dropout")])
def test_torchs_functions_are_called_where_pyg_calls_them(kind, name, monkeypatch):
    pair = twins(LAYERS[kind](**{"project": True} if kind == "sage" else {}))
    monkeypatch.setattr(F, name, doubled(getattr(F, name)))
    assert_same(*pair, floats(NODES, WIDTH), edges(), runs=STEPS if name == "dropout" else FUSED)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("change", ["forward", "message", "inherited update", "aggregation", "gcn_norm", "code"])
def test_compiled_code_sees_a_change(change, monkeypatch):
    kind, owner, name = CHANGES.get(change, ("sage", gnn.SAGEConv.message, "__code__"))
    stock, patched = twins(LAYERS[kind](**{"add_self_loops": False} if kind == "gcn" else {}))
    model, inputs = torch.compile(patched, backend="eager", fullgraph=True), (floats(NODES, WIDTH), edges())
    assert_same(stock, model, *inputs)
    unchanged = stock(*inputs)
    value = (lambda self, x_j: -x_j).__code__ if change == "code" else doubled(getattr(owner, name))
    monkeypatch.setattr(owner, name, value)
    assert not torch.allclose(stock(*inputs), unchanged)
    torch.testing.assert_close(outcome(model, *inputs), outcome(stock, *inputs))


@pytest.mark.usefixtures("fresh_compiler")
def test_each_class_has_its_own_limit_of_compiled_programs():
    with torch._dynamo.config.patch(cache_size_limit=1):
        for kind in ("sage", "gin"):
            stock, patched = twins(LAYERS[kind]())
            patched.forward = torch.compile(patched.forward, backend="eager", fullgraph=True)
            assert_same(stock, patched, floats(NODES, WIDTH), edges())
