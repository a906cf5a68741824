"""Copies rows of a table by id. An id out of range fails an assertion, or without those gives NaN."""

import triton
import triton.language as tl

from opdock.simt.common.launch import Launch, Profile
from opdock.simt.common.rows import dense_tiles, own_tile


@triton.jit(do_not_specialize=["count", "rows"])
def look_up(
    IDS: tl.tensor, WEIGHT: tl.tensor, OUT: tl.tensor, count: tl.tensor, rows: tl.tensor, w0: tl.tensor, w1: tl.tensor,
    WIDTH: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    position, column, mask = own_tile(count, WIDTH, COLUMN_TILES, ROWS, BLOCK)
    row = tl.load(IDS + position, position < count, other=0).to(tl.int64)
    good = (row >= 0) & (row < rows)
    found = tl.load(WEIGHT + row * w0 + column * w1, mask & good, other=0).to(tl.float32)
    tl.store(OUT + position * WIDTH + column, tl.where(good, found, float("nan")), mask)
    tl.device_assert(good | (position >= count), "llm.embedding: `indices` holds an id out of range")


def plan_lookup(
    count: int, rows: int, width: int, strides: tuple[int, ...], profile: Profile, *, checks: bool = False
) -> Launch:
    """It takes the ids, the table and the result."""
    elements, per_thread = (4096, 32) if width >= 16 else (1024, 8)
    grid, constants = dense_tiles(count, width, elements)
    warps, options = profile.warps(elements, per_thread), profile.asserting if checks else {}
    return profile.launch(look_up, grid, (count, rows, *strides), constants, warps, options=options)
