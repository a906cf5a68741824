"""Graphs on an accelerator: across streams, with ids unchecked, and through the references' own route there."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opdock
from opdock import streams
from opdock.ops import graph
from opdock.ops.graph import edge_chunks
from opdock.runtime.base import environment
from support import bad_graphs, graph_oracles
from support.graphs import build, check, leaf, with_gradients


def test_a_graph_made_on_one_stream_serves_another():
    x, side = torch.tensor([1.0, 2, 3, 4], device="npu"), streams.new("npu")
    torch.npu.synchronize()
    g = build(device="npu", validate=False)
    g.in_degrees()  # the side stream sorts the other way itself
    with side, opdock.use("reference"):
        assert graph.spmm(g, "copy_lhs", "sum", x).tolist() == [0, 4, 3, 0]
        assert g.out_degrees().tolist() == [2, 1, 1, 0]
    assert g.reverse().in_degrees().tolist() == [2, 1, 1, 0]


def test_ids_are_checked_at_once_or_in_the_background():
    with pytest.raises(IndexError, match="`src` holds 4 at position 1"):
        build([0, 4], [0, 0], device="npu")
    g = build([0], [4], device="npu", validate=False)
    with pytest.raises(IndexError, match="has a destination out of range"):
        graph.reduce_by_degree(g, torch.ones(1, device="npu"), max)
    with pytest.raises(IndexError, match="`src` or `dst` names a node that does not exist"):
        streams.current("npu").synchronize()


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GCNConv"])
@pytest.mark.parametrize("bad", [[[0, 4], [1, 0]], [[0, 1], [1, -1]], [[0, 1], [2**32, 0]]], ids=str)
def test_a_patched_layer_raises_for_a_bad_id_on_every_call(name, bad):
    layer = getattr(pytest.importorskip("torch_geometric.nn"), name)(2, 2).to("npu")
    opdock.integrations.pyg.patch(layer)
    opdock.set_default("reference")
    x, edge_index = torch.ones(4, 2, device="npu"), torch.tensor(bad).to("npu")
    for _ in range(2):
        with pytest.raises(IndexError, match="`edge_index` names a node that does not exist"):
            layer(x, edge_index)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_patched_layer_drops_what_it_summed_over_edges_that_have_changed(checkpointed):
    stock = pytest.importorskip("torch_geometric.nn").GraphConv(2, 2)
    layer = copy.deepcopy(stock).to("npu")
    opdock.integrations.pyg.patch(layer)
    opdock.set_default("reference")
    run = partial(checkpoint, layer, use_reentrant=False) if checkpointed else layer
    edge_index = torch.zeros(2, 0, dtype=torch.int64, device="npu")
    for count in (5, 5, 7):
        edges, inputs = torch.randint(4, (2, count)), [torch.randn(4, 2), torch.randn(count)]
        edge_index.data.copy_(edges) if edges.shape == edge_index.shape else edge_index.set_(edges.to("npu"))
        (x, weight), (own_x, own_weight) = ([leaf(t.clone(), device) for t in inputs] for device in ("cpu", "npu"))
        expected = with_gradients(stock(x, edges, weight), x, weight)
        torch.testing.assert_close(
            with_gradients(run(own_x, edge_index, own_weight), own_x, own_weight), expected, rtol=1e-5, atol=1e-5
        )


def test_ids_that_were_overwritten_raise_nothing_in_debug_mode(monkeypatch):
    monkeypatch.setattr(environment, "DEBUG", True)
    layer = pytest.importorskip("torch_geometric.nn").SAGEConv(2, 2).to("npu")
    opdock.integrations.pyg.patch(layer)
    x, edge_index = torch.randn(8, 2).to("npu"), torch.tensor([[7, 0], [0, 1]]).to("npu")
    with opdock.use("reference"):
        layer(x, edge_index)
        edge_index.copy_(torch.tensor([[2, 0], [0, 1]]))
        assert layer(x[:3], edge_index).tolist() == layer(x[:3], edge_index.clone()).tolist()


@pytest.mark.parametrize("strict", [False, True])
def test_a_graph_exports_for_any_number_of_nodes(strict):
    class Sums(torch.nn.Module):
        def forward(self, x, src, dst):
            return graph.spmm(graph.Graph(src, dst, x.shape[0], validate=False), "copy_lhs", "sum", x)

    ends = [torch.tensor(ids).to("npu") for ids in ([0, 1, 2], [1, 1, 0])]
    shapes = {0: torch.export.Dim("nodes", max=2**30)}, None, None
    with opdock.use("reference"):
        program = torch.export.export(Sums(), (torch.ones(4, 1).to("npu"), *ends), dynamic_shapes=shapes, strict=strict)
        assert program.module()(torch.ones(5, 1).to("npu"), *ends).flatten().tolist() == [1, 2, 0, 0, 0]


@pytest.mark.parametrize("case", bad_graphs.CASES)
def test_references_make_unchecked_ids_nan(unchecked_indices, case):
    with opdock.use("reference"):
        case("npu")


@pytest.mark.parametrize(("reduce", "ties"), [("mean", "first"), ("max", "first"), ("min", "split")])
def test_references_join_nodes_that_span_parts(monkeypatch, reduce, ties):
    monkeypatch.setattr(edge_chunks, "_DEVICE_PART", 14)
    src, dst = torch.randint(4, (2, 40)).tolist()
    x, w = (torch.randn(shape).round().to("npu") for shape in ((5, 2), (40, 1)))
    with opdock.use("reference"):
        ours = partial(graph.spmm, build(src, dst, 5, "npu"), "mul", reduce, ties=ties)
        check("graph.spmm", ours, partial(graph_oracles.spmm, src, dst, 5, "mul", reduce, ties=ties), x, w)
