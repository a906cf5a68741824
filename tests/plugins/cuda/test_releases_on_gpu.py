"""A model trains on the tuned kernels with the installed Triton, and the plugin copes with one that is untried."""

import json
import os
import subprocess
import sys

import pytest
import torch

import opdock
from opdock.ops import moe
from opdock.runtime.plugins import discovery, registry
from opdock_cuda import kernels, triton_compat
from opdock_cuda.checked_launcher import CheckedLaunch
from support.backends import runs_gluon
from support.cases import check_call, function_of, layer, samples, with_grad
from support.pages import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")]
needs_gluon = pytest.mark.skipif(not runs_gluon(), reason="needs an H100 or H200, and Triton 3.6 or later")
OPS = sorted({capability.op for capability in opdock.capabilities(plugin="cuda") if capability.ran_on})

TRAINING = """
import json, torch, opdock
from support.language_models import stock_and_patched
torch.manual_seed(0)
sizes = {"hidden_size": 256, "head_dim": 64, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
models = stock_and_patched("Qwen3Moe", "cuda", initializer_range=0.02, **sizes)
tokens, losses = torch.arange(3, 50, device="cuda").repeat(4, 6), []
with opdock.use(strict=True), opdock.record() as calls:
    for model in models:
        optimizer = torch.optim.SGD(model.train().parameters(), 0.05)
        for _ in range(12):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
print(json.dumps([losses[:12], losses[12:], {call.op: call.kernel for call in calls}]))
"""


@needs_gluon
def test_a_patched_qwen3_moe_follows_stocks_loss_on_the_tuned_kernels_in_silence(tmp_path, record_property):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}  # Triton warns, and leaks, only when it compiles
    command = [sys.executable, "-c", TRAINING]
    done = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    record_property("run", done.stdout)
    stock, ours, served = json.loads(done.stdout)
    assert ours == pytest.approx(stock, abs=0.01 * stock[0]) and stock[-1] < 0.8 * stock[0]
    portable = dict.fromkeys(("llm.embedding", "llm.rms_norm", "llm.fused_add_rms_norm", "llm.qk_norm_rope"), "triton")
    portable |= {"moe.topk_softmax": "triton", "llm.multi_linear": "reference"}
    assert served == portable | dict.fromkeys(("moe.experts", "llm.fused_linear_cross_entropy"), "gluon")


@pytest.fixture
def later_triton(scratch_registry, monkeypatch):
    monkeypatch.setattr(triton_compat, "VERSION", "3.99.0")
    monkeypatch.setattr(CheckedLaunch, "fault", None)
    registry.installed.extend(discovery.discover())
    opdock.set_default("cuda", strict=True)


@pytest.mark.parametrize("op", OPS)
def test_on_an_untried_triton_each_kernel_passes_its_check_and_repeats_its_bits(later_triton, logged_warnings, op):
    arguments = with_grad(op, next(iter(samples(op, torch.bfloat16, "cuda").values())))
    with opdock.record() as calls:
        first, second = (function_of(op)(**arguments) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    kernel = "gluon" if op in ("moe.experts", "moe.grouped_mm") and runs_gluon() else "triton"
    assert {(call.kernel, call.evidence) for call in calls} == {(kernel, "untried")}
    assert (kernels.launch_type(), CheckedLaunch.fault, logged_warnings()) == (CheckedLaunch, "", [])


def test_on_an_untried_triton_the_answers_say_what_is_off(later_triton):
    notes = opdock.explain(moe.experts, **layer("cuda", torch.bfloat16, 512, 64, 64, 8, 2)).notes
    assert "triton is 3.99.0, not 3.6.0" in notes[0] and notes[1].startswith("the direct C launcher is off")
    assert {c.evidence for c in opdock.capabilities(plugin="cuda", device="cuda:0") if c.ran_on} == {"untried"}
    with pytest.raises(ValueError, match="expected an index below"):
        opdock.capabilities(device=f"cuda:{torch.cuda.device_count()}")


@needs_gluon
def test_gluon_that_computes_nothing_on_an_untried_triton_gives_way(later_triton, logged_warnings, monkeypatch):
    monkeypatch.setattr("opdock_cuda.hopper.steps.HopperStep.__call__", lambda self, *tensors: None)
    with opdock.record() as calls:
        check_call("moe.experts", layer("cuda", torch.bfloat16, 512, 64, 64, 8, 2))
    assert [call.kernel for call in calls] == ["triton"]
    (warning,) = logged_warnings()
    assert "cuda/gluon: disabled: it failed its self-test" in warning
