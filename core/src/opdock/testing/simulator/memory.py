"""Device memory as blocks of host memory, and descriptions of it that do not keep a device tensor alive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from opdock.runtime.schema.call import span

# The scheduler's streams and work, which a block only keeps for it.
Queue: TypeAlias = Any
Work: TypeAlias = Any

POISON = 0xFF  # NaN in every floating type, and -1 in the signed integers
_ALIGNMENT = 512  # as on a GPU. As much slack follows each block, so that a short overrun spares the heap


class Block:
    """One allocation. It outlives its tensors for as long as queued work refers to it."""

    def __init__(self, size: int, queue: Queue) -> None:
        buffer = torch.frombuffer(bytearray([POISON]) * (size + 2 * _ALIGNMENT), dtype=torch.uint8)  # it cannot move
        self.storage = buffer.untyped_storage()
        self.start = -buffer.data_ptr() % _ALIGNMENT
        self.address, self.size = buffer.data_ptr() + self.start, size
        self.queue = queue  # the stream on which it was allocated, and would be reused
        self.recorded: set[Queue] = set()  # by record_stream
        self.pending: dict[Queue, dict[Work, list[Access]]] = {}
        self.history: dict[tuple[Queue, Access], Work] = {}  # the last finished work to make each access

    def bytes(self, start: int, end: int) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(
            self.storage, self.start + start, (end - start,), (1,)
        )


class Access(NamedTuple):
    """A range of bytes in a block."""

    start: int
    end: int
    writes: bool | None  # None for a native kernel, until it has run

    def conflicts_with(self, other: Access) -> bool:
        overlap = self.start < other.end and other.start < self.end
        return overlap and not (self.writes is False and other.writes is False)


@dataclass(frozen=True)
class View:
    """Where a device tensor's elements are."""

    block: Block | None  # None if it has no elements
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, tensor: Tensor, block: Block | None) -> View:
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return cls(block, tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg())

    def host(self) -> Tensor:
        """A CPU tensor on the same memory."""
        if self.block is None:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        offset = self.block.start // self.dtype.itemsize + self.offset
        alias = torch.empty(0, dtype=self.dtype, device="cpu").set_(
            self.block.storage, offset, self.shape, self.strides
        )
        alias = alias.conj() if self.conjugated else alias
        return alias._neg_view() if self.negated else alias

    def touches(self, writes: bool | None) -> list[tuple[Block, Access]]:
        if self.block is None:
            return []
        end = self.offset + span(self.shape, self.strides)
        return [(self.block, Access(self.offset * self.dtype.itemsize, end * self.dtype.itemsize, writes))]
