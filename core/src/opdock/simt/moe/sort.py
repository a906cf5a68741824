"""sort: a pass of the counting sort for each digit, the lowest first. Wide keys go to torch's radix sort."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, TensorMeta
from opdock.simt.common.launch import Profile, ceil_div
from opdock.simt.moe.counting_sort import TILE, Digit, Pass, plan_pass

# Up to so many elements: the bits of a digit, and of the widest key. Beyond these, torch's sort wins on an H100.
# A lone tile is never counted, so its digit only has to share an int32 with the lane.
_REACH = ((TILE, 20, 20), (2**17, 10, 20), (2**20, 8, 16), (2**31 - 1, 8, 8))


@dataclass(frozen=True)
class SortPlan:
    passes: tuple[Pass, ...]  # none for wide keys
    mask: int | None  # of the key's bits, unless it is the whole signed value


def plan(call: Call, profile: Profile) -> SortPlan:
    return plan_sort(call["x"], call["end_bit"], profile)


def plan_sort(x: TensorMeta, end_bit: int | None, profile: Profile) -> SortPlan:
    width = torch.iinfo(x.dtype).bits
    bits = width if end_bit is None else end_bit
    mask = None if bits == width else 2**bits - 1
    digit_bits = next((digit for most, digit, widest in _REACH if x.numel <= most and bits <= widest), None)
    if digit_bits is None:
        return SortPlan((), mask)
    count = max(1, ceil_div(bits, digit_bits))
    passes: list[Pass] = []
    for number in range(count):
        low, high = bits * number // count, bits * (number + 1) // count
        limit = 2 ** (high - low)
        digit = Digit(low, flip=limit // 2 if high == width else 0)  # the sign bit orders the other way
        passes.append(plan_pass(x.dense() if passes else x, limit, profile, digit))
    return SortPlan(tuple(passes), mask)


def sort(plan: SortPlan, x: Tensor, end_bit: int | None) -> tuple[Tensor, Tensor]:
    order = None
    for step in plan.passes:
        values, indices = x.new_empty(x.shape), x.new_empty(x.shape)
        step(x, order, indices, values, None, None, None)
        x, order = values, indices
    return _sort_wide(x, plan.mask) if order is None else (x, order)


def _sort_wide(x: Tensor, mask: int | None) -> tuple[Tensor, Tensor]:
    if mask is None:
        values, order = x.sort(stable=True)
    else:
        order = (x & mask).sort(stable=True).indices
        values = x.index_select(0, order)
    return values, order.to(x.dtype)
