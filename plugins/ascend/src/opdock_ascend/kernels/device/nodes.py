"""Reduces terms at the nodes that own them, in a fixed order and with no atomics.

The sorted edges are cut into parts of about equal length, each at a node's first edge. A program gathers its part a
tile at a time, whatever the degrees are, and then reduces that tile once for each node that has edges in it.
"""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.terms import FIRST, UNMARKED, ids_at, spans, term
from opdock_ascend.kernels.device.tiles import clamped, entry, gathered_column, read_run, write_run

_NO_EDGE = tl.constexpr(2**31 - 1)


@triton.jit
def _owner(OWNERS: tl.tensor, position: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    return clamped(tl.load(OWNERS + position), nodes)


@triton.jit
def _cut(OWNERS: tl.tensor, OFFSETS: tl.tensor, position: tl.tensor, nodes: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The first edge of the node that owns `position`."""
    first = tl.load(OFFSETS + _owner(OWNERS, tl.minimum(position, count - 1), nodes))
    return tl.where(position < count, clamped(first, count), count)


@triton.jit
def _no_mark(wanted: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.zeros([BLOCK], tl.int32) + tl.where(wanted == FIRST, _NO_EDGE, 0)


@triton.jit
def _added(total: tl.tensor, excess: tl.tensor, more: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Kahan's sum, as a hub's many tiles would each add a rounding error. An infinite total has no excess."""
    corrected = more - excess
    after = total + corrected
    excess = (after - total) - corrected
    return after, tl.where(tl.abs(excess) < float("inf"), excess, 0.0)


@triton.jit
def _raised(
    best: tl.tensor, mark: tl.tensor, value: tl.tensor, mine: tl.tensor, edge: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The maximum so far, and its first edge or its number of ties. NaN wins, whatever the chip's maximum does."""
    own = tl.where(mine, value, float("-inf"))
    is_nan = own != own
    spoilt = (tl.max(tl.where(is_nan, 1.0, 0.0), 0) > 0) | (best != best)
    top = tl.maximum(best, tl.max(own, 0)) + tl.where(spoilt, float("nan"), 0.0)
    if wanted != UNMARKED:
        stays, ties = (top == best) | (best != best), mine & ((own == top[None, :]) | is_nan)
        if wanted == FIRST:
            mark = tl.where(stays, mark, _NO_EDGE)
            mark = tl.minimum(mark, tl.min(tl.where(ties, edge[:, None], _NO_EDGE), 0))
        else:
            mark = tl.where(stays, mark, 0) + tl.sum(tl.where(ties, 1, 0), 0)
    return top, mark


@entry
def at_nodes(
    A: tl.tensor, A_IDS: tl.tensor, a_mode: tl.tensor, a_rows: tl.tensor, a_stride: tl.tensor, a_head: tl.tensor,
    B: tl.tensor, B_IDS: tl.tensor, b_mode: tl.tensor, b_rows: tl.tensor, b_stride: tl.tensor, b_head: tl.tensor,
    G: tl.tensor, G_IDS: tl.tensor, g_mode: tl.tensor, g_rows: tl.tensor, g_stride: tl.tensor, g_head: tl.tensor,
    B_NARROW: tl.tensor, WINNERS: tl.tensor, EXTREMES: tl.tensor, EDGES: tl.tensor, edge_mode: tl.tensor,
    op: tl.tensor, message: tl.tensor, marks: tl.tensor, scale: tl.tensor, count: tl.tensor, columns: tl.tensor,
    OWNERS: tl.tensor, OFFSETS: tl.tensor, nodes: tl.tensor, heads: tl.tensor, span: tl.tensor,
    OUT: tl.tensor, OUT_WINNERS: tl.tensor, OUT_EXTREMES: tl.tensor, mean: tl.tensor, wanted: tl.tensor,
    EXTREME: tl.constexpr, THIRD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Only the rows of nodes with edges are written. A minimum is the maximum of terms whose `scale` is -1."""
    tiles, width = tl.cdiv(columns, BLOCK), heads * columns
    identity = tl.full([BLOCK], float("-inf") if EXTREME else 0.0, tl.float32)
    if spans(OFFSETS, nodes, count):
        for item in range(tl.program_id(0), tl.cdiv(count, span) * heads * tiles, tl.num_programs(0)):
            part, head = item // tiles // heads, item // tiles % heads
            start, begin = gathered_column(item % tiles, columns, BLOCK), part * span
            end = _cut(OWNERS, OFFSETS, begin + tl.minimum(span, count - begin), nodes, count)
            state, excess, mark = identity, identity, _no_mark(wanted, BLOCK)
            for first in range(_cut(OWNERS, OFFSETS, begin, nodes, count), end, ROWS):
                value = term(
                    A, A_IDS, a_mode, a_rows, a_stride, a_head, B, B_IDS, b_mode, b_rows, b_stride, b_head,
                    G, G_IDS, g_mode, g_rows, g_stride, g_head, B_NARROW, WINNERS, EXTREMES, EDGES, edge_mode,
                    op, message, marks, scale, count, columns, first, head, start, THIRD, ROWS, BLOCK,
                )  # fmt: skip
                stop = tl.minimum(first + ROWS, end)
                owners = read_run(OWNERS, first, count, ROWS)
                owners = tl.broadcast_to(tl.where(first + tl.arange(0, ROWS) < stop, owners, -1)[:, None], ROWS, BLOCK)
                if EXTREME:
                    edge = ids_at(EDGES, edge_mode, first, count, ROWS)
                for node in range(_owner(OWNERS, first, nodes), _owner(OWNERS, stop - 1, nodes) + 1):
                    low, high = tl.load(OFFSETS + node), tl.load(OFFSETS + (node + 1))
                    if low < high:
                        if EXTREME:
                            state, mark = _raised(state, mark, value, owners == node, edge, wanted)
                        else:
                            own = tl.sum(tl.where(owners == node, value, 0.0), 0)
                            if low < first:
                                state, excess = _added(state, excess, own)
                            else:
                                state, excess = own, identity
                        if high <= stop:
                            row = tl.cast(node, tl.int64) * width + head * columns
                            if EXTREME:
                                state *= scale
                                if wanted != UNMARKED:
                                    write_run(OUT_WINNERS + row, start, columns, mark, BLOCK)
                                    if wanted != FIRST:
                                        write_run(OUT_EXTREMES + row, start, columns, state, BLOCK)
                                mark = _no_mark(wanted, BLOCK)
                            elif mean:
                                state /= (high - low).to(tl.float32)
                            write_run(OUT + row, start, columns, state, BLOCK)
                            state = identity
    else:
        for spoilt in range(tl.program_id(0), nodes, tl.num_programs(0)):
            for column in range(0, width, BLOCK):
                nans = tl.full([BLOCK], float("nan"), tl.float32)
                write_run(OUT + tl.cast(spoilt, tl.int64) * width, column, width, nans, BLOCK)
