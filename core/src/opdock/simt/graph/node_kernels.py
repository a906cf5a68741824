"""Reduces terms at each node, with no atomics and no list of work.

The sorted edges are cut at fixed places into chunks of CHUNK, and the chunks into bundles of BUNDLE. A first launch
reduces each chunk that lies within one node, and a second each such bundle. A node then takes in its whole bundles,
its other whole chunks and its other edges: fewer than 2 * CHUNK edges however many it has. The grids depend on sizes
alone, and the order of the additions on the graph alone.

A tile is [ROWS * HEADS, STEP, BLOCK]: nodes or chunks with some of their heads, STEP of their terms, and columns.
It has about one vector for each thread, and a loop loads DEPTH such tiles before it needs the first.
"""

import triton
import triton.language as tl

from opdock.simt.common.search import bins_before
from opdock.simt.graph.accumulators import collapsed, identity, merged, weighted_mean
from opdock.simt.graph.terms import EDGE, OTHER, checked_id, spans, term

BUNDLE = tl.constexpr(32)
_SIZES = ["tiles", "count", "owners", "others", "steps"]


@triton.jit
def _place(
    tiles: tl.tensor, H: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """All the rows of one block of columns come before the next block, so that the block stays in the cache."""
    lane, features = tl.arange(0, ROWS * HEADS)[:, None, None], tl.program_id(0) // tiles
    head_tiles: tl.constexpr = (H + HEADS - 1) // HEADS
    row = tl.program_id(0) % tiles * ROWS + lane // HEADS
    head = features % head_tiles * HEADS + lane % HEADS
    return row, head, features // head_tiles * BLOCK + tl.arange(0, BLOCK)[None, None, :]


@triton.jit
def _empty(
    KIND: tl.constexpr, LANES: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first, second = identity(KIND)
    return tl.broadcast_to(first, [LANES, STEP, BLOCK]), tl.broadcast_to(second, [LANES, STEP, BLOCK])


@triton.jit
def _take_terms(
    a: tl.tensor, b: tl.tensor, TABLE: tl.tensor, A: tl.tensor, B: tl.tensor, G: tl.tensor, MARKS: tl.tensor,
    owner: tl.tensor, head: tl.tensor, column: tl.tensor, start: tl.tensor, length: tl.tensor,
    count: tl.tensor, others: tl.tensor,
    KIND: tl.constexpr, NEGATED: tl.constexpr, FORM: tl.constexpr, OP: tl.constexpr, A_IS: tl.constexpr,
    B_IS: tl.constexpr, G_IS: tl.constexpr, IDS: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    STEP: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`length` terms from `start` on. IDS has a bit for each id in use, and a bad id makes the state NaN."""
    no_first, no_second = identity(KIND)
    first = start + tl.arange(0, STEP)[None, :, None]
    own = owner + tl.zeros_like(first)
    for done in range(0, tl.max(length), STEP * DEPTH):
        left = start + length - first - done
        spoilt = tl.zeros_like(left) != 0
        for depth in tl.static_range(DEPTH):
            position, live = first + done + depth * STEP, left > depth * STEP
            other, edge, good = position, position, live
            if TABLE is not None:
                ids = TABLE + (first + done) + depth * STEP
                if OTHER & IDS:
                    other, good = checked_id(ids + count, live, good, others)
                if EDGE & IDS:
                    edge, good = checked_id(ids + count + count, live, good, count)
                spoilt = spoilt | (live != good)
            c, weight = term(
                A, B, G, MARKS, own, other, edge, position, head, column, good, FORM, OP, A_IS, B_IS, G_IS, H, D
            )
            if (KIND != "sum" and KIND != "weighted") or OP == "div":  # else operands masked to 0 give 0
                c = tl.where(good, -c if NEGATED else c, no_first)
            if KIND == "first":
                d = tl.where(live, edge, no_second)
            elif KIND == "weighted":
                d = weight
            else:
                d = live.to(b.dtype)
            if depth == 0:
                e, f = c, d
            else:
                e, f = merged(e, f, c, d, KIND)
        a, b = merged(a, b, tl.where(spoilt, float("nan"), e), f, KIND)
    return a, b


@triton.jit
def _take_states(
    a: tl.tensor, b: tl.tensor, FIRSTS: tl.tensor, SECONDS: tl.tensor, head: tl.tensor, column: tl.tensor,
    start: tl.tensor, length: tl.tensor,
    KIND: tl.constexpr, H: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    no_first, no_second = identity(KIND)
    for done in range(0, tl.max(length), STEP * DEPTH):
        step = done + tl.arange(0, STEP)[None, :, None]
        index = ((start + step).to(tl.int64) * H + head) * D + column
        for depth in tl.static_range(DEPTH):
            mask, ahead = (step + depth * STEP < length) & (head < H) & (column < D), depth * STEP * H * D
            c, d = tl.load(FIRSTS + index + ahead, mask, other=no_first), no_second
            if SECONDS is not None:
                d = tl.load(SECONDS + index + ahead, mask, other=no_second)
            if depth == 0:
                e, f = c, d
            else:
                e, f = merged(e, f, c, d, KIND)
        a, b = merged(a, b, e, f, KIND)
    return a, b


@triton.jit
def _store(
    OUT: tl.tensor, value: tl.tensor, row: tl.tensor, head: tl.tensor, column: tl.tensor, live: tl.tensor,
    H: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    if OUT is not None:
        tl.store(OUT + (row.to(tl.int64) * H + head) * D + column, value, live & (head < H) & (column < D))


@triton.jit
def _sole_owner(
    TABLE: tl.tensor, OFFSETS: tl.tensor, piece: tl.tensor, count: tl.tensor, owners: tl.tensor, steps: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The owner of the first of a piece's SIZE positions, and whether it owns them all."""
    live = piece < count // SIZE
    start = tl.where(live, piece, 0) * SIZE
    if TABLE is None:
        owner = bins_before(OFFSETS + 1, 1, owners, steps, start.to(tl.int64)).to(tl.int32)
    else:
        owner = tl.load(TABLE + start, live, other=0)
    live = live & (owner >= 0) & (owner < owners)
    return owner, live & (tl.load(OFFSETS + 1 + owner, live, other=0) >= start + SIZE)


@triton.jit
def whole_pieces(start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first piece of SIZE positions that lies wholly between `start` and `end`, and how many do."""
    piece = (start + SIZE - 1) // SIZE
    return piece, tl.maximum(end // SIZE - piece, 0)


@triton.jit
def _beside(
    start: tl.tensor, end: tl.tensor, piece: tl.tensor, pieces: tl.tensor, side: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of what lies before the whole pieces (side 0) or after. Without any, all lies before."""
    low, high = tl.where(pieces > 0, piece * SIZE, end), tl.where(pieces > 0, (piece + pieces) * SIZE, end)
    return tl.where(side == 0, start, high), tl.where(side == 0, low - start, end - high)


@triton.jit(do_not_specialize=_SIZES)
def reduce_chunks(
    TABLE: tl.tensor, OFFSETS: tl.tensor, A: tl.tensor, B: tl.tensor, G: tl.tensor, MARKS: tl.tensor,
    FIRSTS: tl.tensor, SECONDS: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, owners: tl.tensor, others: tl.tensor, steps: tl.tensor,
    KIND: tl.constexpr, NEGATED: tl.constexpr, FORM: tl.constexpr, OP: tl.constexpr, A_IS: tl.constexpr,
    B_IS: tl.constexpr, G_IS: tl.constexpr, IDS: tl.constexpr, H: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    chunk, head, column = _place(tiles, H, ROWS, HEADS, BLOCK)
    owner, live = _sole_owner(TABLE, OFFSETS, chunk, count, owners, steps, CHUNK)
    start, length = tl.where(live, chunk, 0) * CHUNK, tl.where(live, CHUNK, 0)
    if tl.max(length) > 0:
        a, b = _empty(KIND, ROWS * HEADS, STEP, BLOCK)
        a, b = _take_terms(
            a, b, TABLE, A, B, G, MARKS, owner, head, column, start, length, count, others,
            KIND, NEGATED, FORM, OP, A_IS, B_IS, G_IS, IDS, H, D, STEP, DEPTH,
        )  # fmt: skip
        first, second = collapsed(a, b, KIND)
        _store(FIRSTS, first, chunk, head, column, live, H, D)
        _store(SECONDS, second, chunk, head, column, live, H, D)


@triton.jit(do_not_specialize=_SIZES)
def reduce_bundles(
    TABLE: tl.tensor, OFFSETS: tl.tensor, FIRSTS: tl.tensor, SECONDS: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, owners: tl.tensor, others: tl.tensor, steps: tl.tensor,
    KIND: tl.constexpr, H: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The bundles' states follow those of all the chunks."""
    bundle, head, column = _place(tiles, H, ROWS, HEADS, BLOCK)
    _, live = _sole_owner(TABLE, OFFSETS, bundle, count, owners, steps, CHUNK * BUNDLE)
    if tl.max(live.to(tl.int32)) > 0:
        a, b = _empty(KIND, ROWS * HEADS, STEP, BLOCK)
        a, b = _take_states(
            a, b, FIRSTS, SECONDS, head, column, bundle * BUNDLE, tl.where(live, BUNDLE, 0), KIND, H, D, STEP, DEPTH
        )
        first, second = collapsed(a, b, KIND)
        _store(FIRSTS, first, count // CHUNK + bundle, head, column, live, H, D)
        _store(SECONDS, second, count // CHUNK + bundle, head, column, live, H, D)


@triton.jit(do_not_specialize=_SIZES)
def reduce_nodes(
    TABLE: tl.tensor, OFFSETS: tl.tensor, A: tl.tensor, B: tl.tensor, G: tl.tensor, MARKS: tl.tensor,
    FIRSTS: tl.tensor, SECONDS: tl.tensor, OUT: tl.tensor, SECOND_OUT: tl.tensor, UNROUNDED: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, owners: tl.tensor, others: tl.tensor, steps: tl.tensor,
    KIND: tl.constexpr, NEGATED: tl.constexpr, FORM: tl.constexpr, OP: tl.constexpr, A_IS: tl.constexpr,
    B_IS: tl.constexpr, G_IS: tl.constexpr, IDS: tl.constexpr, H: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr,
    MEAN: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, STEP: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    owner, head, column = _place(tiles, H, ROWS, HEADS, BLOCK)
    live, is_sound = owner < owners, spans(OFFSETS, owners, count)
    start = tl.minimum(tl.maximum(tl.load(OFFSETS + owner, live, other=0), 0), count)
    end = tl.minimum(tl.maximum(tl.load(OFFSETS + 1 + owner, live, other=0), start), count)
    chunk, chunks = whole_pieces(start, end, CHUNK)
    a, b = _empty(KIND, ROWS * HEADS, STEP, BLOCK)
    has_chunks = tl.max(chunks) > 0
    for side in range(1 + has_chunks.to(tl.int32)):
        low, length = _beside(start, end, chunk, chunks, side, CHUNK)
        a, b = _take_terms(
            a, b, TABLE, A, B, G, MARKS, owner, head, column, low, length, count, others,
            KIND, NEGATED, FORM, OP, A_IS, B_IS, G_IS, IDS, H, D, STEP, DEPTH,
        )  # fmt: skip
    if has_chunks:
        bundle, bundles = whole_pieces(chunk, chunk + chunks, BUNDLE)
        for side in range(3):
            slot, slots = _beside(chunk, chunk + chunks, bundle, bundles, side, BUNDLE)
            slot, slots = tl.where(side < 2, slot, count // CHUNK + bundle), tl.where(side < 2, slots, bundles)
            a, b = _take_states(a, b, FIRSTS, SECONDS, head, column, slot, slots, KIND, H, D, STEP, DEPTH)

    first, second = collapsed(a, b, KIND)
    if MEAN:
        first = first / tl.maximum(end - start, 1).to(tl.float32)
    elif KIND == "weighted":
        first = weighted_mean(a, b, first, second)
    elif KIND == "first":
        second = tl.where(end > start, second, -1)
    first = tl.where(end > start, -first if NEGATED else first, 0.0)
    _store(UNROUNDED, first, owner, head, column, live, H, D)
    _store(OUT, tl.where(is_sound, first, float("nan")), owner, head, column, live, H, D)
    _store(SECOND_OUT, second, owner, head, column, live, H, D)
