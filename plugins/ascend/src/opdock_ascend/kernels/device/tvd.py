"""tvd. KEPT is 1 for a row that counts, and 0 for one that does not.

An item of work is a tile of the packed signs, and the same columns of each quarter of its rows.
"""

import triton.language as tl

from opdock_ascend.kernels.device.tiles import entry, place, read, read_run


@entry
def distance_forward(
    P: tl.tensor, p_stride: tl.tensor, Q: tl.tensor, q_stride: tl.tensor, KEPT: tl.tensor, OUT: tl.tensor,
    SIGNS: tl.tensor, rows: tl.tensor, width: tl.tensor, quarter: tl.tensor,
    labelled: tl.tensor, each: tl.tensor, trains: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """OUT gets each element's loss, or else a row of BLOCK sums from each program."""
    tiles, total = tl.cdiv(quarter, BLOCK), tl.zeros([ROWS, BLOCK], tl.float32)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        first, start, signs = item // tiles * ROWS, item % tiles * BLOCK, tl.zeros([ROWS, BLOCK], tl.float32)
        count = tl.minimum(tl.cdiv(width - start, quarter), 4)  # of quarters that reach into this tile
        for step in range(count):
            base = (count - 1 - step) * quarter
            row, column, mask = place(first, rows, base + start, tl.minimum(base + quarter, width), ROWS, BLOCK)
            gap = read(P + row * p_stride + column, mask) - read(Q + row * q_stride + column, mask)
            if labelled:
                kept = tl.broadcast_to(read_run(KEPT, first, rows, ROWS)[:, None], ROWS, BLOCK)
                gap = tl.where(kept > 0, gap, 0.0)
            signs = signs * 4 + tl.where(gap > 0, 1.0, tl.where(gap < 0, -1.0, 0.0))
            if each:
                tl.store(OUT + row * width + column, tl.abs(gap) * 0.5, mask)
            else:
                total += tl.abs(gap)
        if trains:
            row, byte, mask = place(first, rows, start, quarter, ROWS, BLOCK)
            tl.store(SIGNS + row * quarter + byte, signs.to(tl.int8), mask)
    if each == 0:
        tl.store(OUT + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.sum(total, 0))


@entry
def distance_backward(
    GRAD: tl.tensor, grad_stride: tl.tensor, SIGNS: tl.tensor, KEPT: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, width: tl.tensor, quarter: tl.tensor, labelled: tl.tensor, each: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """GRAD is each element's gradient, or else one number that holds the divisor."""
    tiles = tl.cdiv(quarter, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        first, start = item // tiles * ROWS, item % tiles * BLOCK
        row, byte, inside = place(first, rows, start, quarter, ROWS, BLOCK)
        # Each digit of this in base 4 is a sign + 1.
        digits = tl.load(SIGNS + row * quarter + byte, inside, other=0).to(tl.float32) + 0b01010101
        for k in range(tl.minimum(tl.cdiv(width - start, quarter), 4)):
            base = k * quarter
            row, column, mask = place(first, rows, base + start, tl.minimum(base + quarter, width), ROWS, BLOCK)
            higher = tl.floor(digits * 0.25)
            grad, digits = digits - higher * 4 - 1, higher
            if each:
                grad *= read(GRAD + row * grad_stride + column, mask) * 0.5
            else:
                grad *= tl.load(GRAD)
            if labelled:
                kept = tl.broadcast_to(read_run(KEPT, first, rows, ROWS)[:, None], ROWS, BLOCK)
                grad = tl.where(kept > 0, grad, 0.0)
            tl.store(OUT + row * width + column, grad, mask)
