"""grouped_mm and experts: empty experts, other ranks, extreme counts of experts, and bad bins."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock
from opdock.ops import moe
from support.cases import check_call, layer, poison_free_memory, with_grad
from support.views import views

HALF_AND_FULL = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def test_worked_grouped_mm(backend):
    x = torch.tensor([[1.0], [2], [3], [torch.nan]], device=backend.device, requires_grad=True)
    weight = torch.tensor([[[10.0]], [[torch.nan]], [[30]]], device=backend.device, requires_grad=True)
    bias = torch.tensor([[1.0], [torch.nan], [3]], device=backend.device, requires_grad=True)
    out = moe.grouped_mm(x, weight, torch.tensor([2, 2, 3], device=backend.device), bias)
    assert out.flatten().tolist() == [11, 21, 93, 0]
    poison_free_memory([x, weight, bias])
    gradients = torch.autograd.grad(out, [x, weight, bias], torch.ones_like(out))
    assert [gradient.flatten().tolist() for gradient in gradients] == [[10, 10, 30, 0], [3, 0, 3], [2, 0, 1]]


@HALF_AND_FULL
@pytest.mark.parametrize("tokens", [3, 70])
def test_an_empty_expert_gets_exactly_zero_gradients_whatever_it_holds(backend, dtype, tokens):
    arguments = layer(backend.device, dtype, tokens, 32, 64, experts=4, top_k=2, biases=True)
    arguments["expert_ids"] = arguments["expert_ids"] // 2 * 2
    names = "gate_up", "down", "gate_up_bias", "down_bias"
    for name in names:
        arguments[name].data[1::2] = torch.nan
    out, _, *gradients = check_call("moe.experts", arguments)
    assert out.isfinite().all()
    for gradient in (*gradients[:2], *gradients[3:]):
        assert gradient[::2].any()
        assert not gradient[1::2].any()


@HALF_AND_FULL
def test_one_tokens_nan_reaches_only_its_own_experts(backend, dtype):
    arguments = layer(backend.device, dtype, 90, 32, 64, experts=3, top_k=1)
    arguments["expert_ids"] = torch.arange(90, device=backend.device)[:, None] // 30
    arguments["x"].data[[30, 59]] = torch.nan  # beside the other experts' last and first rows
    out, _, grad_gate_up, grad_down, _ = check_call("moe.experts", arguments)
    assert out.isnan().any(1).nonzero().flatten().tolist() == [30, 59]
    assert [gradient.flatten(1).isnan().any(1).tolist() for gradient in (grad_gate_up, grad_down)] == [[0, 1, 0]] * 2


def test_an_expert_on_another_rank_adds_nothing(backend):
    arguments = layer(backend.device, torch.float32, 4, 8, 4, experts=2, top_k=2, biases=True)
    arguments["expert_ids"] = torch.tensor([[0, 2], [-1, 1], [2**32, 2**40 + 1], [1, 0]], device=backend.device)
    arguments["weights"].data[2] = torch.nan
    out, grad_x, _, _, grad_weights, *_ = check_call("moe.experts", arguments)
    assert out.any(1).tolist() == grad_x.any(1).tolist() == [True, True, False, True]
    assert (grad_weights != 0).tolist() == [[True, False], [False, True], [False, False], [True, True]]


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(0, 3, 2), (5, 1, 1), (5, 1, 3), (4, 2, 0)], ids=lambda count: str(count)
)
def test_degenerate_counts(backend, tokens, experts, top_k):
    check_call("moe.experts", layer(backend.device, torch.float32, tokens, 8, 4, experts, top_k, biases=True))


def test_no_tokens_read_nothing_to_the_host(monkeypatch):
    arguments = layer("cpu", torch.float32, 0, 8, 4, experts=3, top_k=2)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    assert not torch.autograd.grad(moe.experts(**arguments).sum(), arguments["down"])[0].any()


@HALF_AND_FULL
def test_programs_share_the_sums_of_tall_groups(triton_backend, dtype):
    device = triton_backend.device
    rows = 17_000 if device == "cuda" else 1100  # Hopper's own kernel, which has no parts, keeps shorter groups
    x, weight, bias = (torch.randn(shape).to(device, dtype) for shape in ((rows, 16), (2, 8, 16), (2, 8)))
    bins = torch.tensor([1, rows - 3], device=device)  # most parts of the first group are empty
    with opdock.record() as calls:
        check_call(
            "moe.grouped_mm", with_grad("moe.grouped_mm", {"x": x, "weight": weight.mT, "bins": bins, "bias": bias})
        )
    assert calls[0].plan.for_weight.parts.grid[1] == calls[0].plan.for_bias.parts.grid[1] > 1
    check_call("moe.experts", layer(device, dtype, rows, 16, 8, experts=2, top_k=1, biases=True))


def test_1024_experts(backend):
    arguments = layer(backend.device, torch.float32, 6, 8, 4, experts=1024, top_k=4)
    arguments["expert_ids"][0] = torch.tensor([0, 127, 128, 1023])
    arguments["gate_up"].requires_grad_(False)  # an interpreter takes seconds over each weight's gradient
    check_call("moe.experts", arguments)


def test_the_layer_equals_its_parts(backend):
    arguments = layer(backend.device, torch.float32, 11, 16, 8, experts=3, top_k=2)
    arguments["expert_ids"][::3, 0] = 3

    def parts(x, gate_up, down, expert_ids, weights):
        indices, bin_ids, _, bins = moe.route(expert_ids, 3)
        hidden = moe.grouped_mm(moe.gather(x, indices, bin_ids, bins, 2), gate_up.mT, bins)
        y = moe.grouped_mm(opdock.ops.llm.swiglu(*hidden.chunk(2, -1)), down.mT, bins)
        return moe.scatter(y, indices, bin_ids, weights.flatten(), bins, 2)

    check_call("moe.experts", arguments, function=parts)


@HALF_AND_FULL
def test_training_and_inference_give_the_same_bits(backend, dtype):
    arguments = layer(backend.device, dtype, 40, 32, 64, experts=2, top_k=2, biases=True)
    with torch.no_grad():
        inferred = moe.experts(**arguments)
    assert torch.equal(moe.experts(**arguments), inferred)


def test_backward_keeps_only_the_first_product(backend):
    arguments, saved = layer(backend.device, torch.float32, 10, 16, 4, experts=3, top_k=2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        moe.experts(**arguments)
    inputs = {tensor.data_ptr() for tensor in arguments.values()}
    assert [t.shape for t in saved if t.is_floating_point() and t.data_ptr() not in inputs] == [(20, 8)]


def test_a_transposed_weights_gradient_has_the_stored_layout(backend):
    stored = torch.randn(2, 8, 16, device=backend.device, requires_grad=True)
    out = moe.grouped_mm(torch.randn(5, 16, device=backend.device), stored.mT, torch.tensor([2, 5]).to(backend.device))
    assert torch.autograd.grad(out.sum(), stored)[0].is_contiguous()


@settings(max_examples=12)
@given(data=st.data())
def test_grouped_mm_on_any_groups_and_layout(backend, data):
    sizes = data.draw(st.lists(st.sampled_from([0, 1, 15, 16, 17, 65]), min_size=1, max_size=4))
    rows, experts = sum(sizes) + data.draw(st.integers(0, 2)), len(sizes)
    shapes = {"x": [rows, 12], "weight": [experts, 12, 20], "bias": [experts, 20]}
    arguments = {name: data.draw(views(shape, backend.device)) for name, shape in shapes.items()}
    arguments["bins"] = torch.tensor(sizes, device=backend.device).cumsum(0)
    check_call("moe.grouped_mm", with_grad("moe.grouped_mm", arguments))


BAD_BINS = pytest.mark.parametrize("bins", [[30, 20, 60], [-1, 20, 60], [20, 40, 61], [20, 2**32 + 30, 60]], ids=str)


@BAD_BINS
def test_bad_bins_are_an_error_on_the_cpu(bins):
    with pytest.raises(IndexError, match=r"moe.grouped_mm: `bins` holds .* expected end offsets that never decrease"):
        moe.grouped_mm(torch.ones(60, 8), torch.ones(3, 8, 8), torch.tensor(bins))


@BAD_BINS
@HALF_AND_FULL
def test_unchecked_bad_bins_give_nan(triton_backend, unchecked_indices, dtype, bins):
    shapes, device = [(60, 8), (3, 8, 8), (3, 8)], triton_backend.device
    x, weight, bias = (torch.ones(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)
    out = moe.grouped_mm(x, weight, torch.tensor(bins, device=device), bias)
    grad_x, grad_weight, grad_bias = torch.autograd.grad(out.sum(), [x, weight, bias])
    assert out.isnan().all()
    assert grad_x.isnan().all()
    assert grad_weight.isnan().any()
    assert grad_bias.isnan().any()
