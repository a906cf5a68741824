"""Places tiles, and moves them between global memory and UB."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def entry(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that is launched. No size or address makes a new variant of it."""
    names = [name for name, kind in function.__annotations__.items() if kind is tl.tensor]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def place(
    row: tl.tensor, rows: tl.tensor, column: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and columns of the tile that starts at (row, column), and the rectangle of it that exists."""
    down, across = row + tl.arange(0, ROWS), column + tl.arange(0, BLOCK)
    return down.to(tl.int64)[:, None], across[None, :], (down < rows)[:, None] & (across < width)[None, :]


@triton.jit
def read(POINTERS: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(POINTERS, mask, other=0.0).to(tl.float32)


@triton.jit
def read_run(DATA: tl.tensor, first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    index = first + tl.arange(0, SIZE)
    return tl.load(DATA + index, index < count, other=0)


@triton.jit
def write_run(DATA: tl.tensor, first: tl.tensor, count: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    index = first + tl.arange(0, SIZE)
    tl.store(DATA + index, values, index < count)


@triton.jit
def rounded(values: tl.tensor, LIKE: tl.tensor) -> tl.tensor:
    return values.to(LIKE.dtype.element_ty).to(tl.float32)


@triton.jit
def clamped(ids: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(ids, 0), limit - 1)


@triton.jit
def gathered_column(tile: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Where a gather's tile starts. The last one steps back over its neighbour, so that it ends with the row."""
    return tl.maximum(tl.minimum(tile * BLOCK, width - BLOCK), 0)


@triton.jit
def own_columns(values: tl.tensor, tile: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For a sum along gathered rows: zero where an earlier tile has the column, or the row has ended."""
    across = gathered_column(tile, width, BLOCK) + tl.arange(0, BLOCK)
    return tl.where(((across >= tile * BLOCK) & (across < width))[None, :], values, 0.0)


@triton.jit
def gather(TABLE: tl.tensor, ids: tl.tensor, stride: tl.tensor, column: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """One DMA for each id. A table whose rows are narrower than BLOCK needs that much room after its end."""
    return tl.load(TABLE + ids.to(tl.int64)[:, None] * stride + (column + tl.arange(0, BLOCK))[None, :])
