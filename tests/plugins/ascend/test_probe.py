"""What the Ascend plugin says of a machine, with a torch_npu that fails in each way that the real one does."""

import ctypes.util
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import opdock
import opdock_ascend
from opdock.plugin import Refusal
from opdock_ascend import chips, probe
from plugins.ascend import torch_npu_wheel
from plugins.ascend.sweep import COMPILER

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
WORKING = """
import torch, types
torch.npu = types.SimpleNamespace(device_count=lambda: {count}, get_device_name=lambda index: {name!r})
"""
pytestmark = pytest.mark.skipif(hasattr(torch, "npu"), reason="the real torch_npu is loaded")


@pytest.fixture
def reason_with(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for variable in (AUTOLOAD, "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)

    def reason(code):
        (tmp_path / "torch_npu.py").write_text(code)
        importlib.invalidate_caches()
        return opdock_ascend.opdock_probe()

    yield reason
    sys.modules.pop("torch_npu", None)
    vars(torch).pop("npu", None)


def test_without_torch_npu():
    info = next(plugin for plugin in opdock.plugins() if plugin.name == "ascend")
    assert (info.status, info.device_type, info.notes) == ("unavailable", "npu", ())
    assert info.reason.startswith("torch_npu is not installed")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise ImportError('libhccl.so: cannot open shared object file')", "CANN or its driver is not: libhccl.so"),
        ("raise RuntimeError('?') from OSError('libascendcl.so: cannot open shared object file')", "libascendcl.so is"),
        ("raise RuntimeError('Two accelerators')", "importing it raises RuntimeError: Two accelerators"),
        (WORKING.format(count=0, name=""), "no NPU is visible"),
        (WORKING.format(count=1, name="Ascend310P3"), "the chip is 'Ascend310P3'"),
    ],
)
def test_each_lack_has_its_own_reason(reason_with, code, expected):
    assert expected in reason_with(f"import os; os.environ['{AUTOLOAD}'] = '0'\n{code}")
    assert AUTOLOAD not in os.environ


def test_a_variable_that_hides_the_devices_is_named(reason_with, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    assert reason_with(WORKING.format(count=0, name="")).endswith("ASCEND_RT_VISIBLE_DEVICES is ''")


def test_with_a_device(reason_with):
    assert reason_with(WORKING.format(count=8, name="Ascend910B2")) is None


def test_torch_npu_is_not_imported_beside_another_npu_back_end(reason_with):
    torch.npu = SimpleNamespace()
    assert "not torch_npu's" in reason_with("raise SystemExit")


def test_without_triton_ascend_the_other_kernels_remain(monkeypatch):
    kernels = opdock_ascend.opdock_kernels()
    assert kernels.pop("triton") == Refusal("triton-ascend is not installed")
    claimed = {(c.kernel, c.op) for c in opdock.capabilities(plugin="ascend") if c.kernel != "triton"}
    assert claimed == {(name, op) for name, ops in kernels.items() for op in ops}

    monkeypatch.setattr(importlib.metadata, "version", lambda name: "3.2.0")
    monkeypatch.setitem(sys.modules, "opdock_ascend.kernels.device", None)
    assert "loading it raises ModuleNotFoundError" in probe.triton_kernels().reason


@pytest.mark.parametrize(
    ("backend", "failing", "expected"),
    [
        ("npu", None, None),
        ("cuda", None, "Triton compiles for cuda"),
        ("npu", "get_current_target", "cannot build its driver (RuntimeError: a.h:3: error: C++20 is required)"),
        ("npu", "compile", "cannot build a kernel"),
        ("npu", "launcher_cls", "cannot build a launcher"),
    ],
)
def test_the_triton_kernels_are_offered_only_if_one_can_be_built(monkeypatch, backend, failing, expected):
    import triton

    from opdock_ascend.kernels.device import toolchain

    tools = mock.Mock(**{"get_current_target.return_value.backend": backend})
    if failing:
        getattr(tools, failing).side_effect = RuntimeError("Failed to build\na.h:3: error: C++20 is required\n  ^~~")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "3.2.0")
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=tools))
    monkeypatch.setattr(triton, "compile", tools.compile)
    monkeypatch.setattr(toolchain, "ASTSource", tools.source)
    found = probe.triton_kernels()
    assert expected in found.reason if expected else "llm.rms_norm" in found


@pytest.mark.skipif(not COMPILER.exists(), reason="needs Huawei's compiler, which `make test` installs")
def test_the_real_triton_ascend_is_declined_without_cann(tmp_path):
    script = "import toolchain; print(toolchain.why_it_cannot_build())"
    folder = Path(opdock_ascend.__file__).parent / "kernels/device"
    environment = {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([COMPILER, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1].startswith("triton-ascend cannot build its driver")


def test_the_format_ops_are_called_as_the_wheel_declares_them():
    assert torch_npu_wheel.schema("get_npu_format") == "get_npu_format(Tensor self) -> int"
    assert torch_npu_wheel.schema("npu_format_cast").startswith("npu_format_cast(Tensor self, int acl_format, *")


def test_no_kernel_claims_to_have_run():
    entries = opdock.capabilities(plugin="ascend")
    evidence = {(c.kernel, c.evidence) for c in entries}
    assert evidence == {("torch_npu", "simulated"), ("torch", "simulated"), ("triton", "compiled")}


@pytest.mark.parametrize(
    ("name", "reported", "cores", "ub_kib"),
    [
        ("Ascend910B2C", (48, 24), (48, 24), 192),
        ("Ascend910B4-1", (0, 0), (40, 20), 192),
        ("Ascend910_9391", (48, 24), (48, 24), 192),
        ("Ascend950PR_9579", (56, 28), (56, 28), 248),
        ("Ascend910_9589", (0, 0), (64, 32), 248),
    ],
)
def test_a_chip_has_its_familys_buffer_and_its_own_cores(name, reported, cores, ub_kib):
    chip = chips.facts(SimpleNamespace(name=name, vector_core_num=reported[0], cube_core_num=reported[1]))
    assert (chip["vector_cores"], chip["cube_cores"], chip["ub_bytes"]) == (*cores, ub_kib * 1024)


@pytest.mark.parametrize("name", ["Ascend910A", "Ascend910B", "Ascend910ProB", "Ascend310B1"])
def test_chips_without_separate_vector_cores_have_no_family(name):
    assert chips.family(name) is None


def test_info_starts_and_explains_with_the_real_torch_npu_and_no_cann(tmp_path):
    wheel = torch_npu_wheel.wheel()
    release = ".".join(torch.__version__.split(".")[:2])
    if f"torch_npu-{release}." not in wheel.filename or torch.version.cuda or ctypes.util.find_library("hccl"):
        pytest.skip("needs the CPU build of the wheel's torch, and no CANN")
    wheel.extractall(tmp_path, [name for name in wheel.namelist() if "/include/" not in name])
    command = Path(sys.executable).with_name("opdock"), "info", "--json"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), AUTOLOAD: "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "`import torch` fails on this machine, as its extension torch_npu" in result.stderr
    (plugin,) = (plugin for plugin in json.loads(result.stdout)["plugins"] if plugin["name"] == "ascend")
    assert plugin["status"] == "unavailable" and "CANN or its driver is not: libhccl.so" in plugin["reason"]
