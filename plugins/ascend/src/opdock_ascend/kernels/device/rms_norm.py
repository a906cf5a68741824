"""rms_norm and fused_add_rms_norm. A row that fits a tile is read once, and a wider one twice."""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.tiles import entry, place, read, read_run, rounded, write_run


@triton.jit
def _total(XS: tl.tensor, RESIDUAL: tl.tensor, offsets: tl.tensor, mask: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    x = read(XS, mask)
    if FUSED:
        x = rounded(x + read(RESIDUAL + offsets, mask), RESIDUAL)
    return x


@triton.jit
def _rstd(squares: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(squares / width + eps)


@entry
def norm_forward(
    X: tl.tensor, x_stride: tl.tensor, RESIDUAL: tl.tensor, residual_stride: tl.tensor, WEIGHT: tl.tensor,
    Y: tl.tensor, TOTAL: tl.tensor, RSTD: tl.tensor, rows: tl.tensor, width: tl.tensor, eps: tl.tensor,
    weighted: tl.tensor, rounds: tl.tensor, FUSED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        first, squares = item * ROWS, tl.zeros([ROWS], tl.float32)
        for later in range(BLOCK, width, BLOCK):
            row, column, mask = place(first, rows, later, width, ROWS, BLOCK)
            x = _total(X + row * x_stride + column, RESIDUAL, row * residual_stride + column, mask, FUSED)
            squares += tl.sum(x * x, 1)
        for start in range(0, width, BLOCK):
            row, column, mask = place(first, rows, start, width, ROWS, BLOCK)
            x = _total(X + row * x_stride + column, RESIDUAL, row * residual_stride + column, mask, FUSED)
            if FUSED:
                tl.store(TOTAL + row * width + column, x, mask)
            if start == 0:
                squares += tl.sum(x * x, 1)
            y = x * _rstd(squares, width, eps)[:, None]
            if rounds:
                y = rounded(y, Y)
            if weighted:
                y *= read_run(WEIGHT, start, width, BLOCK)[None, :]
            tl.store(Y + row * width + column, y, mask)
        write_run(RSTD, first, rows, _rstd(squares, width, eps), ROWS)


@entry
def norm_dots(
    GRAD: tl.tensor, grad_stride: tl.tensor, X: tl.tensor, x_stride: tl.tensor, WEIGHT: tl.tensor, RSTD: tl.tensor,
    DOTS: tl.tensor, rows: tl.tensor, width: tl.tensor, weighted: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's sum of gradient times weight times normalised x, where a row is too wide for `norm_backward`."""
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            row, column, mask = place(first, rows, start, width, ROWS, BLOCK)
            terms = read(GRAD + row * grad_stride + column, mask) * read(X + row * x_stride + column, mask)
            if weighted:
                terms *= read_run(WEIGHT, start, width, BLOCK)[None, :]
            total += terms
        write_run(DOTS, first, rows, tl.sum(total, 1) * read_run(RSTD, first, rows, ROWS), ROWS)


@entry
def norm_backward(
    GRAD: tl.tensor, grad_stride: tl.tensor, X: tl.tensor, x_stride: tl.tensor, WEIGHT: tl.tensor, RSTD: tl.tensor,
    DOTS: tl.tensor, ADDED: tl.tensor, added_stride: tl.tensor, GRAD_X: tl.tensor, PARTS: tl.tensor,
    rows: tl.tensor, width: tl.tensor, parts: tl.tensor, weighted: tl.tensor, rounds: tl.tensor, fused: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """An item is some columns of every `parts`-th tile of rows, so its share of the weight's gradient stays in UB."""
    tiles = tl.cdiv(width, BLOCK)
    for item in range(tl.program_id(0), parts * tiles, tl.num_programs(0)):
        part, start = item // tiles, item % tiles * BLOCK
        weight, share = tl.full([BLOCK], 1.0, tl.float32), tl.zeros([BLOCK], tl.float32)
        if weighted:
            weight = read_run(WEIGHT, start, width, BLOCK)
        for first in range(part * ROWS, rows, parts * ROWS):
            row, column, mask = place(first, rows, start, width, ROWS, BLOCK)
            rstd = read_run(RSTD, first, rows, ROWS)[:, None]
            grad, normed = read(GRAD + row * grad_stride + column, mask), read(X + row * x_stride + column, mask) * rstd
            if rounds:
                share += tl.sum(grad * rounded(normed, X), 0)
            else:
                share += tl.sum(grad * normed, 0)
            grad *= weight[None, :]
            dots = read_run(DOTS, first, rows, ROWS) if tiles > 1 else tl.sum(grad * normed, 1)
            grad = rstd * (grad - normed * (dots / width)[:, None])
            if fused:
                grad += read(ADDED + row * added_stride + column, mask)
            tl.store(GRAD_X + row * width + column, grad, mask)
        write_run(PARTS + tl.cast(part, tl.int64) * width, start, width, share, BLOCK)
