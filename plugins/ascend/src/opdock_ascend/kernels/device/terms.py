"""What a tile of consecutive edges contributes. Both graph kernels share it.

A term is `a op b`. With THIRD, which is for fp32, it is that times `g`, and only where the edge won a maximum. Each
operand is [rows, heads, columns], and comes as its data, its ids, its mode, its rows and two strides.
"""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.tiles import clamped, gather, place, read, read_run

# An operand's mode. Without BY_ID its row is the position. NARROW, for `b`, is one fp32 number for all columns.
PRESENT, BY_ID, NARROW = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
LEFT, MUL, ADD, SUB, DIV, EXP = (tl.constexpr(code) for code in range(6))
RIGHT, ONE, INVERSE, SLOPE = (tl.constexpr(code) for code in range(6, 10))  # only with THIRD
UNMARKED, FIRST, SPLIT = (tl.constexpr(code) for code in range(3))


@triton.jit
def ids_at(IDS: tl.tensor, mode: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    ids = tl.minimum(first + tl.arange(0, ROWS), count - 1)
    if mode & BY_ID:
        ids = read_run(IDS, first, count, ROWS)
    return ids


@triton.jit
def _checked(
    IDS: tl.tensor, mode: tl.tensor, rows: tl.tensor, first: tl.tensor, count: tl.tensor, factor: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Ids that are safe to read, and `factor` with NaN for those that were not."""
    ids = ids_at(IDS, mode, first, count, ROWS)
    safe = clamped(ids, rows)
    return safe, tl.where(safe == ids, factor, float("nan"))


@triton.jit
def _rows(
    DATA: tl.tensor, ids: tl.tensor, mode: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor,
    start: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if mode & BY_ID:
        found = gather(DATA, ids, stride, start, BLOCK).to(tl.float32)
    else:
        row, column, mask = place(first, count, start, columns, ROWS, BLOCK)
        found = read(DATA + row * stride + column, mask)
    return found


@triton.jit
def _applied(op: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    value = a
    if op == MUL:
        value = a * b
    elif op == ADD:
        value = a + b
    elif op == DIV:
        value = a / b
    elif op != LEFT:
        value = a - b
        if op == EXP:
            value = tl.exp(value)
    return value


@triton.jit
def term(
    A: tl.tensor, A_IDS: tl.tensor, a_mode: tl.tensor, a_rows: tl.tensor, a_stride: tl.tensor, a_head: tl.tensor,
    B: tl.tensor, B_IDS: tl.tensor, b_mode: tl.tensor, b_rows: tl.tensor, b_stride: tl.tensor, b_head: tl.tensor,
    G: tl.tensor, G_IDS: tl.tensor, g_mode: tl.tensor, g_rows: tl.tensor, g_stride: tl.tensor, g_head: tl.tensor,
    B_NARROW: tl.tensor, WINNERS: tl.tensor, EXTREMES: tl.tensor, EDGES: tl.tensor, edge_mode: tl.tensor,
    op: tl.tensor, message: tl.tensor, marks: tl.tensor, scale: tl.tensor, count: tl.tensor, columns: tl.tensor,
    first: tl.tensor, head: tl.tensor, start: tl.tensor, THIRD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """WINNERS and EXTREMES lie like G. `message` is the op whose result EXTREMES holds."""
    factor = tl.full([ROWS], 1.0, tl.float32) * scale
    a, b = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    if a_mode:
        ids, factor = _checked(A_IDS, a_mode, a_rows, first, count, factor, ROWS)
        a = _rows(A + head * a_head, ids, a_mode, a_stride, first, count, start, columns, ROWS, BLOCK)
    if b_mode:
        ids, factor = _checked(B_IDS, b_mode, b_rows, first, count, factor, ROWS)
        if b_mode & NARROW:
            b = tl.broadcast_to(tl.load(B_NARROW + head * b_head + ids.to(tl.int64) * b_stride)[:, None], ROWS, BLOCK)
        else:
            b = _rows(B + head * b_head, ids, b_mode, b_stride, first, count, start, columns, ROWS, BLOCK)
    if THIRD:
        ids, factor = _checked(G_IDS, g_mode, g_rows, first, count, factor, ROWS)
        value = _rows(G + head * g_head, ids, g_mode, g_stride, first, count, start, columns, ROWS, BLOCK)
        if op == RIGHT:
            value *= b
        elif op == INVERSE:
            value /= b
        elif op == SLOPE:
            value *= a / b / b
        elif op != ONE:
            value *= _applied(op, a, b)
        if marks == FIRST:
            edge = ids_at(EDGES, edge_mode, first, count, ROWS)[:, None]
            value = tl.where(gather(WINNERS + head * g_head, ids, g_stride, start, BLOCK) == edge, value, 0.0)
        elif marks == SPLIT:
            sent, best = _applied(message, a, b), gather(EXTREMES + head * g_head, ids, g_stride, start, BLOCK)
            value = tl.where((sent == best) | (sent != sent), value, 0.0)
    else:
        value = _applied(op, a, b)
    return value * factor[:, None]


@triton.jit
def spans(OFFSETS: tl.tensor, nodes: tl.tensor, count: tl.tensor) -> tl.tensor:
    """False if an owner's id was out of range, or lengths did not add up."""
    return (tl.load(OFFSETS) == 0) & (tl.load(OFFSETS + nodes) == count)
