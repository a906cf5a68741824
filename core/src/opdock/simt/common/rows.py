"""Addresses strided tensors as rows and columns, so that kernels read views in place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from opdock.simt.common.launch import ceil_div, common_factor, power_of_two

Strides = tuple[int, ...]

_ROW_DIMS = 3  # enough for [batch, heads, tokens] in any order
_VECTOR = 8  # half-precision elements in a 16-byte load


@triton.jit
def addresses(
    base: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    size1: tl.tensor,
    size2: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    column_stride: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """`row` is int64. Triton folds sizes of 1 away, and the factor UNIT tells it how wide its loads may be."""
    outer = row // size2
    start = outer // size1 * stride0 + outer % size1 * stride1 + row % size2 * stride2
    return base + start * UNIT + column.to(tl.int64) * column_stride


@triton.jit
def own_tile(
    rows: tl.tensor, width: tl.tensor, column_tiles: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns, and which of those are inside."""
    program = tl.program_id(0)
    row = (program // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % column_tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row < rows) & (column < width)


def dense_tiles(rows: int, width: int, elements: int) -> tuple[tuple[int, int, int], dict[str, int]]:
    """The grid and the constants of a kernel that gives `own_tile` a fixed WIDTH and tiles of so many elements."""
    block = min(power_of_two(width), elements)
    column_tiles, height = ceil_div(width, block), elements // block
    constants = {"WIDTH": width, "COLUMN_TILES": column_tiles, "ROWS": height, "BLOCK": block}
    return (ceil_div(rows, height) * column_tiles, 1, 1), constants


@dataclass(frozen=True)
class RowLayout:
    """Tensors of one shape as `rows` x `width`."""

    rows: int
    width: int
    unit: int  # divides the width and every row stride
    scalars: tuple[int, ...]  # for `addresses`: the two sizes, then four strides for each tensor
    needs_copy: bool  # too many dimensions are out of order: pass the tensors through `packed` first


def row_layout(shape: Sequence[int], strides: Sequence[Strides | None], *, elementwise: bool = False) -> RowLayout:
    """A row is the last dimension or, if `elementwise`, as many last ones as are evenly spaced in every tensor."""
    dims = [(size, [0 if s is None else s[dim] for s in strides]) for dim, size in enumerate(shape)]
    merged = (_merge(dims) or [(1, [1] * len(strides))]) if elementwise else [*_merge(dims[:-1]), dims[-1]]
    *outer, (width, column_strides) = merged
    rows = math.prod(size for size, _ in outer)
    needs_copy = len(outer) > _ROW_DIMS
    if needs_copy:
        outer, column_strides = [(rows, [width] * len(strides))], [1] * len(strides)
    outer += [(1, [0] * len(strides))] * (_ROW_DIMS - len(outer))
    unit = common_factor(_VECTOR, width, *(stride for _, steps in outer for stride in steps))
    scalars = [outer[1][0], outer[2][0]]
    for tensor, column_stride in enumerate(column_strides):
        scalars += [*(steps[tensor] // unit for _, steps in outer), column_stride]
    return RowLayout(rows, width, unit, tuple(scalars), needs_copy)


def _merge(dims: Sequence[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    merged: list[tuple[int, list[int]]] = []
    for size, steps in dims:
        if merged and merged[-1][1] == [step * size for step in steps]:
            merged[-1] = merged[-1][0] * size, steps
        elif size != 1:
            merged.append((size, steps))
    return merged


def packed(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]  # type: ignore[misc]
