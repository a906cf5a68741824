"""Moves rows by a map: the embedding, and the gathers and scatters of a mixture of experts.

A map's entry is a row's number, NONE, which reads as zeros, or anything else, which reads as NaN.
"""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.tiles import (
    clamped,
    entry,
    gather,
    gathered_column,
    own_columns,
    place,
    read_run,
    write_run,
)

NONE, BAD = tl.constexpr(-1), tl.constexpr(-2)
PLAIN, PADDED, BINNED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _are_sound(
    STARTS: tl.tensor, ROOMS: tl.tensor, experts: tl.tensor, padded: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Whether no expert has a negative count, nor more rows than its padded bin."""
    least = tl.zeros([BLOCK], tl.int32)
    for first in range(0, experts, BLOCK):
        counts = read_run(STARTS + 1, first, experts, BLOCK) - read_run(STARTS, first, experts, BLOCK)
        least = tl.minimum(least, counts)
        if padded:
            room = read_run(ROOMS + 1, first, experts, BLOCK) - read_run(ROOMS, first, experts, BLOCK)
            least = tl.minimum(least, tl.minimum(room, room - counts))
    return tl.min(least, 0) == 0


@entry
def map_positions(
    INDICES: tl.tensor, EXPERTS: tl.tensor, STARTS: tl.tensor, ROOMS: tl.tensor, MAP: tl.tensor,
    count: tl.tensor, experts: tl.tensor, size: tl.tensor, capacity: tl.tensor, kind: tl.tensor, inverse: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The assignment in each of the buffer's `size` rows or, if `inverse`, the row of each of `count` assignments.

    STARTS and ROOMS are the bins and the padded bins after a leading 0. MAP comes filled with NONE, or BAD if
    `inverse`, and has a spare entry at its end for each program.
    """
    length, sound = tl.where(inverse != 0, count, size), count > 0
    if kind != PLAIN:
        sound = _are_sound(STARTS, ROOMS, experts, kind == PADDED, BLOCK) & (tl.load(STARTS + experts) <= count)
        if kind == PADDED:
            sound &= tl.load(ROOMS + experts) <= size
    if sound:
        for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
            position = first + tl.arange(0, BLOCK)
            assignment, expert = read_run(INDICES, first, count, BLOCK), read_run(EXPERTS, first, count, BLOCK)
            own, row = clamped(expert, experts), position
            if kind != PLAIN:
                start = tl.load(STARTS + own)
                rank = position - start
                if kind == PADDED:
                    fits = (rank >= 0) & (position < tl.load(STARTS + 1 + own))
                    row = tl.where(fits, tl.load(ROOMS + own) + rank, BAD)
                else:
                    row = tl.where(rank < capacity, own * capacity + rank, NONE)
            row = tl.where(own == expert, row, NONE)
            assignment = tl.where(clamped(assignment, count) == assignment, assignment, BAD)
            if inverse:
                slot, value = assignment, row
            else:
                slot, value = row, assignment
            tl.store(MAP + tl.where((slot >= 0) & (position < count), slot, length + tl.program_id(0)), value)
    else:
        for first in range(tl.program_id(0) * BLOCK, length, tl.num_programs(0) * BLOCK):
            write_run(MAP, first, length, tl.full([BLOCK], BAD, tl.int32), BLOCK)


@triton.jit
def _factors(ids: tl.tensor, safe: tl.tensor, WEIGHTS: tl.tensor, which: tl.tensor, weighted: tl.tensor) -> tl.tensor:
    factor = tl.where(ids == safe, 1.0, float("nan"))
    if weighted:
        factor *= tl.load(WEIGHTS + which)
    return factor[:, None]


@triton.jit
def _unless_none(ids: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(tl.broadcast_to(ids[:, None], values.shape) == NONE, 0.0, values)


@entry
def take_rows(
    TABLE: tl.tensor, stride: tl.tensor, MAP: tl.tensor, WEIGHTS: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, width: tl.tensor, limit: tl.tensor, top_k: tl.tensor, weighted: tl.tensor, sparse: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`table[map // top_k] * weights[map]` for entries below `limit`. Unless the map is `sparse`, NONE is bad too."""
    tiles = tl.cdiv(width, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        first, start = item // tiles * ROWS, gathered_column(item % tiles, width, BLOCK)
        ids = read_run(MAP, first, rows, ROWS)
        safe = clamped(ids, limit)
        found = gather(TABLE, safe // top_k, stride, start, BLOCK).to(tl.float32)
        found *= _factors(ids, safe, WEIGHTS, safe, weighted)
        if sparse:
            found = _unless_none(ids, found)
        row, column, mask = place(first, rows, start, width, ROWS, BLOCK)
        tl.store(OUT + row * width + column, found, mask)


@entry
def combine_rows(
    BUFFER: tl.tensor, stride: tl.tensor, MAP: tl.tensor, WEIGHTS: tl.tensor, OUT: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, size: tl.tensor, top_k: tl.tensor, weighted: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's weighted sum of its rows, in the order of its choices."""
    tiles = tl.cdiv(width, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(tokens, ROWS) * tiles, tl.num_programs(0)):
        first, start = item // tiles * ROWS, gathered_column(item % tiles, width, BLOCK)
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for choice in range(top_k):
            assignment = tl.minimum(first + tl.arange(0, ROWS), tokens - 1) * top_k + choice
            ids = tl.load(MAP + assignment)
            safe = clamped(ids, size)
            found = gather(BUFFER, safe, stride, start, BLOCK).to(tl.float32)
            total += _unless_none(ids, found * _factors(ids, safe, WEIGHTS, assignment, weighted))
        row, column, mask = place(first, tokens, start, width, ROWS, BLOCK)
        tl.store(OUT + row * width + column, total, mask)


@entry
def dot_rows(
    BUFFER: tl.tensor, stride: tl.tensor, MAP: tl.tensor, GRAD: tl.tensor, grad_stride: tl.tensor, OUT: tl.tensor,
    count: tl.tensor, width: tl.tensor, size: tl.tensor, top_k: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each assignment's row times its token's gradient."""
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        ids, token = read_run(MAP, first, count, ROWS), tl.minimum(first + tl.arange(0, ROWS), count - 1) // top_k
        safe, total = clamped(ids, size), tl.zeros([ROWS, BLOCK], tl.float32)
        for tile in range(tl.cdiv(width, BLOCK)):
            start = gathered_column(tile, width, BLOCK)
            found = gather(BUFFER, safe, stride, start, BLOCK).to(tl.float32)
            total += own_columns(
                found * gather(GRAD, token, grad_stride, start, BLOCK).to(tl.float32), tile, width, BLOCK
            )
        dots = tl.where(ids == safe, tl.sum(total, 1), tl.where(ids == NONE, 0.0, float("nan")))
        write_run(OUT, first, count, dots, ROWS)
