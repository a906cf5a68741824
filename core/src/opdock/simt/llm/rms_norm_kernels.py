"""The Triton kernels of rms_norm and fused_add_rms_norm. rms_norm.py plans and launches them.

A tile is ROWS x BLOCK. A row that fits one tile is read once; a wider one is read twice. RESIDUAL and GRAD_TOTAL are
None for the plain norm, and a result that nobody needs is None.
"""

import triton
import triton.language as tl

from opdock.simt.common.rows import addresses


@triton.jit
def _load_total(x_at: tl.tensor, residual_at: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> tl.tensor:
    x = tl.load(x_at, mask, other=0.0)
    if ADD:
        x = (x.to(tl.float32) + tl.load(residual_at, mask, other=0.0).to(tl.float32)).to(x.dtype)
    return x


@triton.jit
def load_scale(
    WEIGHT: tl.tensor, column: tl.tensor, stride: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(WEIGHT + column.to(tl.int64) * stride, column < WIDTH, other=0.0).to(tl.float32) + offset


@triton.jit
def _store_normed(
    total: tl.tensor, rstd: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor,
    WEIGHT: tl.tensor, Y: tl.tensor, TOTAL: tl.tensor, weight_stride: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, ROUND_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    if TOTAL is not None:
        tl.store(TOTAL + row * WIDTH + column, total, mask)
    y = total.to(tl.float32) * rstd
    if WEIGHT is not None:
        if ROUND_FIRST:
            y = y.to(total.dtype).to(tl.float32)
        y *= load_scale(WEIGHT, column, weight_stride, offset, WIDTH)
    tl.store(Y + row * WIDTH + column, y.to(total.dtype), mask)


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    X: tl.tensor, RESIDUAL: tl.tensor, WEIGHT: tl.tensor, Y: tl.tensor, TOTAL: tl.tensor, RSTD: tl.tensor,
    rows: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    r0: tl.tensor, r1: tl.tensor, r2: tl.tensor, r3: tl.tensor,
    weight_stride: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr, ROUND_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per ROWS rows, each of which fits BLOCK."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x_at = addresses(X, row, column, size1, size2, x0, x1, x2, x3, UNIT)
    residual_at = x_at
    if RESIDUAL is not None:
        residual_at = addresses(RESIDUAL, row, column, size1, size2, r0, r1, r2, r3, UNIT)
    total = _load_total(x_at, residual_at, mask, RESIDUAL is not None)
    rstd = tl.rsqrt(tl.sum(total.to(tl.float32) * total.to(tl.float32), 1)[:, None] / WIDTH + eps)
    if RSTD is not None:
        tl.store(RSTD + row, rstd, row < rows)
    _store_normed(total, rstd, row, column, mask, WEIGHT, Y, TOTAL, weight_stride, offset, WIDTH, ROUND_FIRST)


@triton.jit
def norm_wide(
    X: tl.tensor, RESIDUAL: tl.tensor, WEIGHT: tl.tensor, Y: tl.tensor, TOTAL: tl.tensor, RSTD: tl.tensor,
    SQUARES: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    r0: tl.tensor, r1: tl.tensor, r2: tl.tensor, r3: tl.tensor,
    weight_stride: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr, ROUND_FIRST: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """PARTS programs per row. If that is more than one, a first launch without Y leaves their sums in SQUARES."""
    row, part, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    x_at = addresses(X, row, lane, size1, size2, x0, x1, x2, x3, UNIT)
    residual_at = x_at
    if RESIDUAL is not None:
        residual_at = addresses(RESIDUAL, row, lane, size1, size2, r0, r1, r2, r3, UNIT)
    if PARTS == 1 or Y is None:
        squares = tl.zeros((BLOCK,), tl.float32)
        for block in range(part, (WIDTH + BLOCK - 1) // BLOCK, PARTS):
            skip, mask = tl.cast(block, tl.int64) * BLOCK, block * BLOCK + lane < WIDTH
            wide = _load_total(x_at + skip * x3, residual_at + skip * r3, mask, RESIDUAL is not None).to(tl.float32)
            squares += wide * wide
    else:
        squares = tl.load(SQUARES + row * PARTS + tl.arange(0, PARTS))
    if Y is None:
        tl.store(SQUARES + row * PARTS + part, tl.sum(squares, 0))
    else:
        rstd = tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps)
        if RSTD is not None:
            tl.store(RSTD + row, rstd, part == 0)
        for block in range(part, (WIDTH + BLOCK - 1) // BLOCK, PARTS):
            skip, column = tl.cast(block, tl.int64) * BLOCK, block * BLOCK + lane
            mask = column < WIDTH
            total = _load_total(x_at + skip * x3, residual_at + skip * r3, mask, RESIDUAL is not None)
            _store_normed(total, rstd, row, column, mask, WEIGHT, Y, TOTAL, weight_stride, offset, WIDTH, ROUND_FIRST)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    GRAD: tl.tensor, X: tl.tensor, GRAD_TOTAL: tl.tensor, WEIGHT: tl.tensor, RSTD: tl.tensor, DOTS: tl.tensor,
    GRAD_X: tl.tensor, PARTIALS: tl.tensor,
    rows: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    g0: tl.tensor, g1: tl.tensor, g2: tl.tensor, g3: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    t0: tl.tensor, t1: tl.tensor, t2: tl.tensor, t3: tl.tensor,
    weight_stride: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr, ROUND_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program strides over row tiles, keeping its share of the weight's gradient in registers.

    A row wider than BLOCK is split over the grid's second axis, and gets its dot product from `norm_dots`.
    """
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if WEIGHT is not None:
        scale = load_scale(WEIGHT, column, weight_stride, offset, WIDTH)
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < WIDTH)
        grad = tl.load(addresses(GRAD, row, column, size1, size2, g0, g1, g2, g3, UNIT), mask, other=0.0).to(tl.float32)
        x = tl.load(addresses(X, row, column, size1, size2, x0, x1, x2, x3, UNIT), mask, other=0.0)
        if GRAD_TOTAL is not None:
            grad_total = tl.load(addresses(GRAD_TOTAL, row, column, size1, size2, t0, t1, t2, t3, UNIT), mask)
        rstd = tl.load(RSTD + row, row < rows, other=0.0)
        normed = x.to(tl.float32) * rstd
        if PARTIALS is not None:
            if ROUND_FIRST:
                grad_weight += grad * normed.to(x.dtype).to(tl.float32)
            else:
                grad_weight += grad * normed
        if GRAD_X is not None:
            if WEIGHT is not None:
                grad *= scale
            dot = tl.sum(grad * normed, 1)[:, None] if DOTS is None else tl.load(DOTS + row, row < rows, other=0.0)
            grad_x = rstd * (grad - normed * (dot / WIDTH))
            if GRAD_TOTAL is not None:
                grad_x += grad_total.to(tl.float32)
            tl.store(GRAD_X + row * WIDTH + column, grad_x.to(x.dtype), mask)
    if PARTIALS is not None:
        tl.store(
            PARTIALS + tl.program_id(0).to(tl.int64) * WIDTH + column, tl.sum(grad_weight, 0)[None, :], column < WIDTH
        )


@triton.jit
def norm_dots(
    GRAD: tl.tensor, X: tl.tensor, WEIGHT: tl.tensor, RSTD: tl.tensor, DOTS: tl.tensor,
    size1: tl.tensor, size2: tl.tensor,
    g0: tl.tensor, g1: tl.tensor, g2: tl.tensor, g3: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    weight_stride: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For a part of a wide row, the sum of its weighted gradient times its normalised values."""
    row = tl.program_id(0).to(tl.int64)
    rstd = tl.load(RSTD + row)
    dots = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(1), (WIDTH + BLOCK - 1) // BLOCK, tl.num_programs(1)):
        column = block * BLOCK + tl.arange(0, BLOCK)
        mask = column < WIDTH
        grad = tl.load(addresses(GRAD, row, column, size1, size2, g0, g1, g2, g3, UNIT), mask, other=0.0).to(tl.float32)
        x = tl.load(addresses(X, row, column, size1, size2, x0, x1, x2, x3, UNIT), mask, other=0.0).to(tl.float32)
        if WEIGHT is not None:
            grad *= load_scale(WEIGHT, column, weight_stride, offset, WIDTH)
        dots += grad * (x * rstd)
    tl.store(DOTS + row * tl.num_programs(1) + tl.program_id(1), tl.sum(dots, 0))
