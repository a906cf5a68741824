"""`llm.fused_linear_log_probs` behind the interface of TRL's `ChunkedLogProbFunction`, and a test that they agree."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock.integrations import patching
from opdock.ops import llm
from opdock.runtime.base import torch_private
from opdock.runtime.schema.spec import find_spec

OUTPUTS = "log_probs", "entropy", "mean_logits", "is_top1"
_SOURCE = "trl.kernels.chunked_logprob"


def apply(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: None,
    score_ids: None,
    vocab_size: int | None,
    *,
    op: Callable[..., Any] = llm.fused_linear_log_probs,
) -> tuple[Tensor | None, ...]:
    if vocab_size is not None:
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
    if not torch.is_autocast_enabled(hidden.device.type):
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    options = {"temperature": temperature, "logit_scale": logit_scale, "softcap": final_logit_softcapping}
    log_probs, entropy, is_top1 = op(hidden, weight, targets, bias, **options)
    means = _mean_logits(hidden, weight, bias) * (logit_scale / temperature) if "mean_logits" in outputs else None
    entropy, is_top1 = entropy if "entropy" in outputs else None, is_top1 if "is_top1" in outputs else None
    return log_probs, entropy, None, means, is_top1, None


def _mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Without a softcap, that is the logit of the mean class."""
    means = (hidden.detach() * weight.detach().mean(0, dtype=torch.float32)).sum(1)
    return means if bias is None else means + bias.detach().mean(dtype=torch.float32)


def code_of(function: Any) -> tuple[Any, ...]:
    """What would differ if someone changed TRL's function, or one that it calls by name."""
    methods = [getattr(function, name, None) for name in ("forward", "backward")]
    named = [f.__globals__.get(name) for f in methods if inspect.isfunction(f) for name in f.__code__.co_names]
    return *(f.__code__ for f in (*methods, *named) if inspect.isfunction(f)), "apply" in vars(function)


def is_equivalent(function: Any) -> bool:
    """Whether this is TRL's own function, and in this release takes and computes what `apply` does."""
    methods = [getattr(function, name, None) for name in ("forward", "backward")]
    if not all(patching.defined_in(method, _SOURCE) for method in methods) or "apply" in vars(function):
        return False
    if list(inspect.signature(function.forward).parameters)[1:] != list(inspect.signature(apply).parameters)[:-1]:
        return False
    with torch_private.without_autocast(), torch.no_grad():
        numbers = torch.randn(13, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        head = numbers[:5, :5], numbers[5:, :5], numbers[5:, 5], torch.arange(5, device="cpu")
        for softcap, outputs in ((None, OUTPUTS), (2.0, OUTPUTS[:2])):
            arguments = *head, 0.7, 4, softcap, 1.3, outputs, None, None, 7
            ours = apply(*arguments, op=find_spec(llm.fused_linear_log_probs).reference)
            try:
                torch.testing.assert_close(function.apply(*arguments), ours)
            except (AssertionError, TypeError, ValueError):
                return False
    return True
