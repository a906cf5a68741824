"""The tiles of the graph kernels. Sizes enter only through a few thresholds, so that a new graph seldom compiles."""

import math
from typing import Literal, NamedTuple

from opdock.simt.common.launch import Profile, ceil_div, power_of_two
from opdock.simt.graph.formulas import Sizes, Term

_CACHE = 32 * 2**20  # bytes of a table that stay in the L2 cache of a data-centre GPU
_LINE, VECTOR = 128, 16  # bytes
_REUSE = 64  # reads of each row, from which narrow blocks that fit the cache pay for reading the ids again
MANY_EDGES = 2**24
_SHORT, _LONG = 8, 32  # mean degrees from which another tile is better

Cached = Literal["a line of each row", "the hubs"] | None


class Tile(NamedTuple):
    rows: int
    heads: int
    step: int  # terms of each row at a time
    depth: int  # steps that are loaded together
    block: int
    warps: int

    def feature_tiles(self, term: Term) -> int:
        return ceil_div(term.heads, self.heads) * ceil_div(term.columns, self.block)


def cached_part(term: Term, owner: str, sizes: Sizes) -> Cached:
    """What the cache can hold of the table that is gathered from, where narrow blocks would make use of that."""
    tables = [operand for operand in term.operands if operand.columns > 1]
    if len(tables) != 1 or tables[0].at in ("e", owner) or term.marked:
        return None
    rows, row_bytes = getattr(sizes, tables[0].at), tables[0].heads * tables[0].columns * tables[0].itemsize
    if rows * row_bytes <= _CACHE or row_bytes % _LINE:
        return None
    if rows * _LINE <= _CACHE:
        return "a line of each row" if sizes.e >= _REUSE * rows else None
    return "the hubs" if len(term.operands) == 1 and sizes.e >= _LONG * getattr(sizes, owner) else None


def chunk_for(sizes: Sizes, cached: Cached) -> int:
    """A node reduces up to twice this many edges on its own, which must be brief beside the whole launch."""
    return 64 if sizes.e <= MANY_EDGES else 512 if cached == "the hubs" else 256


def node_tile(term: Term, kind: str, degree: int, cached: Cached, profile: Profile) -> Tile:
    """One warp, so that a long row holds up few others, and where it can be one vector for each of its threads."""
    if degree == 0 and term.columns > 128:  # as in an embedding's gradient, most of the work is to write zeros
        heads, block = _features(term, 4096)
        return Tile(1, heads, 1, 1, block, profile.warps(heads * block, 32))
    itemsize = _itemsize(term)
    vector = math.gcd(term.columns, VECTOR // itemsize)
    if cached:
        features = _LINE // itemsize
    elif term.heads > 1:
        features = 256
    elif vector * itemsize < VECTOR or kind in ("first", "split"):
        features = 128  # cuts, or idle rows, cost more
    else:
        features = 2 * _LINE // itemsize
    heads, block = _features(term, features)
    lanes = max(profile.warp_size * vector // (heads * block), 1)
    step = lanes if cached == "the hubs" else min(max(lanes // 8, 1) * (2 if degree >= _LONG else 1), lanes)
    is_light = kind == "sum" and not term.marked and sum(operand.columns > 1 for operand in term.operands) == 1
    depth = 8 if is_light and degree >= _SHORT and 8 <= heads * block <= 128 else 4
    return Tile(lanes // step, heads, step, depth, block, 1)


def edge_tile(term: Term, profile: Profile) -> Tile:
    heads, block = _features(term, 256 if term.heads > 1 else 2 * _LINE // _itemsize(term))
    rows = 16 if heads * block >= 64 else min(2048 // (heads * block), 512)
    return Tile(rows, heads, 1, 1, block, profile.warps(128, 1))


def _itemsize(term: Term) -> int:
    """That of the operands with the most columns."""
    return max((operand.columns, operand.itemsize) for operand in term.operands)[1]


def _features(term: Term, most: int) -> tuple[int, int]:
    block = min(power_of_two(term.columns), most)
    return min(power_of_two(term.heads), most // block), block
