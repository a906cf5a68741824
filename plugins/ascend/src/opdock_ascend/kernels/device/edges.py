"""Writes a term for each edge, in the order of the edge ids."""

import triton.language as tl

from opdock_ascend.kernels.device.terms import spans, term
from opdock_ascend.kernels.device.tiles import entry, gathered_column, own_columns, place, write_run


@entry
def at_edges(
    A: tl.tensor, A_IDS: tl.tensor, a_mode: tl.tensor, a_rows: tl.tensor, a_stride: tl.tensor, a_head: tl.tensor,
    B: tl.tensor, B_IDS: tl.tensor, b_mode: tl.tensor, b_rows: tl.tensor, b_stride: tl.tensor, b_head: tl.tensor,
    G: tl.tensor, G_IDS: tl.tensor, g_mode: tl.tensor, g_rows: tl.tensor, g_stride: tl.tensor, g_head: tl.tensor,
    B_NARROW: tl.tensor, WINNERS: tl.tensor, EXTREMES: tl.tensor, EDGES: tl.tensor, edge_mode: tl.tensor,
    op: tl.tensor, message: tl.tensor, marks: tl.tensor, scale: tl.tensor, count: tl.tensor, columns: tl.tensor,
    OFFSETS: tl.tensor, nodes: tl.tensor, OUT: tl.tensor, SUMS: tl.tensor, out_heads: tl.tensor,
    summed_heads: tl.tensor, sums_columns: tl.tensor, THIRD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is [edges, out_heads, columns]. If the columns are summed, the fp32 SUMS is [out_heads, edges] in its place.

    With `nodes` above 0, all is NaN unless OFFSETS spans the edges.
    """
    tiles = tl.cdiv(columns, BLOCK)
    summed_tiles = tl.where(sums_columns != 0, tiles, 1)
    out_tiles, initial = tiles // summed_tiles, 0.0
    if nodes > 0:
        initial = tl.where(spans(OFFSETS, nodes, count), 0.0, float("nan"))
    for item in range(tl.program_id(0), tl.cdiv(count, ROWS) * out_heads * out_tiles, tl.num_programs(0)):
        first, out_head, out_tile = (
            item // out_tiles // out_heads * ROWS,
            item // out_tiles % out_heads,
            item % out_tiles,
        )
        total = tl.zeros([ROWS, BLOCK], tl.float32) + initial
        for step in range(summed_heads * summed_tiles):
            head, tile = out_head + step // summed_tiles, out_tile + step % summed_tiles
            start = gathered_column(tile, columns, BLOCK)
            value = term(
                A, A_IDS, a_mode, a_rows, a_stride, a_head, B, B_IDS, b_mode, b_rows, b_stride, b_head,
                G, G_IDS, g_mode, g_rows, g_stride, g_head, B_NARROW, WINNERS, EXTREMES, EDGES, edge_mode,
                op, message, marks, scale, count, columns, first, head, start, THIRD, ROWS, BLOCK,
            )  # fmt: skip
            if sums_columns:
                value = own_columns(value, tile, columns, BLOCK)
            total += value
        if sums_columns:
            write_run(SUMS + out_head.to(tl.int64) * count, first, count, tl.sum(total, 1), ROWS)
        else:
            row, column, mask = place(first, count, gathered_column(out_tile, columns, BLOCK), columns, ROWS, BLOCK)
            tl.store(OUT + out_head * columns + row * (out_heads * columns) + column, total, mask)
