"""rms_norm and fused_add_rms_norm: worked examples, rounding, and faults that users of other libraries reported."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opdock
from opdock.ops import llm
from support.cases import check_call, with_grad
from support.views import views


def assert_values(found, expected):
    torch.testing.assert_close(found.detach().cpu(), torch.tensor(expected), rtol=0, atol=6e-5)


def three_four(backend):
    return torch.tensor([[3.0, 4.0]], device=backend.device, requires_grad=True)


def test_worked_example_with_a_stride_0_gradient(backend):
    x = three_four(backend)
    y = llm.rms_norm(x, eps=0)
    y.sum().backward()
    assert_values(y, [[0.8485, 1.1314]])
    assert_values(x.grad, [[0.0453, -0.0339]])


def test_backward_leaves_a_shared_gradient_alone(backend):
    x = three_four(backend)
    (x + llm.rms_norm(x, torch.ones_like(x[0]), 0.0)).backward(x.new_tensor([[1.0, 0.0]]))
    assert_values(x.grad, [[1.1810, -0.1358]])


def test_offset_is_ignored_without_a_weight(backend):
    assert_values(llm.rms_norm(three_four(backend), None, 0.0, offset=5.0), [[0.8485, 1.1314]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_not_kept_in_half_precision(backend, dtype):
    x = torch.full((4096, 8), 300.0, dtype=dtype, device=backend.device)  # its square overflows fp16
    weight = torch.ones(8, dtype=dtype, device=backend.device, requires_grad=True)
    y = llm.rms_norm(x, weight)
    y.sum().backward()
    assert (y == 1).all()
    assert weight.grad.tolist() == [4096] * 8  # an fp16 sum stops at 2048, a bf16 one at 256


@pytest.mark.parametrize(
    ("casting", "y", "grad_weight"),
    [("llama", 3.40625, 1.1328125), ("gemma", 3.390625, 1.131371), ("none", 3.390625, 1.131371)],
)
def test_casting_decides_where_the_rounding_falls(backend, casting, y, grad_weight):
    # 4 / sqrt(12.5) is 1.131371, or 1.1328125 in bf16.
    x = three_four(backend).detach().bfloat16()
    weight = torch.tensor([1.0, 3.0], device=backend.device, requires_grad=True)
    out = llm.rms_norm(x, weight, 0.0, casting=casting)
    out.sum().backward()
    assert out[0, 1].item() == y
    assert weight.grad[1].item() == pytest.approx(grad_weight, abs=1e-6)


def test_the_fused_gradients_do_not_share_memory(backend):
    x, residual = three_four(backend), three_four(backend)
    for _ in range(2):
        llm.fused_add_rms_norm(x, residual, eps=0)[1].sum().backward()  # y is unused, and gets no gradient
    x.grad.zero_()
    assert residual.grad.tolist() == [[2, 2]]


@pytest.mark.parametrize("op", ["llm.rms_norm", "llm.fused_add_rms_norm"])
@given(data=st.data())
def test_any_view(backend, op, data):
    shape = [*data.draw(st.lists(st.integers(1, 4), max_size=4)), data.draw(st.sampled_from([5, 24]))]
    shapes = {"x": shape, "weight": shape[-1:]} | ({"residual": shape} if "fused" in op else {})
    arguments = {name: data.draw(views(size, backend.device)) for name, size in shapes.items()}
    check_call(op, with_grad(op, arguments), lambda out: data.draw(views(out.shape, backend.device, broadcast=False)))


@pytest.mark.parametrize("op", ["llm.rms_norm", "llm.fused_add_rms_norm"])
def test_programs_share_a_lone_wide_row(triton_backend, op):
    x, residual, weight = torch.randn(3, 1, 2**17 + 4099, device=triton_backend.device)
    arguments = with_grad(op, {"x": x, "weight": weight[0]} | ({"residual": residual} if "fused" in op else {}))
    with opdock.record() as calls:
        check_call(op, arguments)
    assert calls[0].plan.launch.squares.grid[1] > 1
