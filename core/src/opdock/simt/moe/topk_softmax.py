"""topk_softmax: a program holds whole rows, and takes the largest free logit of each `top_k` times.

Backward chooses again, which costs less than reading the choices. The counts' atomics are exact in any order.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call, Refusal
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two

_TILE = 1024  # logits
_MOST_EXPERTS, _MOST_CHOICES = 4096, 64


@triton.jit(do_not_specialize=["rows"])
def choose(
    LOGITS: tl.tensor, WEIGHTS: tl.tensor, IDS: tl.tensor, COUNTS: tl.tensor, GRAD: tl.tensor, GRAD_LOGITS: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Forward stores WEIGHTS and IDS and adds to COUNTS, and backward, which has GRAD, stores GRAD_LOGITS."""
    row, expert = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (expert < EXPERTS)
    logits = tl.load(LOGITS + row * EXPERTS + expert, inside, other=float("-inf")).to(tl.float32)
    keys = tl.where(logits != logits, float("inf"), logits)  # NaN is the largest, as for torch.topk
    rank = tl.full((ROWS, BLOCK), TOP_K, tl.int32)
    for choice in range(TOP_K):
        is_free = rank == TOP_K
        best = tl.max(tl.where(is_free, keys, float("-inf")), 1)[:, None]
        first = tl.min(tl.where(is_free & (keys == best), expert, BLOCK), 1)[:, None]
        rank = tl.where(expert == first, choice, rank)
    is_chosen = inside & (rank < TOP_K)
    powers = tl.exp(logits - tl.max(keys, 1)[:, None])
    if NORMALIZE:
        powers = tl.where(is_chosen, powers, 0.0)
    shares = powers / tl.sum(powers, 1)[:, None]
    if GRAD is None:
        tl.store(WEIGHTS + row * TOP_K + rank, shares, is_chosen)
        tl.store(IDS + row * TOP_K + rank, expert.to(tl.int64), is_chosen)
        if COUNTS is not None:
            counts = tl.sum(is_chosen.to(tl.int32), 0)
            tl.atomic_add(COUNTS + tl.arange(0, BLOCK), counts, counts > 0, sem="relaxed")
    else:
        grad = tl.load(GRAD + row * TOP_K + rank, is_chosen, other=0.0)
        found = shares * (grad - tl.sum(grad * shares, 1)[:, None])
        if NORMALIZE:
            found = tl.where(is_chosen, found, 0.0)
        tl.store(GRAD_LOGITS + row * EXPERTS + expert, found.to(GRAD_LOGITS.dtype.element_ty), inside)


@dataclass(frozen=True)
class ChoicePlan:
    forward: Launch
    backward: Launch = field(repr=False)


def plan(call: Call, profile: Profile) -> ChoicePlan | Refusal:
    experts, top_k = call["logits"].shape[-1], call["top_k"]
    if experts > _MOST_EXPERTS or top_k > _MOST_CHOICES:
        return Refusal(f"takes at most {_MOST_CHOICES} of {_MOST_EXPERTS} experts")
    rows, block = call["logits"].numel // experts, power_of_two(experts)
    height = max(1, _TILE // block)
    constants = {"EXPERTS": experts, "TOP_K": top_k, "NORMALIZE": call["normalize"], "ROWS": height, "BLOCK": block}
    grid, warps = (ceil_div(rows, height), 1, 1), profile.warps(height * block, 8)
    return ChoicePlan(*(profile.launch(choose, grid, (rows,), constants, warps) for _ in range(2)))


def topk_softmax(
    plan: ChoicePlan, logits: Tensor, top_k: int, normalize: bool, count: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    weights = logits.new_empty(*logits.shape[:-1], top_k, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int64)
    counts = ids.new_zeros(logits.shape[-1], dtype=torch.int32) if count else None
    plan.forward(logits.contiguous(), weights, ids, counts, None, None)
    return weights, ids, counts


def topk_softmax_backward(plan: ChoicePlan, grad_weights: Tensor, logits: Tensor) -> tuple[Tensor]:
    grad_logits = logits.new_empty(*logits.shape)
    plan.backward(logits.contiguous(), None, None, None, grad_weights.contiguous(), grad_logits)
    return (grad_logits,)
