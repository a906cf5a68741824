"""gated_rms_norm, for rows that fit a tile."""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.tiles import entry, place, read, read_run, rounded, write_run


@triton.jit
def _rounded_if(condition: tl.tensor, values: tl.tensor, LIKE: tl.tensor) -> tl.tensor:
    if condition:
        values = rounded(values, LIKE)
    return values


@entry
def gated_norm_forward(
    X: tl.tensor, x_stride: tl.tensor, GATE: tl.tensor, gate_stride: tl.tensor, WEIGHT: tl.tensor, RSTD: tl.tensor,
    Y: tl.tensor, eps: tl.tensor, rows: tl.tensor, width: tl.tensor, silu: tl.tensor, rounds_normed: tl.tensor,
    rounds_weighted: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    weight = read_run(WEIGHT, 0, width, BLOCK)[None, :]
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row, column, mask = place(first, rows, 0, width, ROWS, BLOCK)
        x, gate = read(X + row * x_stride + column, mask), read(GATE + row * gate_stride + column, mask)
        rstd = 1 / tl.sqrt(tl.sum(x * x, 1) / width + eps)
        y = _rounded_if(rounds_weighted, _rounded_if(rounds_normed, x * rstd[:, None], X) * weight, X)
        activated = 1 / (1 + tl.exp(-gate))
        if silu:
            activated *= gate
        tl.store(Y + row * width + column, y * activated, mask)
        write_run(RSTD, first, rows, rstd, ROWS)


@entry
def gated_norm_backward(
    X: tl.tensor, x_stride: tl.tensor, GATE: tl.tensor, gate_stride: tl.tensor, WEIGHT: tl.tensor, RSTD: tl.tensor,
    GRAD: tl.tensor, grad_stride: tl.tensor, GRAD_X: tl.tensor, GRAD_GATE: tl.tensor, PARTS: tl.tensor,
    parts: tl.tensor, rows: tl.tensor, width: tl.tensor, silu: tl.tensor, rounds_normed: tl.tensor,
    rounds_weighted: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A part is every `parts`-th tile of rows, so its share of the weight's gradient stays in UB."""
    weight = read_run(WEIGHT, 0, width, BLOCK)[None, :]
    for part in range(tl.program_id(0), parts, tl.num_programs(0)):
        share = tl.zeros([BLOCK], tl.float32)
        for first in range(part * ROWS, rows, parts * ROWS):
            row, column, mask = place(first, rows, 0, width, ROWS, BLOCK)
            rstd, gate = read_run(RSTD, first, rows, ROWS)[:, None], read(GATE + row * gate_stride + column, mask)
            grad, normed = read(GRAD + row * grad_stride + column, mask), read(X + row * x_stride + column, mask) * rstd
            activated = 1 / (1 + tl.exp(-gate))
            slope = activated / (1 + tl.exp(gate))  # 1 - sigmoid would cancel
            if silu:
                activated, slope = activated * gate, activated + gate * slope
            seen = _rounded_if(rounds_normed, normed, X)
            weighted = _rounded_if(rounds_weighted, seen * weight, X)
            tl.store(GRAD_GATE + row * width + column, grad * weighted * slope, mask)
            grad *= activated
            share += tl.sum(grad * seen, 0)
            grad *= weight
            grad = rstd * (grad - normed * (tl.sum(grad * normed, 1) / width)[:, None])
            tl.store(GRAD_X + row * width + column, grad, mask)
        write_run(PARTS + tl.cast(part, tl.int64) * width, 0, width, share, BLOCK)
