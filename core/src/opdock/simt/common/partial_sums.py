"""Adds up fp32 partial results that several programs have left."""

import triton
import triton.language as tl

from opdock.simt.common.launch import Launch, Profile, ceil_div

_TALL, _FLAT = {"ROWS": 128, "BLOCK": 32}, {"ROWS": 8, "BLOCK": 512}  # for many shares, and for few


@triton.jit(do_not_specialize=["rows"])
def sum_rows(
    PARTIALS: tl.tensor, OUT: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Adds up the programs' shares in a fixed order, which atomics would not."""
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        sums += tl.load(PARTIALS + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), other=0.0)
    tl.store(OUT + column, tl.sum(sums, 0).to(OUT.dtype.element_ty), column < WIDTH)


def plan_sum(rows: int, width: int, profile: Profile) -> Launch:
    """For `launch(partials, out)`."""
    shape = _FLAT if rows <= _FLAT["ROWS"] else _TALL
    grid, warps = (ceil_div(width, shape["BLOCK"]), 1, 1), profile.warps(shape["ROWS"] * shape["BLOCK"], 16)
    return profile.launch(sum_rows, grid, (rows,), {"WIDTH": width, **shape}, warps)
