"""ChunkedHead under a loss of a third party's own."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from opdock.ops import llm
from opdock.plugin import ChunkedHead


def head(count):
    return [torch.randn(shape, dtype=torch.float64) for shape in ((count, 5), (11, 5), (11,))]


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("count", [0, 3, 7])
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)))
def test_a_distillation_loss(wanted, count, buffered):
    inputs, teacher, losses = head(count), torch.randn(count, 11).double().softmax(1), []

    def step(rows, logits):
        losses.append(F.kl_div(logits.log_softmax(1), teacher[rows], reduction="sum"))
        return logits.copy_(logits.softmax(1) - teacher[rows]) if any(wanted) else None

    buffer = torch.full((3, 16), torch.nan, dtype=torch.float64) if buffered else None
    found = ChunkedHead(*inputs, wanted).run(step, 3, buffer=buffer)
    loss = F.kl_div(F.linear(*(tensor.requires_grad_() for tensor in inputs)).log_softmax(1), teacher, reduction="sum")
    exact = [
        gradient if want else None for gradient, want in zip(torch.autograd.grad(loss, inputs), wanted, strict=True)
    ]
    torch.testing.assert_close([sum(losses), *found], [loss, *exact])


def test_a_step_must_return_a_gradient_that_is_wanted():
    with pytest.raises(TypeError, match="`step` returned None"):
        ChunkedHead(*head(2), [True, False, False]).run(lambda rows, logits: None, 1)


def test_each_rows_loss_takes_batched_gradients():
    def losses(x, weight, bias):
        return llm.fused_linear_cross_entropy(x, weight, torch.arange(4), bias, reduction="none")

    assert torch.autograd.gradcheck(losses, [tensor.requires_grad_() for tensor in head(4)], check_batched_grad=True)
