"""Turns core's description of an indexed access, and a chip's facts, into a step. No op is known here.

A TensorCore has no indexed load. It works on chunks of 128 positions, a block of columns at a time, and gets a chunk's
rows in one of four ways:

    direct      the rows are consecutive, and the pipeline copies them
    one_hot     the table is short: it stays in vector memory (VMEM), and a matrix product picks the rows
    row_dma     one copy for each row, which the compiler allows for 32-bit elements
    slab_dma    one copy of the aligned 8 rows that hold each row
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from opdock.plugin import Chip, RowAccess

Read = Literal["direct", "one_hot", "row_dma", "slab_dma"]

LANES = CHUNK = 128  # a vector register's columns; and a chunk's positions, so that its ids fill one row of lanes
SLAB = 8
HALF_ROWS = 16  # a register holds this many rows of a 16-bit type
MOST_HEADS = 16  # weights for one row; each adds code to a kernel
_WIDEST = 1024  # columns in a block. The compiler unrolls a block's arithmetic
_SMALL = 8 * 2**20  # bytes of a table that a call may copy
_TILE = 4 * CHUNK  # bytes for each column of a chunk in fp32
_SPILLS = 8 * _TILE  # left to the compiler for a kernel's intermediate values
_MOST_POSITIONS = 2**31 - 2**20  # counted in int32, with padding
_WINDOWS = (32, 16, 8)  # rows that a SparseCore's subcore fetches at once


class NoPlan(Exception):
    """Why a step cannot serve an access. The op's plan turns it into a Refusal."""


@dataclass(frozen=True)
class Gather:
    read: Read
    block: int


@dataclass(frozen=True)
class SparseCoreGather:
    window: int
    cores: int
    subcores: int


@dataclass(frozen=True)
class OneHotAdd:
    """Multiplies each chunk into every row of a short table."""

    block: int


@dataclass(frozen=True)
class Segments:
    """Reduces runs of equal ids in a fixed order, and writes each row of the table once."""

    read: Read
    block: int
    sorts: bool
    combine: Literal["sum", "max", "min"] = field(default="sum", repr=False)


@dataclass(frozen=True)
class Dots:
    """The dot product of two rows at each position."""

    reads: tuple[Read, Read]
    block: int


AnyGather = Gather | SparseCoreGather
AnyScatter = OneHotAdd | Segments
PlanGather = Callable[[RowAccess, Chip], AnyGather]
PlanScatter = Callable[[RowAccess, Chip], AnyScatter]


def transposed(access: RowAccess) -> RowAccess:
    """The access of the gradient."""
    if access.kind == "gather":
        return replace(access, kind="scatter", combine="sum")
    return replace(access, kind="gather", combine=None)


def gather(access: RowAccess, chip: Chip, read: Read | None = None) -> Gather:
    """`read` insists on one way."""
    read = _read(access, chip, read)
    return Gather(read, _block(access, chip, _read_bytes(read, access) + 2 * _TILE))


def sparse_core_gather(access: RowAccess, chip: Chip) -> SparseCoreGather:
    if (core := chip.get("sparse_core")) is None:
        raise NoPlan("this chip has no SparseCore")
    _require_in_place(access)
    row, room = 4 * round_up(access.width, LANES), core["vmem_bytes"] // 2
    window = next((window for window in _WINDOWS if window * row <= room), None)
    if window is None:
        raise NoPlan(f"{_WINDOWS[-1]} rows need {_WINDOWS[-1] * row} bytes of a subcore's VMEM, and {room} are free")
    return SparseCoreGather(window, core["cores"], core["subcores"])


def one_hot_add(access: RowAccess, chip: Chip) -> OneHotAdd:
    if access.order == "sorted":
        raise NoPlan("sorted ids need no product with the whole table")
    _require_short(access, chip)
    _require_in_place(access)
    return OneHotAdd(_block(access, chip, _read_bytes("direct", access) + 4 * _TILE))


def segments(access: RowAccess, chip: Chip, source: RowAccess | None = None) -> Segments:
    """`source` is the gather that feeds this scatter. The two become one kernel."""
    _require_in_place(access)
    sorts = access.order != "sorted"
    if source is None and sorts:  # the terms are read in sorted order
        source = RowAccess("gather", access.count, access.width, access.count, access.dtype)
    read = _read(source, chip)
    schedule, room = 4 * (ceil_div(access.rows, CHUNK) + ceil_div(access.count, CHUNK)), chip["smem_bytes"] * 3 // 4
    if schedule > room:
        raise NoPlan(f"its schedule needs {schedule} bytes of scalar memory (SMEM), and {room} are free")
    block = _block(access, chip, _read_bytes(read, source or access) + 5 * _TILE)
    return Segments(read, block, sorts, access.combine if access.combine in ("max", "min") else "sum")


def dots(left: RowAccess | None, right: RowAccess, chip: Chip) -> Dots:
    """Without `left`, that side's rows are consecutive."""
    reads = _read(left, chip), _read(right, chip)
    return Dots(reads, _block(right, chip, _read_bytes(reads[0], left or right) + _read_bytes(reads[1], right)))


def require_small(access: RowAccess, why: str) -> None:
    """For a table that each call would copy."""
    if (size := access.rows * round_up(access.width, LANES) * access.dtype.itemsize) > _SMALL:
        raise NoPlan(f"{why}, so each call would copy a table of {size} bytes")


def require_vmem(size: int, chip: Chip) -> None:
    if size > chip["vmem_bytes"]:
        raise NoPlan(f"its smallest block needs {size} bytes of VMEM, and a kernel has {chip['vmem_bytes']}")


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def _read(access: RowAccess | None, chip: Chip, read: Read | None = None) -> Read:
    if access is None:
        return "direct"
    _require_in_place(access)
    if read == "one_hot":
        _require_short(access, chip)
    if read is None and access.rows <= chip["one_hot_rows"]:
        return "one_hot"
    return read or ("row_dma" if access.dtype.itemsize == 4 else "slab_dma")


def _require_short(access: RowAccess, chip: Chip) -> None:
    if access.rows > chip["one_hot_rows"]:
        raise NoPlan(f"the table has more than the {chip['one_hot_rows']} rows that one-hot products take")


def _require_in_place(access: RowAccess) -> None:
    if access.rows == 0:
        raise NoPlan("the table has no rows")
    if max(access.rows, access.count) > _MOST_POSITIONS:
        raise NoPlan(f"{max(access.rows, access.count)} rows are too many to count in int32")
    if access.width % LANES:  # XLA lays such a table out in another order than a kernel reads
        require_small(access, f"a width of {access.width} is no multiple of {LANES}")


def _read_bytes(read: Read, access: RowAccess) -> int:
    """Of VMEM, for each column of a block. The pipeline keeps two of each block that it copies."""
    size = access.dtype.itemsize
    if read == "one_hot":
        return round_up(access.rows, CHUNK) * (2 * size + 8)  # with its bits and one plane of bytes, as int32
    if read == "slab_dma":
        return CHUNK * HALF_ROWS * size + _TILE + SLAB * 4  # each slab fills a register
    return 2 * CHUNK * size if read == "direct" else _TILE


def _block(access: RowAccess, chip: Chip, column_bytes: int) -> int:
    """The widest that fits. It divides the width, unless the table is copied anyway and so can be padded."""
    column_bytes += _SPILLS
    require_vmem(LANES * column_bytes, chip)
    most = min(_WIDEST, round_up(access.width, LANES), chip["vmem_bytes"] // column_bytes)
    blocks = range(LANES, most + 1, LANES)
    return max(block for block in blocks if access.width % LANES or access.width % block == 0)
