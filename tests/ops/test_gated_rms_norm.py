"""gated_rms_norm: a worked example, where it rounds, and any view."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opdock
from opdock.ops import llm
from support.cases import check_call, with_grad
from support.views import views

OP, INPUTS = "llm.gated_rms_norm", ("x", "gate", "weight")


@pytest.mark.parametrize(
    ("activation", "y", "grad_gate"),
    [("silu", [0, 2.481291], [0.848528, 3.148620]), ("sigmoid", [0.848528, 2.481291], [0.424264, 0.667323])],
)
def test_worked_example(backend, activation, y, grad_gate):
    x, gate, weight = torch.tensor([[3.0, 4], [0, 1], [2, 3]], device=backend.device)
    out = llm.gated_rms_norm(x, gate.requires_grad_(), weight, 0.0, activation=activation)
    out.sum().backward()
    assert out.tolist() == pytest.approx(y, abs=1e-5)
    assert gate.grad.tolist() == pytest.approx(grad_gate, abs=1e-5)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("casting", ["llama", "gemma", "none"])
def test_casting_decides_where_the_rounding_falls(backend, casting, weight_dtype):
    x, gate = torch.randn(2, 64, 128, device=backend.device).bfloat16()
    weight = torch.randn(128, device=backend.device).to(weight_dtype)
    normed = F.rms_norm(x.float(), [128], eps=1e-6)
    weighted = weight * (normed.bfloat16() if casting == "llama" else normed)
    expected = (weighted * F.silu(gate.float())).bfloat16()
    # The last bit of fp32 tips a rare value. A rounding more or fewer changes a quarter of them.
    assert (llm.gated_rms_norm(x, gate, weight, casting=casting) != expected).float().mean() < 0.005


@pytest.mark.parametrize("names", [c for n in (1, 2) for c in itertools.combinations(INPUTS, n)], ids="+".join)
def test_only_some_inputs_need_gradients(backend, names):
    x, gate = torch.randn(2, 37, 24, device=backend.device)
    check_call(OP, with_grad(OP, {"x": x, "gate": gate, "weight": x[0] + 1}, names))


@given(data=st.data())
def test_any_view(backend, data):
    shape = [*data.draw(st.lists(st.integers(1, 4), max_size=4)), data.draw(st.sampled_from([5, 24]))]
    shapes = {"x": shape, "gate": shape, "weight": shape[-1:]}
    arguments = {name: data.draw(views(size, backend.device)) for name, size in shapes.items()}
    arguments["activation"] = data.draw(st.sampled_from(["silu", "sigmoid"]))
    check_call(OP, with_grad(OP, arguments), lambda out: data.draw(views(out.shape, backend.device, broadcast=False)))


def test_the_kernel_refuses_a_very_wide_row(triton_backend):
    x = torch.randn(8193, device=triton_backend.device)
    assert "takes rows of at most 8192 elements" in str(opdock.explain(OP, x, x, x))
