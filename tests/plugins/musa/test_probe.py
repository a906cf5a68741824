"""What the MUSA plugin says of a machine, with a torch_musa and a Triton that fail in each way that real ones do."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

import opdock
import opdock_musa
from opdock.plugin import Refusal
from opdock_musa import compiler, fused
from plugins.musa import helpers

WORKING = "import sys, torch; torch.musa = sys.modules[__name__]; device_count = lambda: {}"
HIDDEN = "raise ImportError('Please try running Python from a different directory!') from ImportError({!r})"
pytestmark = pytest.mark.skipif(hasattr(torch, "musa"), reason="the real torch_musa is loaded")


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Installs this source as torch_musa, and returns the reason."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("MUSA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("MTHREADS_VISIBLE_DEVICES", raising=False)

    def run(source):
        (tmp_path / "torch_musa.py").write_text(source)
        importlib.invalidate_caches()
        return opdock_musa.opdock_probe()

    yield run
    vars(torch).pop("musa", None)
    sys.modules.pop("torch_musa", None)


def test_without_torch_musa():
    (info,) = (plugin for plugin in opdock.plugins() if plugin.name == "musa")
    assert (info.status, info.notes) == ("unavailable", ()) and info.reason.startswith("torch_musa is not installed")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (HIDDEN.format("libmusart.so.4: cannot open shared object file"), "driver is not: libmusart.so.4 is missing"),
        (HIDDEN.format("_MUSAC.so: undefined symbol: x"), "raises ImportError: _MUSAC.so: undefined symbol: x"),
        ("raise RuntimeError('torch version must not be less')", "raises RuntimeError: torch version must"),
        (WORKING.format(0), "no MUSA device is visible"),
    ],
)
def test_each_lack_has_its_own_reason(probe, source, expected):
    assert expected in probe(source)


def test_a_variable_that_hides_the_devices_is_named(probe, monkeypatch):
    monkeypatch.setenv("MUSA_VISIBLE_DEVICES", "7")
    assert probe(WORKING.format(0)) == "no MUSA device is visible; MUSA_VISIBLE_DEVICES is '7'"


def test_with_a_device(probe):
    assert probe(WORKING.format(2)) is None


def test_another_vendor_holds_the_slot(probe, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    reason = probe("raise SystemExit")
    assert "one PrivateUse1 slot" in reason and "'npu' holds it" in reason and "AUTOLOAD=0" in reason


def test_the_probe_does_not_choose_between_two_vendors(probe, tmp_path):
    (folder := tmp_path / "torch_npu-2.7.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: torch_npu\nVersion: 2.7\n")
    (folder / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    assert "torch_npu may want it as well as torch_musa" in probe(WORKING.format(1))
    assert "torch_musa" not in sys.modules
    importlib.import_module("torch_musa")
    assert opdock_musa.opdock_probe() is None


def test_torch_musa_is_not_imported_beside_the_simulator(probe):
    torch.musa = SimpleNamespace()
    assert "not torch_musa's" in probe("raise SystemExit")


def test_stock_torch_and_triton_give_no_kernel():
    assert opdock_musa.opdock_kernels() == {
        "triton": Refusal(
            f"Triton {triton.__version__} has no MUSA back end; install Moore Threads' build in its place"
        ),
        "rms_norm": Refusal("this torch_musa has no fused rms_norm"),
        "swish_glu": Refusal("this torch has no F.swish_glu"),
    }


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_fused_rms_norm"), reason="this torch has no fused norm of its own")
def test_a_device_kernel_for_torchs_own_fused_norm_is_found():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm", lambda *args: None, "PrivateUse1")
        assert set(fused.probed()["rms_norm"]) == {"llm.rms_norm", "llm.fused_add_rms_norm"}


def test_a_missing_old_or_broken_triton_is_a_refusal(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.1.0")
    assert compiler.kernels() == Refusal("Triton is 3.1.0; expected 3.2 or later")
    monkeypatch.setattr(triton, "__version__", "3.10.0+musa")
    monkeypatch.setitem(sys.modules, "triton.backends.compiler", None)
    assert "loading it raises ModuleNotFoundError" in compiler.kernels().reason
    monkeypatch.setitem(sys.modules, "triton", None)
    assert compiler.kernels().reason.startswith("Triton is not installed")


@pytest.fixture
def chip_of(monkeypatch):
    """The facts of a card of this architecture, under a MUSA Triton whose driver gives this target."""
    backend = SimpleNamespace(compiler=SimpleNamespace(supports_target=lambda target: target.backend == "musa"))
    backend.driver = SimpleNamespace
    monkeypatch.setitem(backends, "mtgpu", backend)
    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 50_000 + index})

    def chip(arch, target):
        runtime = SimpleNamespace(get_device_properties=lambda device: helpers.properties(arch))
        runtime.device = contextlib.nullcontext
        monkeypatch.setattr(torch, "musa", runtime, raising=False)
        active = SimpleNamespace(get_current_target=target, utils=utils)
        monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=active))
        return opdock_musa.opdock_chip(SimpleNamespace(index=1))

    return chip


@pytest.mark.parametrize(
    ("arch", "warp_size", "native_bf16"),
    [(10, 128, False), (21, 128, False), (22, 128, True), (30, 32, True), (31, 32, True), (32, 32, True)],
)
def test_a_card_has_its_architectures_facts_and_its_own_sizes(chip_of, arch, warp_size, native_bf16):
    chip = chip_of(arch, lambda: GPUTarget("musa", arch, warp_size))
    reported = {"name": "MTT", "arch": arch, "cores": 56, "shared_memory": 50_001}
    assert chip == reported | {"warp_size": warp_size, "native_bf16": native_bf16, "slow_dot": arch < 30}
    unfit = {entry.op for entry in helpers.PLUGIN.manifest.entries if entry.why_unfit(chip)}
    assert unfit == ({"moe.grouped_mm", "moe.experts"} if arch < 30 else set())


def test_a_triton_that_cannot_build_its_driver_gives_no_kernel(chip_of, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "llm.rms_norm" in compiler.kernels()
    backends["mtgpu"].driver = lambda: 1 / 0
    assert "the MUSA SDK: ZeroDivisionError" in compiler.kernels().reason


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (lambda: GPUTarget("musa", "ph1", 32), "compiles for musa with warps of 32; expected musa with warps of 128"),
        (lambda: GPUTarget("cuda", 90, 128), "compiles for cuda"),
        (lambda: 1 / 0, "Triton's driver raises ZeroDivisionError"),
    ],
)
def test_a_triton_that_does_not_match_the_card_gets_no_call(chip_of, target, expected):
    chip = chip_of(22, target)
    assert all(expected in kernel.plan(None, chip).reason for kernel in compiler.kernels().values())
