"""The small steps around grouped products: cutting the groups into tiles, clearing spare rows, and summing groups.

A tile table is int32 [1 + tiles, 4]. Each row after the first holds an expert, and the start and stop of up to a tile's
worth of its rows; unused ones are zero. The first holds the count of tiles and the end of the last group. If `bins`
decreases or leaves the tensor there are no tiles, and that end is -1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import TensorMeta
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.common.partial_sums import plan_sum

_TILES, _EXPERTS = 16, 128  # that one program of `cut_tiles` compares at a time
_CLEARED = 4096  # elements that one program of `clear_spare_rows` writes at a time
_SUMMED = 64  # rows, and columns
_PROGRAMS_PER_CORE, _LEAST_PART = 8, 256  # enough parts to even out skewed groups, and the mean rows of one


@triton.jit
def group_bounds(BINS: tl.tensor, expert: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An expert's first row, its last plus one, and what a sum over them starts from: NaN, and no rows, if bad."""
    start, stop = tl.load(BINS + (expert - 1), expert > 0, 0), tl.load(BINS + expert)
    good = (start >= 0) & (start <= stop) & (stop <= rows)
    return (
        tl.where(good, start, 0).to(tl.int32),
        tl.where(good, stop, 0).to(tl.int32),
        tl.where(good, 0.0, float("nan")),
    )


@triton.jit
def own_part(start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of a group's rows, which are divided along the grid's second axis."""
    count, part = (stop - start).to(tl.int64), tl.program_id(1)
    first, last = count * part // tl.num_programs(1), count * (part + 1) // tl.num_programs(1)
    return start + first.to(tl.int32), start + last.to(tl.int32)


@triton.jit
def tile_at(
    work: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Work goes down a band of row tiles before it goes across, so that programs that run together share operands."""
    first = work // (BAND * column_tiles) * BAND
    height = tl.minimum(row_tiles - first, BAND)
    within = work % (BAND * column_tiles)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["rows", "most"])
def cut_tiles(
    BINS: tl.tensor, TABLE: tl.tensor, rows: tl.tensor, most: tl.tensor,
    EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)
    owner, first_row, last_row = tl.zeros_like(tile), tl.zeros_like(tile), tl.zeros_like(tile)
    count, faults = 0, 0
    for base in range(0, EXPERTS, BLOCK):
        expert = base + tl.arange(0, BLOCK)
        start = tl.load(BINS + (expert - 1), (expert > 0) & (expert < EXPERTS), 0)
        stop = tl.load(BINS + expert, expert < EXPERTS, 0)
        faults += tl.sum(((stop < start) | (stop > rows)).to(tl.int32))
        start, stop = start.to(tl.int32), stop.to(tl.int32)
        tiles = (stop - start + TILE_ROWS - 1) // TILE_ROWS
        rank = tile[:, None] - (count + tl.cumsum(tiles, 0) - tiles)[None, :]
        own = (rank >= 0) & (rank < tiles[None, :])
        owner += tl.sum(tl.where(own, expert[None, :], 0), 1)
        first_row += tl.sum(tl.where(own, start[None, :] + rank * TILE_ROWS, 0), 1)
        last_row += tl.sum(tl.where(own, stop[None, :], 0), 1)
        count += tl.sum(tiles)
    entry, good = TABLE + 4 * (1 + tile), faults == 0
    tl.store(entry, tl.where(good, owner, 0), tile < most)
    tl.store(entry + 1, tl.where(good, first_row, 0), tile < most)
    tl.store(entry + 2, tl.where(good, tl.minimum(last_row, first_row + TILE_ROWS), 0), tile < most)
    if tl.program_id(0) == 0:
        tl.device_assert(good, "moe.grouped_mm: `bins` decreases, or passes the rows of `x`")
        tl.store(TABLE, tl.where(good, count, 0))
        tl.store(TABLE + 1, tl.where(good, tl.load(BINS + EXPERTS - 1).to(tl.int32), -1))


@triton.jit(do_not_specialize=["rows"])
def clear_spare_rows(
    TABLE: tl.tensor, OUT: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Zeros after the last group, or NaN everywhere if the groups are bad."""
    end = tl.load(TABLE + 1)
    filler = (tl.zeros((BLOCK,), tl.float32) + tl.where(end < 0, float("nan"), 0.0)).to(OUT.dtype.element_ty)
    start = tl.maximum(end, 0).to(tl.int64)
    count = (rows - start) * WIDTH
    for first in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        offset = first * tl.full((), BLOCK, tl.int64) + tl.arange(0, BLOCK)
        tl.store(OUT + start * WIDTH + offset, filler, offset < count)


@triton.jit(do_not_specialize=["rows"])
def sum_groups(
    X: tl.tensor, BINS: tl.tensor, INDICES: tl.tensor, WEIGHTS: tl.tensor, OUT: tl.tensor, rows: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, OUT0: tl.constexpr, OUT1: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of each expert's rows. With INDICES, those are its assignments' tokens, times their weights."""
    column_tiles = (WIDTH + BLOCK - 1) // BLOCK
    expert = tl.program_id(0) // column_tiles
    column = (tl.program_id(0) % column_tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    start, stop, initial = group_bounds(BINS, expert, rows)
    start, stop = own_part(start, stop)
    OUT += tl.program_id(1) * (tl.num_programs(0) // column_tiles) * WIDTH
    total = tl.zeros((BLOCK, BLOCK), tl.float32) + initial
    for first in range(start, stop, BLOCK):
        row = first + tl.arange(0, BLOCK)[:, None]
        inside, weight = row < stop, 1.0
        if INDICES is not None:
            assignment = tl.load(INDICES + row, inside, 0)
            row, weight = assignment // TOP_K, tl.load(WEIGHTS + assignment, inside, 0).to(tl.float32)
        values = tl.load(X + row.to(tl.int64) * WIDTH + column[None, :], inside & (column[None, :] < WIDTH), 0)
        total += weight * values.to(tl.float32)
    out = OUT + expert.to(tl.int64) * OUT0 + column * OUT1
    tl.store(out, tl.sum(total, 0).to(OUT.dtype.element_ty), column < WIDTH)


def most_tiles(rows: int, experts: int, tile_rows: int) -> int:
    return (rows + min(experts, rows) * (tile_rows - 1)) // tile_rows


@dataclass(frozen=True)
class Tiler:
    """Called with `bins`, it gives the tile table."""

    launch: Launch
    most: int

    def __call__(self, bins: Tensor) -> Tensor:
        table = bins.new_empty((1 + self.most, 4), dtype=torch.int32)
        self.launch(bins, table)
        return table


def plan_tiler(rows: int, experts: int, tile_rows: int, profile: Profile, *, checks: bool = False) -> Tiler:
    most, block = most_tiles(rows, experts, tile_rows), min(_EXPERTS, power_of_two(max(experts, 2)))
    constants = {"EXPERTS": experts, "TILE_ROWS": tile_rows, "TILES": _TILES, "BLOCK": block}
    grid, warps = (ceil_div(most, _TILES), 1, 1), profile.warps(_TILES * block, 16)
    options = profile.asserting if checks else {}
    return Tiler(profile.launch(cut_tiles, grid, (rows, most), constants, warps, options=options), most)


def plan_clearing(rows: int, width: int, profile: Profile) -> Launch:
    """For `launch(table, out)`."""
    grid = min(ceil_div(rows * width, _CLEARED), 4 * profile.cores), 1, 1
    constants = {"WIDTH": width, "BLOCK": _CLEARED}
    return profile.launch(clear_spare_rows, grid, (rows,), constants, profile.warps(_CLEARED, 16))


def parts_for(programs: int, rows: int, experts: int, profile: Profile) -> int:
    """Into how many parts to cut each group, where a sum over the groups has too few programs to fill the chip."""
    wanted = ceil_div(_PROGRAMS_PER_CORE * profile.cores, programs) if programs < 2 * profile.cores else 1
    return max(1, min(wanted, rows // (experts * _LEAST_PART)))


@dataclass(frozen=True)
class _InParts:
    parts: Launch
    total: Launch

    def __call__(self, *tensors: Any) -> None:
        *inputs, out = tensors
        partials = out.new_empty(self.parts.grid[1] * out.numel(), dtype=torch.float32)
        self.parts(*inputs, partials)
        self.total(partials, out)


def summed_over_parts(launch: Launch, out: TensorMeta, profile: Profile) -> Callable[..., None]:
    """`launch` writes a dense `out` for each of its parts, one after another."""
    return launch if launch.grid[1] == 1 else _InParts(launch, plan_sum(launch.grid[1], out.numel, profile))


def plan_sums(rows: int, top_k: int, out: TensorMeta, profile: Profile) -> Callable[..., None]:
    """For `step(x, bins, indices, weights, out)`, with an `out` of [experts, width]."""
    (experts, width), strides = out.shape, out.strides
    constants = {"TOP_K": top_k, "WIDTH": width, "OUT0": strides[0], "OUT1": strides[1], "BLOCK": _SUMMED}
    programs = experts * ceil_div(width, _SUMMED)
    grid = programs, parts_for(programs, rows, experts, profile), 1
    launch = profile.launch(sum_groups, grid, (rows,), constants, profile.warps(_SUMMED**2, 32))
    return summed_over_parts(launch, out, profile)
