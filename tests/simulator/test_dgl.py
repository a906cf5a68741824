"""Programs in DGL's style on a device that DGL does not know."""

import copy
from functools import partial

import pytest
import torch

import opdock
from opdock import streams
from opdock.integrations import dgl
from opdock.integrations.dgl import function as fn
from plugins.ascend import helpers
from support.dgl import GATLayer, GCNLayer, load, ring_with_chords, train
from support.graphs import check


@pytest.fixture(autouse=True)
def _as_ascend(simulator):
    helpers.become_ascend(simulator)


@pytest.mark.thorough(only="reference")
@pytest.mark.parametrize("plugin", ["ascend", "reference"])
@pytest.mark.parametrize("layer", [GCNLayer, GATLayer])
def test_layers_train_as_on_the_cpu(simulator, layer, plugin):
    g = dgl.graph(ring_with_chords(8, 10))
    g.ndata["x"], g.ndata["y"] = torch.randn(8, 5), torch.randint(3, (8,))
    expected = train(dgl, layer, g, 2)
    with opdock.use(plugin, strict=True), helpers.only_what_ascend_runs_well(simulator), opdock.record() as calls:
        found = train(dgl, layer, g.to("npu"), 2)
    torch.testing.assert_close(found, expected)
    assert found[0][-1] < found[0][0] and {call.plugin for call in calls} == {plugin}


def test_users_functions():
    def run(g):
        g.apply_edges(lambda edges: {"w": edges.src["x"] - edges.dst["x"]}, [1, 4])
        g.update_all(fn.u_add_e("x", "w", "m"), lambda nodes: {"h": nodes.mailbox["m"].prod(1) + nodes.data["x"]})
        return g.ndata["h"].cpu()

    g = dgl.graph(ring_with_chords(5, 6))
    g.ndata["x"] = torch.randn(5, 2)
    torch.testing.assert_close(run(dgl.add_self_loop(g.to("npu"))), run(dgl.add_self_loop(g)))


@pytest.mark.thorough
def test_dgls_own_layer_runs_on_a_block_that_dgl_sampled():
    real, seeds, x = load(), torch.tensor([3, 1]), torch.randn(8, 4)
    block = real.to_block(real.in_subgraph(real.graph(ring_with_chords(8, 10)), seeds), seeds)
    block.srcdata["x"] = x[block.srcdata[real.NID]]
    dgl.install()
    try:
        layer, moved = real.nn.GATConv(4, 3, 2), dgl.DGLGraph.from_dgl(block).to("npu")
        found = copy.deepcopy(layer).to("npu")(moved, moved.srcdata["x"])
    finally:
        dgl.uninstall()
    torch.testing.assert_close(found.cpu(), layer(block, block.srcdata["x"]))


def test_matmuls_take_lengths_from_the_cpu_and_check_ids_in_the_background():
    a, b, types = torch.randn(4, 3).to("npu"), torch.randn(2, 3, 2).to("npu"), torch.tensor([0, 1, 1, 1])
    for function in (
        partial(dgl.ops.gather_mm, idx_b=types.to("npu")),
        partial(dgl.ops.segment_mm, seglen_a=types.bincount()),
    ):
        check("moe.grouped_mm", function, lambda a, b: (a[:, :, None] * b[types]).sum(1), a, b)
    with pytest.raises(IndexError, match="gather_mm: `idx_b` holds a bad value"):
        dgl.ops.gather_mm(a, b, idx_b=(types + 1).to("npu"))
        streams.current("npu").synchronize()
