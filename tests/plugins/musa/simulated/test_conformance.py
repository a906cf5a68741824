"""Part of the conformance suite on the simulated musa. `opdock check --plugin musa --simulate` runs all of it."""

import os
from unittest import mock

import pytest
import torch

import opdock
from opdock.ops import moe
from opdock.testing.conformance.cases import find_cases
from opdock_musa import simulation
from plugins.musa import helpers

CLAIMS = {f"{entry.kernel}:{entry.op}": entry for entry in opdock.capabilities(plugin="musa")}
VALUES_AND_GRADIENTS = "*32:[vg]*"  # in float32 and int32


def run(plugin, op, case):
    """Returns how many cases passed."""
    results = [found.result() for found in find_cases(plugin, op, case, simulate=True)]
    assert [(result.id, result.message) for result in results if result.outcome == "failed"] == []
    return sum(result.outcome == "passed" for result in results)


@pytest.fixture(autouse=True)
def _as_musa(simulator):
    helpers.become_musa(simulator)


@pytest.mark.parametrize("name", CLAIMS)
def test_each_kernel_is_right_behind_late_inputs_on_a_side_stream(name):
    """That case compares the outputs and the gradients with fp64."""
    entry = CLAIMS[name]
    dtype = "bfloat16" if torch.bfloat16 in entry.dtypes else "int32"
    assert run("musa", entry.op, f"musa/{name}:{dtype}:stream:late*") == 1


@pytest.mark.parametrize(("count", "experts"), [(200, 1), (200, 17), (2100, 129), (600, 1024)])
def test_warps_of_128_count_keys_without_tl_histogram(count, experts):
    ids = torch.randint(-2, experts + 2, (count,))
    ids[:2] = torch.tensor([0, experts - 1])
    here = (ids >= 0) & (ids < experts)
    expected = torch.bincount(ids[here], minlength=experts).tolist()
    with opdock.use("musa", strict=True):
        routing, nowhere = moe.route(ids.to("musa"), experts), moe.route(torch.full_like(ids, -1).to("musa"), experts)
        assert moe.histogram(ids.to("musa"), experts).tolist() == routing.counts.tolist() == expected
    assert routing.indices.tolist() == ids.where(here, experts).argsort(stable=True).tolist()
    assert nowhere.counts.tolist() == [0] * experts


@pytest.mark.parametrize("name", [name for name in CLAIMS if not name.startswith("triton")])
def test_fused_ops_on_every_sample(name):
    assert run("musa", CLAIMS[name].op, f"musa/{name}:bfloat16:values:*") >= 10


@pytest.mark.thorough
def test_references_run_without_the_missing_ops():
    assert run("reference", "*", VALUES_AND_GRADIENTS) > len(CLAIMS)


def test_the_missing_ops_are_denied():
    x = torch.ones(2, device="musa")
    with pytest.raises(NotImplementedError, match="segment_reduce"):
        torch.segment_reduce(x, "sum", lengths=torch.tensor([2], device="musa"))


@pytest.mark.thorough
@pytest.mark.skipif("TORCH_MUSA_SOURCE" not in os.environ, reason="TORCH_MUSA_SOURCE names no checkout of torch_musa")
@pytest.mark.parametrize("plugin", ["reference", "musa"])
def test_only_ops_that_torch_musa_lists_are_used_and_no_fp64(simulator, plugin):
    listed, used, device_of = (
        helpers.listed_aten_ops(os.environ["TORCH_MUSA_SOURCE"]),
        set(),
        simulator._aten._device_of,
    )

    def watch(op, tensors, asked):
        wide = any(tensor.dtype == torch.float64 and tensor.device.type == "musa" for tensor in tensors)
        used.add(op._opname + " in fp64" * wide)
        return device_of(op, tensors, asked)

    with mock.patch.object(simulator._aten, "_device_of", watch):
        run(plugin, "*", VALUES_AND_GRADIENTS if plugin == "reference" else "*:stream:late*")
    assert len(used) > 10 and used - listed == set()
    assert listed.isdisjoint(simulation.MISSING_OPS)
