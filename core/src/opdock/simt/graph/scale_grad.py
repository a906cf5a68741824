"""Divides each node's gradient among its messages: by its degree for a mean, or by how many tied."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.simt.common.launch import Launch, Profile
from opdock.simt.common.rows import dense_tiles, own_tile

_TILE = 2048


@triton.jit(do_not_specialize=["rows"])
def divide_rows(
    GRAD: tl.tensor, OFFSETS: tl.tensor, TIES: tl.tensor, OUT: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = own_tile(rows, WIDTH, COLUMN_TILES, ROWS, BLOCK)
    index = row * WIDTH + column
    if TIES is None:
        parts = tl.load(OFFSETS + row + 1, row < rows, other=0) - tl.load(OFFSETS + row, row < rows, other=0)
    else:
        parts = tl.load(TIES + index, mask, other=0)
    tl.store(OUT + index, tl.load(GRAD + index, mask).to(tl.float32) / tl.maximum(parts, 1).to(tl.float32), mask)


@dataclass(frozen=True)
class ScaleGrad:
    launch: Launch

    @staticmethod
    def plan(rows: int, width: int, profile: Profile) -> "ScaleGrad":
        grid, constants = dense_tiles(rows, width, _TILE)
        return ScaleGrad(profile.launch(divide_rows, grid, (rows,), constants, profile.warps(_TILE, 16)))

    def __call__(self, grad: Tensor, offsets: Tensor, ties: Tensor | None) -> Tensor:
        out = grad.new_empty(grad.shape, dtype=torch.float32)
        self.launch(grad.contiguous(), offsets.contiguous(), None if ties is None else ties.contiguous(), out)
        return out
