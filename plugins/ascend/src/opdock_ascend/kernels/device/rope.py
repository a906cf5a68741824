"""The rotary embeddings. A tile is tokens by pairs, so the tables' tile stays in UB while the heads pass by."""

import triton.language as tl

from opdock_ascend.kernels.device.tiles import entry, place, read


@entry
def rotate_heads(
    X: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, x_token: tl.tensor,
    OUT: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_token: tl.tensor,
    COS: tl.tensor, SIN: tl.tensor, table_batch: tl.tensor, table_token: tl.tensor, swap: tl.tensor,
    batches: tl.tensor, heads: tl.tensor, tokens: tl.tensor, pairs: tl.tensor, groups: tl.tensor, sign: tl.tensor,
    INTERLEAVED: tl.constexpr, FULL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """An item takes every `groups`-th head.

    FULL tables have `pairs` more columns, for the second feature of each pair. `swap` is 0, or `pairs` to exchange the
    halves of SIN.
    """
    across, down = tl.cdiv(pairs, BLOCK), tl.cdiv(tokens, ROWS)
    for item in range(tl.program_id(0), batches * down * across * groups, tl.num_programs(0)):
        tile = item // groups
        start, first = tile % across * BLOCK, tile // across % down * ROWS
        batch = tl.cast(tile // across // down, tl.int64)
        token, pair, mask = place(first, tokens, start, pairs, ROWS, BLOCK)
        cos = read(COS + batch * table_batch + token * table_token + pair, mask)
        if FULL:
            cos_b = read(COS + (batch * table_batch + pairs) + token * table_token + pair, mask)
            sin = read(SIN + (batch * table_batch + swap) + token * table_token + pair, mask) * sign
            sin_b = read(SIN + (batch * table_batch + (pairs - swap)) + token * table_token + pair, mask) * sign
        else:
            sin = read(SIN + batch * table_batch + token * table_token + pair, mask) * sign
            cos_b, sin_b = cos, sin
        for head in range(item % groups, heads, groups):
            source = X + (batch * x_batch + tl.cast(head, tl.int64) * x_head)
            target = OUT + (batch * out_batch + tl.cast(head, tl.int64) * out_head)
            if INTERLEAVED:
                # Pairs are parted in UB, as a DMA with a stride of 2 would take 32 bytes for each element.
                _, feature, both = place(first, tokens, 2 * start, 2 * pairs, ROWS, 2 * BLOCK)
                a, b = tl.split(tl.reshape(read(source + token * x_token + feature, both), [ROWS * BLOCK, 2]))
                c, s = tl.reshape(cos, [ROWS * BLOCK]), tl.reshape(sin, [ROWS * BLOCK])
                turned = tl.reshape(tl.join(a * c - b * s, b * c + a * s), [ROWS, 2 * BLOCK])
                tl.store(target + token * out_token + feature, turned, both)
            else:
                a, b = read(source + token * x_token + pair, mask), read(source + pairs + token * x_token + pair, mask)
                tl.store(target + token * out_token + pair, a * cos - b * sin, mask)
                tl.store(target + pairs + token * out_token + pair, b * cos_b + a * sin_b, mask)
