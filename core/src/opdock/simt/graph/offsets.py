"""Turns the lengths of segments into a grouping's offsets."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.simt.common.launch import Launch, Profile, ceil_div

_BLOCK = tl.constexpr(2048)
_PROGRAMS = tl.constexpr(256)
_SIZES = ["segments", "count", "span"]


@triton.jit
def _lengths(LENGTHS: tl.tensor, index: tl.tensor, segments: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A bad length counts as too many rows, so that no other can make up for it."""
    length = tl.load(LENGTHS + index, index < segments, other=0).to(tl.int64)
    return tl.where((length < 0) | (length > count), count + 1, length)


@triton.jit(do_not_specialize=_SIZES)
def add_lengths(LENGTHS: tl.tensor, TOTALS: tl.tensor, segments: tl.tensor, count: tl.tensor, span: tl.tensor) -> None:
    total = tl.zeros([_BLOCK], tl.int64)
    for done in range(0, span, _BLOCK):
        total += _lengths(LENGTHS, tl.program_id(0).to(tl.int64) * span + done + tl.arange(0, _BLOCK), segments, count)
    tl.store(TOTALS + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=_SIZES)
def scan_lengths(
    LENGTHS: tl.tensor, TOTALS: tl.tensor, OFFSETS: tl.tensor, segments: tl.tensor, count: tl.tensor, span: tl.tensor
) -> None:
    earlier = tl.arange(0, _PROGRAMS)
    before = tl.sum(tl.load(TOTALS + earlier, earlier < tl.program_id(0), other=0))
    for done in range(0, span, _BLOCK):
        index = tl.program_id(0).to(tl.int64) * span + done + tl.arange(0, _BLOCK)
        length = _lengths(LENGTHS, index, segments, count)
        tl.store(OFFSETS + index, tl.minimum(before + tl.cumsum(length, 0) - length, count + 1), index <= segments)
        before += tl.sum(length)
    is_last = tl.program_id(0) == tl.num_programs(0) - 1
    tl.device_assert((before == count) | (is_last == 0), "segments: `lengths` is negative, or its sum is wrong")


@dataclass(frozen=True)
class Offsets:
    add: Launch | None
    scan: Launch

    @staticmethod
    def plan(segments: int, count: int, profile: Profile) -> "Offsets":
        span = ceil_div(ceil_div(segments + 1, _BLOCK.value), _PROGRAMS.value) * _BLOCK.value
        grid, warps = (ceil_div(segments + 1, span), 1, 1), profile.warps(_BLOCK.value, 8)
        add = profile.launch(add_lengths, grid, (segments, count, span), {}, warps)
        scan = profile.launch(scan_lengths, grid, (segments, count, span), {}, warps, options=profile.asserting)
        return Offsets(add if grid[0] > 1 else None, scan)

    def __call__(self, lengths: Tensor) -> Tensor:
        lengths = lengths.contiguous()
        totals = lengths.new_empty(self.scan.grid[0], dtype=torch.int64)
        offsets = lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32)
        if self.add:
            self.add(lengths, totals)
        self.scan(lengths, totals, offsets)
        return offsets
