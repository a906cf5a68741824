"""histogram and the running sums. A program takes a chunk of one or more rows, and only long rows are cut up.

Integer sums are exact in any order, so the histogram's atomics repeat bit for bit.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.moe.counting_sort import count_keys
from opdock.simt.moe.tiles import Tile, as_rows, tile_for

_SIZES = ["rows", "length", "chunks", "tiles_each"]
_UNCUT_TILES = 4  # a loop this short costs less than the second launch that chunks need
_PROGRAMS_PER_CORE = 4
_MAX_CHUNKS = 512
_MAX_BINS = 2048  # `tl.histogram` takes time in proportion to its bins, and atomics on fewer collide


@triton.jit
def _chunk(
    length: tl.tensor, chunks: tl.tensor, tiles_each: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, the number of its chunk, and the columns where that starts and stops."""
    row = (tl.program_id(0) // chunks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    chunk = tl.program_id(0) % chunks
    start = chunk.to(tl.int64) * tiles_each * BLOCK
    return row[:, None], chunk, start, tl.minimum(start + tiles_each.to(tl.int64) * BLOCK, length)


@triton.jit(do_not_specialize=_SIZES)
def histogram_in_registers(
    X: tl.tensor, COUNTS: tl.tensor,
    rows: tl.tensor, length: tl.tensor, chunks: tl.tensor, tiles_each: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    limit: tl.tensor, BLOCK: tl.constexpr, BINS: tl.constexpr, WARP: tl.constexpr,
) -> None:  # fmt: skip
    row, _number, start, stop = _chunk(length, chunks, tiles_each, 1, BLOCK)
    row = tl.reshape(row, [1])
    counts = tl.zeros([BINS], tl.int32)
    for first in range(start, stop, BLOCK):
        column = first + tl.arange(0, BLOCK).to(tl.int64)
        x = tl.load(X + row * x0 + column * x1, column < stop, other=-1)
        counts += count_keys(x, (x >= 0) & (x < limit), BINS, WARP)
    value = tl.arange(0, BINS)
    if chunks == 1:
        tl.store(COUNTS + row * limit + value, counts, value < limit)
    else:
        tl.atomic_add(COUNTS + row * limit + value, counts, value < limit, sem="relaxed")


@triton.jit(do_not_specialize=_SIZES)
def histogram_in_memory(
    X: tl.tensor, COUNTS: tl.tensor,
    rows: tl.tensor, length: tl.tensor, chunks: tl.tensor, tiles_each: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    limit: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, _number, start, stop = _chunk(length, chunks, tiles_each, ROWS, BLOCK)
    for first in range(start, stop, BLOCK):
        column = first + tl.arange(0, BLOCK).to(tl.int64)[None, :]
        x = tl.load(X + row * x0 + column * x1, (row < rows) & (column < stop), other=-1)
        ones = tl.full([ROWS, BLOCK], 1, tl.int32)
        tl.atomic_add(COUNTS + row * limit + x, ones, (x >= 0) & (x < limit), sem="relaxed")


@triton.jit(do_not_specialize=_SIZES)
def sum_chunks(
    X: tl.tensor, SUMS: tl.tensor,
    rows: tl.tensor, length: tl.tensor, chunks: tl.tensor, tiles_each: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk, start, stop = _chunk(length, chunks, tiles_each, ROWS, BLOCK)
    sums = tl.zeros([ROWS, BLOCK], SUMS.dtype.element_ty)
    for first in range(start, stop, BLOCK):
        column = first + tl.arange(0, BLOCK).to(tl.int64)[None, :]
        sums += tl.load(X + row * x0 + column * x1, (row < rows) & (column < stop), other=0)
    tl.store(SUMS + row * chunks + chunk, tl.sum(sums, 1)[:, None], row < rows)


@triton.jit(do_not_specialize=_SIZES)
def scan_chunks(
    X: tl.tensor, SUMS: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, length: tl.tensor, chunks: tl.tensor, tiles_each: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, EXCLUSIVE: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk, start, stop = _chunk(length, chunks, tiles_each, ROWS, BLOCK)
    carry = tl.zeros([ROWS], tl.int64 if X.dtype.element_ty == tl.int64 else tl.int32)
    if SUMS is not None:
        earlier = tl.arange(0, CHUNKS)[None, :]
        carry += tl.sum(tl.load(SUMS + row * chunks + earlier, (row < rows) & (earlier < chunk), other=0), 1)
    for first in range(start, stop, BLOCK):
        column = first + tl.arange(0, BLOCK).to(tl.int64)[None, :]
        mask = (row < rows) & (column < stop)
        x = tl.load(X + row * x0 + column * x1, mask, other=0).to(carry.dtype)
        sums = carry[:, None] + tl.cumsum(x, 1)
        if EXCLUSIVE:
            sums -= x
        tl.store(OUT + row * length + column, sums, mask)
        carry += tl.sum(x, 1)


@dataclass(frozen=True)
class _Split:
    tile: Tile
    chunks: int
    grid: tuple[int, int, int]
    scalars: tuple[int, ...]


def _split(call: Call, profile: Profile) -> _Split:
    rows, length, x0, x1 = as_rows(call["x"])
    tile = tile_for(length, profile)
    tiles = ceil_div(length, tile.block)
    wanted = 1 if tiles <= _UNCUT_TILES else min(ceil_div(_PROGRAMS_PER_CORE * profile.cores, rows), _MAX_CHUNKS)
    tiles_each = ceil_div(tiles, wanted)
    chunks = ceil_div(tiles, tiles_each)
    return _Split(tile, chunks, (ceil_div(rows, tile.rows) * chunks, 1, 1), (rows, length, chunks, tiles_each, x0, x1))


@dataclass(frozen=True)
class HistogramPlan:
    launch: Launch
    shape: tuple[int, ...]
    adds: bool  # to zeros, rather than storing each count once


def plan_histogram(call: Call, profile: Profile) -> HistogramPlan:
    split, limit = _split(call, profile), call["max_val"]
    in_registers = split.tile.rows == 1 and limit <= _MAX_BINS
    if in_registers:
        kernel, warp = histogram_in_registers, profile.warp_size
        constants = {"BLOCK": split.tile.block, "BINS": max(power_of_two(limit), warp), "WARP": warp}
    else:
        kernel, constants = histogram_in_memory, split.tile.constants
    launch = profile.launch(kernel, split.grid, (*split.scalars, limit), constants, split.tile.warps)
    return HistogramPlan(launch, call.outputs[0].shape, adds=split.chunks > 1 or not in_registers)


def histogram(plan: HistogramPlan, x: Tensor, max_val: int) -> tuple[Tensor]:
    counts = (x.new_zeros if plan.adds else x.new_empty)(plan.shape, dtype=torch.int32)
    plan.launch(x, counts)
    return (counts,)


@dataclass(frozen=True)
class CumsumPlan:
    sum: Launch | None
    scan: Launch


def plan_cumsum(call: Call, profile: Profile) -> CumsumPlan:
    split = _split(call, profile)
    constants, warps = split.tile.constants, split.tile.warps
    more = {"CHUNKS": _MAX_CHUNKS, "EXCLUSIVE": call.op == "moe.exclusive_cumsum"}
    return CumsumPlan(
        profile.launch(sum_chunks, split.grid, split.scalars, constants, warps) if split.chunks > 1 else None,
        profile.launch(scan_chunks, split.grid, split.scalars, constants | more, warps),
    )


def cumsum(plan: CumsumPlan, x: Tensor, dim: int) -> tuple[Tensor]:
    sums = None
    if plan.sum is not None:
        sums = x.new_empty(plan.sum.grid[0], dtype=torch.promote_types(x.dtype, torch.int32))  # a cut row has its tile
        plan.sum(x, sums)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    plan.scan(x, sums, out)
    return (out,)
