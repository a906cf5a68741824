"""cross_entropy, fused_linear_cross_entropy and tvd."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opdock
from opdock.ops import llm
from opdock.runtime.base import caches
from opdock.simt.llm import fused_linear_cross_entropy
from opdock.simt.llm import head as simt_head
from support.cases import check_call, with_grad
from support.graphs import leaf, with_gradients
from support.memory import largest_inside_references
from support.oracles import assert_within_tolerance, run_oracle
from support.views import views

FUSED = "llm.fused_linear_cross_entropy"


def ids(values, device):
    return torch.tensor(values, device=device)


def head(device, dtype=torch.float32, rows=6, classes=21, hidden=8):
    floats = {
        "x": torch.randn(rows, hidden),
        "weight": torch.randn(classes, hidden) / hidden,
        "bias": torch.rand(classes),
    }
    arguments = {name: tensor.to(device, dtype) for name, tensor in floats.items()}
    return arguments | {"target": torch.randint(classes, (rows,)).to(device)}


def test_the_logits_are_not_overwritten(backend):
    z = leaf([[0, 0]], backend.device)
    loss, grad = with_gradients(llm.cross_entropy(z.softmax(1), ids([0], backend.device)), z)
    assert (loss, grad[0]) == (pytest.approx(math.log(2)), pytest.approx([-0.25, 0.25]))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_with_every_label_ignored_all_is_zero(backend, reduction):
    options = {
        "reduction": reduction,
        "label_smoothing": 0.1,
        "z_loss": 0.1,
        "class_weight": torch.rand(7).to(backend.device),
    }
    logits, target = leaf(torch.full((2, 7), math.nan), backend.device), ids([-100, -100], backend.device)
    assert with_gradients(llm.cross_entropy(logits, target, **options), logits) == [0, [[0] * 7] * 2]
    x, weight = (leaf(torch.ones(rows, 1), backend.device, torch.float16) for rows in (2, 7))
    loss = llm.fused_linear_cross_entropy(x, weight, target, **options)
    assert with_gradients(loss, x, weight) == [0, [[0]] * 2, [[0]] * 7]


def test_masked_and_far_offset_logits(backend):
    row = torch.cat([torch.full((8200,), -math.inf), torch.tensor([0.0, math.log(3)])])
    logits = leaf(row[None], backend.device)
    loss, grad = with_gradients(llm.cross_entropy(logits, ids([8201], backend.device)), logits)
    assert [loss, *grad[0]] == pytest.approx([math.log(4 / 3)] + [0] * 8200 + [0.25, -0.25])
    far = {"logits": (torch.randn(3, 50) + 1e4).to(backend.device), "target": ids([0, 7, 49], backend.device)}
    check_call("llm.cross_entropy", with_grad("llm.cross_entropy", far | {"label_smoothing": 0.5}))


@given(data=st.data())
def test_any_options_and_layouts(backend, data):
    rows, classes = data.draw(st.integers(1, 5)), data.draw(st.integers(3, 70))
    target = data.draw(st.lists(st.integers(-1, classes - 1), min_size=rows, max_size=rows))
    arguments = {
        "logits": data.draw(views((rows, classes), backend.device)),
        "target": ids(target, backend.device).repeat_interleave(2)[::2],
        "ignore_index": -1,
        "reduction": data.draw(st.sampled_from(["none", "sum", "mean"])),
        "label_smoothing": data.draw(st.sampled_from([0.0, 0.3, 1.0])),
        "softcap": data.draw(st.sampled_from([None, 2.0, 50.0])),
        "z_loss": data.draw(st.sampled_from([0.0, 0.1])),
        "class_weight": data.draw(st.sampled_from([None, torch.linspace(0.5, 2, classes).to(backend.device)])),
    }
    check_call("llm.cross_entropy", with_grad("llm.cross_entropy", arguments))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [["x"], ["weight"], ["bias"], ["weight", "bias"]], ids="+".join)
def test_each_input_gets_its_gradient_whichever_others_are_frozen(backend, trained, reduction):
    check_call(FUSED, with_grad(FUSED, head(backend.device) | {"reduction": reduction}, trained))


@pytest.mark.parametrize(
    ("dtype", "classes", "options"),
    [(torch.bfloat16, 128259, {}), (torch.float32, 50257, {"label_smoothing": 0.1, "softcap": 30.0})],
)
def test_a_whole_vocabulary(backend, dtype, classes, options):
    arguments = head(backend.device, dtype, 3, classes) | {"target": ids([0, 33000, classes - 1], backend.device)}
    check_call(FUSED, with_grad(FUSED, arguments | options))


def test_backward_can_run_twice(backend):
    arguments = with_grad(FUSED, head(backend.device))
    loss, leaves = llm.fused_linear_cross_entropy(**arguments), [arguments[name] for name in ("x", "weight", "bias")]
    first = [4 * grad for grad in torch.autograd.grad(loss, leaves, retain_graph=True)]
    torch.testing.assert_close(torch.autograd.grad(4 * loss, leaves), first, rtol=0, atol=0)


def test_a_scaled_fp16_loss_keeps_its_small_gradients(backend):
    """Unscaled, the gradient of a class that no row has is far below fp16's smallest number."""
    arguments = head(backend.device, torch.float16, rows=64, classes=40)
    arguments["target"].clamp_(min=1)
    arguments["bias"][0], arguments["x"] = -10, arguments["x"].abs()
    arguments, scale = with_grad(FUSED, arguments, ["weight"]), torch.tensor(2.0**14)
    (grad,) = torch.autograd.grad(
        llm.fused_linear_cross_entropy(**arguments), arguments["weight"], scale.to(backend.device)
    )
    exact = run_oracle(FUSED, arguments, [scale])[1]["weight"]
    assert_within_tolerance(FUSED, grad[0], exact[0], torch.float16, "the rare class's gradient")


def test_the_fp16_gradient_of_a_large_logit_scale_does_not_overflow(backend):
    arguments = head(backend.device, torch.float16) | {"bias": None, "logit_scale": 512.0}
    arguments["x"] /= 512
    check_call(FUSED, with_grad(FUSED, arguments, ["weight"]))


def test_autocast_casts_the_head_and_not_the_loss(backend):
    arguments = with_grad(FUSED, head(backend.device))
    with torch.autocast(backend.device, torch.bfloat16):
        loss = llm.fused_linear_cross_entropy(**arguments)
    cast = {name: value.bfloat16() if value.is_floating_point() else value for name, value in arguments.items()}
    expected = llm.fused_linear_cross_entropy(**cast)
    found, wanted = (torch.autograd.grad(value, arguments["weight"])[0] for value in (loss, expected))
    assert loss.dtype == found.dtype == torch.float32 and loss == expected and torch.equal(found, wanted)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_reference_never_holds_all_the_logits(monkeypatch, reduction):
    arguments = with_grad(FUSED, head("cpu", rows=9000, classes=50, hidden=4))
    with largest_inside_references(monkeypatch) as largest:
        llm.fused_linear_cross_entropy(**arguments, reduction=reduction).sum().backward()
    assert largest.steps == 2 and largest.elements == 4096 * 50


def test_the_kernels_chunks_are_even_and_bounded():
    row_bytes = 2 * 128256
    chunks = [simt_head.chunk_rows(rows, row_bytes) for rows in (1, 7, 300, 8192, 12000, 16384)]
    assert chunks == [1, 4, 256, 4096, 4096, 5504]


@pytest.mark.parametrize(
    ("dtype", "fp16_sums"), [(torch.float16, False), (torch.float16, True), (torch.bfloat16, True)]
)
def test_many_chunks_through_products_that_add_into_fp32(triton_backend, monkeypatch, request, dtype, fp16_sums):
    """The CPU has no `addmm` with an `out_dtype`, so there a stand-in holds the calls to that op's schema."""
    monkeypatch.setattr(simt_head, "CHUNK_BYTES", 3 * 64 * 2)
    torch.backends.cuda.matmul.allow_fp16_accumulation = fp16_sums
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    if triton_backend.device == "cpu":
        addmm, plan = torch.addmm, fused_linear_cross_entropy.Plan

        def mixed(total, a, b, **options):
            if "out_dtype" in options:
                assert a.dtype == b.dtype == dtype and total.dtype == options.pop("out_dtype") == torch.float32
                assert not (dtype == torch.float16 and fp16_sums)
                a, b = a.float(), b.float()
            return addmm(total, a, b, **options)

        monkeypatch.setattr(torch, "addmm", mixed)
        monkeypatch.setattr(
            fused_linear_cross_entropy, "Plan", lambda *fields: dataclasses.replace(plan(*fields), mixed_products=True)
        )
    caches.invalidate()
    arguments = with_grad(FUSED, head(triton_backend.device, dtype, rows=11))
    assert opdock.explain(FUSED, **arguments).plan.chunk == 3
    check_call(FUSED, arguments)
    caches.invalidate()


def test_an_unchecked_bad_target_is_nan(backend, unchecked_indices):
    for bad in (-1, 3, 2**32):
        logits, target = leaf(torch.zeros(2, 3), backend.device), ids([bad, 0], backend.device)
        losses = llm.cross_entropy(logits, target, reduction="none")
        (grad,) = torch.autograd.grad(losses.sum(), logits)
        assert losses.isnan().tolist() == [True, False] and grad.isnan().tolist() == [[True] * 3, [False] * 3]
        assert llm.fused_linear_cross_entropy(logits, torch.eye(3, device=backend.device), target).isnan()


def test_tvd_worked_example(backend):
    p = leaf([[0.5, 0.5, 0], [0.2, 0.3, 0.5]], backend.device)
    q = p.new_tensor([[0.25, 0.75, 0], [0.5, 0.3, 0.2]])
    found = [llm.tvd(p, q, reduction=reduction).item() for reduction in ("sum", "batchmean", "mean")]
    assert found == pytest.approx([0.55, 0.275, 0.55 / 6])
    assert with_gradients(llm.tvd(p, q, ids([1, -100], backend.device)), p) == [0.25, [[0.5, -0.5, 0], [0, 0, 0]]]
    assert with_gradients(llm.tvd(q.requires_grad_(), q.detach()), q) == [0, [[0] * 3] * 2]


def test_the_plain_loss_is_torchs(backend):
    logits, target = torch.randn(9, 13, device=backend.device), torch.randint(13, (9,)).to(backend.device)
    weights, options = torch.rand(13, device=backend.device), {"label_smoothing": 0.2, "ignore_index": int(target[0])}
    found = llm.cross_entropy(logits, target, class_weight=weights, **options)
    torch.testing.assert_close(found, F.cross_entropy(logits, target, weights, **options))
