"""Writes a term for each edge. A tile is [ROWS, HEADS, BLOCK]: edges, heads and columns."""

import triton
import triton.language as tl

from opdock.simt.common.search import bins_before
from opdock.simt.graph.terms import OTHER, OWNER, checked_id, spans, term


@triton.jit(do_not_specialize=["count", "owners", "others", "steps"])
def each_edge(
    TABLE: tl.tensor, OFFSETS: tl.tensor, A: tl.tensor, B: tl.tensor, G: tl.tensor, MARKS: tl.tensor, OUT: tl.tensor,
    count: tl.tensor, owners: tl.tensor, others: tl.tensor, steps: tl.tensor,
    FORM: tl.constexpr, OP: tl.constexpr, A_IS: tl.constexpr, B_IS: tl.constexpr, G_IS: tl.constexpr,
    IDS: tl.constexpr, H: tl.constexpr, D: tl.constexpr, GROUPED: tl.constexpr, SUM: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """TABLE is a grouping's, or the list of edges, or None for segments. SUM is "heads", "columns" or "none"."""
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    live = position < count
    owner, other, edge, good = position, position, position, live
    if TABLE is None:
        owner = bins_before(OFFSETS + 1, 1, owners, steps, position.to(tl.int64))
        good = live & (owner < owners) & spans(OFFSETS, owners, count)
    else:
        if GROUPED:
            edge, live = checked_id(TABLE + count + count + position, live, live, count)
            good = live
        if OWNER & IDS:
            owner, good = checked_id(TABLE + position, live, good, owners)
        if OTHER & IDS:
            other, good = checked_id(TABLE + count + position, live, good, others)

    head_tiles: tl.constexpr = (H + HEADS - 1) // HEADS
    column_tiles: tl.constexpr = (D + BLOCK - 1) // BLOCK
    summed: tl.constexpr = head_tiles if SUM == "heads" else column_tiles if SUM == "columns" else 1
    heads, columns, row = tl.arange(0, HEADS)[None, :, None], tl.arange(0, BLOCK)[None, None, :], edge.to(tl.int64)
    for outer in range(head_tiles * column_tiles // summed):
        total = tl.zeros([ROWS, HEADS, BLOCK], tl.float32)
        for inner in range(summed):
            if SUM == "heads":
                head, column = inner * HEADS + heads, outer * BLOCK + columns
            elif SUM == "columns":
                head, column = outer * HEADS + heads, inner * BLOCK + columns
            else:
                head, column = outer // column_tiles * HEADS + heads, outer % column_tiles * BLOCK + columns
            value, _ = term(
                A, B, G, MARKS, owner, other, edge, position, head, column, good, FORM, OP, A_IS, B_IS, G_IS, H, D
            )
            total += tl.where((head < H) & (column < D), value, 0.0)
        if SUM == "heads":
            kept = outer * BLOCK + columns
            index, mask, result = row * D + kept, kept < D, tl.sum(total, 1, keep_dims=True)
        elif SUM == "columns":
            kept = outer * HEADS + heads
            index, mask, result = row * H + kept, kept < H, tl.sum(total, 2, keep_dims=True)
        else:
            kept, across = outer // column_tiles * HEADS + heads, outer % column_tiles * BLOCK + columns
            index, mask, result = (row * H + kept) * D + across, (kept < H) & (across < D), total
        tl.store(OUT + index, tl.where(good, result, float("nan")), live & mask)
