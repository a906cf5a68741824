"""embedding."""

import pytest
import torch

from opdock.ops import llm
from support.cases import check_call, with_grad
from support.graphs import leaf, with_gradients


@pytest.mark.parametrize("padding_idx", [1, -2])
def test_the_padding_row_is_read_but_gets_no_gradient(backend, padding_idx):
    weight, indices = leaf([[1], [2], [3]], backend.device), torch.tensor([[1, 2], [2, 0]], device=backend.device)
    found = with_gradients(llm.embedding(indices, weight, padding_idx), weight)
    assert found == [[[[2], [3]], [[3], [1]]], [[1], [0], [2]]]


def test_a_half_gradient_adds_up_in_fp32(backend):
    weight = leaf([[1], [1]], backend.device, torch.bfloat16)
    out = llm.embedding(torch.ones(1024, dtype=torch.int64, device=backend.device), weight)
    assert with_gradients(out, weight)[1] == [[0], [1024]]


def test_a_frequent_token_in_a_wide_table_that_is_mostly_unused(backend):
    indices = torch.tensor([7] * 70 + [0, 99, 3]).to(backend.device)[torch.randperm(73)]
    arguments = {"indices": indices, "weight": torch.randn(100, 130, device=backend.device).half()}
    check_call("llm.embedding", with_grad("llm.embedding", arguments))


def test_an_unchecked_bad_id_is_nan(triton_backend, unchecked_indices):
    for bad in (-1, 2, 2**32):
        weight = leaf([[1], [2]], triton_backend.device)
        out = llm.embedding(torch.tensor([bad, 1], device=triton_backend.device), weight)
        assert out.isnan().tolist() == [[True], [False]]
        assert torch.autograd.grad(out.sum(), weight)[0].isnan().all()
