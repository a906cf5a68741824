"""The Triton kernels of rms_norm and fused_add_rms_norm. norm.py plans and launches them.

A tile is ROWS x BLOCK. A row that fits one tile is read once; a wider one is read twice. RESIDUAL and GRAD_TOTAL are
None for the plain norm, and a result that nobody needs is None.
"""

import triton
import triton.language as tl

from opdock.simt.rows import addresses


@triton.jit
def _load_total(x_at: tl.tensor, residual_at: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> tl.tensor:
    x = tl.load(x_at, mask, other=0.0)
    if ADD:
        x = (x.to(tl.float32) + tl.load(residual_at, mask, other=0.0).to(tl.float32)).to(x.dtype)
    return x


@triton.jit
def _load_scale(
    WEIGHT: tl.tensor, column: tl.tensor, stride: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(WEIGHT + column.to(tl.int64) * stride, column < WIDTH, other=0.0).to(tl.float32) + offset


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    X: tl.tensor, RESIDUAL: tl.tensor, WEIGHT: tl.tensor, Y: tl.tensor, TOTAL: tl.tensor, RSTD: tl.tensor,
    rows: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    r0: tl.tensor, r1: tl.tensor, r2: tl.tensor, r3: tl.tensor,
    weight_stride: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr, ROUND_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per ROWS rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first_columns = tl.arange(0, BLOCK)[None, :]
    x_at = addresses(X, row, first_columns, size1, size2, x0, x1, x2, x3, UNIT)
    residual_at = x_at
    if RESIDUAL is not None:
        residual_at = addresses(RESIDUAL, row, first_columns, size1, size2, r0, r1, r2, r3, UNIT)

    head = _load_total(x_at, residual_at, (row < rows) & (first_columns < WIDTH), RESIDUAL is not None)
    squares = head.to(tl.float32) * head.to(tl.float32)
    if WIDTH > BLOCK:
        for start in range(BLOCK, WIDTH, BLOCK):
            skip = tl.cast(start, tl.int64)
            inside = (row < rows) & (start + first_columns < WIDTH)
            part = _load_total(x_at + skip * x3, residual_at + skip * r3, inside, RESIDUAL is not None).to(tl.float32)
            squares += part * part
    rstd = tl.rsqrt(tl.sum(squares, 1)[:, None] / WIDTH + eps)
    if RSTD is not None:
        tl.store(RSTD + row, rstd, row < rows)

    for start in range(0, WIDTH, BLOCK):
        column = start + first_columns
        mask = (row < rows) & (column < WIDTH)
        total = head
        if WIDTH > BLOCK:
            skip = tl.cast(start, tl.int64)
            total = _load_total(x_at + skip * x3, residual_at + skip * r3, mask, RESIDUAL is not None)
        if RESIDUAL is not None:
            tl.store(TOTAL + row * WIDTH + column, total, mask)
        y = total.to(tl.float32) * rstd
        if WEIGHT is not None:
            if ROUND_FIRST:
                y = y.to(total.dtype).to(tl.float32)
            y *= _load_scale(WEIGHT, column, weight_stride, offset, WIDTH)
        tl.store(Y + row * WIDTH + column, y.to(total.dtype), mask)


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
        scale = _load_scale(WEIGHT, column, weight_stride, offset, WIDTH)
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
    """One program per wide row: the sum of its weighted gradient times its normalised values."""
    row = tl.program_id(0).to(tl.int64)
    rstd = tl.load(RSTD + row)
    dots = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        mask = column < WIDTH
        grad = tl.load(addresses(GRAD, row, column, size1, size2, g0, g1, g2, g3, UNIT), mask, other=0.0).to(tl.float32)
        x = tl.load(addresses(X, row, column, size1, size2, x0, x1, x2, x3, UNIT), mask, other=0.0).to(tl.float32)
        if WEIGHT is not None:
            grad *= _load_scale(WEIGHT, column, weight_stride, offset, WIDTH)
        dots += grad * (x * rstd)
    tl.store(DOTS + row, tl.sum(dots, 0))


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
