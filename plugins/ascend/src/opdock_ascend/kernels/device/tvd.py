"""tvd. KEPT is 1 for a row that counts, and 0 for one that does not."""

import triton.language as tl

from opdock_ascend.kernels.device.tiles import entry, place, read, read_run


@entry
def distance_forward(
    P: tl.tensor, p_stride: tl.tensor, Q: tl.tensor, q_stride: tl.tensor, KEPT: tl.tensor, OUT: tl.tensor,
    SIGNS: tl.tensor, rows: tl.tensor, width: tl.tensor, labelled: tl.tensor, each: tl.tensor, trains: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """OUT gets each element's loss, or else a row of BLOCK sums from each program."""
    tiles, total = tl.cdiv(width, BLOCK), tl.zeros([ROWS, BLOCK], tl.float32)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        first = item // tiles * ROWS
        row, column, mask = place(first, rows, item % tiles * BLOCK, width, ROWS, BLOCK)
        gap = read(P + row * p_stride + column, mask) - read(Q + row * q_stride + column, mask)
        if labelled:
            gap = tl.where(tl.broadcast_to(read_run(KEPT, first, rows, ROWS)[:, None], ROWS, BLOCK) > 0, gap, 0.0)
        if trains:
            # A cast of floats to int8 would take more UB than all the rest.
            signs = tl.where(gap < 0, tl.full([ROWS, BLOCK], -1, tl.int8), (gap > 0).to(tl.int8))
            tl.store(SIGNS + row * width + column, signs, mask)
        if each:
            tl.store(OUT + row * width + column, tl.abs(gap) * 0.5, mask)
        else:
            total += tl.abs(gap)
    if each == 0:
        tl.store(OUT + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.sum(total, 0))


@entry
def distance_backward(
    GRAD: tl.tensor, grad_stride: tl.tensor, SIGNS: tl.tensor, KEPT: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, width: tl.tensor, labelled: tl.tensor, each: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """GRAD is each element's gradient, or else one number that holds the divisor."""
    tiles = tl.cdiv(width, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        first = item // tiles * ROWS
        row, column, mask = place(first, rows, item % tiles * BLOCK, width, ROWS, BLOCK)
        grad = tl.load(SIGNS + row * width + column, mask, other=0).to(tl.float32)
        if each:
            grad *= read(GRAD + row * grad_stride + column, mask) * 0.5
        else:
            grad *= tl.load(GRAD)
        if labelled:
            grad = tl.where(tl.broadcast_to(read_run(KEPT, first, rows, ROWS)[:, None], ROWS, BLOCK) > 0, grad, 0.0)
        tl.store(OUT + row * width + column, grad, mask)
