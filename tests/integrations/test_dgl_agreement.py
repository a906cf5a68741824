"""The graph ops have DGL's values and gradients, in fp64."""

import inspect
import itertools

import pytest
import torch

from opdock.integrations.dgl import from_dgl, ops
from opdock.ops import graph
from support.dgl import load

EDGES = 40
BINARY = ["add", "sub", "mul", "div", "copy_lhs", "copy_rhs"]
REDUCERS = ["sum", "mean", "max", "min"]
FEATURES = [((), ()), ((3,), (3,)), ((2, 3), (2, 1)), ((3,), (2, 3)), ((2, 1, 3), (1, 4, 3))]
one_shape_on_every_run = pytest.mark.thorough(only=r"^(?!.*bipartite.*\(\(3,\), \(2, 3\)\))")


@pytest.fixture
def dgl():
    return load()


@pytest.fixture(params=["homogeneous", "bipartite int32"])
def g(dgl, request):
    """The last source sends nothing, the last destination gets nothing, and 40 edges must repeat a pair."""
    src, dst = torch.randint(6, (EDGES,)), torch.randint(4, (EDGES,))
    if request.param == "homogeneous":
        return dgl.graph((src, dst), num_nodes=7)
    return dgl.heterograph({("a", "to", "b"): (src.int(), dst.int())}, {"a": 7, "b": 5})


def data(g, target, features):
    rows = {"u": g.num_src_nodes(), "v": g.num_dst_nodes(), "e": g.num_edges()}[target]
    sizes = torch.rand(rows, *features, dtype=torch.float64) + 0.5
    return (sizes * torch.randn_like(sizes).sign()).requires_grad_()


def assert_agree(found, expected, *inputs):
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)
    grad, inputs = torch.randn_like(expected), [tensor for tensor in inputs if tensor is not None]
    ours, theirs = (torch.autograd.grad(out, inputs, grad) for out in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-11)


def operands(g, op, targets, features):
    lhs, rhs = (data(g, target, shape) for target, shape in zip(targets, features, strict=True))
    return None if op == "copy_rhs" else lhs, None if op == "copy_lhs" else rhs


def dgl_gspmm(dgl, g, op, reducer, x, w):
    """DGL's op leaves an infinity at a node without edges, and gives its gradient to edge 0. `update_all` masks it."""
    out = dgl.ops.gspmm(g, op, reducer, x, w)
    return out.masked_fill((g.in_degrees() == 0).view(-1, *[1] * (out.ndim - 1)), 0)


@one_shape_on_every_run
@pytest.mark.parametrize("features", FEATURES, ids=str)
@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.parametrize("op", BINARY)
def test_gspmm(dgl, g, op, reducer, features):
    x, w = operands(g, op, "ue", features)
    assert_agree(ops.gspmm(from_dgl(g), op, reducer, x, w), dgl_gspmm(dgl, g, op, reducer, x, w), x, w)


@pytest.mark.parametrize("reducer", ["max", "min"])
@pytest.mark.parametrize(("name", "target"), [("copy_u", "u"), ("copy_e", "e")])
def test_ties_and_nodes_without_edges_as_in_update_all(dgl, g, name, target, reducer):
    x = data(g, target, (3,)).detach().sign().requires_grad_()
    (g.srcdata if target == "u" else g.edata)["x"] = x
    g.update_all(getattr(dgl.function, name)("x", "m"), getattr(dgl.function, reducer)("m", "out"))
    assert_agree(getattr(ops, f"{name}_{reducer}")(g, x), g.dstdata["out"], x)


@one_shape_on_every_run
@pytest.mark.parametrize("targets", ["".join(pair) for pair in itertools.product("uve", repeat=2)])
@pytest.mark.parametrize(
    ("op", "features"),
    [(op, pair) for op in [*BINARY, "dot"] for pair in FEATURES if op != "dot" or pair[0][-1:] == pair[1][-1:]],
    ids=str,
)
def test_gsddmm(dgl, g, op, targets, features):
    lhs, rhs = operands(g, op, targets, features)
    assert_agree(ops.gsddmm(from_dgl(g), op, lhs, rhs, *targets), dgl.ops.gsddmm(g, op, lhs, rhs, *targets), lhs, rhs)


@pytest.mark.parametrize("name", ops.__all__)
def test_names_and_arguments(dgl, name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (ops, dgl.ops))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


@pytest.mark.parametrize("features", [(), (1,), (2, 3)], ids=str)
@pytest.mark.parametrize("norm_by", ["dst", "src"])
@pytest.mark.parametrize("some", [False, True])
def test_edge_softmax(dgl, g, some, norm_by, features):
    eids = torch.randperm(EDGES)[:25] if some else dgl.ALL
    logits = data(g, "e", features)[: 25 if some else EDGES]
    assert_agree(*(module.edge_softmax(g, logits, eids, norm_by) for module in (ops, dgl.ops)), logits)


@pytest.mark.parametrize("features", [(), (2, 3)], ids=str)
@pytest.mark.parametrize("reducer", [*REDUCERS, "softmax"])
def test_segments(dgl, reducer, features):
    seglen, value = torch.tensor([0, 3, 1, 0, 6, 0]), torch.randn(10, *features, dtype=torch.float64).requires_grad_()
    found, expected = (
        module.segment_softmax(seglen, value) if reducer == "softmax" else module.segment_reduce(seglen, value, reducer)
        for module in (ops, dgl.ops)
    )
    assert_agree(found, expected, value)


@pytest.mark.parametrize("form", ["uv", "eid", "all"])
@pytest.mark.parametrize("nodes", [2, [3, 0], [1, 4, 1, 2], []], ids=str)
def test_in_edges(g, nodes, form):
    torch.testing.assert_close(from_dgl(g).in_edges(nodes, form), g.in_edges(nodes, form))


def test_degrees(g):
    ours = from_dgl(g)
    torch.testing.assert_close((ours.in_degrees(), ours.out_degrees()), (g.in_degrees(), g.out_degrees()))


def test_reduce_by_degree(dgl, g):
    def reduce(nodes, mailbox):
        """It depends on the order of the messages, and on the node."""
        calls.append(nodes.tolist())
        return mailbox.cumsum(1).sin().sum(1) * (nodes[:, None] + 1)

    calls, messages = [], data(g, "e", (3,))
    g.edata["m"] = messages
    g.update_all(dgl.function.copy_e("m", "m"), lambda batch: {"out": reduce(batch.nodes(), batch.mailbox["m"])})
    expected_calls, calls = calls, []
    assert_agree(graph.reduce_by_degree(from_dgl(g), messages, reduce), g.dstdata["out"], messages)
    assert calls == expected_calls


def test_blocks_formats_and_relations(dgl):
    src, dst = torch.randint(9, (EDGES,)), torch.randint(4, (EDGES,))
    whole = dgl.graph((src, dst), num_nodes=9)
    both = dgl.heterograph({("a", "to", "b"): (src, dst), ("b", "back", "a"): (dst, src)})
    for g in (dgl.to_block(whole, torch.arange(4)), whole.formats("csc"), whole.formats("csr").reverse(), both["back"]):
        x, w = data(g, "u", (3,)), data(g, "e", (1,))
        expected = dgl.ops.u_mul_e_sum(g.formats(["coo", "csr", "csc"]), x, w)
        assert_agree(ops.u_mul_e_sum(from_dgl(g), x, w), expected, x, w)
    with pytest.raises(ValueError, match="has 2 edge types"):
        from_dgl(both)


@pytest.mark.parametrize("width", [3, 12])
def test_matmuls(dgl, width):
    a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((9, 4), (3, 4, width)))
    types, lengths = torch.randint(3, (9,)), torch.tensor([4, 0, 5])
    assert_agree(*(module.gather_mm(a, b, idx_b=types) for module in (ops, dgl.ops)), a, b)
    assert_agree(*(module.segment_mm(a, b, lengths) for module in (ops, dgl.ops)), a, b)


def test_no_name_is_missing(dgl):
    assert {name for name, value in vars(dgl.ops).items() if inspect.isfunction(value)} == set(ops.__all__)


def test_from_dgl(dgl):
    src, dst = torch.tensor([2, 0, 1, 0]), torch.tensor([1, 1, 2, 2])
    bipartite = dgl.heterograph({("user", "buys", "item"): (src, dst)}, {"user": 3, "item": 5})
    g = from_dgl(bipartite)
    assert (g.num_src, g.num_dst) == (3, 5) and torch.equal(torch.stack(g.edges()), torch.stack([src, dst]))
    assert ops.copy_u_sum(bipartite, torch.tensor([1.0, 2, 3])).tolist() == [0, 4, 3, 0, 0]
