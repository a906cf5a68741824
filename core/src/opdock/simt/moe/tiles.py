"""The few tile shapes of the index kernels. With so few, a new length seldom needs a new compilation."""

from typing import NamedTuple

from opdock.plugin import TensorMeta
from opdock.simt.common.launch import Profile

_ELEMENTS = 2048
_WIDTHS = (2, 8, 64, 512)


class Tile(NamedTuple):
    rows: int
    block: int
    warps: int

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "BLOCK": self.block}


def tile_for(length: int, profile: Profile) -> Tile:
    """Short rows share a tile."""
    block = next((width for width in _WIDTHS if length <= width), _ELEMENTS)
    return Tile(_ELEMENTS // block, block, profile.warps(_ELEMENTS, 8))


def as_rows(x: TensorMeta) -> tuple[int, int, int, int]:
    """The rows, their length and both strides. A vector is one row."""
    if x.ndim == 1:
        return 1, x.shape[0], 0, x.strides[0]
    return x.shape[0], x.shape[1], x.strides[0], x.strides[1]
