"""tvd saves its signs four to a byte, in one layout for every kernel."""

import itertools
import math

import pytest
import torch

from opdock.ops import llm


def with_signs(signs, device):
    """p and q, as views with gaps, whose difference has these signs."""
    q = torch.rand(signs.shape[1], 2 * signs.shape[0]).to(device).T[::2]
    return torch.cat([q + signs.to(device)] * 2, 1)[:, : signs.shape[1]].requires_grad_(), q


def test_every_byte_is_as_documented(backend):
    fours = torch.tensor(list(itertools.product([-1, 0, 1], repeat=4)))
    signs, saved = fours.repeat_interleave(8, 1)[:, :29], []
    p, q = with_signs(signs, backend.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = llm.tvd(p, q, reduction="sum")
    (packed,) = [tensor for tensor in saved if tensor.dtype == torch.int8]
    expected = [[sum(4**k * sign for k, sign in enumerate(row[j::8])) for j in range(8)] for row in signs.tolist()]
    assert packed.tolist() == expected
    assert torch.equal(torch.autograd.grad(loss, p)[0].cpu(), signs / 2)


@pytest.mark.parametrize("width", [1, 8, 9, 31, 32, 33, 100, 4097])
def test_each_column_gets_its_own_sign(backend, width):
    signs, weights = torch.randint(-1, 2, (3, width)), torch.randn(width, 3).T
    p, q = with_signs(signs, backend.device)
    (grad,) = torch.autograd.grad(llm.tvd(p, q, reduction="none"), p, weights.to(backend.device))
    assert torch.equal(grad.cpu(), signs * weights / 2)


def test_a_nan_has_no_sign_and_leaves_the_rest_of_its_byte(backend):
    signs = torch.tensor([[math.nan, -1, math.inf, -math.inf]]).repeat_interleave(8, 1)
    p, q = with_signs(signs, backend.device)
    loss = llm.tvd(p, q, reduction="sum")
    assert loss.isnan()
    assert torch.autograd.grad(loss, p)[0].tolist() == [[0] * 8 + [-0.5] * 8 + [0.5] * 8 + [-0.5] * 8]
