"""route, histogram and the running sums. The first two sort, and then search for where each value begins."""

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal
from opdock_ascend.composites.sort import DIGIT_BITS

_MOST_VALUES = 2**DIGIT_BITS


def plan(call: Call, chip: Chip) -> Refusal | None:
    values = call["max_val" if call.op == "moe.histogram" else "num_experts"]
    return Refusal(f"fp32 keys tell {_MOST_VALUES} values apart, not {values}") if values > _MOST_VALUES else None


def _starts(ordered: Tensor, values: int) -> Tensor:
    """In each row, where 0 to `values` begin."""
    wanted = torch.arange(values + 1, dtype=torch.int32, device=ordered.device).float()
    return torch.searchsorted(ordered, wanted.expand(*ordered.shape[:-1], -1).contiguous(), out_int32=True)


def histogram(plan: None, x: Tensor, max_val: int) -> tuple[Tensor]:
    # The cast keeps the order, so a value out of range stays out of range however it rounds.
    starts = _starts(x.float().sort().values.contiguous(), max_val)
    return (starts[..., 1:] - starts[..., :-1],)


def route(plan: None, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    keys = expert_ids.float().flatten()
    ordered, indices = keys.masked_fill(keys < 0, num_experts).clamp_(max=num_experts).sort(stable=True)
    starts = _starts(ordered, num_experts)
    return indices.int(), ordered.int(), starts[1:] - starts[:-1], starts[1:].clone()


def inclusive_cumsum(plan: None, x: Tensor, dim: int) -> tuple[Tensor]:
    """In int32 where that holds the result, as vector cores have no 64-bit arithmetic."""
    return (x.cumsum(-1, dtype=torch.promote_types(x.dtype, torch.int32)).to(x.dtype),)


def exclusive_cumsum(plan: None, x: Tensor, dim: int) -> tuple[Tensor]:
    return (inclusive_cumsum(plan, x, dim)[0].sub_(x),)
