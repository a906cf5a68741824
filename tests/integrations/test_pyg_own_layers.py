"""Users' layers and subclasses, several aggregations, pooling, and the attention that is fused from `message`."""

import copy
import pickle

import pytest
import torch

pytest.importorskip("torch_geometric")

from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import scatter, softmax

import opdock
from opdock.integrations import pyg
from opdock.integrations.pyg import cutoffs
from support.pyg import EDGES, FUSED, NODES, STEPS, STOCK, WIDTH, assert_same, edges, floats, outcome, twins, weights
from support.pyg import on_references as on_references

GAIN = 2.0
CALLS = 0
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "b"), ("b", "to", "a")]


class Own(gnn.MessagePassing):
    def forward(self, x, edge_index, w=None):
        return self.propagate(edge_index, x=x, w=w)

    def message(self, x_j, w):
        return x_j


def _in_place(self, x_j, w):
    w *= x_j
    return w


def _swallows_errors(self, x_j, w):
    try:
        return x_j + 1
    except Exception:
        return x_j


class Counts(Own):
    def message(self, x_j, index):
        global CALLS
        CALLS += 1
        return softmax(x_j, index)


MESSAGES = {
    "copy": (lambda self, x_j, w: x_j, FUSED),
    "view": (lambda self, x_j, w: w.view(-1, 1) * x_j, FUSED),
    "index": (lambda self, x_j, w: x_j * w[:, None], FUSED),
    "optional": (lambda self, x_j, w: x_j * w.unsqueeze(-1) if w is not None else x_j, FUSED),
    "other branch": (lambda self, x_j, w: x_j if w is None else x_j + w.view(-1, 1), STEPS),
    "constant": (lambda self, x_j, w: 2 * x_j, STEPS),
    "global": (lambda self, x_j, w: GAIN * x_j, STEPS),
    "attribute": (lambda self, x_j, w: x_j if self.flow is None else -x_j, STEPS),
    "square": (lambda self, x_j, w: x_j * x_j, STEPS),
    "twice": (lambda self, x_j, w: x_j * w[:, None] * w[:, None], STEPS),
    "slice": (lambda self, x_j, w: x_j[:, :2], STEPS),
    "one weight": (lambda self, x_j, w: x_j * w[:1, None], STEPS),
    "identity": (lambda self, x_j, w: x_j if w is x_j else x_j + x_j, STEPS),
    "try": (_swallows_errors, STEPS),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("message", "runs"), MESSAGES.values(), ids=MESSAGES)
def test_a_message_is_read_and_not_assumed(message, runs, when, monkeypatch):
    pair = twins(Own("mean"))
    monkeypatch.setattr(Own, "message", message)
    assert_same(*(twins(pair[0]) if when == "before" else pair), floats(NODES, WIDTH), edges(), weights(), runs=runs)


def test_a_message_may_write_to_its_argument(monkeypatch):
    (_, patched), x, edge_index, w = twins(Own()), torch.randn(NODES, WIDTH), edges(), torch.ones(EDGES, WIDTH)
    monkeypatch.setattr(Own, "message", _in_place)
    patched(x, edge_index, w)
    assert torch.equal(w, x[edge_index[0]])


def test_the_features_may_be_written_before_backward():
    x, w, edge_index, gradients = floats(NODES, WIDTH), weights(), edges(), []
    for layer in twins(gnn.SimpleConv("max")):
        h = 2 * x
        h += layer(h, edge_index, w)
        gradients.append(torch.autograd.grad(h.sum(), [x, w]))
    torch.testing.assert_close(*gradients)


class Attends(gnn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j, index, ptr, size_i):
        alpha = softmax(GAIN * (x_i * x_j).sum(1), index, ptr, size_i)
        return x_j * alpha.mul_(3)[:, None]

    def update(self, inputs, x):
        return inputs + x


def test_a_users_softmax_runs_on_opdock_and_reads_live_globals(monkeypatch):
    pair, inputs = twins(Attends()), (floats(NODES, WIDTH), edges())
    assert assert_same(*pair, *inputs, runs=STEPS)[1] == {"graph.edge_softmax", "graph.spmm"}
    monkeypatch.setitem(globals(), "GAIN", -1.0)
    assert_same(*pair, *inputs, runs=STEPS)
    monkeypatch.setitem(globals(), "softmax", lambda src, *rest: src.sigmoid() + 0)
    assert assert_same(*pair, *inputs, runs=STEPS)[1] == {"graph.spmm"}


def test_a_method_that_writes_a_global_keeps_its_own():
    layer, before = Counts(), CALLS
    assert_same(*twins(layer), floats(NODES, WIDTH), edges(), runs=STEPS)
    assert before + 2 == CALLS


class Chooses(Own):
    def message(self, x_j, index):
        return softmax(x_j, index) if self.normalise is softmax else x_j


def test_a_method_that_compares_a_function_gets_pygs():
    layer = Chooses()
    layer.normalise = softmax
    assert_same(*twins(layer), floats(NODES, WIDTH), edges(), runs=STEPS)


def test_a_users_layer_survives_copies():
    stock, patched = twins(Attends())
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert "graph.edge_softmax" in assert_same(stock, twin, floats(NODES, WIDTH), edges(), runs=STEPS)[1]


class Plain(gnn.GCNConv):
    pass


class Squares(gnn.GCNConv):
    def message(self, x_j, edge_weight):
        return super().message(x_j, edge_weight).square()


class Unweighted(gnn.GCNConv):
    def message(self, x_j):
        return x_j


class Spread(gnn.SAGEConv):
    def aggregate(self, inputs, index, dim_size):
        return scatter(inputs, index, 0, dim_size, "max") - scatter(inputs, index, dim_size=dim_size, reduce="min")


class Updates(gnn.SAGEConv):
    def update(self, inputs, x_i):
        return inputs + x_i.sum()


class Wraps(gnn.GATConv):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index).relu()


class Sharper(gnn.GATConv):
    def edge_update(self, alpha_j, alpha_i, edge_attr, index, ptr, dim_size):
        return softmax(3 * (alpha_j + alpha_i), index, ptr, dim_size)


class Ungated(gnn.TransformerConv):
    def message(self, value_j):
        return value_j.tanh()


class Propagates(gnn.SAGEConv):
    def propagate(self, edge_index, **kwargs):
        return 2 * gnn.MessagePassing.propagate(self, edge_index.flip(0), **kwargs)


SUBCLASSES = {Plain: FUSED, Unweighted: FUSED, Updates: FUSED}
SUBCLASSES |= dict.fromkeys([Squares, Spread, Wraps, Sharper, Ungated, Propagates], STEPS)


@pytest.mark.parametrize("cls", SUBCLASSES)
def test_a_subclass(cls):
    assert_same(*twins(cls(WIDTH, WIDTH)), floats(NODES, WIDTH), edges(), runs=SUBCLASSES[cls])


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_a_layer_for_which_pyg_generates_no_propagate(flow):
    scope = {"gnn": gnn, "__name__": __name__}
    exec("class Typed(gnn.MessagePassing):\n def forward(self, x, e): return self.propagate(e, x=x)", scope)
    layer = scope["Typed"](flow=flow)
    assert not hasattr(layer, "collect")
    assert_same(*twins(layer), (floats(NODES, WIDTH), floats(6, WIDTH)), edges(NODES, 6))


@pytest.mark.parametrize(
    ("aggr", "options", "runs"),
    [
        (["sum", "mean", "max", "min"], {}, FUSED),
        (["mean", "max"], {"mode": "proj", "mode_kwargs": {"in_channels": WIDTH, "out_channels": 3}}, FUSED),
        (["mean", "std", "var"], {}, STEPS),
        ("softmax", {"learn": True}, STEPS),
        ("powermean", {}, STEPS),
        ("mul", {}, STOCK),
    ],
    ids=str,
)
def test_other_aggregations(aggr, options, runs):
    layer = gnn.SAGEConv(WIDTH, WIDTH, aggr=aggr, aggr_kwargs=options)
    assert_same(*twins(layer), floats(NODES, WIDTH), edges(), runs=runs)


POOLS = {
    "sum": gnn.SumAggregation,
    "mean": gnn.MeanAggregation,
    "max": gnn.MaxAggregation,
    "several": lambda: gnn.MultiAggregation(["mean", "min", "std"]),
    "attention": lambda: gnn.AttentionalAggregation(nn.Linear(WIDTH, 1)),
    "set2set": lambda: gnn.Set2Set(WIDTH, 2),
}


@pytest.mark.parametrize("pool", POOLS)
def test_pooling(pool):
    pair, batch = twins(POOLS[pool]()), torch.tensor([0, 0, 0, 2, 2, 3, 3, 3, 3])
    assert len(pyg.patch(pair[1]).replaced) == 1
    assert_same(*pair, floats(NODES, WIDTH), batch, runs=STEPS)
    assert_same(*pair, floats(NODES, WIDTH), batch.flip(0), dim_size=6, runs=STEPS)
    assert_same(*pair, floats(NODES, WIDTH), batch, ptr=torch.tensor([0, 3, 3, 5, 9]), runs=STEPS)


def test_pooling_names_a_bad_index():
    with pytest.raises(IndexError, match="`index` holds -1 at position 1"):
        twins(gnn.SumAggregation())[1](floats(2, WIDTH), torch.tensor([0, -1]), dim_size=2)


@pytest.mark.parametrize("options", [{"num_bases": 2}, {"num_blocks": 1}, {"aggr": "max"}], ids=str)
def test_rgcn(options):
    pair = twins(gnn.RGCNConv(WIDTH, WIDTH, 4, **options))
    assert_same(*pair, floats(NODES, WIDTH), edges(), torch.randint(3, (EDGES,)))


def by_type():
    relations = dict(zip(METADATA[1], [edges(NODES, 6), edges(6, 6), edges(6, NODES)], strict=True))
    return {"a": floats(NODES, 4), "b": floats(6, 4)}, relations


ATTENTION = {
    "gat": (lambda: gnn.GATConv(4, 3, 2, dropout=0.3), lambda: (floats(NODES, 4), edges())),
    "gat_v2": (lambda: gnn.GATv2Conv(4, 3, 2, dropout=0.3), lambda: (floats(NODES, 4), edges())),
    "transformer": (
        lambda: gnn.TransformerConv(4, 3, 2, beta=True, dropout=0.3),
        lambda: ((floats(NODES, 4), floats(6, 4)), edges(NODES, 6)),
    ),
    "hgt": (lambda: gnn.HGTConv(4, 4, METADATA, 2), by_type),
    "han": (lambda: gnn.HANConv(4, 4, METADATA, 2, dropout=0.3), by_type),
}


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_on_a_device_with_only_the_separate_kernels(kind, monkeypatch):
    build, inputs = ATTENTION[kind]
    pair = twins(build())
    monkeypatch.setattr(cutoffs, "has_kernel", lambda op, *rest: "attention" not in op)
    assert assert_same(*pair, *inputs())[1] == {"graph.sddmm", "graph.edge_softmax", "graph.spmm"}


@pytest.mark.parametrize("kind", ["transformer", "hgt", "han"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_attention_under_autocast(kind, half):
    build, inputs = ATTENTION[kind]
    inputs = torch.utils._pytree.tree_map(lambda t: t.float() if t.is_floating_point() else t, inputs())
    with torch.autocast("cpu", half):
        expected, found = (outcome(layer.eval(), *inputs)[0] for layer in twins(build(), torch.float32))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).abs().max() <= 8 * torch.finfo(half).eps * theirs.abs().max()


@pytest.mark.parametrize("aggr", ["sum", "max"])
@pytest.mark.parametrize("asked", [True, False, None])
def test_transformers_weights(aggr, asked):
    pair = twins(gnn.TransformerConv(WIDTH, 3, 2, dropout=0.3, aggr=aggr, flow="target_to_source"))
    assert_same(*pair, floats(NODES, WIDTH), edges(), return_attention_weights=asked)
    assert pair[1]._alpha is None


def test_hgts_propagate_may_be_given_a_prior_for_each_edge():
    tables, priors, edge_index = {name: floats(NODES, 2, 2) for name in "kqv"}, floats(EDGES, 2), edges()
    with opdock.record() as calls:
        results = [layer.propagate(edge_index, edge_attr=priors, **tables) for layer in twins(ATTENTION["hgt"][0]())]
    torch.testing.assert_close(*results)
    assert calls


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("kind", ["transformer", "own", "hgt", "han"])
@pytest.mark.thorough(only="hgt|han")
def test_compiled(kind):
    build, inputs = ATTENTION.get(kind, (Attends, lambda: (floats(NODES, WIDTH), edges())))
    stock, patched = (layer.eval() for layer in twins(build()))
    model = torch.compile(patched, backend="eager", fullgraph=True)
    assert_same(stock, model, *inputs(), runs=STOCK if kind == "own" else FUSED)
