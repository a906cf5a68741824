"""opdock's own DGLGraph: against DGL's, on which the same programs run, and against values worked out by hand."""

import copy
import inspect
import math
import pickle

import numpy
import pytest
import torch

import opdock
from opdock.integrations import dgl as ours
from opdock.integrations.dgl import function as fn
from opdock.ops.graph import Graph
from support.dgl import GATLayer, GCNLayer, load, ring_with_chords, train

SRC, DST = [2, 0, 1, 0, 2, 0], [1, 1, 2, 2, 2, 2]  # node 3 has no edges, and node 0 none in
MESSAGES = [name for name in fn.__all__ if "_" in name]
REDUCERS = [name for name in fn.__all__ if "_" not in name]


@pytest.fixture
def dgl():
    return load()


@pytest.fixture
def g():
    g = ours.graph((SRC, DST), num_nodes=4)
    g.ndata["x"], g.edata["w"] = torch.tensor([1.0, 2, 3, 4]), torch.arange(6.0)
    return g


def assert_as_in_dgl(dgl, program, block=False):
    """`program(library, g)` may return tensors, or a graph. They are compared with all of `g`'s features."""

    def run(library):
        torch.manual_seed(0)
        g = library.create_block((SRC, DST), 5, 4) if block else library.graph((SRC, DST), num_nodes=4)
        shapes = (g.num_src_nodes(), 2, 3), (g.num_dst_nodes(), 1, 3), (g.num_edges(), 3)
        leaves = [(torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_() for shape in shapes]
        g.srcdata["u"], g.dstdata["v"], g.edata["e"] = leaves
        returned = program(library, g)
        if hasattr(returned, "edata"):
            g, returned = returned, returned.edges("all")
        features = [dict(sorted(data.items())) for data in (g.srcdata, g.dstdata, g.edata)]
        total = sum(t.sin().sum() for data in features for t in data.values() if t.requires_grad)
        return returned or (), features, torch.autograd.grad(total, leaves, materialize_grads=True)

    torch.testing.assert_close(run(ours), run(dgl), rtol=1e-11, atol=1e-11)


def message(library, name):
    return getattr(library.function, name)(*(part for part in name.split("_") if len(part) == 1), "m")


def test_it_has_all_of_dgls_built_in_functions(dgl):
    theirs = {name: value for name, value in vars(dgl.function).items() if inspect.isfunction(value)}
    assert {name: list(inspect.signature(getattr(fn, name)).parameters) for name in fn.__all__} == {
        name: list(inspect.signature(value).parameters) for name, value in theirs.items()
    }


@pytest.mark.parametrize("name", MESSAGES)
def test_built_in_functions(dgl, name):
    def program(library, g):
        for reducer in REDUCERS:
            g.update_all(message(library, name), getattr(library.function, reducer)("m", reducer))
        g.apply_edges(message(library, name))

    assert_as_in_dgl(dgl, program, block=MESSAGES.index(name) % 2)


@pytest.mark.parametrize("name", ["copy_u", "copy_e", "u_div_e", "e_mul_u", "e_add_u"])
def test_messages_that_spmm_can_compute_are_not_stored(g, name):
    g.ndata["u"], g.edata["e"] = g.ndata["x"], g.edata["w"]
    with opdock.record() as calls:
        g.update_all(message(ours, name), fn.sum("m", "h"))
    assert [call.op for call in calls if call.op.startswith("graph.")] == ["graph.spmm"]


def send(edges):
    src, dst, edge = edges.edges()
    place = (src + 10 * dst + 100 * edge + len(edges) + edges.batch_size()).double()
    return {"m": edges.src["u"] * edges.dst["v"] + edges.data["e"][:, None], "place": place}


def receive(nodes):
    """It depends on the order of the messages, and on the node."""
    own = nodes.data["v"] * (nodes.nodes() + len(nodes))[:, None, None]
    return {"h": nodes.mailbox["m"].cumsum(1).sin().sum(1) + own, "degree": nodes.mailbox["m"].flatten(1).sum(1)}


def update(nodes):
    return {"new": nodes.data["h"] * nodes.data["v"]}


def with_original_ids(library, g):
    g.dstdata["_ID"] = torch.tensor([40, 10, 30, 20])
    g.update_all(send, receive, lambda nodes: update(nodes) | {"id": nodes.nodes()})


def with_masked_messages(library, g):
    g.update_all(lambda edges: {"m": torch.tensor([-math.inf] * 3 + [1, 2, 3])}, library.function.max("m", "h"))


def in_scopes(library, g):
    view = g.srcdata
    with g.local_scope():
        g.srcdata["u"] = g.srcdata["u"] * 2
        with g.local_scope():
            del g.edata["e"]
        g.update_all(message(library, "u_mul_e"), library.function.sum("m", "h"))
        inside = view["u"], g.dstdata["h"]
    g.local_var().edata["other"] = g.edata["e"]
    return inside


PROGRAMS = {
    "own message": lambda library, g: g.update_all(send, library.function.mean("m", "h")),
    "own reduction": lambda library, g: g.update_all(message(library, "u_add_v"), receive),
    "own both": lambda library, g: g.update_all(send, receive),
    "own update": lambda library, g: g.update_all(message(library, "copy_u"), library.function.sum("m", "h"), update),
    "original ids": with_original_ids,
    "masked messages": with_masked_messages,
    "apply_edges": lambda library, g: g.apply_edges(send),
    "some edges": lambda library, g: g.apply_edges(send, torch.tensor([4, 1])),
    "some edges built in": lambda library, g: g.apply_edges(message(library, "e_sub_v"), [5, 0]),
    "some edges overwritten": lambda library, g: g.apply_edges(lambda edges: {"e": edges.src["u"][:, 0]}, 3),
    "scopes": in_scopes,
    "degrees": lambda _, g: (g.in_degrees(), g.out_degrees(), g.in_degrees(2), g.out_degrees([2, 0]), g.in_edges(2)),
    "ids": lambda _, g: (g.edges(), g.edges("eid"), g.edges(form="all", order="eid"), g.srcnodes(), g.dstnodes()),
    "sizes": lambda _, g: (g.num_nodes(), g.number_of_dst_nodes(), g.num_edges(), g.is_block, g.is_homogeneous),
}
HOMOGENEOUS = {
    "apply_nodes": lambda library, g: g.apply_nodes(lambda nodes: {"u": nodes.data["v"], "id": nodes.nodes()}),
    "some nodes": lambda library, g: g.apply_nodes(lambda nodes: {"v": -nodes.data["v"], "id": nodes.nodes()}, [3, 1]),
    "add_self_loop": lambda library, g: library.add_self_loop(g),
    "add_self_loop filled": lambda library, g: g.add_self_loop(fill_data=0.5),
    "remove_self_loop": lambda library, g: library.remove_self_loop(g),
    "reverse": lambda library, g: library.reverse(g),
    "reverse with edata": lambda library, g: g.reverse(copy_ndata=False, copy_edata=True),
}


@pytest.mark.parametrize(
    ("name", "block"), [*((name, False) for name in PROGRAMS | HOMOGENEOUS), *((name, True) for name in PROGRAMS)]
)
def test_programs(dgl, name, block):
    assert_as_in_dgl(dgl, (PROGRAMS | HOMOGENEOUS)[name], block)


@pytest.mark.parametrize("layer", [GCNLayer, GATLayer])
def test_layers_train_as_on_dgl(dgl, layer):
    g = dgl.graph(ring_with_chords(12, 20))
    g.ndata["x"], g.ndata["y"] = torch.randn(12, 5, dtype=torch.float64), torch.randint(3, (12,))
    found, expected = train(ours, layer, ours.DGLGraph.from_dgl(g), 4), train(dgl, layer, g, 4)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


def test_from_dgl_keeps_the_two_sides_apart(dgl):
    both = dgl.heterograph({("a", "to", "b"): ([0, 1], [1, 1])}, {"a": 2, "b": 2, "unused": 3})
    both.nodes["a"].data["x"], both.nodes["b"].data["x"] = torch.zeros(2), torch.ones(2)
    g = ours.DGLGraph.from_dgl(both)
    assert (g.is_block, g.is_homogeneous, g.srcdata["x"].sum(), g.dstdata["x"].sum()) == (False, False, 0, 2)
    assert g.reverse().srcdata["x"].sum() == 2


def test_by_hand(g):
    g.update_all(fn.u_mul_e("x", "w", "m"), fn.sum("m", "h"))
    g.apply_edges(lambda edges: {"id": edges.src["ids"]} if "ids" in edges.src else {})
    g.ndata["ids"] = torch.tensor([10, 11, 12, 13])
    g.apply_edges(lambda edges: {"ids": edges.src["ids"] - edges.dst["ids"]})
    assert g.ndata["h"].tolist() == [0, 1, 24, 0] and g.edata["ids"].tolist() == [1, -1, -1, -2, 0, -2]
    assert list(g.edata) == ["w", "ids"] and ours.ops.copy_u_max(g, g.ndata["x"]).tolist() == [0, 3, 3, 0]


def test_a_function_gathers_only_what_it_reads_and_once(g):
    g.ndata["unread"] = torch.ones(4, 8)
    with opdock.record() as calls:
        g.apply_edges(lambda edges: {"m": edges.src["x"] + edges.src["x"]})
    assert len(calls) == 1


def test_without_edges():
    g = ours.graph(([], []), num_nodes=2)
    g.ndata["x"] = torch.ones(2, 3)
    g.update_all(fn.copy_u("x", "m"), fn.max("m", "h"))
    g.update_all(fn.copy_u("x", "m"), lambda nodes: 1 / 0)
    assert list(g.ndata) == ["x", "h"] and g.ndata["h"].tolist() == [[0] * 3] * 2
    assert ours.graph(([], [])).num_nodes() == 0


def test_builders():
    g = ours.graph((numpy.array([0, 4]), [1, 1]), idtype=torch.int32)
    assert (g.num_nodes(), g.idtype, g.in_degrees().dtype, g.nodes().dtype) == (5, *[torch.int32] * 3)
    block = ours.create_block(([0, 4], [1, 1]))
    assert (block.num_src_nodes(), block.num_dst_nodes()) == (5, 2)
    x = torch.arange(5)
    assert [t.tolist() for t in ours.expand_as_pair(x, block)] == [[0, 1, 2, 3, 4], [0, 1]]
    assert ours.expand_as_pair(x, g)[1] is x and ours.expand_as_pair((x, None), block)[1] is None


def test_a_scope_ends_with_an_error_too(g):
    with pytest.raises(ours.DGLError), g.local_scope():
        g.ndata.clear()
        raise ours.DGLError
    assert list(g.ndata) == ["x"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), lambda g: g.local_var()])
def test_copies_have_features_of_their_own(g, duplicate):
    other = duplicate(g)
    other.update_all(fn.u_mul_e("x", "w", "m"), fn.sum("m", "x"))
    assert other.srcdata["x"].tolist() == [0, 1, 24, 0] and g.ndata["x"].tolist() == [1, 2, 3, 4]


@pytest.mark.thorough
@pytest.mark.parametrize("layer", [GCNLayer, GATLayer])
def test_layers_compile_whole(layer, fresh_compiler):
    layer, compiled_for = layer(ours, 3, 2), ours.graph((SRC, DST))
    compiled_for.structure.prepare()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for g in (compiled_for, ours.graph((DST, SRC))):
        x = torch.randn(3, 3, requires_grad=True)
        found, expected = ((out, *torch.autograd.grad(out.sum(), x)) for out in (compiled(g, x), layer(g, x)))
        torch.testing.assert_close(found, expected)
        assert not g.ndata and not g.edata


def block():
    return ours.create_block((SRC, DST))


BAD = [
    (IndexError, "`dst` holds 2 at position 1", lambda g: ours.graph(([0, 1], [1, 2]), num_nodes=2)),
    (IndexError, "`src` holds -1", lambda g: ours.graph(([-1], [0]))),
    (IndexError, r"`data\[0\]` holds 4294967296", lambda g: ours.graph(([2**32], [0]), idtype=torch.int32)),
    (TypeError, r"`data\[1\]` has dtype torch.float32", lambda g: ours.graph(([0], [0.5]))),
    (TypeError, "`data` is a Tensor that is no pair", lambda g: ours.graph(torch.zeros(3, 2))),
    (TypeError, "`idtype` is torch.int8", lambda g: ours.graph(([0], [0]), idtype=torch.int8)),
    (TypeError, "`data_dict` is a dict", lambda g: ours.create_block({"a": ([0], [0])})),
    (ValueError, "`dst` has 1 ids", lambda g: ours.graph(([0, 1], [0]))),
    (ValueError, "`num_dst_nodes` is -1", lambda g: ours.create_block(([0], [0]), 1, -1)),
    (TypeError, "`structure` has type tuple", lambda g: ours.DGLGraph((SRC, DST))),
    (ValueError, "has 4 sources and 5 dest", lambda g: ours.DGLGraph(Graph(*g.edges(), (4, 5)))),
    (ValueError, r"ndata: `h` has shape \[3\]; expected \[4, ...\]", lambda g: g.ndata.update(h=torch.ones(3))),
    (ValueError, "edata: `h` is on meta", lambda g: g.edata.update(h=torch.ones(6, device="meta"))),
    (TypeError, "ndata: `h` has type list", lambda g: g.ndata.update(h=[1, 2, 3, 4])),
    (KeyError, r"ndata has no 'h'; it has \['x'\]", lambda g: g.update_all(fn.copy_u("h", "m"), fn.sum("m", "h"))),
    (ValueError, "reads the message 'n'", lambda g: g.update_all(fn.copy_u("x", "m"), fn.sum("n", "h"))),
    (ValueError, "reads the message 'n'", lambda g: g.update_all(fn.u_add_v("x", "x", "m"), fn.sum("n", "h"))),
    (TypeError, "`reduce_func` has type CopyMessage", lambda g: g.update_all(fn.sum("m", "h"), fn.copy_u("x", "m"))),
    (TypeError, "`func` has type Reducer", lambda g: g.apply_edges(fn.sum("m", "h"))),
    (TypeError, "`func` returned a Tensor", lambda g: g.apply_edges(lambda edges: edges.src["x"])),
    (ValueError, r"`func`: `m` has shape \[4\]", lambda g: g.apply_edges(lambda edges: {"m": g.ndata["x"]})),
    (ValueError, r"`w` gets rows of \[2\]", lambda g: g.apply_edges(lambda edges: {"w": torch.ones(1, 2)}, 0)),
    (IndexError, "`edges` holds 6", lambda g: g.apply_edges(fn.copy_u("x", "m"), [6])),
    (TypeError, "`edges` is a tuple", lambda g: g.apply_edges(fn.copy_u("x", "m"), (0, 1))),
    (IndexError, "`v` holds -1", lambda g: g.in_degrees(-1)),
    (ValueError, "`order` is 'srcdst'", lambda g: g.edges(order="srcdst")),
    (TypeError, "`fill_data` is 'sum'", lambda g: g.add_self_loop(fill_data="sum")),
    (ValueError, "is a block; .* use `srcdata` and `dstdata`", lambda g: block().ndata),
    (ValueError, "add_self_loop: `g` is a block", lambda g: block().add_self_loop()),
    (ValueError, "reverse: `g` is a block", lambda g: block().reverse()),
]


@pytest.mark.parametrize(("kind", "text", "call"), BAD, ids=[text for _, text, _ in BAD])
def test_bad_input(g, kind, text, call):
    with pytest.raises(kind, match=text):
        call(g)
    assert (list(g.ndata), list(g.edata)) == (["x"], ["w"])
