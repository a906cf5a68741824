"""What one edge contributes. The two graph kernels share it.

Every operand is a dense [rows, H, D], in which H or D may be 1 to broadcast. Its constant *_IS has a bit for the
id that picks its row (OWNER, OTHER or EDGE, as in a grouping's table, or the POSITION there), and one for each of H
and D that it has.
"""

import triton
import triton.language as tl

OWNER, OTHER, EDGE, POSITION, BY_HEAD, BY_COLUMN = (tl.constexpr(1 << bit) for bit in range(6))


@triton.jit
def _read(
    DATA: tl.tensor, IS: tl.constexpr, owner: tl.tensor, other: tl.tensor, edge: tl.tensor, position: tl.tensor,
    head: tl.tensor, column: tl.tensor, live: tl.tensor, H: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if DATA is None:
        found = 0.0
    else:
        if OWNER & IS:
            index = owner.to(tl.int64)
        elif OTHER & IS:
            index = other.to(tl.int64)
        elif EDGE & IS:
            index = edge.to(tl.int64)
        else:
            index = position.to(tl.int64)
        if BY_HEAD & IS:
            index, live = index * H + head, live & (head < H)
        if BY_COLUMN & IS:
            index = index * D + column
            if D // column.shape[2] * column.shape[2] != D:
                live = live & (column < D)
        found = tl.load(DATA + index, live, other=0)
        if found.dtype.is_floating():
            found = found.to(tl.float32)
    return found


@triton.jit
def _message(a: tl.tensor, b: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "add":
        value = a + b
    elif OP == "sub":
        value = a - b
    elif OP == "mul":
        value = a * b
    elif OP == "div":
        a, b = tl.broadcast(a, b)
        value = tl.div_rn(a, b)  # correctly rounded, so that any backward finds the same ties
    elif OP == "copy_rhs":
        value = b
    else:
        value = a
    return value


@triton.jit
def term(
    A: tl.tensor, B: tl.tensor, G: tl.tensor, MARKS: tl.tensor,
    owner: tl.tensor, other: tl.tensor, edge: tl.tensor, position: tl.tensor,
    head: tl.tensor, column: tl.tensor, live: tl.tensor,
    FORM: tl.constexpr, OP: tl.constexpr, A_IS: tl.constexpr, B_IS: tl.constexpr, G_IS: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The term, and the operand A. MARKS lies like G, and holds the edge that won there or the message that did."""
    a = _read(A, A_IS, owner, other, edge, position, head, column, live, H, D)
    b = _read(B, B_IS, owner, other, edge, position, head, column, live, H, D)
    g = _read(G, G_IS, owner, other, edge, position, head, column, live, H, D)
    if FORM == "message":
        value = _message(a, b, OP)
    elif FORM == "g":
        value = g
    elif FORM == "-g":
        value = -g
    elif FORM == "g*a":
        value = g * a
    elif FORM == "g*b":
        value = g * b
    elif FORM == "g/b":
        value = g / b
    elif FORM == "-g*a/b/b":
        value = -g * (a / b / b)
    elif FORM == "exp(a-b)/g":
        value = tl.exp(a - b) / g
    else:
        tl.static_assert(FORM == "a*(g-b)")
        value = a * (g - b)
    if MARKS is not None:
        mark = _read(MARKS, G_IS, owner, other, edge, position, head, column, live, H, D)
        if mark.dtype.is_int():
            won = mark == edge
        else:
            message = _message(a, b, OP)
            won = (message == mark) | (message != message)
        value = tl.where(won, value, 0.0)
    return value, a


@triton.jit
def checked_id(IDS: tl.tensor, live: tl.tensor, good: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    found = tl.load(IDS, live, other=0)
    return found, good & (found.to(tl.uint32) < limit.to(tl.uint32))


@triton.jit
def spans(OFFSETS: tl.tensor, owners: tl.tensor, count: tl.tensor) -> tl.tensor:
    """False if an owner's id was out of range, or lengths did not add up."""
    return (tl.load(OFFSETS) == 0) & (tl.load(OFFSETS + owners) == count)
