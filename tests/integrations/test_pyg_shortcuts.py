"""Far below the cutoffs a patched layer goes straight to PyG's code, and hides nothing by doing so."""

import logging
import re
from functools import partial

import pytest
import torch

pytest.importorskip("torch_geometric")

from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric import utils
from torch_geometric.nn.aggr import base

import opdock
from opdock.integrations.pyg import coverage, cutoffs, small
from support.pyg import EDGES, FUSED, LAYERS, NODES, STEPS, STOCK, WIDTH, assert_same, edges, floats, outcome, twins


def plain():
    return floats(NODES, WIDTH), edges()


def grouped():
    return floats(EDGES, WIDTH), edges()[1]


def by_type():
    return {"a": floats(NODES, WIDTH)}, {("a", "to", "a"): edges()}


CASES = {
    "linear": (LAYERS["graph"], plain),
    "mean": (partial(LAYERS["graph"], aggr="mean"), plain),
    "batched": (LAYERS["graph"], lambda: (floats(2, NODES, WIDTH), edges())),
    "not linear": (lambda: gnn.EdgeConv(nn.Linear(2 * WIDTH, 3)), plain),
    "own softmax": (gnn.AGNNConv, plain),
    "weighted GCN": (LAYERS["gcn"], lambda: (*plain(), floats(EDGES).detach().abs())),
    "HGT": (partial(gnn.HGTConv, WIDTH, 4, (["a"], [("a", "to", "a")])), by_type),
    "pooling": (gnn.MeanAggregation, grouped),
    "softmax pooling": (gnn.SoftmaxAggregation, grouped),
}


def warmed(name):
    """The first call finds the cutoffs."""
    make, inputs = CASES[name]
    pair, inputs = twins(make()), inputs()
    pair[1](*inputs)
    return *pair, inputs


@pytest.mark.parametrize("name", CASES)
def test_a_small_call_skips_the_checks_and_has_pygs_bits(name, monkeypatch):
    stock, patched, inputs = warmed(name)
    patched(*inputs)
    if name not in ("own softmax", "HGT", "softmax pooling"):  # these have fewer aten calls, which a mode would miss
        monkeypatch.delattr(coverage, "is_on")
    monkeypatch.delattr(cutoffs, "is_slower")
    torch.testing.assert_close(outcome(patched, *inputs), outcome(stock, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_later_policy_or_log_level_takes_effect(name, monkeypatch, caplog):
    stock, patched, inputs = warmed(name)
    with opdock.use("reference"):
        for _ in range(2):
            assert_same(stock, patched, *inputs, runs=(FUSED, STEPS))
    monkeypatch.setattr(cutoffs, "_said", set())
    with caplog.at_level(logging.INFO, "opdock"):
        assert_same(stock, patched, *inputs, runs=STOCK)
    assert f"{type(stock).__name__} runs PyG's code" in caplog.text


def test_a_policy_for_one_op_takes_effect():
    stock, patched, inputs = warmed("softmax pooling")
    with opdock.use(ops={"graph.spmm": "reference"}):
        for _ in range(2):
            assert assert_same(stock, patched, *inputs, runs=STEPS)[1] == {"graph.spmm"}


@pytest.mark.parametrize("name", ["linear", "not linear", "own softmax", "softmax pooling"])
@pytest.mark.parametrize("backends", [("auto", "reference"), ("reference", "auto")])
def test_a_checkpoint_takes_the_same_path_under_another_policy(name, backends):
    stock, patched, inputs = warmed(name)
    with opdock.use(backends[0]):
        out = checkpoint(patched, *inputs, use_reentrant=False)
    with opdock.use(backends[1]):
        grads = [torch.autograd.grad(each.square().sum(), inputs[0]) for each in (out, stock(*inputs))]
    torch.testing.assert_close(*grads)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def hook(module, args, out):
    return 2 * out if isinstance(module, gnn.Aggregation) else out


@pytest.mark.parametrize("kind", ["graph", "sage"])
@pytest.mark.parametrize(
    "change", ["aggregate", "own aggregate", "code", "reduce", "own forward", "scatter", "hook", "global hook"]
)
def test_a_change_to_the_aggregation_takes_effect(kind, change, monkeypatch, request):
    pair, inputs = twins(LAYERS[kind]()), plain()
    pair[1](*inputs)
    unchanged = pair[1](*inputs)
    owners = {"aggregate": [gnn.MessagePassing], "reduce": [gnn.Aggregation], "scatter": [base], "own aggregate": pair}
    name = change.removeprefix("own ")
    for owner in (owners | {"own forward": [layer.aggr_module for layer in pair]}).get(change, []):
        monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    if change == "code":
        code = (lambda self, inputs, index, ptr, dim_size: inputs[:dim_size]).__code__
        monkeypatch.setattr(gnn.MessagePassing.aggregate, "__code__", code)
    for layer in pair if change == "hook" else ():
        layer.aggr_module.register_forward_hook(hook)
    if change == "global hook":
        request.addfinalizer(nn.modules.module.register_module_forward_hook(hook).remove)
    assert not torch.allclose(pair[0](*inputs), unchanged)
    assert_same(*pair, *inputs, runs=STOCK)


@pytest.mark.parametrize("name", ["linear", "mean"])
@pytest.mark.parametrize("bad", [-1, NODES])
def test_a_bad_destination_gets_pygs_error(name, bad):
    stock, patched, (x, edge_index) = warmed(name)
    edge_index[1, 0] = bad
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        stock(x, edge_index)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        patched(x, edge_index)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_the_small_softmax_has_pygs_bits(dtype, shape):
    logits, index = (9 * floats(EDGES, *shape)).to(dtype), edges()[1]
    ours, theirs = (softmax(logits, index, None, NODES) for softmax in (small.softmax, utils.softmax))
    gradients = [torch.autograd.grad(out.square().sum(), logits)[0] for out in (ours, theirs)]
    assert torch.equal(ours, theirs) and torch.equal(*gradients)


@pytest.mark.parametrize("name", ["softmax", "scatter"])
def test_a_change_to_the_softmax_takes_effect(name, monkeypatch):
    stock, patched, inputs = warmed("own softmax")
    unchanged, home = patched(*inputs), gnn.conv.agnn_conv if name == "softmax" else utils._softmax
    monkeypatch.setattr(home, name, doubled(getattr(home, name)))
    assert not torch.allclose(stock(*inputs), unchanged)
    assert_same(stock, patched, *inputs, runs=STOCK)
