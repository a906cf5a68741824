"""The kernels that move rows between tokens and an expert-sorted buffer.

No row has two writers, so there are no atomics. `take` walks the buffer's rows. `combine` and `dots` walk the tokens,
by a map from each assignment to its row, which `locate` builds.
"""

import triton
import triton.language as tl

from opdock.simt.common.rows import addresses

# In a map, in place of a row's number.
NONE = tl.constexpr(-1)  # it reads as zeros
BAD = tl.constexpr(-2)  # it reads as NaN
_BAD_INDICES = tl.constexpr("moe gather or scatter: `indices` is no permutation, or the bins or `bin_ids` are bad")
_CHECKED_AT_ONCE = tl.constexpr(128)
_SIZES = ["count", "size", "capacity", "tokens", "row_tiles"]  # these follow the token count


@triton.jit
def _expert_at(ENDS: tl.tensor, place: tl.tensor, EXPERTS: tl.constexpr, STEPS: tl.constexpr) -> tl.tensor:
    """How many of the end offsets are at or below `place`, by bisection."""
    found = tl.zeros(place.shape, tl.int32)
    for step in range(STEPS):  # unrolled, it trips Triton 3.6's layout pass when `x` is read across its rows
        probe = found + (1 << (STEPS - 1 - step))
        passed = (probe <= EXPERTS) & (tl.load(ENDS + (probe - 1), probe <= EXPERTS, 0) <= place)
        found = tl.where(passed, probe, found)
    return found


@triton.jit
def _bounds(ENDS: tl.tensor, expert: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(ENDS + (expert - 1), mask & (expert > 0), 0)
    return start.to(tl.int64), tl.load(ENDS + expert, mask, 0).to(tl.int64)


@triton.jit
def _faults(
    BINS: tl.tensor, PADDED_BINS: tl.tensor, count: tl.tensor, size: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """How many experts have bad offsets. One can move any row, so it spoils them all."""
    found = tl.zeros((_CHECKED_AT_ONCE,), tl.int32)
    for first in range(0, EXPERTS, _CHECKED_AT_ONCE):
        expert = first + tl.arange(0, _CHECKED_AT_ONCE)
        start, stop = _bounds(BINS, expert, expert < EXPERTS)
        bad = (stop < start) | (stop > count)
        if PADDED_BINS is not None:
            padded_start, padded_stop = _bounds(PADDED_BINS, expert, expert < EXPERTS)
            bad |= (padded_stop - padded_start < stop - start) | (padded_stop > size)
        found += bad.to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=_SIZES)
def locate(
    INDICES: tl.tensor, BIN_IDS: tl.tensor, BINS: tl.tensor, PADDED_BINS: tl.tensor, MAP: tl.tensor,
    count: tl.tensor, size: tl.tensor, capacity: tl.tensor,
    EXPERTS: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """MAP comes filled with BAD, which stays wherever `indices` is no permutation."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = position < count
    if BIN_IDS is None:
        expert = _expert_at(BINS, position, EXPERTS, STEPS)
        start, _ = _bounds(BINS, expert, expert < EXPERTS)
        kept = (expert < EXPERTS) & (position - start < capacity)
        row = expert.to(tl.int64) * capacity + position - start
    else:
        expert = tl.load(BIN_IDS + position, inside, -1)
        kept = (expert >= 0) & (expert < EXPERTS)
        row = position
        if PADDED_BINS is not None:
            start, stop = _bounds(BINS, expert, kept)
            padded_start, _ = _bounds(PADDED_BINS, expert, kept)
            row = tl.where((position >= start) & (position < stop), padded_start + position - start, BAD)
            kept |= position < tl.load(BINS + (EXPERTS - 1))  # `bins` gives it an expert, so `bin_ids` must too
    assignment = tl.load(INDICES + position, inside, -1)
    row = tl.where(kept, row, NONE).to(tl.int32)
    if BIN_IDS is None or PADDED_BINS is not None:
        row = tl.where(_faults(BINS, PADDED_BINS, count, size, EXPERTS) > 0, BAD, row)
    tl.store(MAP + assignment, row, (assignment >= 0) & (assignment < count))


@triton.jit(do_not_specialize=_SIZES)
def take(
    X: tl.tensor, INDICES: tl.tensor, BIN_IDS: tl.tensor, BINS: tl.tensor, PADDED_BINS: tl.tensor,
    WEIGHTS: tl.tensor, OUT: tl.tensor,
    count: tl.tensor, size: tl.tensor, capacity: tl.tensor, row_tiles: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    EXPERTS: tl.constexpr, STEPS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ASSERTS: tl.constexpr,
) -> None:  # fmt: skip
    """All rows of one strip of columns come before the next strip, so that a token's repeats are read from cache."""
    program = tl.program_id(0)
    row = (program % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program // row_tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if BIN_IDS is None:
        expert = row.to(tl.int32) // capacity  # a 64-bit division costs more than the copy
        start, stop = _bounds(BINS, expert, row < size)
        position = start + row - expert.to(tl.int64) * capacity
        kept = (row < size) & (position < stop)
    elif PADDED_BINS is None:
        expert = tl.load(BIN_IDS + row, row < size, -1)
        position = row
        kept = (expert >= 0) & (expert < EXPERTS)
    else:
        expert = _expert_at(PADDED_BINS, row, EXPERTS, STEPS)
        start, stop = _bounds(BINS, expert, expert < EXPERTS)
        padded_start, _ = _bounds(PADDED_BINS, expert, expert < EXPERTS)
        position = start + row - padded_start
        kept = (expert < EXPERTS) & (position < stop)
    assignment = tl.load(INDICES + position, kept & (position >= 0) & (position < count), -1)
    good = (assignment >= 0) & (assignment < count)
    tl.device_assert((kept == 0) | good, _BAD_INDICES)
    token = (assignment.to(tl.int32) // TOP_K).to(tl.int64)
    source = addresses(X, token, column, size1, size2, x0, x1, x2, x3, UNIT)
    values = tl.load(source, good & (column < WIDTH), 0, eviction_policy="evict_last").to(tl.float32)
    if WEIGHTS is not None:
        values *= tl.load(WEIGHTS + assignment, good, 0).to(tl.float32)
    reads_bins: tl.constexpr = BIN_IDS is None or PADDED_BINS is not None
    if not ASSERTS:
        spoilt = kept & ((assignment < 0) | (assignment >= count))
        if reads_bins:
            spoilt |= _faults(BINS, PADDED_BINS, count, size, EXPERTS) > 0
        values = tl.where(spoilt, float("nan"), values)
    values = values.to(OUT.dtype.element_ty)
    tl.store(OUT + row * WIDTH + column, values, (row < size) & (column < WIDTH), cache_modifier=".cs")
    if ASSERTS and reads_bins:  # noqa: SIM102 (this test is the compiler's, and the next the device's)
        if program == 0:
            tl.device_assert(_faults(BINS, PADDED_BINS, count, size, EXPERTS) == 0, _BAD_INDICES)


@triton.jit(do_not_specialize=_SIZES)
def combine(
    Y: tl.tensor, MAP: tl.tensor, WEIGHTS: tl.tensor, OUT: tl.tensor,
    tokens: tl.tensor, size1: tl.tensor, size2: tl.tensor, y0: tl.tensor, y1: tl.tensor, y2: tl.tensor, y3: tl.tensor,
    TOP_K: tl.constexpr, UNROLL: tl.constexpr, WIDTH: tl.constexpr,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, column_tiles = tl.program_id(0), (WIDTH + BLOCK - 1) // BLOCK
    token = (program // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % column_tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total, least = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, 1), tl.int32)
    for first in range(0, TOP_K, UNROLL):
        for choice in tl.static_range(UNROLL):  # it divides TOP_K, and keeps that many loads in flight
            assignment = token * TOP_K + first + choice
            row = tl.load(MAP + assignment, token < tokens, NONE)
            weight, least = tl.where(row == BAD, float("nan"), 1.0), tl.minimum(least, row)
            if WEIGHTS is not None:
                weight *= tl.load(WEIGHTS + assignment, row >= 0, 0).to(tl.float32)
            source = addresses(Y, row.to(tl.int64), column, size1, size2, y0, y1, y2, y3, UNIT)
            total += weight * tl.load(source, (row >= 0) & (column < WIDTH), 0).to(tl.float32)
    tl.store(OUT + token * WIDTH + column, total.to(OUT.dtype.element_ty), (token < tokens) & (column < WIDTH))
    tl.device_assert(least != BAD, _BAD_INDICES)


@triton.jit(do_not_specialize=_SIZES)
def dots(
    Y: tl.tensor, GRAD: tl.tensor, MAP: tl.tensor, OUT: tl.tensor,
    count: tl.tensor, size1: tl.tensor, size2: tl.tensor, y0: tl.tensor, y1: tl.tensor, y2: tl.tensor, y3: tl.tensor,
    grad_size1: tl.tensor, grad_size2: tl.tensor, g0: tl.tensor, g1: tl.tensor, g2: tl.tensor, g3: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr, GRAD_UNIT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each assignment, its row of Y times its token's row of GRAD."""
    assignment = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.load(MAP + assignment, assignment < count, NONE).to(tl.int64)
    token = assignment // TOP_K
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        mask = (row[:, None] >= 0) & (column < WIDTH)
        y = tl.load(addresses(Y, row[:, None], column, size1, size2, y0, y1, y2, y3, UNIT), mask, 0)
        source = addresses(GRAD, token[:, None], column, grad_size1, grad_size2, g0, g1, g2, g3, GRAD_UNIT)
        total += y.to(tl.float32) * tl.load(source, mask, 0).to(tl.float32)
    result = tl.where(row == BAD, float("nan"), tl.sum(total, 1))
    tl.store(OUT + assignment, result.to(OUT.dtype.element_ty), assignment < count)
    tl.device_assert(row != BAD, _BAD_INDICES)
