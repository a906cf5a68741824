"""`install` itself: whose kernel runs, what it refuses, and that `uninstall` undoes it."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.integrations import dgl as ours
from opdock.integrations.dgl import installation, kernels
from support.dgl import ring_with_chords
from support.dgl_install import ATTENTION, NODES, SDDMM, SOFTMAX, SPMM, WIDTH, floats, with_gradients


def test_what_is_not_floating_point_is_left_to_dgl(dgl, g, installed):
    with pytest.raises(dgl.DGLError, match="float"):
        dgl.ops.copy_u_sum(g, torch.ones(NODES, 2, dtype=torch.int64))
    a, b = torch.ones(2, 3, dtype=torch.int64), torch.ones(1, 3, 1, dtype=torch.int64)
    assert dgl.ops.gather_mm(a, b, idx_b=torch.tensor([0, 0])).tolist() == [[3], [3]]
    assert dgl.ops.segment_mm(a.float(), b.float(), [2]).tolist() == [[3], [3]]


def test_bad_ids_and_shapes(dgl, g, installed):
    with pytest.raises(ValueError, match=r"`x` has shape \[8, 2\]; expected \[9, ...\]"):
        dgl.ops.copy_u_sum(g, torch.ones(8, 2))
    with pytest.raises(IndexError, match="`eids` holds 30"):
        dgl.ops.edge_softmax(g, torch.ones(1), torch.tensor([30]))
    with pytest.raises(IndexError, match="`idx_b` holds 2 at position 1"):
        dgl.nn.TypedLinear(16, 16, 2)(torch.ones(2, 16), torch.tensor([0, 2]))
    with pytest.raises(IndexError, match="adds up to 3"):
        dgl.ops.segment_reduce(torch.tensor([1, 2]), torch.ones(4))


def test_dgls_kernels_run_until_a_plugin_has_one_or_the_user_chooses(
    dgl, g, scratch_registry, logged_warnings, monkeypatch
):
    def kernels_run():
        with opdock.record() as calls:
            dgl.ops.copy_u_sum(g, torch.ones(NODES, 2))
        return [call.plugin for call in calls]

    def register(name, priority):
        def forward(plan, x, w, by_dst, dst_offsets, by_src, src_offsets, num_src, op, reduce):
            return dst_offsets.diff()[:, None] * x, None, None  # right for rows of ones

        kernel = opdock.plugin.Kernel(lambda call, chip: None, forward)
        options = {"device_type": "cpu", "dtypes": [torch.float32], "evidence": "hardware", "priority": priority}
        opdock.register_kernel(SPMM, kernel, name=name, **options)

    monkeypatch.setattr(kernels, "_LEAST_ROWS", 0)
    ours.install()
    register("opt_in/spmm", -1)
    assert kernels_run() == kernels_run() == []
    assert logged_warnings() == ["DGL's own kernel runs: no plugin has graph.spmm for float32 on cpu"]
    with opdock.use(ops={SPMM: "reference"}):
        assert kernels_run() == ["reference"]
    register("mine/spmm", 0)
    assert kernels_run() == ["mine"]


def test_by_default_a_large_graph_runs_on_the_cpu_plugin_and_a_small_one_on_dgl(dgl, g, caplog, monkeypatch):
    if not opdock.supports(SPMM, "cpu", torch.float32):
        pytest.skip("needs the cpu plugin, and a C++ compiler for it")
    large, layer = dgl.graph(ring_with_chords(2000, kernels._LEAST_ROWS - 2000)), dgl.nn.GATConv(4, 3, 2)
    x = torch.randn(2000, 4, requires_grad=True)
    expected = with_gradients(lambda: layer(large, x), [x])
    monkeypatch.setattr(kernels, "_logged", set())
    ours.install()
    with opdock.record() as calls, caplog.at_level("INFO", "opdock"):
        torch.testing.assert_close(with_gradients(lambda: layer(large, x), [x]), expected)
        for _ in range(2):
            layer(g, x[:NODES])
    ran = [(call.op, call.plugin) for call in calls if call.op in ATTENTION]
    assert ran == [(SDDMM, "cpu"), (SOFTMAX, "cpu"), (SPMM, "cpu")]
    assert caplog.text.count("DGL's own kernel runs for graph.spmm: it is faster below 16384 edges") == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_outside_the_block_that_chose(dgl, g, in_fp64, scratch_registry, reentrant):
    layer, x = dgl.nn.GATConv(4, 3, 2), floats(NODES, WIDTH)
    (expected,) = torch.autograd.grad(layer(g, x).sum(), x)
    ours.install()
    with opdock.use("reference"):
        out = checkpoint(layer, g, x, use_reentrant=reentrant)
    out.sum().backward()
    torch.testing.assert_close(x.grad, expected, rtol=1e-10, atol=1e-10)


def test_operands_follow_autocast_on_cuda_alone():
    with torch._subclasses.FakeTensorMode():
        operands = torch.empty(2, device="cuda"), torch.empty(2), None
        torch.set_autocast_enabled("cuda", True)  # the context manager refuses where there is no GPU
        try:
            with torch.autocast("cpu"):
                on_cuda, on_cpu, absent = kernels._cast(*operands)
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert (on_cuda.dtype, on_cpu.dtype, absent) == (torch.float16, torch.float32, None)


def test_uninstall_undoes_any_number_of_installs(dgl):
    def bound():
        return [installation._find(*place)[2] for place in installation._REPLACEMENTS]

    before = bound()
    ours.install()
    ours.install()
    imported_meanwhile = dgl.ops.gather_mm
    assert not set(bound()) & set(before)
    ours.uninstall()
    ours.uninstall()
    assert bound() == before
    with opdock.record() as calls:
        imported_meanwhile(torch.ones(1, 2), torch.ones(1, 2, 2), idx_b=torch.tensor([0]))
    assert not calls


def test_a_dgl_that_is_laid_out_otherwise_is_left_alone(dgl, monkeypatch):
    before = dgl.ops.spmm.gspmm_internal
    monkeypatch.delattr(dgl.backend, "segment_mm")
    with pytest.raises(RuntimeError, match=r"not laid out as DGL 2\.1 is .*segment_mm"):
        ours.install()
    assert dgl.ops.spmm.gspmm_internal is before


def test_without_dgl(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(ModuleNotFoundError, match="pip install --no-deps dgl"):
        ours.install()


@pytest.mark.thorough
def test_install_after_an_import_that_failed(dgl):
    program = """
import contextlib, opdock, torch
with contextlib.suppress(ImportError, FileNotFoundError):
    import dgl
opdock.integrations.dgl.install()
import dgl, dgl.function as fn
dgl.core, dgl.utils, dgl.backend, dgl.data.utils
with opdock.use("reference"), opdock.record() as calls:
    dgl.nn.GATConv(2, 2, 1)(dgl.batch([dgl.graph(([0, 1], [1, 0]))]), torch.ones(2, 2))
assert len(calls) == 3
dgl.graphbolt.ItemSet
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "dgl.graphbolt.ItemSet is unavailable: this DGL has no graphbolt for torch" in done.stderr
