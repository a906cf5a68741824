"""What the plans choose and refuse, and that the kernel which is called follows."""

import dataclasses
import re

import pytest
import torch

import opdock
from opdock.ops import graph, llm, moe
from opdock.runtime.base import caches
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE
from opdock_tpu import bridge
from plugins.tpu import helpers
from plugins.tpu.helpers import empty

IDS = empty(1000)
GRAPH = graph.Graph(IDS, IDS, 600)


def f32(*shape):
    return empty(*shape, dtype=torch.float32)


def on(chip, op, *args):
    return opdock.explain(opdock.Target("tpu", chip), op, *args)


@pytest.fixture
def called(scratch_registry, monkeypatch):
    """Calls an op on CPU tensors, as planned for a chip. Returns the Pallas kernels and sorts in what it launches."""
    found = []

    def launch(program, tensors):
        jaxpr, results = helpers.trace(program, tensors)
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("pallas_call", "sort"):
                found.append(equation.params.get("name", "sort"))
        return results

    def call(chip, op, *args):
        found.clear()
        monkeypatch.setattr(registry, "installed", [])
        monkeypatch.setattr(registry, "_registered", {})
        helpers.install(chip)
        with opdock.use("pallas", strict=True):
            out = op(*args)
        if out.requires_grad:
            out.backward(torch.ones_like(out))
        return list(found)

    monkeypatch.setattr(bridge, "launch", launch)
    yield call
    torch.use_deterministic_algorithms(False)


@helpers.needs_jax
def test_the_chip_changes_the_kernel(called):
    ids, table = torch.arange(8), torch.ones(384, 128)
    assert called("v6e", llm.embedding, ids, table) == ["gather_by_one_hot"]
    assert called("v5e", llm.embedding, ids, table) == ["gather_by_row_dma"]
    assert called("v5e", llm.embedding, ids, table.bfloat16()) == ["gather_by_slab_dma"]


@helpers.needs_jax
def test_a_short_tables_gradient_is_summed_in_a_fixed_order(called):
    ids, table = torch.arange(8), torch.ones(8, 128, requires_grad=True)
    assert called("v6e", llm.embedding, ids, table) == ["gather_by_one_hot", "sort", "segments_by_one_hot"]


def test_a_one_hot_sum_is_the_last_resort(request):
    unsortable = llm.embedding, empty(16385), f32(9, 100)
    assert on("v6e", *unsortable).kernel == "one_hot"
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert on("v6e", *unsortable).plugin == "reference"


@helpers.needs_jax
@pytest.mark.parametrize(
    ("tokens", "unordered"), [(8, ["sort", "segments_by_one_hot"]), (600, ["sort", "segments_by_row_dma"])]
)
def test_the_order_in_the_description_changes_the_kernel(called, monkeypatch, tokens, unordered):
    ids = torch.arange(tokens)
    args = torch.ones(tokens, 128), ids, 0 * ids, None, torch.tensor([tokens]), 1
    assert called("v6e", moe.scatter, *args) == unordered
    spec = CATALOGUE["moe.scatter"]
    describe = spec.describe
    monkeypatch.setitem(vars(spec), "describe", lambda call: [dataclasses.replace(*describe(call), order="sorted")])
    caches.invalidate()
    assert called("v6e", moe.scatter, *args) == ["segments_by_direct"]


@pytest.mark.parametrize("chip", ["v5p", "v6e", "7x"])
def test_sparse_core_serves_only_when_it_is_named(chip):
    args = llm.embedding, IDS, f32(50000, 1024)
    for backend, kernel in ("auto", "row_dma"), ("tpu", "row_dma"), ("tpu/sparse_core", "sparse_core"):
        with opdock.use(backend):
            assert on(chip, *args).kernel == kernel


@pytest.mark.parametrize(
    ("kernel", "op", "args", "reason"),
    [
        ("one_hot", llm.embedding, (IDS, f32(257, 128)), "has more than the 256 rows that one-hot products take"),
        ("row_dma", llm.embedding, (IDS, f32(16385, 100)), "100 is no multiple of 128, so each call would copy"),
        ("row_dma", llm.embedding, (empty(16385), f32(9, 100)), "100 is no multiple of 128"),
        ("row_dma", llm.embedding, (empty(2**25), f32(9, 128)), r"needs 1048580 bytes of scalar memory \(SMEM\)"),
        ("row_dma", llm.embedding, (IDS, f32(2**31 - 2, 128)), "too many to count in int32"),
        ("sparse_core", llm.embedding, (IDS, f32(9, 128)), "this chip has no SparseCore"),
        ("blocks", llm.rms_norm, (f32(4, 32768),), "bytes of VMEM, and a kernel has 16777216"),
        ("segments", graph.segment_reduce, (empty(9000), f32(9, 2, 128)), "features have several dimensions"),
        ("segments", graph.segment_reduce, (empty(17000), f32(9, 128), "max"), "gradient of a max is found in fp32"),
        ("segments", graph.segment_reduce, (empty(9), f32(2**24 + 1, 128), "min"), "numbers its 16777217 rows"),
        ("segments", graph.spmm, (GRAPH, "copy_lhs", "max", f32(600, 8)), "not a max"),
        ("segments", graph.spmm, (GRAPH, "add", "sum", f32(600, 8), f32(1000, 8)), "takes no 'add'"),
        ("segments", graph.spmm, (GRAPH, "mul", "sum", f32(600, 17), f32(1000, 17)), "up to 16 heads"),
        ("segments", graph.spmm, (GRAPH, "mul", "sum", f32(600, 2, 4), f32(1000, 4)), "up to 16 heads"),
        ("segments", graph.spmm, (GRAPH, "mul", "sum", f32(600, 1), f32(1000, 4)), "up to 16 heads"),
    ],
)
def test_a_refusal_gives_its_reason(kernel, op, args, reason):
    with opdock.use(f"tpu/{kernel}"):
        decision = on("v5e", op, *args)
    (rejection,) = (rejection for rejection in decision.rejected if rejection.kernel == kernel)
    assert decision.plugin == "reference" and re.search(reason, rejection.reason), decision


def test_rows_too_wide_for_a_subcore_are_refused():
    with opdock.use("tpu/sparse_core"):
        assert on("v6e", llm.embedding, IDS, f32(9, 4096)).plan.forward.window == 8
        assert "bytes of a subcore's VMEM" in str(on("v6e", llm.embedding, IDS, f32(9, 4224)))


@helpers.needs_jax
@pytest.mark.parametrize("chip", helpers.MANIFEST.chips)
def test_a_chip_s_facts_agree_with_jax(chip):
    from jax.experimental.pallas import tpu as pltpu

    from opdock_tpu.pallas.over_torch_tpu import on_chip

    facts = helpers.MANIFEST.chips[chip]
    with on_chip(facts["device_kind"]):
        info = pltpu.get_tpu_info()
    assert facts["smem_bytes"] == info.smem_capacity_bytes and facts["vmem_bytes"] <= info.vmem_capacity_bytes
    core = info.sparse_core
    expected = core and {"cores": core.num_cores, "subcores": core.num_subcores, "vmem_bytes": core.vmem_capacity_bytes}
    assert facts.get("sparse_core") == expected
