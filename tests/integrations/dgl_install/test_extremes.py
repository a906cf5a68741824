"""After `install`, a maximum or minimum treats NaN, infinities and nodes without a winner as DGL's kernels do."""

import itertools
import math

import pytest
import torch

import opdock
from opdock.integrations import dgl as ours
from support.dgl_install import SEGMENTS, SPMM, with_gradients

# Each group is one node's messages: none, one, and every pair.
SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -2.0)
GROUPS = [(1.0,), (), (math.nan,), *itertools.product(SPECIAL, repeat=2), (3.0, math.nan, 4.0, math.nan, 2.0)]
LENGTHS = torch.tensor([len(group) for group in GROUPS])
COUNT = int(LENGTHS.sum())


@pytest.fixture
def g(dgl):
    """Each edge has a source of its own, in reverse order."""
    return dgl.create_block((torch.arange(COUNT).flip(0), torch.repeat_interleave(LENGTHS)))


@pytest.fixture(params=["reference", "cpu"])
def plugin(request):
    if request.param == "cpu" and not opdock.supports(SPMM, "cpu", torch.float32):
        pytest.skip("needs the cpu plugin, and a C++ compiler for it")
    return request.param


def messages():
    return torch.tensor(sum(GROUPS, ()))[:, None] * torch.tensor([1.0, -1.0, 2.0])


def ops_that_agree(run, *inputs, plugin="reference"):
    leaves = [each.requires_grad_() for each in inputs]
    expected = with_gradients(lambda: run(*leaves), leaves)
    ours.install()
    with opdock.use(plugin), opdock.record() as calls:
        found = with_gradients(lambda: run(*leaves), leaves)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert not found[0][0].isnan().any()
    return {call.op for call in calls}


@pytest.mark.parametrize("name", ["copy_u_max", "copy_u_min", "copy_e_max", "copy_e_min"])
def test_copies(dgl, g, plugin, name):
    rows = messages().flip(0) if "_u_" in name else messages()
    assert ops_that_agree(lambda x: getattr(dgl.ops, name)(g, x), rows, plugin=plugin) == {SPMM}


@pytest.mark.parametrize("reducer", ["max", "min"])
def test_update_all(dgl, g, reducer):
    def run(x):
        g.edata["x"] = x
        g.update_all(dgl.function.copy_e("x", "m"), getattr(dgl.function, reducer)("m", "out"))
        return g.dstdata["out"]

    assert ops_that_agree(run, messages()) == {SPMM}


@pytest.mark.parametrize("reducer", ["max", "min"])
def test_segments(dgl, plugin, reducer):
    ran = ops_that_agree(lambda x: dgl.ops.segment_reduce(LENGTHS, x, reducer), messages(), plugin=plugin)
    assert ran == {SEGMENTS}


@pytest.mark.parametrize("name", ["u_add_e_max", "u_sub_e_min", "u_mul_e_max", "u_div_e_min"])
def test_two_operands_that_make_a_nan_are_left_to_dgl(dgl, g, name):
    assert not ops_that_agree(lambda x, w: getattr(dgl.ops, name)(g, x, w), messages(), messages())


def test_opdocks_own_graph_keeps_the_nan(dgl, installed):
    own, x = ours.graph(([0, 1], [1, 1])), torch.tensor([1.0, math.nan])
    for out in (dgl.ops.copy_u_max(own, x), dgl.ops.u_mul_e_max(own, x, x)):
        torch.testing.assert_close(out, torch.tensor([-math.inf, math.nan]), equal_nan=True)
