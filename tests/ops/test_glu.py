"""swiglu and geglu."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opdock.ops import llm
from support.cases import check_call, with_grad
from support.views import views


@pytest.mark.parametrize(
    ("op", "out", "grad_gate"),
    [(llm.swiglu, 1.462117, 1.855341), (llm.geglu, 1.682384, 2.165928)],
    ids=["swiglu", "geglu"],
)
def test_worked_example_with_saturated_gates(backend, op, out, grad_gate):
    gate = torch.tensor([1.0, 0.0, 1e4, -1e4], device=backend.device, requires_grad=True)
    result = op(gate, torch.full_like(gate, 2.0))
    result.sum().backward()
    assert result.tolist() == pytest.approx([out, 0, 2e4, 0], rel=1e-6)
    assert gate.grad.tolist() == pytest.approx([grad_gate, 1, 2, 0], rel=1e-6)


def test_the_activation_is_rounded_before_the_product(backend):
    gate, up = torch.tensor([[1.0], [1.125]], dtype=torch.bfloat16, device=backend.device)
    # silu(1) is 0.731059, or 0.730469 in bf16.
    assert llm.swiglu(gate, up).item() == 0.8203125  # rounded once, it would be 0.82421875


def test_one_tensor_as_both_arguments(backend):
    x = torch.ones(3, device=backend.device, requires_grad=True)
    for create_graph in (False, True):
        (gradient,) = torch.autograd.grad(llm.swiglu(x, x).sum(), x, create_graph=create_graph)
        assert gradient.tolist() == pytest.approx([0.927671 + 0.731059] * 3, rel=1e-6)


@given(data=st.data())
def test_any_view(backend, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8]), max_size=5))
    arguments = {name: data.draw(views(shape, backend.device)) for name in ("gate", "up")}
    check_call("llm.swiglu", with_grad("llm.swiglu", arguments), lambda out: data.draw(views(shape, backend.device)))
