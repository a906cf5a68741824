"""What the plugin makes of machines that are not here: other GPUs, other Tritons, and no C compiler."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import opdock_cuda
from opdock.plugin import Refusal
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE
from opdock_cuda import kernels, triton_compat
from support.cases import samples

CLAIMS = next(plugin for plugin in registry.installed if plugin.name == "cuda").manifest.entries


def chip_of(monkeypatch, capability, triton="3.9.0"):
    facts = SimpleNamespace(name="", major=capability // 10, minor=capability % 10, multi_processor_count=100)
    facts.shared_memory_per_block_optin, facts.warp_size = 101376, 32
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    monkeypatch.setattr(triton_compat, "VERSION", triton)
    return opdock_cuda.opdock_chip(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("machine", "evidence", "has_gluon"),
    [
        ((90, "3.6.0"), "hardware", True),
        ((90, "3.9.0"), "hardware untried", True),
        ((90, "3.10.0"), "untried", True),
        ((80, "3.9.0"), "untried", False),
        ((100, "3.9.0"), "untried", False),
    ],
)
def test_hardware_evidence_is_for_hopper_and_the_tritons_that_ran(monkeypatch, machine, evidence, has_gluon):
    chip = chip_of(monkeypatch, *machine)
    assert {entry.evidence_on(chip) for entry in CLAIMS if entry.evidence != "simulated"} == set(evidence.split())
    assert {entry.name for entry in CLAIMS if not entry.why_unfit(chip)} == {"triton", *["gluon"] * has_gluon}


@pytest.mark.parametrize(
    ("version", "capability", "mixed"), [("2.9.1", 90, False), ("2.11.0+cu128", 90, True), ("2.11.0", 70, False)]
)
def test_products_add_into_fp32_only_where_torch_can(monkeypatch, version, capability, mixed):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert chip_of(monkeypatch, capability)["mixed_products"] is mixed


@pytest.mark.parametrize("capability", [70, 75, 80])
def test_only_the_expert_products_are_refused_below_capability_80(monkeypatch, capability):
    chip, plans = chip_of(monkeypatch, capability), {}
    for op in ("moe.experts", "moe.grouped_mm", "moe.gather", "llm.rms_norm"):
        spec, sample = CATALOGUE[op], next(iter(samples(op, torch.float16, "cpu").values()))
        call = spec.call([sample.get(each.name, each.default) for each in spec.parameters], frozenset())
        plans[op] = opdock_cuda.opdock_kernels()["triton"][op].plan(call, chip)
    refused = {op: plan.reason for op, plan in plans.items() if isinstance(plan, Refusal)}
    reason = f"Triton uses tensor cores from capability 80, and this GPU has {capability}"
    assert refused == dict.fromkeys(["moe.experts", "moe.grouped_mm"] * (capability < 80), reason)


@pytest.mark.parametrize(("has_gluon", "why"), [(False, "it needs Triton 3.6 or later"), (True, "Gluon has changed")])
def test_without_gluon_the_reason_is_given_and_the_launcher_stays(monkeypatch, has_gluon, why):
    monkeypatch.setattr(triton_compat, "is_interpreting", lambda: False)
    monkeypatch.setattr(triton_compat, "HAS_GLUON", has_gluon)
    monkeypatch.delattr(opdock_cuda, "hopper", raising=False)
    monkeypatch.setitem(sys.modules, "opdock_cuda.hopper", None)
    found = opdock_cuda.opdock_kernels()
    assert found["gluon"].reason.startswith(why) and "moe.experts" in found["triton"]
    assert issubclass(kernels.launch_type(), kernels.CachedLaunch)


@pytest.mark.parametrize(
    ("built", "devices", "has_triton", "reason"),
    [(False, 0, True, "without CUDA"), (True, 0, True, "no CUDA device"), (True, 1, False, "Triton is not installed")],
)
def test_the_probe_says_what_is_missing(monkeypatch, built, devices, has_triton, reason):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: has_triton or None)
    assert reason in opdock_cuda.opdock_probe()


def without_a_compiler(script, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "TRITON_INTERPRET")}
    environment |= {"PATH": str(folder), "TRITON_CACHE_DIR": str(folder), **variables}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


PROBE = """
import torch, opdock
torch.backends.cuda.is_built, torch.cuda.device_count = lambda: True, lambda: 1
print(next(f"{p.status}: {p.reason}" for p in opdock.plugins() if p.name == "cuda"))
"""


def test_without_a_c_compiler_the_plugin_is_unavailable(tmp_path):
    reason = without_a_compiler(PROBE, tmp_path, TRITON_LIBCUDA_PATH=str(tmp_path)).stdout
    assert reason.startswith("unavailable: Triton cannot build its launcher, which needs a C compiler")
    assert "Failed to find C compiler" in reason


EVERY_OP = """
import json, sys, torch, opdock
sys.path[:0] = {path!r}
from support.cases import function_of, samples
with opdock.record() as calls:
    for op in {ops!r}:
        function_of(op)(**next(iter(samples(op, torch.bfloat16, "cuda").values())))
print(json.dumps(sorted({{call.plugin for call in calls}})))
"""


@pytest.mark.gpu
def test_without_a_c_compiler_every_op_falls_back_with_one_warning(tmp_path):
    script = EVERY_OP.format(path=sys.path, ops=sorted({entry.op for entry in CLAIMS}))
    done = without_a_compiler(script, tmp_path)
    assert json.loads(done.stdout) == ["reference"]
    (warning,) = done.stderr.splitlines()
    assert warning.startswith("ops on cuda fall back to the reference: cuda:") and "C compiler" in warning
