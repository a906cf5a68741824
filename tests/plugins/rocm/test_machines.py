"""What the rocm plugin makes of machines that are not here, and how it shares the device type `cuda`."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from triton.backends import backends

import opdock
import opdock_cuda
import opdock_rocm
from opdock import simt
from opdock.ops import moe
from opdock.runtime.plugins import discovery, registry
from opdock.runtime.schema.spec import find_spec
from opdock.runtime.selection import fallbacks
from opdock.runtime.selection.policy import Policy
from opdock.runtime.selection.selector import select
from opdock_cuda import kernels
from plugins.rocm.compile_ahead import MANIFEST

GPU = torch.device("cuda", 0)


def amd(architecture="gfx942:sramecc+:xnack-", warp_size=64, cores=304, **more):
    return SimpleNamespace(name="", gcnArchName=architecture, warp_size=warp_size, multi_processor_count=cores, **more)


NVIDIA = SimpleNamespace(
    name="", major=9, minor=0, warp_size=32, multi_processor_count=132, shared_memory_per_block_optin=232448
)


@pytest.fixture
def machine(monkeypatch, scratch_registry):
    """Poses as a machine with this GPU and both plugins. Returns the back ends whose drivers get built."""

    def pose(properties):
        built = []
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(kernels, "launch_type", lambda: simt.Launch)  # the kernels are the interpreter's
        for name in opdock_rocm._HIDING:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(torch.version, "hip", None if properties is NVIDIA else "7.1")
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        for name in ("amd", "nvidia"):
            monkeypatch.setitem(backends, name, SimpleNamespace(driver=lambda name=name: built.append(name)))
        registry.installed[:] = [plugin for plugin in discovery.discover() if plugin.name in ("cuda", "rocm")]
        return built

    return pose


def decide(op, *args):
    spec = find_spec(op)
    call = dataclasses.replace(spec.call(args, frozenset()), device=GPU)
    decision, _ = select(spec, call, Policy())
    fallbacks.announce(spec, decision, call, Policy())
    return decision


@pytest.mark.parametrize(("gpu", "plugin", "driver"), [(NVIDIA, "cuda", "nvidia"), (amd(), "rocm", "amd")])
def test_each_machine_gets_its_own_plugin_and_no_warning(machine, logged_warnings, gpu, plugin, driver):
    built, x = machine(gpu), torch.ones(4, 8)
    assert decide("llm.swiglu", x, x).plugin == plugin
    assert decide("llm.swiglu", x[:0], x[:0]).plugin == "reference"
    assert {info.name for info in opdock.plugins() if info.status == "ready"} == {plugin, "reference"}
    assert registry.streams_for("cuda") is next(p for p in registry.installed if p.name == plugin).streams()
    assert (logged_warnings(), built) == ([], [driver])


@pytest.mark.parametrize(("gpu", "own", "other"), [(NVIDIA, "cuda", "rocm"), (amd(), "rocm", "cuda")])
def test_a_fallback_warning_leaves_out_the_other_vendor(machine, logged_warnings, gpu, own, other):
    machine(gpu)
    x = torch.ones(4, 8, dtype=torch.float64)
    assert decide("llm.swiglu", x, x).plugin == "reference"
    (warning,) = logged_warnings()
    assert f"{own}/triton: takes" in warning and f"{other}/" not in warning


def test_with_only_the_cuda_plugin_an_amd_machine_is_told_what_to_install(machine, logged_warnings):
    machine(amd())
    registry.installed[:] = [plugin for plugin in registry.installed if plugin.name == "cuda"]
    assert decide("llm.swiglu", *torch.ones(2, 4, 8)).plugin == "reference"
    (warning,) = logged_warnings()
    assert "the rocm plugin is not installed" in warning and "opdock-rocm" in opdock_cuda.opdock_probe()


@pytest.mark.parametrize(
    ("chip", "gpu"),
    [
        ("mi250", amd("gfx90a:sramecc+:xnack-", 64, 104)),  # as before torch 2.10, with no size of shared memory
        ("mi300x", amd(shared_memory_per_block=65536)),
        ("rdna3", amd("gfx1100", 32, 48)),
    ],
)
def test_a_device_reports_what_its_table_says(machine, chip, gpu):
    machine(gpu)
    assert opdock_rocm.opdock_chip(GPU) == {"name": "", **MANIFEST.chips[chip]}
    x, weight, bins = torch.ones(64, 32), torch.ones(2, 32, 32), torch.tensor([9, 64], dtype=torch.int32)
    assert opdock.explain(opdock.Target("rocm", chip), moe.grouped_mm, x, weight, bins).evidence == "compiled"


@pytest.mark.parametrize(("architecture", "has_them"), [("gfx906", 0), ("gfx1030", 0), ("gfx950", 1), ("gfx1201", 1)])
def test_only_the_expert_products_need_matrix_cores(machine, architecture, has_them):
    machine(amd(architecture))
    chip = opdock_rocm.opdock_chip(GPU)
    unfit = {entry.op for entry in MANIFEST.entries if entry.why_unfit(chip)}
    assert unfit == (set() if has_them else {"moe.grouped_mm", "moe.experts"})


def test_the_probe_names_each_lack(machine, monkeypatch):
    def fail():
        raise RuntimeError("Failed to find C compiler")

    machine(amd())
    assert opdock_rocm.opdock_probe() is None
    monkeypatch.setitem(backends, "amd", SimpleNamespace(driver=fail))
    assert opdock_rocm.opdock_probe().endswith("libamdhip64: RuntimeError: Failed to find C compiler")
    monkeypatch.delitem(backends, "amd")
    assert "has no amd back end, only nvidia" in opdock_rocm.opdock_probe()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert opdock_rocm.opdock_probe().startswith("Triton is not installed")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "/dev/kfd" in opdock_rocm.opdock_probe()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert opdock_rocm.opdock_probe() == "no AMD GPU is visible; HIP_VISIBLE_DEVICES is ''"
    monkeypatch.setattr(torch.version, "hip", None)
    assert opdock_rocm.opdock_probe().endswith("is built without ROCm")
