"""The tiles of the graph kernels. Sizes enter only through a few thresholds, so that a new graph seldom compiles."""

from typing import NamedTuple

from opdock.simt.graph.formulas import Sizes, Term
from opdock.simt.launch import Profile, ceil_div, power_of_two

_FEATURES = 128  # of one node or edge in a tile
_CACHE = 32 * 2**20  # bytes of a table that stay in the L2 cache of a data-centre GPU
_LINE = 128  # bytes
_REUSE = 64  # reads of each row, from which narrow blocks that fit the cache pay for reading the ids again
_MANY_EDGES = 2**24


class Tile(NamedTuple):
    rows: int
    heads: int
    step: int  # terms of each row at a time
    block: int
    warps: int

    def feature_tiles(self, term: Term) -> int:
        return ceil_div(term.heads, self.heads) * ceil_div(term.columns, self.block)


def _is_mostly_empty(term: Term, length: int) -> bool:
    """As in an embedding's gradient: most of the work is to write wide rows of zeros."""
    return length == 0 and term.columns > _FEATURES


def chunk_for(term: Term, sizes: Sizes, length: int) -> int:
    """A node reduces up to twice this many edges on its own, which must be brief beside the whole launch."""
    return 32 if _is_mostly_empty(term, length) else 512 if sizes.e > _MANY_EDGES else 128


def node_tile(term: Term, sizes: Sizes, length: int, has_second: bool, profile: Profile) -> Tile:
    """For rows of about `length` terms. One warp, so that a long row holds up few others."""
    if _is_mostly_empty(term, length):
        heads, block = _features(term, 2048)
        return Tile(1, heads, 1, block, profile.warps(heads * block, 16))
    heads, block = _features(term, _features_in_cache(term, sizes))
    wide = sum(operand.columns > 1 for operand in term.operands) + term.marked + has_second
    elements = profile.warp_size * (32 if wide <= 1 and block >= 16 else 16 if block >= 4 else 4)
    step = min(4 if length < 6 else 16 if length < 48 else 64, max(elements // (heads * block), 4))
    return Tile(max(elements // (heads * step * block), 1), heads, step, block, 1)


def edge_tile(term: Term, profile: Profile) -> Tile:
    heads, block = _features(term, _FEATURES)
    rows = min(2048 // (heads * block), 512)
    return Tile(rows, heads, 1, block, profile.warps(rows * heads * block, 16 if heads * block >= 4 else 4))


def _features(term: Term, most: int) -> tuple[int, int]:
    block = min(power_of_two(term.columns), most)
    return min(power_of_two(term.heads), most // block), block


def _features_in_cache(term: Term, sizes: Sizes) -> int:
    """Fewer than usual if only then the table that is gathered from stays in the cache."""
    tables = [operand for operand in term.operands if operand.at != "e" and operand.columns > 1]
    if len(tables) != 1 or term.marked:
        return _FEATURES
    rows, itemsize = getattr(sizes, tables[0].at), tables[0].itemsize
    too_large = rows * min(tables[0].heads * tables[0].columns, _FEATURES) * itemsize > _CACHE
    return _LINE // itemsize if too_large and rows * _LINE <= _CACHE and sizes.e >= _REUSE * rows else _FEATURES
