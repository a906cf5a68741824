"""Unless a back end is named, PyG's own code runs where it is faster, and the log says why."""

import itertools
import logging
import re
from functools import partial

import pytest
import torch

pytest.importorskip("torch_geometric")

from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.nn import GCNConv, GINConv, TransformerConv

import opdock
from benchmarks import gnn, graph
from benchmarks.graph_data import Size, random_edges
from opdock.integrations.pyg import cutoffs
from opdock.ops.graph import structure
from opdock.runtime.base import caches
from support.pyg import EDGES, FUSED, LAYERS, NODES, STOCK, WIDTH, assert_same, edges, floats, twins


@pytest.fixture(autouse=True)
def _cutoff_just_above_these_graphs(monkeypatch):
    for table in (cutoffs._CPU_REFERENCE, cutoffs._CPU_KERNELS):
        for work in table:
            monkeypatch.setitem(table, work, WIDTH * 5 * EDGES)
    monkeypatch.setattr(cutoffs, "_NARROWEST_HEAD", 4)
    monkeypatch.setattr(cutoffs, "_said", set())
    caches.invalidate()
    yield
    caches.invalidate()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_small_graph_runs_pygs_code(kind, caplog):
    pair, x = twins(LAYERS[kind]()), floats(NODES, WIDTH)
    with caplog.at_level(logging.INFO, "opdock"):
        assert_same(*pair, x, edges(), runs=STOCK)
    assert f"{type(pair[0]).__name__} runs PyG's code: it is faster on cpu below 750 edges x features" in caplog.text
    assert_same(*pair, x, edges(count=5 * EDGES))


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("kind", ["GCN", "GCN without a bias", "GIN", "sage", "gat", "gat_v2"])
def test_common_layers_take_fewer_aten_calls_on_a_small_graph(kind, flow):
    def calls(layer):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            layer(x, edge_index)
        return sum(event.cpu_parent is None for event in profile.events())

    gin = partial(GINConv, torch.nn.Linear(WIDTH, 3), eps=0.3, train_eps=True)
    pair = twins(({**LAYERS, "GIN": gin}.get(kind) or partial(GCNConv, WIDTH, 3, bias=kind == "GCN"))(flow=flow))
    x, edge_index = floats(NODES, WIDTH), torch.cat([edges(), torch.tensor([[1, 1, 2], [1, 1, 2]])], 1)
    assert_same(*pair, x, edge_index, runs=STOCK)
    assert calls(pair[1]) < calls(pair[0])
    for row, bad in itertools.product((0, 1), (-1, NODES)):
        edge_index = edges()
        edge_index[row, 0] = bad
        with pytest.raises((IndexError, RuntimeError, ValueError)) as stock:
            pair[0](x, edge_index)
        with pytest.raises(stock.type, match=re.escape(str(stock.value))):
            pair[1](x, edge_index)


@pytest.mark.parametrize("kind", ["gat", "gat_v2"])
@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.4, "residual": True, "concat": False},
        {"add_self_loops": False, "bias": False},
        {"flow": "target_to_source", "edge_dim": 2, "fill_value": 0.5},
        {"edge_dim": 1, "fill_value": 1.0},
        {"edge_dim": 2},
        {"edge_dim": 2, "add_self_loops": False},
        {"inputs": (WIDTH, WIDTH), "heads": 1},
        {"aggr": "mean"},
    ],
    ids=str,
)
def test_attention_on_a_small_graph(kind, options):
    pair, width = twins(LAYERS[kind](**options)), options.get("edge_dim")
    attributes = width and (floats(EDGES) if width == 1 else floats(EDGES, width))
    check = partial(assert_same, *pair, edge_attr=attributes, runs=STOCK)
    check(floats(NODES, WIDTH), edges(), return_attention_weights=True)
    check(floats(NODES, WIDTH), EdgeIndex(edges(), sparse_size=(NODES, NODES)))
    for count in () if "flow" in options or options == {"edge_dim": 2} else (NODES - 3, NODES + 3):  # or PyG raises
        check((floats(NODES, WIDTH), floats(count, WIDTH)), edges(NODES, count))
        if kind == "gat" and "residual" not in options:
            check((floats(NODES, WIDTH), None), edges(NODES, count), size=(NODES, count))


@pytest.mark.parametrize(
    "options",
    [{}, {"edge_dim": 2, "dropout": 0.4, "beta": True}, {"flow": "target_to_source", "concat": False}],
    ids=str,
)
def test_a_transformer_on_a_small_graph(options):
    pair, attributes = twins(TransformerConv(WIDTH, 4, 3, **options)), floats(EDGES, 2) if "beta" in options else None
    count = NODES if "flow" in options else 6
    assert_same(*pair, floats(NODES, WIDTH), edges(), attributes, runs=STOCK)
    assert_same(*pair, (floats(NODES, WIDTH), floats(count, WIDTH)), edges(NODES, count), attributes, runs=STOCK)
    with pytest.raises(IndexError, match="Found indices in 'edge_index' that are larger"):
        pair[1](floats(NODES, WIDTH), edges() + NODES, attributes)


@pytest.mark.parametrize("kind", ["sage", "gin"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_pairs_of_features_on_a_small_graph(kind, reduce):
    options = {"project": True, "normalize": True} if kind == "sage" else {}
    pair, x = twins(LAYERS[kind](aggr=reduce, **options)), floats(NODES, WIDTH)
    assert_same(*pair, (x, floats(6, WIDTH)), edges(NODES, 6), runs=STOCK)
    assert_same(*pair, (x, None), edges(NODES, 6), size=(NODES, 6), runs=STOCK)
    assert_same(*pair, (x, None), edges(), runs=STOCK)


@pytest.mark.parametrize("kind", ["sage", "gat", "gat_v2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_small_graph_keeps_pygs_roundings(kind, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    pair, inputs = twins(LAYERS[kind](), dtype), (floats(NODES, WIDTH, dtype=dtype), edges())
    with torch.autocast("cpu", enabled=autocast):
        torch.testing.assert_close(*(layer(*inputs) for layer in pair), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["gat", "gat_v2"])
@pytest.mark.parametrize("count", [EDGES, 5 * EDGES])
def test_padding_with_self_loops_on_no_node_is_dropped(kind, count):
    edge_index = torch.cat([edges(count=count), torch.tensor([[-1, NODES]] * 2)], 1)
    assert_same(*twins(LAYERS[kind]()), floats(NODES, WIDTH), edge_index, runs=STOCK if count == EDGES else FUSED)


@pytest.mark.parametrize("kind", ["sage", "gat", "gat_v2"])
def test_a_small_graph_may_be_checkpointed(kind):
    (stock, patched), x, edge_index = twins(LAYERS[kind]()), floats(NODES, WIDTH), edges()
    results = checkpoint(patched, x, edge_index, use_reentrant=False), stock(x, edge_index)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))


@pytest.mark.parametrize("make", [partial(GCNConv, 1, 1), partial(GINConv, torch.nn.Tanh())], ids=["GCN", "GIN"])
def test_an_infinite_feature_of_a_small_graph_gives_no_nan(make):
    x, edge_index = torch.tensor([[torch.inf], [1.0]], dtype=torch.float64), torch.tensor([[0, 0], [0, 1]])
    torch.testing.assert_close(*(layer(x, edge_index) for layer in twins(make())))


def test_a_small_gcns_edges_may_be_written_to_before_backward():
    x, edge_index = floats(NODES, WIDTH), edges()
    outputs = [layer(x, edge_index) for layer in twins(GCNConv(WIDTH, 3))]
    edge_index.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outputs))


@pytest.mark.parametrize(("threads", "runs"), [(1, True), (2, False)])
def test_more_threads_need_a_larger_graph(threads, runs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    patched = twins(LAYERS["sage"]())[1].float()
    with opdock.record() as calls:
        patched(floats(NODES, WIDTH).float(), edges(count=5 * EDGES))
    assert ("graph.spmm" in {call.op for call in calls}) == runs


def test_without_kernels_so_does_attention_with_narrow_heads(monkeypatch):
    monkeypatch.setattr(cutoffs, "_NARROWEST_HEAD", 5)
    ops = assert_same(*twins(LAYERS["gat"]()), floats(NODES, WIDTH), edges(count=5 * EDGES))[1]
    assert ops == {"graph.spmm"}  # for the weighted sum


def test_naming_a_back_end_or_strict_overrules_it():
    pair, inputs = twins(LAYERS["sage"]()), (floats(NODES, WIDTH), edges())
    with opdock.use(ops={"graph.*": "reference"}):
        assert_same(*pair, *inputs)
    with opdock.use(strict=True), pytest.raises(opdock.FallbackError, match="spmm"):
        pair[1](*inputs)


def test_a_checkpoint_takes_the_same_path_outside_the_block():
    (stock, patched), x, edge_index = twins(LAYERS["gat"]()), floats(NODES, WIDTH), edges()
    with opdock.use("reference"):
        out = checkpoint(patched, x, edge_index, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, stock(x, edge_index))))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.skipif(torch.__version__ < "2.8", reason="on torch 2.7 a dynamic size counts as large")
def test_compiled_code_chooses_by_size_too():
    stock, patched = twins(LAYERS["sage"]())
    model = torch.compile(patched, backend="eager", fullgraph=True, dynamic=True)
    for count, runs in ((EDGES, STOCK), (5 * EDGES, FUSED)):
        assert_same(stock, model, floats(NODES, WIDTH), edges(count=count), runs=runs)


@pytest.mark.thorough
def test_the_benchmarks_rows_agree_with_their_peers_on_tiny_graphs():
    kinds, peers = ("GATv2", "TransformerConv"), ("stock", "reference")
    rows = [*gnn.full_batch(Size("small", 60, 500), "cpu", peers=peers, kinds=kinds), *gnn.small_batches(2, "cpu")]
    rows += [*gnn.small_batches(2, "cpu", "GATv2"), *gnn.new_graphs(Size("small", 60, 500), "cpu")]
    rows += [*gnn.small_batches(2, "cpu", "GINE"), *gnn.one_small_graph(Size("small", 60, 500), "cpu")]
    assert [set(row.speedups) for row in rows] == [set(peers), set(peers), *[{"stock"}] * 6]


@pytest.mark.parametrize("kind", ["GCN", "GAT", "GATv2", *graph.ATTENTION_OPS])
def test_a_row_without_peers_is_checked_at_a_hub(kind, monkeypatch):
    def check():
        if kind in graph.ATTENTION_OPS:
            return graph.Case(size, "cpu", shuffled=True).check_attention(kind)
        stock = gnn._model(kind, "cpu")
        return gnn.check_layers(kind, stock, gnn._patched(stock), random_edges(size, "cpu"), size.nodes)

    def with_a_wrong_edge(edges, *rest):
        edges, into_hub = edges.clone(), edges[1] == edges[1].mode().values
        edges[0, into_hub.nonzero()[0]] = (edges[0, into_hub.nonzero()[0]] + 1) % size.nodes
        return group_both(edges, *rest)

    size, group_both = Size("small", 60, 500), structure.group_both
    opdock.set_default("reference")
    check()
    opdock.integrations.pyg.unpatch(torch.nn.Identity())  # it frees the graphs
    monkeypatch.setattr(structure, "group_both", with_a_wrong_edge)
    with pytest.raises(AssertionError, match="fp64 differs from opdock"):
        check()
