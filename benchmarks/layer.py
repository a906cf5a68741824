"""The workloads of the ops that stand for several of a decoder layer's modules, in bf16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Workload
from benchmarks.llm import plain_rms_norm, plain_rope, plain_swiglu, random, widened
from opdock.ops import llm, moe

_BYTES = torch.bfloat16.itemsize
APART = "opdock's separate ops"


def _peers(plain: Callable[..., Any], apart: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {APART: apart, "compile": torch.compile(plain, dynamic=False, fullgraph=True)}


def _norm_then_rope(norm: Any, rope: Any, q: Tensor, k: Tensor, *rest: Tensor) -> Any:
    """The norms come before the heads are moved, as in Qwen3."""
    q, k = (norm(x.transpose(1, 2), weight).transpose(1, 2) for x, weight in zip((q, k), rest, strict=False))
    return rope(q, k, *rest[2:])


def _qk_norm_rope(batch: int, tokens: int, heads: tuple[int, int], dim: int) -> Workload:
    def inputs() -> list[Tensor]:
        leaves = [*(random(batch, tokens, count, dim).transpose(1, 2) for count in heads), random(dim), random(dim)]
        angles = random(1, tokens, dim // 2).repeat(1, 1, 2)
        return [*(leaf.requires_grad_() for leaf in leaves), angles.cos(), angles.sin()]

    plain = partial(_norm_then_rope, plain_rms_norm, plain_rope)
    others = _peers(plain, partial(_norm_then_rope, llm.rms_norm, llm.rope))
    name = f"qk_norm_rope {batch}x{tokens}, {heads[0]}+{heads[1]} heads of {dim}"
    return Workload(name, inputs, llm.qk_norm_rope, plain, others, 5 * batch * tokens * sum(heads) * dim * _BYTES)


def _mlp(gate: Any, x: Tensor, *weights: Tensor) -> Tensor:
    return F.linear(gate(F.linear(x, weights[0]), F.linear(x, weights[1])), weights[2])


def _gated_mlp(rows: int, width: int, inner: int) -> Workload:
    def inputs() -> list[Tensor]:
        weights = [random(*shape) / shape[1] ** 0.5 for shape in ((inner, width), (inner, width), (width, inner))]
        return [leaf.requires_grad_() for leaf in (random(rows, width), *weights)]

    plain, least = partial(_mlp, plain_swiglu), (5 * rows + 9 * inner) * width * _BYTES
    others = _peers(plain, partial(_mlp, llm.swiglu))
    name = f"gated_mlp {rows}x{width}x{inner}"
    return Workload(name, inputs, llm.gated_mlp, plain, others, least, flops=18 * rows * width * inner)


def _plain_router(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights, ids = widened(logits).softmax(-1).topk(top_k)
    counts = ids.new_zeros(logits.shape[-1], dtype=torch.int32)
    ones = counts.new_ones(()).expand(ids.numel())
    return weights / weights.sum(-1, keepdim=True), counts.index_add_(0, ids.flatten(), ones)


def _topk_softmax(tokens: int, experts: int, top_k: int) -> Workload:
    def inputs() -> list[Tensor]:
        """With no ties, which torch's topk may break either way."""
        return [(torch.rand(tokens, experts, device="cuda").argsort().bfloat16() / 32).requires_grad_()]

    def ours(logits: Tensor) -> Any:
        return moe.topk_softmax(logits, top_k, normalize=True, count=True)[::2]

    plain, least = partial(_plain_router, top_k=top_k), 3 * tokens * experts * _BYTES
    others: dict[str, Any] = {"aten": plain, "compile": torch.compile(plain, dynamic=False, fullgraph=True)}
    return Workload(
        f"topk_softmax {tokens} tokens, {top_k} of {experts}, with counts", inputs, ours, plain, others, least
    )


def workloads() -> Iterator[Workload]:
    yield _qk_norm_rope(8, 2048, (16, 8), 128)
    yield _gated_mlp(16384, 1024, 3072)
    yield _gated_mlp(8192, 4096, 14336)
    yield _topk_softmax(16384, 128, 8)
