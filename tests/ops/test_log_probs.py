"""fused_linear_log_probs."""

import math
import re

import pytest
import torch

import opdock
from opdock.ops import llm
from opdock.runtime.schema.spec import CATALOGUE
from opdock.simt.common.launch import Launch, Profile
from opdock.simt.llm import fused_linear_log_probs as kernel
from support import hard_logits
from support.cases import check_call, samples, with_grad
from support.hard_logits import OP, with_logits
from support.memory import largest_inside_references

X, IDS = torch.ones(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize("check", hard_logits.CHECKS, ids=lambda check: check.__name__)
def test_hard_logits(backend, check):
    check(backend.device)


@pytest.mark.parametrize("function", [llm.fused_linear_log_probs, CATALOGUE[OP].reference], ids=["op", "autograd"])
def test_fp64_is_precise_where_one_less_p_is_below_its_rounding(function):
    arguments, rest = with_logits(torch.tensor([[0.0, 80]]), [1], "cpu", torch.float64), math.exp(-80)
    outputs = function(**arguments)[:2]
    grads = [torch.autograd.grad(output, arguments["weight"], retain_graph=True)[0][:, 0] for output in outputs]
    expected = [rest * factor for factor in (-1, 81, -1, 1, 80, -80)]
    assert torch.cat([*outputs, *grads]).tolist() == pytest.approx(expected, rel=1e-13, abs=0)


@pytest.mark.parametrize(("trained", "products"), [([], 2), (["bias"], 4), (["x"], 6), (["weight"], 6)], ids=str)
def test_a_frozen_input_costs_no_product(backend, trained, products):
    """There are two chunks."""
    arguments = with_grad(OP, samples(OP, torch.float32, backend.device)["every option"], trained)
    check_call(OP, arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        log_probs = llm.fused_linear_log_probs(**arguments).log_probs
        if trained:
            log_probs.sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()) == products


def test_the_reference_never_holds_all_the_logits(monkeypatch):
    x, weight = torch.randn(9000, 4, requires_grad=True), torch.randn(50, 4, requires_grad=True)
    with largest_inside_references(monkeypatch) as largest:
        llm.fused_linear_log_probs(x, weight, torch.randint(50, (9000,))).entropy.sum().backward()
    assert largest.steps == 2 and largest.elements == 4096 * 50


@pytest.mark.parametrize(
    ("hidden", "classes", "trained", "chunk"),
    [(4096, 128256, ["x", "weight"], 5504), (1024, 151936, ["x", "weight"], 1920), (4096, 128256, [], 1024)],
)
def test_the_kernels_logits_fit_in_256_mib_and_the_room_of_the_gradients(hidden, classes, trained, chunk):
    x, weight = (torch.empty(rows, hidden, dtype=torch.bfloat16, device="meta") for rows in (16384, classes))
    args = CATALOGUE[OP].clean((x, weight, torch.empty(16384, dtype=torch.int64, device="meta")))
    plan = kernel.plan(CATALOGUE[OP].call(args, frozenset(trained)), Profile(32, 132, 232448, Launch))
    assert plan.chunk == chunk and 2 * chunk * plan.width <= 2**28 + (x.nbytes + weight.nbytes) * bool(trained)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_whole_vocabulary_in_many_chunks(triton_backend, monkeypatch, dtype):
    monkeypatch.setattr(kernel.head, "CHUNK_BYTES", 2 * 2 * 128320)
    opdock.set_default(f"{triton_backend.plugin}/triton", strict=True)
    x, weight = torch.randn(5, 8), torch.randn(128259, 8) / 32
    x[:, 0], weight[70000, 0] = 1, 2
    floats = {"x": x.to(triton_backend.device, dtype), "weight": weight.to(triton_backend.device, dtype)}
    target = torch.tensor([70000, 0, -100, 128258, 33000], device=triton_backend.device)
    arguments = with_grad(OP, floats | {"target": target})
    assert opdock.explain(OP, **arguments).plan.chunk == 2
    check_call(OP, arguments)


def test_an_unchecked_bad_target_is_nan(backend, unchecked_indices):
    for bad in (-1, 3, 2**32):
        x, target = torch.zeros(2, 3, device=backend.device).requires_grad_(), torch.tensor([bad, 0])
        found = llm.fused_linear_log_probs(x, torch.eye(3, device=backend.device), target.to(backend.device))
        (grad,) = torch.autograd.grad(found.log_probs.sum(), x)
        assert found.log_probs.isnan().tolist() == [True, False] and found.is_top1.tolist() == [False, True]
        assert grad.isnan().tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": X[None]}, ValueError, "`x` has shape [1, 2, 3]; expected [rows, hidden]"),
        ({"weight": X[:0]}, ValueError, "`weight` has shape [0, 3]; expected 1 or more classes"),
        ({"bias": X[0]}, ValueError, "`bias` has shape [3]; expected [2]"),
        ({"target": IDS[:1]}, ValueError, "`target` has shape [1]; expected [2]"),
        ({"target": IDS + 1}, IndexError, "`target` holds 2 at position 1"),
        ({"temperature": 0}, ValueError, "`temperature` is 0.0; expected a finite number above 0"),
        ({"logit_scale": math.nan}, ValueError, "`logit_scale` is nan"),
        ({"softcap": -1}, ValueError, "`softcap` is -1.0"),
    ],
)
def test_the_error_names_the_argument(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        llm.fused_linear_log_probs(**{"x": X, "weight": X, "target": IDS} | changes)
