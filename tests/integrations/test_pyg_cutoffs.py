"""Unless a back end is named, PyG's own code runs where it is faster, and the log says why."""

import itertools
import logging
import re
from functools import partial

import pytest
import torch

pytest.importorskip("torch_geometric")

from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GCNConv, GINConv

import opdock
from benchmarks import gnn
from benchmarks.graph_data import Size
from opdock.integrations.pyg import cutoffs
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
@pytest.mark.parametrize("kind", ["GCN", "GCN without a bias", "GIN"])
def test_gcn_and_gin_take_fewer_aten_calls_on_a_small_graph(kind, flow):
    def calls(layer):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            layer(x, edge_index)
        return sum(event.cpu_parent is None for event in profile.events())

    gin = partial(GINConv, torch.nn.Linear(WIDTH, 3), eps=0.3, train_eps=True)
    pair = twins((gin if kind == "GIN" else partial(GCNConv, WIDTH, 3, bias=kind == "GCN"))(flow=flow))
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
    assert [set(row.speedups) for row in rows] == [set(peers), set(peers), {"stock"}]
