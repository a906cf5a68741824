"""After `install`, each of DGL's graphs is converted once, and again when it changes."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from opdock.integrations import dgl as ours
from opdock.integrations.dgl import graphs
from support.dgl import ring_with_chords
from support.dgl_install import EDGES, NODES, SPMM, assert_same_when_installed, floats


@pytest.fixture
def conversions(monkeypatch):
    """A weak reference to each Graph that is made from one of DGL's."""
    made, build = [], graphs.Graph.__init__

    def counted(self, *args, **kwargs):
        made.append(weakref.ref(self))
        build(self, *args, **kwargs)

    monkeypatch.setattr(graphs.Graph, "__init__", counted)
    return made


def test_a_layer_for_each_edge_type_converts_each_once(dgl, hetero, in_fp64, conversions):
    layer = dgl.nn.HeteroGraphConv({name: dgl.nn.SAGEConv(4, 3, "mean") for name in hetero.etypes})
    x = hetero.ndata["x"]
    for _ in range(2):
        assert assert_same_when_installed(lambda: layer(hetero, x), [*x.values(), *layer.parameters()]) == {SPMM}
    assert len(conversions) == 2


def sums(dgl, g):
    with g.local_scope():
        g.ndata["x"] = 2.0 ** torch.arange(g.num_nodes())
        g.update_all(dgl.function.copy_u("x", "m"), dgl.function.sum("m", "x"))
        return g.ndata["x"].tolist()


def test_a_graph_is_converted_once_and_freed_with_its_conversion(dgl, installed, conversions):
    g, layer = dgl.graph(ring_with_chords(NODES, 5)), dgl.nn.GATConv(4, 3, 2)
    with torch.inference_mode():
        sums(dgl, g)
    for same in (g, g.local_var(), copy.copy(g), g["_E"], g.to("cpu")):
        layer(same, torch.randn(NODES, 4)).sum().backward()
    assert ours.from_dgl(g) is conversions[0]() and len(conversions) == 1
    assert b"opdock" not in pickle.dumps(g)
    del g, same
    gc.collect()
    assert conversions[0]() is None


def overwrite(ids, value):
    ids.numpy()[0] = value


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda g, src: g.add_edges([2], [0]), [4, 1, 3]),
        (lambda g, src: g.remove_edges([1]), [0, 1, 2]),
        (lambda g, src: g.add_nodes(1), [0, 1, 3, 0]),
        (lambda g, src: g.remove_nodes([0]), [0, 1]),
        (lambda g, src: overwrite(src, 2), [0, 4, 3]),
        (lambda g, src: overwrite(g.edges()[1], 0), [1, 0, 3]),
        (lambda g, src: overwrite(g["_E"].to("cpu").edges()[1], 0), [1, 0, 3]),
    ],
    ids=["add_edges", "remove_edges", "add_nodes", "remove_nodes", "the user's ids", "the graph's ids", "a view's"],
)
def test_a_change_in_place_is_seen(dgl, installed, change, expected):
    src = torch.tensor([0, 0, 1])
    g = dgl.graph((src, torch.tensor([1, 2, 2])))
    assert sums(dgl, g) == [0, 1, 3]
    change(g, src)
    assert sums(dgl, g) == expected


def test_an_id_that_was_overwritten_with_a_bad_one_raises_every_time(dgl, installed):
    g = dgl.graph(([0, 0, 1], [1, 2, 2]))
    sums(dgl, g)
    overwrite(g.edges()[0], 3)
    for _ in range(2):
        with pytest.raises(IndexError, match="`src` holds 3"):
            sums(dgl, g)


@pytest.mark.parametrize("only", ["csr", "csc"])
def test_a_graph_that_may_have_only_one_format(dgl, g, installed, conversions, only):
    restricted, x, w = g.formats(only), floats(NODES, 2), floats(EDGES, 1)
    for _ in range(2):
        assert torch.equal(dgl.ops.u_mul_e_sum(restricted, x, w), dgl.ops.u_mul_e_sum(g, x, w))
    assert len(conversions) == 2
    before = dgl.ops.u_add_v(restricted, x, x)
    restricted.adj_tensors(only)[1].zero_()
    assert not torch.equal(dgl.ops.u_add_v(restricted, x, x), before)


@pytest.mark.thorough
def test_compiled_code_converts_once_and_sees_changes(dgl, g, installed, conversions, fresh_compiler):
    layer, x = dgl.nn.GATConv(4, 3, 2), torch.randn(NODES, 4)
    compiled = torch.compile(layer, backend="aot_eager")
    torch.testing.assert_close(compiled(g, x), layer(g, x))
    before = compiled(g, x)
    assert len(conversions) == 1
    g.edges()[0].zero_()
    torch.testing.assert_close(compiled(g, x), layer(g, x))
    assert not torch.allclose(compiled(g, x), before)
