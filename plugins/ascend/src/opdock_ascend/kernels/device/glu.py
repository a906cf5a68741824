"""swiglu and geglu. Both activations are `a * sigmoid(u(a))`."""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.tiles import entry, place, read, rounded

_SCALE, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.044715)  # the first is 2 * sqrt(2 / pi)


@triton.jit
def _argument(a: tl.tensor, gelu: tl.tensor) -> tl.tensor:
    u = a
    if gelu:
        u = a * (a * a * (_SCALE * _CUBIC) + _SCALE)
    return u


@entry
def glu_forward(
    GATE: tl.tensor, gate_stride: tl.tensor, UP: tl.tensor, up_stride: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, width: tl.tensor, gelu: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(width, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        row, column, mask = place(item // tiles * ROWS, rows, item % tiles * BLOCK, width, ROWS, BLOCK)
        a = read(GATE + row * gate_stride + column, mask)
        activated = rounded(a / (1 + tl.exp(-_argument(a, gelu))), OUT)
        tl.store(OUT + row * width + column, activated * read(UP + row * up_stride + column, mask), mask)


@entry
def glu_backward(
    GRAD: tl.tensor, grad_stride: tl.tensor, GATE: tl.tensor, gate_stride: tl.tensor, UP: tl.tensor,
    up_stride: tl.tensor, GRAD_GATE: tl.tensor, GRAD_UP: tl.tensor,
    rows: tl.tensor, width: tl.tensor, gelu: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(width, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        row, column, mask = place(item // tiles * ROWS, rows, item % tiles * BLOCK, width, ROWS, BLOCK)
        a, grad = read(GATE + row * gate_stride + column, mask), read(GRAD + row * grad_stride + column, mask)
        u = _argument(a, gelu)
        scaled = grad / (1 + tl.exp(-u))
        tl.store(GRAD_UP + row * width + column, scaled * a, mask)
        bend = a / (1 + tl.exp(u))  # 1 - sigmoid would cancel
        if gelu:
            bend *= a * a * (3 * _SCALE * _CUBIC) + _SCALE
        up = read(UP + row * up_stride + column, mask)
        tl.store(GRAD_GATE + row * width + column, scaled * up * (1 + bend), mask)
