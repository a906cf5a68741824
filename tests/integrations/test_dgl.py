"""DGL's names on opdock's ops, against values worked out edge by edge. These tests need no DGL."""

import inspect
import itertools
import math
import operator

import pytest
import torch

from opdock.integrations.dgl import from_dgl, ops
from opdock.ops.graph import Graph

SRC, DST = torch.tensor([2, 0, 1, 0]), torch.tensor([1, 1, 2, 2])
BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
REDUCERS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


@pytest.fixture
def g():
    return Graph(SRC, DST, 4)


@pytest.mark.parametrize("reducer", REDUCERS)
def test_named_reductions(g, reducer):
    x, y = torch.rand(2, 4, 3) + 1
    cases = {f"u_{name}_e": ({"x": x, "y": y}, op(x[SRC], y)) for name, op in BINARY.items()}
    for name, (operands, messages) in (cases | {"copy_u": ({"x": x}, x[SRC]), "copy_e": ({"x": y}, y)}).items():
        expected = torch.zeros(4, 3)
        expected[1:3] = REDUCERS[reducer](messages.view(2, 2, 3), 1)
        torch.testing.assert_close(getattr(ops, f"{name}_{reducer}")(g=g, **operands), expected)


@pytest.mark.parametrize(("lhs", "rhs"), list(itertools.permutations("uve", 2)))
def test_named_edgewise_ops(g, lhs, rhs):
    (x, y), rows = torch.rand(2, 4, 3) + 1, {"u": SRC, "v": DST, "e": torch.arange(4)}
    for name, op in (BINARY | {"dot": lambda a, b: (a * b).sum(1, keepdim=True)}).items():
        torch.testing.assert_close(getattr(ops, f"{lhs}_{name}_{rhs}")(g, x=x, y=y), op(x[rows[lhs]], y[rows[rhs]]))


def test_copies(g):
    x = torch.randn(4, 2)
    assert torch.equal(ops.copy_u(g, x), x[SRC]) and torch.equal(ops.copy_v(g, x), x[DST]) and ops.copy_e(g, x) is x


def test_every_name_is_public():
    assert len(set(ops.__all__)) == 10 + 6 * 4 + 5 * 6
    assert all(getattr(ops, name).__name__ == name and inspect.getdoc(getattr(ops, name)) for name in ops.__all__)


def test_edge_softmax(g):
    logits = torch.tensor([0, math.log(3), 5, 5])
    assert ops.edge_softmax(g, logits).tolist() == pytest.approx([0.25, 0.75, 0.5, 0.5])
    assert ops.edge_softmax(g, logits[:3], torch.tensor([1, 0, 3])).tolist() == pytest.approx([0.25, 0.75, 1])
    assert ops.edge_softmax(g, logits[:3], [3, 1, 0], "src").tolist() == pytest.approx([0.25, 0.75, 1])
    with pytest.raises(IndexError, match="`eids` holds 4"):
        ops.edge_softmax(g, logits[:1], [4])
    with pytest.raises(ValueError, match="`eids` is 'src'"):
        ops.edge_softmax(g, logits, "src")


def test_segments():
    seglen, value = torch.tensor([2, 0, 2]), torch.tensor([3.0, 3, 1, 7])
    assert ops.segment_reduce(seglen, value).tolist() == [6, 0, 8]
    assert ops.segment_reduce(seglen=seglen, value=value, reducer="max").tolist() == [3, 0, 7]
    torch.testing.assert_close(ops.segment_softmax(seglen, value), value.view(2, 2).softmax(1).flatten())


def test_what_is_no_graph():
    with pytest.raises(TypeError, match="expected a DGLGraph"):
        from_dgl(SRC)
    with pytest.raises(TypeError, match="expected a Graph or a DGLGraph"):
        ops.copy_u_sum(SRC, torch.ones(4))
