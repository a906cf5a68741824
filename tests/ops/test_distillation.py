"""fused_linear_distillation."""

import dataclasses
import math
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opdock
from opdock.ops import llm
from opdock.runtime.base import caches
from opdock.simt.llm import fused_linear_distillation
from support.cases import check_call, with_grad
from support.memory import largest_inside_references
from support.oracles import assert_within_tolerance, run_oracle

OP = "llm.fused_linear_distillation"
every_divergence = pytest.mark.parametrize("beta", [0.0, 0.01, 0.7, 1.0])


def heads(device, dtype=torch.float32, rows=4, classes=21):
    shapes = {"x": (rows, 8), "weight": (classes, 8), "bias": (classes,)}
    shapes |= {"teacher_x": (rows, 5), "teacher_weight": (classes, 5), "teacher_bias": (classes,)}
    return {name: (torch.randn(shape) / 2).to(device, dtype) for name, shape in shapes.items()}


def of_logits(student, teacher, device):
    """One row, whose logits are the biases."""
    arguments = {name: torch.zeros_like(each) for name, each in heads(device, rows=1, classes=len(student)).items()}
    biases = {"bias": torch.as_tensor(student).to(device), "teacher_bias": torch.as_tensor(teacher).to(device)}
    return with_grad(OP, arguments | biases, ["bias"])


@pytest.mark.parametrize("beta", [0.0, 0.2, 1.0])
def test_beta_means_what_it_does_in_trl(beta):
    gkd = pytest.importorskip("trl.experimental.gkd", reason="TRL is not installed")
    a = heads("cpu")
    student, teacher = (a[f"{who}x"] @ a[f"{who}weight"].T + a[f"{who}bias"] for who in ("", "teacher_"))
    expected = gkd.GKDTrainer.generalized_jsd_loss(student, teacher, beta=beta, temperature=0.5)
    torch.testing.assert_close(llm.fused_linear_distillation(**a, beta=beta, temperature=0.5), expected)


@every_divergence
def test_heads_that_nearly_agree(backend, beta):
    """The loss is 1e-6 or less, which the rounding of fp32 log-probabilities would swamp, let alone bf16 logits."""
    x, weight = torch.randn(2, 8).bfloat16(), torch.randn(500, 8).bfloat16()
    tensors = {"x": x, "weight": weight, "teacher_x": x, "teacher_weight": weight}
    same = with_grad(OP, {name: each.to(backend.device) for name, each in tensors.items()} | {"beta": beta})
    loss = llm.fused_linear_distillation(**same)
    assert loss == 0 and not torch.autograd.grad(loss, same["weight"])[0].any()
    near = with_grad(OP, same | {"bias": (torch.randn(500) / 1000).to(backend.device, torch.bfloat16)})
    (exact,), _ = run_oracle(OP, near, [torch.ones(())])
    loss, *_ = check_call(OP, near)
    assert loss.item() == pytest.approx(exact.item(), rel=1e-3, abs=0)


@every_divergence
def test_classes_that_both_rule_out_change_nothing(backend, beta):
    student, teacher, masked = torch.randn(5), torch.randn(5), torch.full((4100,), -math.inf)
    padded = of_logits(torch.cat([masked, student]), torch.cat([masked, teacher]), backend.device)
    exact, gradients = run_oracle(OP, of_logits(student, teacher, "cpu") | {"beta": beta}, [torch.ones(())])
    for create_graph in (False, True):
        loss = llm.fused_linear_distillation(**padded, beta=beta)
        (grad,) = torch.autograd.grad(loss, padded["bias"], create_graph=create_graph)
        assert_within_tolerance(OP, loss, exact[0], torch.float32, "the loss")
        assert_within_tolerance(OP, grad[4100:], gradients["bias"], torch.float32, "the gradient")
        assert not grad[:4100].any()


@pytest.mark.parametrize(
    ("student", "teacher", "beta", "expected", "slope"),
    [
        (0.0, -math.inf, 0.0, math.log(2), 0.5),
        (0.0, -math.inf, 0.5, 0.75 * math.log(4 / 3), math.log(3) / 8),
        (0.0, -math.inf, 1.0, math.inf, None),
        (-math.inf, 0.0, 0.0, math.inf, -0.5),
        (-math.inf, 0.0, 0.5, 0.75 * math.log(4 / 3), 0),
        (-math.inf, 0.0, 1.0, math.log(2), 0),
        (math.nan, 0.0, 0.5, math.nan, None),
        (0.0, math.nan, 1.0, math.nan, None),
    ],
)
def test_a_class_that_one_rules_out(backend, student, teacher, beta, expected, slope):
    arguments = of_logits([0.0, student], [0.0, teacher], backend.device)
    loss = llm.fused_linear_distillation(**arguments, beta=beta)
    assert loss.item() == pytest.approx(expected, rel=1e-5, nan_ok=True)
    if slope is not None:
        assert torch.autograd.grad(loss, arguments["bias"])[0].tolist() == pytest.approx([-slope, slope], rel=1e-5)


@every_divergence
def test_a_nan_in_the_teacher_reaches_the_loss_and_the_gradient(backend, beta):
    arguments = with_grad(OP, heads(backend.device))
    arguments["teacher_x"] = (
        arguments["teacher_x"].detach().index_fill(0, torch.tensor(1, device=backend.device), math.nan)
    )
    loss = llm.fused_linear_distillation(**arguments, beta=beta)
    assert loss.isnan()
    assert torch.autograd.grad(loss, arguments["x"])[0].isnan().all(1).tolist() == [False, True, False, False]


def test_an_ignored_row_may_hold_anything(backend):
    arguments = with_grad(OP, heads(backend.device)) | {"labels": torch.tensor([1, -100, 2, 3]).to(backend.device)}
    clean = llm.fused_linear_distillation(**arguments)
    arguments["teacher_x"] = arguments["teacher_x"].index_fill(0, arguments["labels"][:1], math.nan)
    loss = llm.fused_linear_distillation(**arguments)
    assert loss == clean and torch.autograd.grad(loss, arguments["weight"])[0].isfinite().all()


@pytest.mark.parametrize(("trained", "products"), [([], 0), (["x"], 1), (["weight"], 1), (["bias"], 0)])
def test_a_frozen_input_costs_no_product(backend, monkeypatch, trained, products):
    arguments = with_grad(OP, heads(backend.device), trained)
    check_call(OP, arguments)
    counter, run = FlopCounterMode(display=False), opdock.plugin.ChunkedHead.run

    def counted(*args, **kwargs):
        with counter:
            return run(*args, **kwargs)

    monkeypatch.setattr(opdock.plugin.ChunkedHead, "run", counted)
    llm.fused_linear_distillation(**arguments)
    assert counter.get_total_flops() == 2 * 4 * 21 * (8 + 5 + 8 * products)


def test_a_scaled_fp16_loss_keeps_its_small_gradients(backend):
    arguments = heads(backend.device, torch.float16, rows=32) | {"beta": 0.0}
    arguments["bias"][0], arguments["teacher_bias"][0], arguments["x"] = -12, -20, arguments["x"].abs()
    arguments, scale = with_grad(OP, arguments, ["weight"]), torch.tensor(2.0**14)
    loss = llm.fused_linear_distillation(**arguments)
    (grad,) = torch.autograd.grad(loss, arguments["weight"], scale.to(backend.device))
    exact = run_oracle(OP, arguments, [scale])[1]["weight"]
    assert_within_tolerance(OP, grad[0], exact[0], torch.float16, "the rare class's gradient")


def test_half_products_into_fp32_under_an_fp32_teacher(triton_backend, monkeypatch):
    """The CPU has no `addmm` with an `out_dtype`, so there a stand-in holds the calls to that op's schema."""
    if triton_backend.device == "cpu":
        addmm, plan = torch.addmm, fused_linear_distillation.Plan

        def mixed(total, a, b, *, out_dtype, **options):
            assert a.dtype == b.dtype == torch.bfloat16 and total.dtype == out_dtype == torch.float32
            return addmm(total, a.float(), b.float(), **options)

        monkeypatch.setattr(torch, "addmm", mixed)
        monkeypatch.setattr(
            fused_linear_distillation, "Plan", lambda *fields: dataclasses.replace(plan(*fields), mixed_products=True)
        )
    caches.invalidate()
    student = {name: each.bfloat16() for name, each in heads(triton_backend.device, rows=5).items() if name[0] != "t"}
    check_call(OP, with_grad(OP, heads(triton_backend.device, rows=5) | student))
    caches.invalidate()


@pytest.mark.thorough
@every_divergence
@pytest.mark.parametrize(("dtype", "shrink"), [(torch.float32, 1), (torch.bfloat16, 4)])
def test_a_whole_vocabulary(backend, beta, dtype, shrink):
    """In bf16 the logits' gradient is rounded. With wide logits, a few classes' would dwarf the tolerance's scale."""
    arguments = heads(backend.device, dtype, 3, 128259)
    arguments |= {name: arguments[name] / shrink for name in ("weight", "bias")}
    check_call(OP, with_grad(OP, arguments | {"beta": beta}))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_reference_never_holds_all_the_logits(monkeypatch, reduction):
    arguments = with_grad(OP, heads("cpu", rows=9000, classes=50))
    with largest_inside_references(monkeypatch) as largest:
        llm.fused_linear_distillation(**arguments, reduction=reduction).sum().backward()
    assert largest.steps == 2 and largest.elements == 4096 * 50


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": torch.ones(1, 4, 8)}, ValueError, "`x` has shape [1, 4, 8]; expected [rows, hidden]"),
        ({"weight": torch.ones(21, 5)}, ValueError, "`weight` has shape [21, 5]; expected [classes, 8]"),
        ({"teacher_x": torch.ones(3, 5)}, ValueError, "`teacher_x` has shape [3, 5]; expected [4, hidden]"),
        ({"teacher_weight": torch.ones(20, 5)}, ValueError, "`teacher_weight` has shape [20, 5]; expected [21, 5]"),
        ({"teacher_bias": torch.ones(1)}, ValueError, "`teacher_bias` has shape [1]; expected [21]"),
        ({"teacher_bias": torch.ones(21).half()}, TypeError, "`teacher_bias` has dtype torch.float16"),
        ({"labels": torch.arange(3)}, ValueError, "`labels` has shape [3]; expected [4]"),
        ({"labels": torch.ones(4, dtype=torch.bool)}, TypeError, "`labels` has dtype torch.bool"),
        ({"beta": 1.5}, ValueError, "`beta` is 1.5; expected 0 to 1"),
        ({"temperature": 0.0}, ValueError, "`temperature` is 0.0; expected a finite number above 0"),
        ({"temperature": math.nan}, ValueError, "`temperature` is nan"),
        ({"teacher_softcap": -1.0}, ValueError, "`teacher_softcap` is -1.0"),
    ],
)
def test_the_error_names_the_argument(change, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        llm.fused_linear_distillation(**heads("cpu") | change)
