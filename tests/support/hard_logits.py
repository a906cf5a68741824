"""Rows of logits on which fused_linear_log_probs is easy to get wrong. Each check runs on any device's kernel."""

import math

import torch

from opdock.ops import llm
from support.cases import check_call
from support.oracles import assert_within_tolerance, run_oracle

OP = "llm.fused_linear_log_probs"
WIDE = 8300  # more than two blocks of every kernel


def with_logits(logits, target, device, dtype=torch.float32, **options):
    """x is the identity, so the weight's gradient is that of the logits."""
    x, weight = torch.eye(len(logits)).to(dtype).to(device), logits.T.contiguous().to(dtype).to(device)
    return {"x": x, "weight": weight.requires_grad_(), "target": torch.tensor(target).to(device), **options}


def nearly_certain_rows_keep_their_relative_precision(device):
    """The others' mass is near 1e-8. The last row is as certain of a class that is not its target."""
    logits, tops = torch.randn(4, WIDE), [0, 5000, WIDE - 1, 7]
    logits[range(4), tops] = 28
    for options in ({}, {"temperature": 0.7, "logit_scale": 0.8, "softcap": 30.0}):
        arguments = with_logits(logits, [*tops[:3], 4100], device, **options)
        grads = torch.tensor([[1.0, 0, 1, 0], [0, 1, -1, 1]])
        outputs = llm.fused_linear_log_probs(**arguments)[:2]
        found = torch.autograd.grad(outputs, arguments["weight"], [grad.to(device) for grad in grads])
        exact, gradients = run_oracle(OP, arguments, grads)
        assert exact[1].max() < 1e-6
        pairs = [tensor.cpu().double() for tensor in (*outputs, *found)], [*exact[:2], gradients["weight"]]
        torch.testing.assert_close(*pairs, rtol=256 * torch.finfo(torch.float32).eps, atol=0)


def the_first_of_equal_logits_is_the_argmax(device):
    logits = torch.randn(1, WIDE).clamp(max=2).repeat(4, 1)
    logits[:, [4200, 4201, 8299]] = 3
    arguments = with_logits(logits, [4200, 4201, 8299, 0], device, torch.bfloat16)
    assert check_call(OP, arguments)[2].tolist() == [True, False, False, False]


def a_bias_may_mask_classes(device):
    bias = torch.full((WIDE,), -math.inf)
    bias[4500:4600] = 0
    for softcap in (None, 3.0):
        arguments = with_logits(torch.randn(2, WIDE), [4500, 4599], device, softcap=softcap)
        check_call(OP, arguments | {"bias": bias.to(device).requires_grad_()})
    masked = llm.fused_linear_log_probs(**with_logits(torch.randn(1, WIDE), [0], device), bias=bias.to(device))
    assert masked.log_probs.item() == -math.inf and 0 < masked.entropy.item() < math.log(100)


def a_row_without_a_softmax_is_nan_unless_it_is_ignored(device):
    for classes, value in ((4200, math.nan), (4200, math.inf), (slice(None), -math.inf)):
        arguments, bias = with_logits(torch.randn(2, WIDE), [0, -100], device), torch.zeros(WIDE)
        bias[classes] = value
        log_probs, entropy, is_top1 = (
            out.tolist() for out in llm.fused_linear_log_probs(**arguments, bias=bias.to(device))
        )
        assert math.isnan(log_probs[0]) and math.isnan(entropy[0])
        assert (log_probs[1], entropy[1], is_top1) == (0, 0, [False, False])


def small_fp16_gradients_do_not_underflow(device):
    """The logits' gradients are below 1e-8, and a large x lifts the weight's into range."""
    logits = torch.randn(2, 40)
    logits[:, 3] = 16
    arguments = with_logits(logits / 2**14, [3, 3], device, torch.float16)
    arguments["x"], grads = arguments["x"] * 2**14, [torch.full((2,), 0.02), torch.full((2,), -0.002)]
    outputs = llm.fused_linear_log_probs(**arguments)[:2]
    (found,) = torch.autograd.grad(outputs, arguments["weight"], [grad.to(device) for grad in grads])
    assert_within_tolerance(OP, found, run_oracle(OP, arguments, grads)[1]["weight"], torch.float16, "the gradient")


CHECKS = (
    nearly_certain_rows_keep_their_relative_precision,
    the_first_of_equal_logits_is_the_argmax,
    a_bias_may_mask_classes,
    a_row_without_a_softmax_is_nan_unless_it_is_ignored,
    small_fp16_gradients_do_not_underflow,
)
