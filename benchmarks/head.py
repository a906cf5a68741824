"""The workloads of a language model's head and loss, in bf16 unless named, with Llama 3's and Qwen3's vocabularies."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import Workload
from benchmarks.llm import CLASSES, peers, random, widened
from benchmarks.peers import LIGER_CUTE, optional
from opdock.ops import llm

_TOKENS, _BYTES, _IGNORED = 16384, torch.bfloat16.itemsize, -100
_LLAMA, _QWEN = (4096, CLASSES), (1024, 151936)
_QUACK_CHUNK = 8192  # rows. Its default of 4096 fails where the width is 4096 too.
_TRL_CHUNK = 32768  # classes, as in its trainers


def _plain_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(widened(logits), target)


def plain_head(x: Tensor, weight: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(widened(F.linear(x, weight)), target, reduction=reduction)


def _exact_per_token(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """In eight parts, as all the logits would not fit in fp64."""
    parts = zip(x.chunk(8), target.chunk(8), strict=True)
    return torch.cat([checkpoint(plain_head, rows, weight, ids, "none", use_reentrant=False) for rows, ids in parts])


def _exact_mean(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return _exact_per_token(x, weight, target).sum() / (target != _IGNORED).sum()


def _inputs(hidden: int, classes: int, ignored: float = 0) -> list[Tensor]:
    target = torch.randint(classes, (_TOKENS,), device="cuda")
    target[torch.rand(_TOKENS, device="cuda") < ignored] = _IGNORED
    return [random(_TOKENS, hidden).requires_grad_(), (random(classes, hidden) / 128).requires_grad_(), target]


def _trl_per_token(function: Any, x: Tensor, weight: Tensor, target: Tensor) -> Any:
    """Without its entropy and other extras, which this loss does not compute."""
    return -function(x, weight, None, target, 1.0, _TRL_CHUNK, None, 1.0, ())[0]


def _trl_mean(function: Any, x: Tensor, weight: Tensor, target: Tensor) -> Any:
    """Its trainers drop the ignored rows first."""
    kept = (target != _IGNORED).nonzero()[:, 0]
    return _trl_per_token(function, x[kept], weight, target[kept]).mean()


_trl = partial(optional, "trl", "trl.kernels:ChunkedLogProbFunction.apply")


def _cross_entropy(rows: int) -> Workload:
    def inputs() -> list[Tensor]:
        return [random(rows, CLASSES).requires_grad_(), torch.randint(CLASSES, (rows,), device="cuda")]

    others = peers(_plain_entropy, "cross_entropy") | optional("quack", "quack:cross_entropy")
    others |= optional("liger cute", f"{LIGER_CUTE}:LigerCrossEntropyFunction.apply", lambda f, *x: f(*x, None)[0])
    name, least = f"cross_entropy {rows}x{CLASSES}", 2 * rows * CLASSES * _BYTES
    on_the_host = "liger", "liger cute"
    return Workload(name, inputs, llm.cross_entropy, _plain_entropy, others, least, 1.0, eager_only=on_the_host)


def _mean_loss(hidden: int, classes: int, ignored: float = 0) -> Workload:
    others = peers(plain_head, "fused_linear_cross_entropy") | _trl(_trl_mean)
    others |= optional(
        "quack", "quack.linear_cross_entropy:chunked_linear_cross_entropy", lambda f, *x: f(*x, _QUACK_CHUNK)
    )
    others |= optional(
        "liger cute", f"{LIGER_CUTE}.fused_linear_cross_entropy_sm90:liger_fused_linear_cross_entropy_sm90"
    )
    is_main = (hidden, classes) == _LLAMA and not ignored
    if "liger" in others and is_main:
        others |= optional(
            "liger fp32",
            "liger_kernel.transformers.functional:liger_fused_linear_cross_entropy",
            lambda f, *x: f(*x, accum_dtype=torch.float32),
        )
    return Workload(
        f"fused_linear_cross_entropy {_TOKENS}x{hidden}x{classes}" + f", {ignored:.0%} ignored" * bool(ignored),
        partial(_inputs, hidden, classes, ignored),
        llm.fused_linear_cross_entropy,
        _exact_mean,
        others,
        least_bytes=2 * (_TOKENS + classes) * hidden * _BYTES,
        target=None if ignored else 1.0,
        flops=round(6 * _TOKENS * (1 - ignored) * hidden * classes),
        eager_only=[name for name in others if name != "compile"],
        other_targets={"liger": 1.2} if is_main else {},
    )


def _portable_loss(hidden: int, classes: int, ignored: float = 0) -> Workload:
    """Hopper's own head takes no fp16. The loss is a sum, as a mean's gradients would underflow."""

    def inputs() -> list[Tensor]:
        *floats, target = _inputs(hidden, classes, ignored)
        return [*(tensor.detach().half().requires_grad_() for tensor in floats), target]

    def trl_sum(function: Any, x: Tensor, weight: Tensor, target: Tensor) -> Any:
        kept = (target != _IGNORED).nonzero()[:, 0]
        return _trl_per_token(function, x[kept], weight, target[kept]).sum()

    compiled = torch.compile(partial(plain_head, reduction="sum"), dynamic=False, fullgraph=True)
    return Workload(
        f"fused_linear_cross_entropy {_TOKENS}x{hidden}x{classes}, fp16" + f", {ignored:.0%} ignored" * bool(ignored),
        inputs,
        partial(llm.fused_linear_cross_entropy, reduction="sum"),
        lambda *inputs: _exact_per_token(*inputs).sum(),
        {"compile": compiled} | _trl(trl_sum),
        least_bytes=2 * (_TOKENS + classes) * hidden * _BYTES,
        flops=round(6 * _TOKENS * (1 - ignored) * hidden * classes),
        eager_only=["trl"],
    )


def _per_token(hidden: int, classes: int) -> Workload:
    compiled = torch.compile(partial(plain_head, reduction="none"), dynamic=False, fullgraph=True)
    others = {"compile": compiled} | _trl(_trl_per_token)
    others |= optional("liger cute", f"{LIGER_CUTE}:LigerFusedScaledCrossEntropySM90Function.apply")
    return Workload(
        f"fused_linear_cross_entropy {_TOKENS}x{hidden}x{classes}, per token",
        partial(_inputs, hidden, classes),
        partial(llm.fused_linear_cross_entropy, reduction="none"),
        _exact_per_token,
        others,
        least_bytes=2 * (_TOKENS + classes) * hidden * _BYTES,
        flops=6 * _TOKENS * hidden * classes,
        eager_only=[name for name in others if name != "compile"],
    )


def _plain_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = widened(F.linear(x, weight)).log_softmax(1)
    return log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)


def _exact_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """In sixteen parts, as all the logits would not fit in fp64."""
    parts = zip(x.chunk(16), target.chunk(16), strict=True)
    found = [checkpoint(_plain_log_probs, rows, weight, ids, use_reentrant=False) for rows, ids in parts]
    return tuple(map(torch.cat, zip(*found, strict=True)))


def _trl_log_probs(function: Any, x: Tensor, weight: Tensor, target: Tensor) -> Any:
    return function(x, weight, None, target, 1.0, _TRL_CHUNK, None, 1.0, ("entropy", "is_top1"))[:2]


def _log_probs(hidden: int, classes: int, target: float) -> Workload:
    """opdock and TRL also compute is_top1. It is not compared, as rounding the logits decides near ties."""
    others = {"compile": torch.compile(_plain_log_probs, dynamic=False, fullgraph=True)} | _trl(_trl_log_probs)
    return Workload(
        f"fused_linear_log_probs {_TOKENS}x{hidden}x{classes}",
        partial(_inputs, hidden, classes),
        lambda *inputs: llm.fused_linear_log_probs(*inputs)[:2],
        _exact_log_probs,
        others,
        least_bytes=2 * (_TOKENS + classes) * hidden * _BYTES,
        flops=6 * _TOKENS * hidden * classes,
        eager_only=[name for name in others if name != "compile"],
        other_targets={"trl": target} if "trl" in others else {},
    )


def workloads() -> Iterator[Workload]:
    yield _cross_entropy(4096)
    for shape in (_LLAMA, _QWEN):
        yield from (_mean_loss(*shape), _mean_loss(*shape, ignored=0.7), _per_token(*shape))


def portable_workloads() -> Iterator[Workload]:
    yield from (_portable_loss(*_QWEN), _portable_loss(*_QWEN, ignored=0.7))


def log_prob_workloads() -> Iterator[Workload]:
    yield from (_log_probs(*_LLAMA, 1.05), _log_probs(*_QWEN, 1.15))
