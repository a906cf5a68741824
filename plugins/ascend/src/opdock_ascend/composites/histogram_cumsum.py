"""route, histogram and the running sums."""

import math

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal
from opdock_ascend.composites.offsets import MOST_POSITIONS, counts
from opdock_ascend.composites.sort import DIGIT_BITS

_MOST_VALUES = 2**DIGIT_BITS


def plan_route(call: Call, chip: Chip) -> Refusal | None:
    values = call["num_experts"]
    return Refusal(f"fp32 keys tell {_MOST_VALUES} values apart, not {values}") if values > _MOST_VALUES else None


def plan_histogram(call: Call, chip: Chip) -> Refusal | None:
    size = math.prod(call["x"].shape[:-1]) * (call["max_val"] + 2)
    return Refusal(f"numbers the counts in int32, and there are {size}") if size > MOST_POSITIONS else None


def histogram(plan: None, x: Tensor, max_val: int) -> tuple[Tensor]:
    """Each row has a count at either end, for the values that are out of range."""
    width, size = max_val + 2, math.prod(x.shape[:-1]) * (max_val + 2)
    ids = x.to(torch.promote_types(x.dtype, torch.int32)).clamp(-1, max_val).int()
    firsts = torch.arange(1, size, width, dtype=torch.int32, device=x.device).view(*x.shape[:-1], 1)
    found = counts((ids + firsts).flatten(), size).view(*x.shape[:-1], width)
    return (found[..., 1:-1].clone(memory_format=torch.contiguous_format),)


def route(plan: None, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    keys = expert_ids.float().flatten()
    ordered, indices = keys.masked_fill(keys < 0, num_experts).clamp_(max=num_experts).sort(stable=True)
    bin_ids = ordered.int()
    found = counts(bin_ids, num_experts + 1)[:-1].clone()
    return indices.int(), bin_ids, found, found.cumsum(0, dtype=torch.int32)


def inclusive_cumsum(plan: None, x: Tensor, dim: int) -> tuple[Tensor]:
    """In int32 where that holds the result, as vector cores have no 64-bit arithmetic."""
    return (x.cumsum(-1, dtype=torch.promote_types(x.dtype, torch.int32)).to(x.dtype),)


def exclusive_cumsum(plan: None, x: Tensor, dim: int) -> tuple[Tensor]:
    return (inclusive_cumsum(plan, x, dim)[0].sub_(x),)
