"""The three walks over the edges that make up graph attention. `attention_states` says how the work is split.

`attend` goes by destination with an online softmax. In backward, `at_destinations` finds each node's mean pull, which
the softmax's gradient subtracts, and `at_sources` then has all that each edge needs. Both compute the scores again.

The ops differ in their score of SRC, DST and EDGE, which are [rows, H, D]. With DOT it is a scaled dot product.
Otherwise it is a leaky ReLU of their sum: times ATT for GATv2, and for GAT with a D of 1. `option` is the scale or the
slope. VALUE and EDGE_VALUE are [rows, H, DV], and without VALUE the value is SRC.
"""

import triton
import triton.language as tl

from opdock.simt.common.exponential import exp
from opdock.simt.graph.attention_states import (
    SIZES,
    columns,
    empty_state,
    over_steps,
    own_edges,
    own_lanes,
    rescaling,
    skipping,
    steps,
    store_state,
    with_states,
    zero_rows,
)
from opdock.simt.graph.terms import checked_id, spans

SUMMARY = tl.constexpr(4)  # for each destination and head: its top score, 1 / its sum, and its mean pull, in one sector


@triton.jit
def _at(
    DATA: tl.tensor, row: tl.tensor, head: tl.tensor, live: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    address = DATA + head * WIDTH
    if WIDTH > 1:
        address = address + columns(PARTS, BLOCK)
        if WIDTH < PARTS * BLOCK:
            live = live & (columns(PARTS, BLOCK) < WIDTH)
    return address + row.to(tl.int64) * (H * WIDTH), live


@triton.jit
def _load(
    DATA: tl.tensor, row: tl.tensor, head: tl.tensor, live: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr = 1,
    PARTS: tl.constexpr = 1, BLOCK: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    if DATA is None:
        found = 0.0
    else:
        address, mask = _at(DATA, row, head, live, H, WIDTH, PARTS, BLOCK)
        found = tl.load(address, mask, other=0).to(tl.float32)
    return found


@triton.jit
def _store(
    DATA: tl.tensor, value: tl.tensor, row: tl.tensor, head: tl.tensor, live: tl.tensor, H: tl.constexpr,
    WIDTH: tl.constexpr = 1,
) -> None:  # fmt: skip
    if DATA is not None:
        address, mask = _at(DATA, row, head, live, H, WIDTH, value.shape[1], value.shape[3])
        tl.store(address, value, mask)


@triton.jit
def _ids(
    TABLE: tl.tensor, position: tl.tensor, live: tl.tensor, count: tl.tensor, others: tl.tensor, BY_EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The other end and the edge's id, whether that id is good, and whether both are."""
    edge, is_edge = position, live
    if BY_EDGE:
        edge, is_edge = checked_id(TABLE + count + count + position, live, live, count)
    other, good = checked_id(TABLE + count + position, live, is_edge, others)
    return other, edge, is_edge, good


@triton.jit
def _dot(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    products = x * y
    if WIDTH > 1:
        if WIDTH % 2 == 1 and products.shape[1] == 1:
            # A thread may hold one product. Fused into the sum, it would be rounded differently in each thread.
            products = tl.where(columns(1, products.shape[3]) < WIDTH, products, 0.0)
        products = tl.sum(tl.sum(products, 1, keep_dims=True), 3, keep_dims=True)
    return products


@triton.jit
def _score(
    src: tl.tensor, dst: tl.tensor, edge: tl.tensor, att: tl.tensor, option: tl.tensor, live: tl.tensor,
    good: tl.tensor, EDGE: tl.tensor, ATT: tl.tensor, DOT: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The score; its derivative in `dst`, but for the scale or `att`; and the sum that the leaky ReLU takes.

    A lane without an edge gets -inf, and one with a bad id NaN. That choice also keeps the last product from fusing
    into what follows, so that every walk finds the same bits.
    """
    total = src if DOT else src + dst
    if EDGE is not None:
        total += edge
    if DOT:
        score, slope = _dot(dst, total, D) * option, total
    else:
        slope = tl.where(total > 0, 1.0, option)
        score = total * slope
        if ATT is not None:
            score = _dot(score, att, D)
    return tl.where(good, score, tl.where(live, float("nan"), float("-inf"))), slope, total


@triton.jit
def _pull(
    grad: tl.tensor, value: tl.tensor, KEEP: tl.tensor, EDGE_VALUE: tl.tensor, GRAD_WEIGHTS: tl.tensor,
    edge: tl.tensor, head: tl.tensor, good: tl.tensor, boost: tl.tensor, H: tl.constexpr, DV: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The gradient of an edge's weight, and dropout's factor."""
    if EDGE_VALUE is not None:
        value = value + _load(EDGE_VALUE, edge, head, good, H, DV, value.shape[1], value.shape[3])
    pull, factor = _dot(grad, value, DV), 1.0
    if KEEP is not None:
        factor = _load(KEEP, edge, head, good, H) * boost
        pull *= factor
    if GRAD_WEIGHTS is not None:
        pull += _load(GRAD_WEIGHTS, edge, head, good, H)
    return pull, factor


@triton.jit
def _finished(result: tl.tensor, degree: tl.tensor, is_sound: tl.tensor) -> tl.tensor:
    return tl.where(is_sound, tl.where(degree > 0, result, 0.0), float("nan"))


@triton.jit(do_not_specialize=SIZES)
def attend(
    TABLE: tl.tensor, OFFSETS: tl.tensor, STATES: tl.tensor,
    SRC: tl.tensor, DST: tl.tensor, EDGE: tl.tensor, ATT: tl.tensor, VALUE: tl.tensor, EDGE_VALUE: tl.tensor,
    KEEP: tl.tensor, OUT: tl.tensor, STATS: tl.tensor, SCORES: tl.tensor, TOPS: tl.tensor, TOTALS: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, owners: tl.tensor, others: tl.tensor, option: tl.tensor, boost: tl.tensor,
    DOT: tl.constexpr, H: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BY_EDGE: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`a` is the weighted sum. SCORES, TOPS and TOTALS are for the launch that writes the weights."""
    row, head = own_lanes(tiles, ROWS, HEADS)
    owner, live, start, degree, chunk, chunks = own_edges(TABLE, OFFSETS, row, head < H, count, owners, CHUNK, CHUNKS)
    dst = _load(DST, owner, head, live, H, D, PARTS, BLOCK)
    att = _load(ATT, tl.zeros_like(row), head, live, H, D, PARTS, BLOCK)
    top, total, a, b = empty_state(True, DV, 0, ROWS * HEADS, PARTS, BLOCK)
    loose = degree - chunks * CHUNK
    for done in range(0, tl.max(loose), DEPTH):
        step = done + steps(DEPTH)
        position, has_edge = skipping(start + step, chunk, chunks, CHUNK), step < loose
        other, edge, is_edge, good = _ids(TABLE, position, has_edge, count, others, BY_EDGE)
        src = _load(SRC, other, head, good, H, D, PARTS, BLOCK)
        on_edge = _load(EDGE, edge, head, good, H, D, PARTS, BLOCK)
        value = src if VALUE is None else _load(VALUE, other, head, good, H, DV, PARTS, BLOCK)
        if EDGE_VALUE is not None:
            value += _load(EDGE_VALUE, edge, head, good, H, DV, PARTS, BLOCK)
        score, _, _ = _score(src, dst, on_edge, att, option, has_edge, good, EDGE, ATT, DOT, D)
        _store(SCORES, score, edge, head, is_edge, H)
        top, old, weight = rescaling(top, score)
        total = total * old + over_steps(weight)
        if KEEP is not None:
            weight *= _load(KEEP, edge, head, good, H) * boost
        a = a * old + over_steps(weight * value)
    if CHUNKS:
        store_state(STATES, top, total, a, b, row, head, live, H, A, B)
    else:
        top, total, a, b = with_states(STATES, top, total, a, b, head, chunk, chunks, count, True, H, A, B, CHUNK, True)
        is_sound = spans(OFFSETS, owners, count)
        _store(OUT, _finished(a / total, degree, is_sound), owner, head, live, H, DV)
        _store(TOPS, top, owner, head, live, H)
        _store(TOTALS, _finished(total, degree, is_sound), owner, head, live, H)
        if STATS is not None:
            top = tl.where(total == total, top, total)  # a maximum passes over NaN
            _store(STATS, _finished(top, degree, is_sound), owner, head * 2, live, H * 2)
            _store(STATS + 1, _finished(tl.log(total), degree, is_sound), owner, head * 2, live, H * 2)


@triton.jit(do_not_specialize=SIZES)
def at_destinations(
    TABLE: tl.tensor, OFFSETS: tl.tensor, STATES: tl.tensor,
    SRC: tl.tensor, DST: tl.tensor, EDGE: tl.tensor, ATT: tl.tensor, VALUE: tl.tensor, EDGE_VALUE: tl.tensor,
    KEEP: tl.tensor, GRAD: tl.tensor, GRAD_WEIGHTS: tl.tensor, SUMMARIES: tl.tensor, STATS: tl.tensor,
    GRAD_DST: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, owners: tl.tensor, others: tl.tensor, option: tl.tensor, boost: tl.tensor,
    DOT: tl.constexpr, H: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BY_EDGE: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient is the sum of weight * (pull - mean) * slope. The mean comes last, so `a` and `b` sum its two terms.

    The weights are divided by their own sum, which is more precise than the saved logarithm.
    """
    row, head = own_lanes(tiles, ROWS, HEADS)
    owner, live, start, degree, chunk, chunks = own_edges(TABLE, OFFSETS, row, head < H, count, owners, CHUNK, CHUNKS)
    dst = _load(DST, owner, head, live, H, D, PARTS, BLOCK)
    grad = _load(GRAD, owner, head, live, H, DV, PARTS, BLOCK)
    att = _load(ATT, tl.zeros_like(row), head, live, H, D, PARTS, BLOCK)
    top = _load(STATS, owner, head * 2, live, H * 2)
    pulled, total, a, b = empty_state(False, D, D, ROWS * HEADS, PARTS, BLOCK)
    loose = degree - chunks * CHUNK
    for done in range(0, tl.max(loose), DEPTH):
        step = done + steps(DEPTH)
        position, has_edge = skipping(start + step, chunk, chunks, CHUNK), step < loose
        other, edge, _, good = _ids(TABLE, position, has_edge, count, others, BY_EDGE)
        src = _load(SRC, other, head, good, H, D, PARTS, BLOCK)
        on_edge = _load(EDGE, edge, head, good, H, D, PARTS, BLOCK)
        value = src if VALUE is None else _load(VALUE, other, head, good, H, DV, PARTS, BLOCK)
        pull, _factor = _pull(grad, value, KEEP, EDGE_VALUE, GRAD_WEIGHTS, edge, head, good, boost, H, DV)
        score, slope, _sums = _score(src, dst, on_edge, att, option, has_edge, good, EDGE, ATT, DOT, D)
        weight = exp(score - top)
        pull *= weight
        pulled, total = pulled + over_steps(pull), total + over_steps(weight)
        a, b = a + over_steps(pull * slope), b + over_steps(weight * slope)
    if CHUNKS:
        store_state(STATES, pulled, total, a, b, row, head, live, H, A, B)
    else:
        pulled, total, a, b = with_states(
            STATES, pulled, total, a, b, head, chunk, chunks, count, False, H, A, B, CHUNK, True
        )
        is_sound = spans(OFFSETS, owners, count)
        mean, share = pulled / total, _finished(1 / total, degree, is_sound)
        _store(SUMMARIES, top, owner, head * SUMMARY, live, H * SUMMARY)
        _store(SUMMARIES + 1, share, owner, head * SUMMARY, live, H * SUMMARY)
        _store(SUMMARIES + 2, mean, owner, head * SUMMARY, live, H * SUMMARY)
        result = (a - mean * b) * (share * option if DOT else share)
        if ATT is not None:
            result *= att
        _store(GRAD_DST, _finished(result, degree, is_sound), owner, head, live, H, D)


@triton.jit(do_not_specialize=[*SIZES, "rounds"])
def at_sources(
    TABLE: tl.tensor, OFFSETS: tl.tensor, STATES: tl.tensor,
    SRC: tl.tensor, DST: tl.tensor, EDGE: tl.tensor, ATT: tl.tensor, VALUE: tl.tensor, EDGE_VALUE: tl.tensor,
    KEEP: tl.tensor, GRAD: tl.tensor, GRAD_WEIGHTS: tl.tensor, SUMMARIES: tl.tensor,
    GRAD_SRC: tl.tensor, GRAD_EDGE: tl.tensor, ATT_SHARES: tl.tensor, GRAD_VALUE: tl.tensor, GRAD_EDGE_VALUE: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, owners: tl.tensor, others: tl.tensor, option: tl.tensor, boost: tl.tensor,
    rounds: tl.tensor,
    DOT: tl.constexpr, H: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BY_EDGE: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`a` is the gradient of the value and `b` that of SRC. With ATT, `a` holds both and `b` is the gradient of ATT.

    A lane then takes `rounds` nodes in turn, and leaves one share of that gradient for them all.
    """
    place, head = own_lanes(tiles, ROWS, HEADS)
    att, is_sound = _load(ATT, tl.zeros_like(place), head, head < H, H, D, PARTS, BLOCK), spans(OFFSETS, owners, count)
    att_share = zero_rows(D, ROWS * HEADS, PARTS, BLOCK)
    for turn in range(1 if CHUNKS or ATT_SHARES is None else rounds):
        row = turn * tiles * ROWS + place
        owner, live, start, degree, chunk, chunks = own_edges(
            TABLE, OFFSETS, row, head < H, count, owners, CHUNK, CHUNKS
        )
        src = _load(SRC, owner, head, degree > 0, H, D, PARTS, BLOCK)
        value = src if VALUE is None else _load(VALUE, owner, head, degree > 0, H, DV, PARTS, BLOCK)
        first, total, a, b = empty_state(False, DV, D, ROWS * HEADS, PARTS, BLOCK)
        loose = degree - chunks * CHUNK
        for done in range(0, tl.max(loose), DEPTH):
            step = done + steps(DEPTH)
            position, has_edge = skipping(start + step, chunk, chunks, CHUNK), step < loose
            other, edge, is_edge, good = _ids(TABLE, position, has_edge, count, others, BY_EDGE)
            dst = _load(DST, other, head, good, H, D, PARTS, BLOCK)
            grad = _load(GRAD, other, head, good, H, DV, PARTS, BLOCK)
            on_edge = _load(EDGE, edge, head, good, H, D, PARTS, BLOCK)
            top = _load(SUMMARIES, other, head * SUMMARY, good, H * SUMMARY)
            share = _load(SUMMARIES + 1, other, head * SUMMARY, good, H * SUMMARY)
            mean = _load(SUMMARIES + 2, other, head * SUMMARY, good, H * SUMMARY)
            pull, factor = _pull(grad, value, KEEP, EDGE_VALUE, GRAD_WEIGHTS, edge, head, good, boost, H, DV)
            score, slope, sums = _score(src, dst, on_edge, att, option, has_edge, good, EDGE, ATT, DOT, D)
            weight = exp(score - top) * share
            if GRAD_EDGE is not None or GRAD_EDGE_VALUE is not None:
                weight = tl.where(is_sound, weight, float("nan"))
            of_score, of_value = tl.where(has_edge, weight * (pull - mean), 0.0), weight * factor * grad
            of_src = of_score * option * dst if DOT else of_score * slope
            a += over_steps(of_value)
            if ATT is None:
                b += over_steps(of_src)
            else:
                a, b = a + over_steps(of_src) * att, b + over_steps(of_src * sums)
                of_src *= att
            _store(GRAD_EDGE, of_src, edge, head, is_edge, H, D)
            _store(GRAD_EDGE_VALUE, of_value, edge, head, is_edge, H, DV)
        if CHUNKS:
            store_state(STATES, first, total, a, b, row, head, live, H, A, B)
        else:
            first, total, a, b = with_states(
                STATES, first, total, a, b, head, chunk, chunks, count, False, H, A, B, CHUNK, True
            )
            _store(GRAD_VALUE, _finished(a, degree, is_sound), owner, head, live, H, DV)
            _store(GRAD_SRC, _finished(b if ATT is None else a, degree, is_sound), owner, head, live, H, D)
            att_share += _finished(b, degree, is_sound)
    if not CHUNKS:
        _store(ATT_SHARES, att_share, place, head, head < H, H, D)
