"""DGL's own layers and message passing give the same values and gradients with and without `install`."""

import contextlib

import pytest
import torch
from torch import nn

import opdock
from opdock.integrations import dgl as ours
from support import backends
from support.dgl_install import (
    ATTENTION,
    MATMUL,
    NODES,
    SDDMM,
    SEGMENTS,
    SOFTMAX,
    SPMM,
    WIDTH,
    assert_same_when_installed,
    floats,
)

# How to make each layer from `dgl.nn`, the arguments after the graph, and the ops that it must reach.
LAYERS = {
    "AGNNConv": (lambda m: m.AGNNConv(), "x", ATTENTION),
    "APPNPConv": (lambda m: m.APPNPConv(2, 0.3), "x", {SPMM}),
    "CFConv": (lambda m: m.CFConv(4, 4, 5, 3), "x e", {SPMM}),
    "ChebConv": (lambda m: m.ChebConv(4, 3, 3), "x largest", {SPMM}),
    "DotGatConv": (lambda m: m.DotGatConv(4, 3, 2), "x", ATTENTION),
    "EdgeConv": (lambda m: m.EdgeConv(4, 3), "x", {SPMM, SDDMM}),
    "EdgeGATConv": (lambda m: m.EdgeGATConv(4, 4, 3, 2), "x e", ATTENTION),
    "EGATConv": (lambda m: m.EGATConv(4, 4, 3, 2, 2), "x e", ATTENTION),
    "EGNNConv": (lambda m: m.EGNNConv(4, 5, 3, 4), "x x e", {SPMM, SDDMM}),
    "GATConv": (lambda m: m.GATConv(4, 3, 2, residual=True), "x", ATTENTION),
    "GATConv weighted": (lambda m: m.GATConv(4, 3, 2), "x w", ATTENTION),
    "GATv2Conv": (lambda m: m.GATv2Conv(4, 3, 2), "x", ATTENTION),
    "GatedGCNConv": (lambda m: m.GatedGCNConv(4, 4, 4), "x e", {SPMM, SDDMM}),
    "GatedGraphConv": (lambda m: m.GatedGraphConv(4, 5, 2, 3), "x etypes", {SPMM}),
    "GCN2Conv": (lambda m: m.GCN2Conv(4, 1), "x x", {SPMM}),
    "GINConv max": (lambda m: m.GINConv(nn.Linear(4, 3), "max", learn_eps=True), "x", {SPMM}),
    "GINConv max weighted": (lambda m: m.GINConv(nn.Linear(4, 3), "max", learn_eps=True), "x w", set()),
    "GINEConv": (lambda m: m.GINEConv(nn.Linear(4, 3)), "x e", {SPMM}),
    "GMMConv": (lambda m: m.GMMConv(4, 3, 4, 2, "mean"), "x e", {SPMM}),
    "GraphConv": (lambda m: m.GraphConv(4, 3), "x", {SPMM}),
    "GraphConv weighted": (lambda m: m.GraphConv(4, 5), "x none w", {SPMM}),
    "HGTConv": (lambda m: m.HGTConv(4, 2, 2, 2, 3, dropout=0), "x ntypes etypes", {SPMM, SOFTMAX, MATMUL}),
    "NNConv": (lambda m: m.NNConv(4, 3, nn.Linear(4, 12), "mean"), "x e", {SPMM}),
    "NNConv max": (lambda m: m.NNConv(4, 3, nn.Linear(4, 12), "max"), "x e", set()),
    "PNAConv": (lambda m: m.PNAConv(4, 4, ["mean", "max"], ["amplification"], 2.0), "x", set()),
    "RelGraphConv": (lambda m: m.RelGraphConv(4, 3, 3), "x etypes", {SPMM, MATMUL}),
    "RelGraphConv wide": (lambda m: m.RelGraphConv(4, 12, 3, "basis", 2), "x etypes", {SPMM, MATMUL}),
    "SAGEConv mean": (lambda m: m.SAGEConv(4, 3, "mean"), "x w", {SPMM}),
    "SAGEConv gcn": (lambda m: m.SAGEConv(4, 3, "gcn"), "x", {SPMM}),
    "SAGEConv pool": (lambda m: m.SAGEConv(4, 3, "pool"), "x", {SPMM}),
    "SAGEConv lstm": (lambda m: m.SAGEConv(4, 3, "lstm"), "x", {SDDMM}),
    "SGConv": (lambda m: m.SGConv(4, 3, 2), "x", {SPMM}),
    "TAGConv": (lambda m: m.TAGConv(4, 3), "x", {SPMM}),
    "TAGConv weighted": (lambda m: m.TAGConv(4, 3), "x w", {SPMM}),
}
POOLS = {
    "SumPooling": lambda m: m.SumPooling(),
    "AvgPooling": lambda m: m.AvgPooling(),
    "MaxPooling": lambda m: m.MaxPooling(),
    "GlobalAttentionPooling": lambda m: m.GlobalAttentionPooling(nn.Linear(4, 1)),
    "Set2Set": lambda m: m.Set2Set(4, 2, 1),
}
NEED_DGLS_GRAPH = {"ChebConv", "PNAConv", "TAGConv weighted"}  # they ask for a batch's sizes, or call `dgl.reverse`


def arguments(names, g, dtype=torch.float64):
    nodes, edges = g.num_src_nodes(), g.num_edges()
    made = {
        "x": lambda: torch.randn(nodes, WIDTH, dtype=dtype, requires_grad=True),
        "e": lambda: floats(edges, WIDTH, dtype=dtype),
        "w": lambda: floats(edges, dtype=dtype),
        "ntypes": lambda: torch.randint(2, (nodes,)),
        "etypes": lambda: torch.randint(3, (edges,)),
        "largest": lambda: [2.0],
        "none": lambda: None,
    }
    return [made[name]() for name in names.split()]


@pytest.mark.parametrize("name", LAYERS)
def test_layers(dgl, g, in_fp64, name):
    make, names, ops = LAYERS[name]
    layer, args = make(dgl.nn), arguments(names, g)
    ran = assert_same_when_installed(lambda: layer(g, *args), [*args, *layer.parameters()])
    assert {op for op in ran if op in (*ATTENTION, MATMUL)} == ops


@pytest.mark.parametrize("name", LAYERS)
def test_layers_on_opdocks_own_graph(dgl, g, in_fp64, name):
    make, names, _ = LAYERS[name]
    layer, args, own = make(dgl.nn), arguments(names, g), ours.DGLGraph.from_dgl(g)
    leaves = [*args, *layer.parameters()]
    with pytest.raises(AttributeError, match="DGLGraph") if name in NEED_DGLS_GRAPH else contextlib.nullcontext():
        assert assert_same_when_installed(lambda: layer(g, *args), leaves, installed_run=lambda: layer(own, *args))


@pytest.mark.skipif(backends.HAS_GPU, reason="DGL's wheel is for the CPU, where only the interpreter runs the kernels")
@pytest.mark.thorough(only="Rel|SAGE")
@pytest.mark.parametrize("name", ["GATConv", "SAGEConv pool", "RelGraphConv wide"])
def test_layers_on_the_triton_kernels(dgl, g, name):
    make, names, ops = LAYERS[name]
    layer, args = make(dgl.nn), arguments(names, g, torch.float32)
    leaves = [*args, *layer.parameters()]
    assert assert_same_when_installed(lambda: layer(g, *args), leaves, backends.TRITON.plugin, 2e-5) >= ops


@pytest.mark.parametrize("own_graph", [False, True])
@pytest.mark.parametrize("name", ["GraphConv", "GATConv", "SAGEConv pool", "EdgeConv"])
def test_layers_on_a_sampled_block_with_int32_ids(dgl, g, in_fp64, name, own_graph):
    seeds = torch.tensor([7, 2, 4], dtype=torch.int32)
    block = dgl.to_block(dgl.in_subgraph(g.int(), seeds), seeds)
    layer, args = LAYERS[name][0](dgl.nn), arguments("x", block)
    other = ours.DGLGraph.from_dgl(block) if own_graph else block
    leaves = [*args, *layer.parameters()]
    assert assert_same_when_installed(lambda: layer(block, *args), leaves, installed_run=lambda: layer(other, *args))


@pytest.mark.parametrize("name", POOLS)
def test_pooling(dgl, g, in_fp64, name):
    batch = dgl.batch([g, dgl.graph(([], []), num_nodes=0), dgl.graph(([0], [1]))])
    layer, args = POOLS[name](dgl.nn), arguments("x", batch)
    assert assert_same_when_installed(lambda: layer(batch, *args), [*args, *layer.parameters()]) == {SEGMENTS}


def test_a_typed_linear_on_sorted_rows(dgl, in_fp64):
    layer, x, types = dgl.nn.TypedLinear(4, 3, 4), floats(6, 4), torch.tensor([0, 0, 2, 2, 2, 3])
    assert assert_same_when_installed(lambda: layer(x, types, sorted_by_type=True), [x, layer.W]) == {MATMUL}


@pytest.mark.parametrize(("reducer", "across"), [("max", "max"), ("min", "min"), ("mean", "stack"), ("sum", "sum")])
def test_an_edge_type_without_messages_does_not_win_across_types(dgl, hetero, reducer, across):
    sign = -1 if reducer == "min" else 1

    def run():
        with hetero.local_scope():
            hetero.ndata["h"] = {kind: sign * x for kind, x in hetero.ndata["x"].items()}
            step = dgl.function.copy_u("h", "m"), getattr(dgl.function, reducer)("m", "out")
            hetero.multi_update_all({"buys": step, "sells": step}, across)
            return hetero.nodes["item"].data["out"]

    assert assert_same_when_installed(run, hetero.ndata["x"].values()) == {SPMM}


def test_dgl_keeps_its_kernels_that_fuse_edge_types(dgl, hetero):
    def run():
        with hetero.local_scope():
            hetero.update_all(dgl.function.copy_u("x", "m"), dgl.function.sum("m", "out"))
            hetero.apply_edges(dgl.function.u_dot_v("x", "x", "score"))
            return hetero.nodes["item"].data["out"], *hetero.edata["score"].values()

    assert assert_same_when_installed(run, hetero.ndata["x"].values()) == set()


def test_steps_on_some_of_the_edges(dgl, g):
    x, some, fn = floats(NODES, WIDTH), torch.tensor([20, 3, 11, 4]), dgl.function

    def run():
        with g.local_scope():
            g.ndata["x"] = x
            g.apply_edges(fn.u_sub_v("x", "x", "d"), some)
            g.send_and_recv(some, fn.u_mul_e("x", "d", "m"), fn.sum("m", "sent"))
            g.pull([1, 5], fn.copy_u("x", "m"), fn.max("m", "pulled"))
            weights = dgl.ops.edge_softmax(g, g.edata["d"][some], some, "src")
            ratios = dgl.ops.gsddmm(g, "div", x.detach(), x.detach(), "dst", "src")  # DGL's backward wants "v" and "u"
            return g.ndata["sent"], g.ndata["pulled"], weights, ratios * g.edata["d"]

    assert assert_same_when_installed(run, [x]) == ATTENTION


@pytest.mark.parametrize("name", ["copy_u_max", "copy_u_min", "copy_u_mean", "copy_u"])
@pytest.mark.parametrize("edges", [([], []), ([0, 1], [2, 2])], ids=str)
def test_nodes_without_edges(dgl, edges, name):
    g, x = dgl.graph(edges, num_nodes=3), torch.randn(3, 2)
    expected = getattr(dgl.ops, name)(g, x)
    ours.install()
    with opdock.use("reference"), opdock.record() as calls:
        torch.testing.assert_close(getattr(dgl.ops, name)(g, x), expected)
    assert calls
