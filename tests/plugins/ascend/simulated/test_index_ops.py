"""The Ascend plugin's index ops in PyTorch, and the sorts that core makes on such a device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opdock
from opdock.ops import graph, moe
from opdock.ops.indices import owners_of, sort_ids
from plugins.ascend import helpers
from plugins.ascend.helpers import run_and_compare

EXACT = 2**24  # fp32 holds every integer up to here


@pytest.fixture(autouse=True)
def _on_ascends_kernels(simulator):
    helpers.become_ascend(simulator)
    opdock.set_default("ascend/torch", strict=True)


@pytest.fixture
def watched(simulator):
    with helpers.only_what_ascend_runs_well(simulator):
        yield


def on_npu(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device="npu")


@pytest.mark.opdock("ascend", case="ascend/torch:*:*32:*")
def test_conformance(opdock_case):
    opdock_case()


@pytest.mark.opdock("ascend", case="ascend/torch:*:values:*")
def test_values_in_every_dtype_need_only_what_ascend_runs_well(watched, opdock_case):
    opdock_case()


@pytest.mark.parametrize(
    ("fault", "program"),
    [
        ("a sort of integers", lambda x: x.argsort()),
        ("repeat_interleave", lambda x: x.repeat_interleave(x)),
        ("searchsorted", lambda x: torch.searchsorted(x, x)),
        ("in fp64", lambda x: x.double() + 1),
        ("torch_npu has no", lambda x: x.float().digamma()),
        ("a whole device", lambda x: torch.npu.synchronize()),
    ],
)
def test_the_watch_catches(simulator, fault, program):
    with pytest.raises(AssertionError, match=fault), helpers.only_what_ascend_runs_well(simulator):
        program(on_npu([2, 1]))


def test_ids_are_sorted_as_fp32_and_large_ones_stay_apart(watched):
    """https://github.com/vllm-project/vllm-ascend/issues/16865"""
    assert moe.route(on_npu([2, 0, 2, 1]), 3).indices.tolist() == [1, 3, 0, 2]
    assert moe.sort(on_npu([2, 0, 2, 1]), 2)[1].tolist() == [1, 3, 0, 2]
    for end_bit in (25, None):
        assert moe.sort(on_npu([EXACT + 1, EXACT]), end_bit)[1].tolist() == [1, 0]
    for op, most in ((moe.route, EXACT), (moe.histogram, 2**31 - 3)):
        assert opdock.explain(op, on_npu([0]), most).kernel == "torch"
        assert opdock.explain(op, on_npu([0]), most + 1).plugin == "reference"


@given(lengths=st.lists(st.integers(0, 4), max_size=6), count=st.integers(0, 20))
def test_core_finds_each_positions_bin_without_a_search(lengths, count):
    ends, simulator = torch.tensor(lengths, dtype=torch.int16).cumsum(0), opdock.testing.simulate("npu")
    with helpers.only_what_ascend_runs_well(simulator):
        found = owners_of(ends.to("npu"), count)
    assert (found.dtype, found.tolist()) == (torch.int64, [int((ends <= place).sum()) for place in range(count)])


@given(data=st.data(), dtype=st.sampled_from([torch.int16, torch.int32, torch.int64]))
def test_sort_tells_apart_keys_that_differ_in_any_one_bit(data, dtype):
    info = torch.iinfo(dtype)
    base, flips = data.draw(st.integers(info.min, info.max)), data.draw(st.permutations(range(info.bits - 1)))
    keys = torch.tensor([base, ~base, *(base ^ 1 << bit for bit in flips), base], dtype=dtype)
    run_and_compare("moe.sort", x=keys, end_bit=data.draw(st.none() | st.integers(0, info.bits)))


@pytest.mark.parametrize("bins", [[3, 2], [-1, 2], [2, 5], [2, 2**32 + 4]])
def test_bad_offsets_spoil_the_whole_result(watched, unchecked_indices, bins):
    assert moe.replicate(on_npu([[1, 2]], torch.float32), on_npu(bins), 4).cpu().isnan().all()
    assert moe.replicate(on_npu([[1, 2]], torch.int16), on_npu(bins), 4).tolist() == [[-1] * 4]
    assert moe.topology(on_npu(bins), 1, 4, 2).tolist() == [-1] * 8


@pytest.mark.parametrize("bins", [[1, 4], [0, 2]])
def test_topology_needs_whole_blocks_that_fill_its_rows(unchecked_indices, bins):
    assert moe.topology(on_npu(bins), 2, 2, 1).tolist() == [-1, -1]


def test_a_graph_is_built_and_read_without_an_integer_sort(watched):
    g = graph.Graph(on_npu([3, 0, 1, 0]), on_npu([2, 0, 2, 1]), 4).prepare()
    assert (g.in_degrees().tolist(), g.out_degrees().tolist()) == ([1, 1, 2, 0], [2, 1, 0, 1])
    assert [ids.tolist() for ids in g.in_edges([2, 3, 0], "all")] == [[3, 1, 0], [2, 2, 0], [0, 2, 1]]
    sums = graph.reduce_by_degree(g, on_npu([1, 2, 4, 8], torch.float32), lambda nodes, mailbox: mailbox.sum(1))
    assert sums.tolist() == [2, 8, 5, 0]


@pytest.mark.parametrize(
    ("ids", "most", "order"),
    [([EXACT + 1, EXACT], EXACT + 1, [1, 0]), ([EXACT + 1, EXACT - 1, -1, EXACT - 2], EXACT - 1, [2, 3, 1, 0])],
)
def test_core_uses_fp32_keys_only_where_they_are_exact(ids, most, order):
    assert [part.tolist() for part in sort_ids(on_npu(ids, torch.int32), most)] == [sorted(ids), order]
