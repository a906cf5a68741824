"""The cross-entropy's two passes over the logits. What is only a number for each row is left to the host's ops."""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.tiles import entry, place, read, read_run, write_run

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # -inf would make NaN of a tile whose classes are all masked out


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential's form cancels, so Lambert's continued fraction serves there."""
    s = x * x
    near = x * ((s * 21 + 1260) * s + 10395) / (((s + 210) * s + 4725) * s + 10395)
    return tl.where(s < 0.5, near, 1 - 2 / (tl.exp(2 * x) + 1))


@entry
def entropy_rows(
    LOGITS: tl.tensor, stride: tl.tensor, TARGET: tl.tensor, WEIGHTS: tl.tensor,
    TOP: tl.tensor, LOG_TOTAL: tl.tensor, HARD: tl.tensor, SOFT: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, scale: tl.tensor, cap: tl.tensor, capped: tl.tensor, smooths: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """HARD gets -log p of the target, which must be a class. SOFT gets the weighted sum of -log p over all classes."""
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        below, mass = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        for start in range(0, classes, BLOCK):
            row, column, mask = place(first, rows, start, classes, ROWS, BLOCK)
            z = tl.load(LOGITS + row * stride + column, mask, other=float("-inf")).to(tl.float32) * scale
            if capped:
                z = cap * tanh(z / cap) + tl.where(start + tl.arange(0, BLOCK) < classes, 0.0, float("-inf"))[None, :]
            higher = tl.maximum(top, tl.max(z, 1))
            z -= higher[:, None]
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(z), 1)
            if smooths:
                weights = tl.broadcast_to(read_run(WEIGHTS, start, classes, BLOCK)[None, :], ROWS, BLOCK)
                below += (higher - top) * mass - tl.sum(tl.where(column < classes, z, 0.0) * weights, 1)
                mass += tl.sum(weights, 1)
            top = higher
        own = tl.minimum(first + tl.arange(0, ROWS), rows - 1)
        chosen = tl.load(LOGITS + own.to(tl.int64) * stride + read_run(TARGET, first, rows, ROWS)).to(tl.float32)
        chosen *= scale
        if capped:
            chosen = cap * tanh(chosen / cap)
        log_total = tl.log(total)
        write_run(TOP, first, rows, tl.where(total == total, top, total), ROWS)  # a maximum may pass over NaN
        write_run(LOG_TOTAL, first, rows, log_total, ROWS)
        write_run(HARD, first, rows, top - chosen + log_total, ROWS)
        write_run(SOFT, first, rows, below + mass * log_total, ROWS)


@entry
def entropy_gradient(
    LOGITS: tl.tensor, stride: tl.tensor, TARGET: tl.tensor, WEIGHTS: tl.tensor, TOP: tl.tensor, LOG_TOTAL: tl.tensor,
    MASS: tl.tensor, HARD: tl.tensor, SOFT: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, scale: tl.tensor, cap: tl.tensor, capped: tl.tensor, smooths: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`mass * p - hard * onehot - soft * weights`, and 0 where TARGET is -1. OUT may be LOGITS."""
    tiles = tl.cdiv(classes, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        first, start = item // tiles * ROWS, item % tiles * BLOCK
        row, column, mask = place(first, rows, start, classes, ROWS, BLOCK)
        z = read(LOGITS + row * stride + column, mask) * scale
        if capped:
            z = cap * tanh(z / cap)
        log_p = z - read_run(TOP, first, rows, ROWS)[:, None] - read_run(LOG_TOTAL, first, rows, ROWS)[:, None]
        grad = tl.exp(log_p) * read_run(MASS, first, rows, ROWS)[:, None]
        target = tl.broadcast_to(read_run(TARGET, first, rows, ROWS)[:, None], ROWS, BLOCK)
        grad = tl.where(column == target, grad - read_run(HARD, first, rows, ROWS)[:, None], grad)
        if smooths:
            grad -= read_run(SOFT, first, rows, ROWS)[:, None] * read_run(WEIGHTS, start, classes, BLOCK)[None, :]
        if capped:
            grad *= 1 - (z / cap) * (z / cap)
        tl.store(OUT + row * classes + column, tl.where(target == -1, 0.0, grad), mask)
