"""One pass of a stable counting sort, which serves both route and sort.

Each program takes a run of tiles. The first launch counts each program's keys. In the second, a program sums those
counts to learn where its keys go, and ranks a tile at a time by sorting `key * BLOCK + lane`, which keeps equal keys
in order. An input of one tile needs only that sort.

Keys lie in [0, limit]. `limit` itself stands for an id out of range or a lane past the end. It sorts last, and has no
bin of its own, which would double the bins whenever `limit` is a power of two.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import TensorMeta
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two

TILE = 1024
_TILE_BITS = tl.constexpr(TILE.bit_length() - 1)
_SMALL_TILE = 256  # for a decoding step
_PER_THREAD = 4
_PROGRAMS_PER_CORE = 2  # each program reads the counts of all the others, so more of them do not pay
_COUNTS_AT_ONCE = 8192
_VARYING = ["count", "tiles_each", "shift", "flip"]


@triton.jit
def count_keys(key: tl.tensor, counted: tl.tensor, BINS: tl.constexpr, WARP: tl.constexpr) -> tl.tensor:
    """A masked histogram. `tl.histogram` has no mask in Triton 3.2, and miscounts keys outside its bins."""
    if WARP <= 64:
        counts = tl.histogram(tl.where(counted, key, 0).to(tl.int32), BINS)
        counts -= tl.where(tl.arange(0, BINS) == 0, tl.sum(tl.where(counted, 0, 1)), 0)
    else:  # it also holds a warp's votes in 64 bits, so a wider warp compares its keys with 16 bins at a time
        keys = tl.where(counted, key, -1).to(tl.int32)
        groups = tl.zeros([BINS // 16, 16], tl.int32)
        for group in range((tl.max(keys) + 16) // 16):
            found = tl.sum(tl.where(keys[None, :] == 16 * group + tl.arange(0, 16)[:, None], 1, 0), 1)
            groups += tl.where(tl.arange(0, BINS // 16)[:, None] == group, found[None, :], 0)
        counts = tl.reshape(groups, [BINS])
    return counts


@triton.jit
def _exchange(x: tl.tensor, lane: tl.tensor, run: tl.tensor, BLOCK: tl.constexpr, APART: tl.constexpr) -> tl.tensor:
    """Orders each pair of lanes that are APART: upwards in the even runs, and downwards in the odd ones."""
    pairs = tl.reshape(x, (BLOCK // (2 * APART), 2, APART))
    other = tl.reshape(tl.sum(pairs, 1)[:, None, :] - pairs, (BLOCK,))
    return tl.where(((lane & APART) == 0) == ((lane & run) == 0), tl.minimum(x, other), tl.maximum(x, other))


@triton.jit
def _ascending(x: tl.tensor, lane: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A bitonic sort whose merges are a loop. `tl.sort` unrolls them, and takes seconds to compile."""
    run = 2
    while run <= BLOCK:
        for halvings in tl.static_range(1, _TILE_BITS + 1):
            if BLOCK >> halvings > 0:  # noqa: SIM102 (this test is the compiler's, and the next the device's)
                if run > BLOCK >> halvings:
                    x = _exchange(x, lane, run, BLOCK, BLOCK >> halvings)
        run *= 2
    return x


@triton.jit
def _keys(
    X: tl.tensor, index: tl.tensor, count: tl.tensor, columns: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    limit: tl.tensor, shift: tl.tensor, flip: tl.tensor, DIGIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    wanted = index < count
    x = tl.load(X + (index // columns).to(tl.int64) * x0 + (index % columns).to(tl.int64) * x1, wanted, other=0)
    if DIGIT:
        x = ((x >> shift) & (limit - 1)) ^ flip
    else:
        wanted = wanted & (x >= 0) & (x < limit)  # before an int64 is narrowed
    return tl.where(wanted, x.to(tl.int32), limit)


@triton.jit(do_not_specialize=_VARYING)
def count_by_program(
    X: tl.tensor, SCRATCH: tl.tensor,
    count: tl.tensor, tiles_each: tl.tensor, columns: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    limit: tl.tensor, shift: tl.tensor, flip: tl.tensor,
    DIGIT: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, WARP: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    counts = tl.zeros([BINS], tl.int32)
    for tile in range(program * tiles_each, tl.minimum((program + 1) * tiles_each, (count - 1) // BLOCK + 1)):
        key = _keys(X, tile * BLOCK + tl.arange(0, BLOCK), count, columns, x0, x1, limit, shift, flip, DIGIT)
        counts += count_keys(key, key < limit, BINS, WARP)
    tl.store(SCRATCH + program * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _sum_counts(SCRATCH: tl.tensor, BINS: tl.constexpr, AT_ONCE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each key's count in all programs, and in those before this one."""
    total = tl.zeros([AT_ONCE, BINS], tl.int32)
    before = tl.zeros([AT_ONCE, BINS], tl.int32)
    for first in range(0, tl.num_programs(0), AT_ONCE):
        program = first + tl.arange(0, AT_ONCE)[:, None]
        counts = tl.load(SCRATCH + program * BINS + tl.arange(0, BINS)[None, :], program < tl.num_programs(0), other=0)
        total += counts
        before += tl.where(program < tl.program_id(0), counts, 0)
    return tl.sum(total, 0), tl.sum(before, 0)


@triton.jit
def _store_totals(COUNTS: tl.tensor, ENDS: tl.tensor, total: tl.tensor, limit: tl.tensor, BINS: tl.constexpr) -> None:
    key = tl.arange(0, BINS)
    wanted = (key < limit) & (tl.program_id(0) == 0)
    if COUNTS is not None:
        tl.store(COUNTS + key, total, wanted)
    tl.store(ENDS + key, tl.cumsum(total, 0), wanted)


@triton.jit
def _store_sorted(
    X: tl.tensor, ORDER: tl.tensor, INDICES: tl.tensor, SORTED: tl.tensor, POSITIONS: tl.tensor,
    key: tl.tensor, source: tl.tensor, position: tl.tensor, count: tl.tensor, x0: tl.tensor, limit: tl.tensor,
    DIGIT: tl.constexpr,
) -> None:  # fmt: skip
    exists = source < count
    if ORDER is None:
        tl.store(INDICES + position, source, exists)
    else:
        tl.store(INDICES + position, tl.load(ORDER + source, exists), exists)
    if DIGIT:
        tl.store(SORTED + position, tl.load(X + source.to(tl.int64) * x0, exists), exists)
    elif SORTED is not None:
        tl.store(SORTED + position, key, exists)
    if POSITIONS is not None:
        tl.store(POSITIONS + source, tl.where(key < limit, position, -1), exists)


@triton.jit(do_not_specialize=_VARYING)
def place_keys(
    X: tl.tensor, SCRATCH: tl.tensor, ORDER: tl.tensor,
    INDICES: tl.tensor, SORTED: tl.tensor, COUNTS: tl.tensor, ENDS: tl.tensor, POSITIONS: tl.tensor,
    count: tl.tensor, tiles_each: tl.tensor, columns: tl.tensor, x0: tl.tensor, x1: tl.tensor,
    limit: tl.tensor, shift: tl.tensor, flip: tl.tensor,
    DIGIT: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, WARP: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    program, lane = tl.program_id(0), tl.arange(0, BLOCK)
    if SCRATCH is None:
        key = _keys(X, lane, count, columns, x0, x1, limit, shift, flip, DIGIT)
        if ENDS is not None:
            _store_totals(COUNTS, ENDS, count_keys(key, key < limit, BINS, WARP), limit, BINS)
        ranked = _ascending(key * BLOCK + lane, lane, BLOCK)
        key, source = ranked // BLOCK, ranked % BLOCK
        _store_sorted(X, ORDER, INDICES, SORTED, POSITIONS, key, source, lane, count, x0, limit, DIGIT)
    else:
        total, before = _sum_counts(SCRATCH, BINS, AT_ONCE)
        if ENDS is not None:
            _store_totals(COUNTS, ENDS, total, limit, BINS)
        free = tl.cumsum(total, 0) - total + before  # the next position of each key
        free_last = tl.sum(total - before) + program * tiles_each * BLOCK  # and that of `limit`
        MOVES = SCRATCH + (tl.num_programs(0) + program) * BINS
        for tile in range(program * tiles_each, tl.minimum((program + 1) * tiles_each, (count - 1) // BLOCK + 1)):
            key = _keys(X, tile * BLOCK + lane, count, columns, x0, x1, limit, shift, flip, DIGIT)
            counts = count_keys(key, key < limit, BINS, WARP)
            counted = tl.sum(counts)
            # How far each key's run moves from its place in the sorted tile. Lanes look it up through memory.
            tl.store(MOVES + tl.arange(0, BINS), free - (tl.cumsum(counts, 0) - counts))
            ranked = _ascending(key * BLOCK + lane, lane, BLOCK)
            key, source = ranked // BLOCK, tile * BLOCK + ranked % BLOCK
            tl.debug_barrier()
            position = lane + tl.where(key < limit, tl.load(MOVES + key, key < limit), free_last - counted)
            _store_sorted(X, ORDER, INDICES, SORTED, POSITIONS, key, source, position, count, x0, limit, DIGIT)
            tl.debug_barrier()
            free += counts
            free_last += BLOCK - counted


class Digit(NamedTuple):
    """The key is `((x >> shift) % limit) ^ flip`, rather than `x` itself."""

    shift: int
    flip: int


@dataclass(frozen=True)
class Pass:
    count: Launch | None
    place: Launch
    scratch: int

    def __call__(self, x: Tensor, order: Tensor | None, *outputs: Tensor | None) -> None:
        """`order` holds the indices from an earlier pass. `outputs` are those of `place_keys`."""
        scratch = None
        if self.count is not None:
            scratch = x.new_empty(self.scratch, dtype=torch.int32)
            self.count(x, scratch)
        self.place(x, scratch, order, *outputs)


def plan_pass(x: TensorMeta, limit: int, profile: Profile, digit: Digit | None = None) -> Pass:
    """`x` has one dimension, or two if there is no `digit`."""
    block = _SMALL_TILE if x.numel <= _SMALL_TILE else TILE
    tiles = max(1, ceil_div(x.numel, block))
    tiles_each = ceil_div(tiles, _PROGRAMS_PER_CORE * profile.cores)
    counted = 1 if digit and tiles == 1 else limit  # a lone tile of digits is never counted
    programs, bins = ceil_div(tiles, tiles_each), max(power_of_two(counted), profile.warp_size)
    grid, warps = (programs, 1, 1), profile.warps(block, _PER_THREAD)
    scalars = x.numel, tiles_each, *_walk(x), limit, *(digit or (0, 0))
    constants = {"DIGIT": digit is not None, "BINS": bins, "BLOCK": block, "WARP": profile.warp_size}
    place = profile.launch(place_keys, grid, scalars, constants | {"AT_ONCE": max(1, _COUNTS_AT_ONCE // bins)}, warps)
    if tiles == 1:
        return Pass(None, place, 0)
    return Pass(profile.launch(count_by_program, grid, scalars, constants, warps), place, 2 * programs * bins)


def _walk(x: TensorMeta) -> tuple[int, int, int]:
    """The columns and both strides. One column, wherever one stride will do, spares the kernel a division."""
    if x.ndim == 1 or x.shape[1] <= 1:
        return 1, x.strides[0], 0
    if x.shape[0] <= 1 or x.strides[0] == x.shape[1] * x.strides[1]:
        return 1, x.strides[1], 0
    return x.shape[1], x.strides[0], x.strides[1]
