"""rope."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opdock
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
    cos, sin = q.new_tensor([[[0, 1]], [[1, 0]]])[..., : options["rotary_dim"] // 2]
    q_out, k_out = llm.rope(q, 10 * q, cos, sin, **options)
    assert q_out.flatten().tolist() == (k_out / 10).flatten().tolist() == expected


def per_feature(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def whole_numbers(backend, *shape):
    """Their products and sums are exact, in any order."""
    return torch.randint(-9, 10, shape).float().to(backend.device)


def assert_same_derivatives(backend, ours, theirs, q, k, create_graph):
    grads = [whole_numbers(backend, *x.shape).requires_grad_() for x in (q, k)]

    def results(function):
        outputs = function(q, k)
        gradients = torch.autograd.grad(outputs, (q, k), grads, create_graph=create_graph)
        return outputs, gradients, torch.autograd.grad(gradients, grads, (q, k)) if create_graph else ()

    with opdock.record() as calls:
        found = results(ours)
    torch.testing.assert_close(found, results(theirs), rtol=0, atol=0)
    assert calls[0].plugin == backend.plugin


def test_each_feature_has_its_own_column_of_a_full_width_table(backend):
    q = torch.tensor([1.0, 2, 3, 4], device=backend.device).view(1, 1, 1, 4)
    cos, sin = q.new_tensor([[[1, 2, 3, 4]], [[10, 20, 30, 40]]])
    assert llm.rope(q, q, cos, sin)[0].flatten().tolist() == [-29, -76, 39, 96]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(5, 32), (1, 32), (5, 6)])
def test_full_width_tables_whose_halves_differ(backend, tokens, width, create_graph):
    q, k = (whole_numbers(backend, 2, heads, tokens, 32).requires_grad_() for heads in (3, 1))
    cos, sin = whole_numbers(backend, 2, 2, 1, tokens, width)

    def plain(*heads):
        return tuple(torch.cat([per_feature(x[..., :width], cos, sin), x[..., width:]], -1) for x in heads)

    assert_same_derivatives(backend, lambda q, k: llm.rope(q, k, cos, sin, rotary_dim=width), plain, q, k, create_graph)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(5, 32), (1, 32), (5, 6)])
def test_interleaved_pairs_with_a_column_for_each_feature(backend, tokens, width, create_graph):
    q, k = (whole_numbers(backend, 2, heads, tokens, 32).requires_grad_() for heads in (3, 1))
    cos, sin = whole_numbers(backend, 2, 2, 1, tokens, width)

    def cohere(x):
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin

    def plain(*heads):
        return tuple(torch.cat([cohere(x[..., :width]), x[..., width:]], -1) for x in heads)

    def ours(q, k):
        return llm.rope(q, k, cos, sin, rotary_dim=width, interleaved=True, per_feature=True)

    assert_same_derivatives(backend, ours, plain, q, k, create_graph)
    with pytest.raises(ValueError, match=r"ambiguous.*`per_feature=True`"):
        llm.rope(q, k, cos, sin, rotary_dim=width, interleaved=True)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [3, 4, 9])
def test_per_feature_takes_only_the_rotated_width(interleaved, width):
    q, tables = torch.randn(1, 2, 3, 8), torch.randn(2, 3, width)
    with pytest.raises(ValueError, match=f"`cos` has width {width}; expected 8, the rotated features"):
        llm.rope(q, q, *tables, rotary_dim=8, interleaved=interleaved, per_feature=True)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("sections", [(1, 2, 3), (4, 0, 2)], ids=str)
def test_mrope_with_full_width_tables_whose_halves_differ(backend, sections, create_graph):
    q, k = (whole_numbers(backend, 2, heads, 5, 12).requires_grad_() for heads in (3, 1))
    cos, sin = whole_numbers(backend, 2, 3, 2, 5, 12)
    axis = torch.arange(3).repeat_interleave(torch.tensor(sections)).repeat(2).to(backend.device)
    mixed = [sum(table[i] * (axis == i) for i in range(3))[:, None] for table in (cos, sin)]

    def plain(*heads):
        return tuple(per_feature(x, *mixed) for x in heads)

    assert_same_derivatives(
        backend, lambda q, k: llm.qwen2vl_mrope(q, k, cos, sin, sections), plain, q, k, create_graph
    )


@pytest.mark.parametrize("rotary_dim", [None, 8])
@pytest.mark.parametrize(
    ("widen", "advice", "columns"),
    [
        (lambda t: t.repeat_interleave(2, -1), "`[..., ::2]` if each column comes twice", slice(None, None, 2)),
        (lambda t: t.repeat(1, 2), "`[..., :4]` if the halves repeat", slice(4)),
    ],
    ids=["each column twice", "repeated halves"],
)
def test_a_wide_interleaved_table_is_refused_with_advice_that_works(backend, widen, advice, columns, rotary_dim):
    q, (cos, sin) = whole_numbers(backend, 1, 2, 3, 8), whole_numbers(backend, 2, 3, 4)
    with pytest.raises(ValueError, match=f"ambiguous.*`rotary_dim=8`.*{re.escape(advice)}"):
        llm.rope(q, q, widen(cos), widen(sin), rotary_dim=rotary_dim, interleaved=True)
    found, _ = llm.rope(q, q, widen(cos)[..., columns], widen(sin)[..., columns], rotary_dim=8, interleaved=True)
    partners = torch.stack([-q[..., 1::2], q[..., ::2]], -1).flatten(-2)
    assert torch.equal(found, q * cos.repeat_interleave(2, -1) + partners * sin.repeat_interleave(2, -1))


@pytest.mark.parametrize(
    ("rotary_dim", "interleaved", "widths"),
    [
        (None, False, [8]),
        (None, True, []),
        (8, False, [4, 8]),
        (8, True, [4]),
        (4, False, [2, 4]),
        (4, True, [2]),
        (0, False, range(18)),
        (0, True, range(18)),
    ],
)
def test_only_widths_with_one_meaning_are_taken(rotary_dim, interleaved, widths):
    q, options = torch.randn(1, 2, 3, 8), {"rotary_dim": rotary_dim, "interleaved": interleaved}
    for width in range(18):
        cos, sin = torch.randn(2, 3, width)
        if width in widths:
            check_call("llm.rope", with_grad("llm.rope", {"q": q, "k": q, "cos": cos, "sin": sin} | options))
            continue
        with pytest.raises(ValueError, match=f"`cos` has width {width}, which is ambiguous.*each pair.*`rotary_dim="):
            llm.rope(q, q, cos, sin, **options)


@pytest.mark.parametrize("width", [0, 3, 5, 7, 9, 16])
def test_mrope_refuses_other_widths(width):
    q, tables = torch.randn(1, 2, 3, 8), torch.randn(2, 3, 1, 3, width)
    with pytest.raises(ValueError, match=rf"`cos` has width {width}, which is ambiguous.*width 8.*width 4"):
        llm.qwen2vl_mrope(q, q, *tables, (1, 2, 1))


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
    forms = [(12, None, False), (6, 6, False), (6, 12, False), (3, 6, False), (6, 12, True), (3, 6, True), (6, 6, True)]
    width, rotary_dim, interleaved = data.draw(st.sampled_from(forms))
    table = (*data.draw(st.sampled_from([(), (1,), (batch,), (batch, 1)])), tokens, width)
    shapes = {"q": (batch, 3, tokens, 12), "k": (batch, 1, tokens, 12), "cos": table, "sin": table}
    arguments = {name: data.draw(views(shape, backend.device)) for name, shape in shapes.items()}
    arguments |= {"rotary_dim": rotary_dim, "interleaved": interleaved, "per_feature": width == rotary_dim}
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
