"""rope."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opdock.ops import llm
from support.cases import check_call, with_grad
from support.views import views


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rotary_dim": 4}, [-3, 2, 1, 4]),
        ({"rotary_dim": 4, "interleaved": True}, [-2, 1, 3, 4]),
        ({"rotary_dim": 2}, [-2, 1, 3, 4]),
    ],
)
def test_worked_example(backend, options, expected):
    q = torch.tensor([1.0, 2, 3, 4], device=backend.device).view(1, 1, 1, 4)
    q_out, k_out = llm.rope(q, 10 * q, q.new_tensor([[0, 1]]), q.new_tensor([[1, 0]]), **options)
    assert q_out.flatten().tolist() == (k_out / 10).flatten().tolist() == expected


def test_the_second_half_of_a_table_is_never_read(backend):
    q = torch.tensor([1.0, 2, 3, 4], device=backend.device).view(1, 1, 1, 4)
    cos, sin = q.new_tensor([[[0, 1, torch.nan, torch.nan]], [[1, 0, torch.nan, torch.nan]]])
    assert llm.rope(q, q, cos, sin)[0].flatten().tolist() == [-3, 2, 1, 4]


def test_outputs_and_gradients_keep_their_dimension_order(backend):
    projection = torch.randn(2, 5, 6, 8, device=backend.device)
    q = projection[:, :, :4].transpose(1, 2).requires_grad_()
    k = torch.randn(2, 2, 5, 8, device=backend.device, requires_grad=True)
    outputs = llm.rope(q, k, *torch.randn(2, 5, 8, device=backend.device))
    for q_like, k_like in (outputs, torch.autograd.grad([output.sum() for output in outputs], (q, k))):
        assert q_like.transpose(1, 2).is_contiguous()
        assert k_like.is_contiguous()


def test_a_lazily_negated_table_is_read_with_its_sign(backend):
    q, turns = (
        torch.randn(1, 2, 3, 4, device=backend.device),
        torch.randn(3, 4, dtype=torch.cfloat, device=backend.device),
    )
    assert turns.conj().imag.is_neg()
    for sin in (turns.imag, turns.conj().imag):
        check_call("llm.rope", {"q": q, "k": q, "cos": turns.real, "sin": sin})


@given(data=st.data())
def test_any_view(backend, data):
    batch, tokens = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 4))
    table = (*data.draw(st.sampled_from([(), (1,), (batch,), (batch, 1)])), tokens, 12)
    shapes = {"q": (batch, 3, tokens, 12), "k": (batch, 1, tokens, 12), "cos": table, "sin": table}
    arguments = {name: data.draw(views(shape, backend.device)) for name, shape in shapes.items()}
    arguments |= {"rotary_dim": data.draw(st.sampled_from([None, 6])), "interleaved": data.draw(st.booleans())}
    check_call("llm.rope", with_grad("llm.rope", arguments), lambda out: data.draw(views(out.shape, backend.device)))


def test_llama4_turns_each_entry_by_its_own_table(backend):
    q = torch.tensor([1.0, 2, 3, 4], device=backend.device).expand(2, 1, 1, 4)
    table = torch.tensor([[[1j, 1]], [[1, -1j]]], device=backend.device)
    for form in (table, torch.view_as_real(table), table.conj().resolve_conj().conj()):
        assert llm.llama4_rope(q, q, form)[0].view(2, 4).tolist() == [[-2, 1, 3, 4], [1, 2, 4, -3]]
    check_call("llm.llama4_rope", with_grad("llm.llama4_rope", {"q": q, "k": 2 * q, "freqs_cis": table.conj()}))


def test_mrope_takes_each_section_from_its_own_table(backend):
    q = torch.ones(1, 1, 1, 8, device=backend.device)
    cos = torch.tensor([2.0, 3, 5], device=backend.device).view(3, 1, 1, 1).expand(3, 1, 1, 8)
    assert llm.qwen2vl_mrope(q, q, cos, 0 * cos, [1, 2, 1])[0].flatten().tolist() == [2, 3, 3, 5] * 2
