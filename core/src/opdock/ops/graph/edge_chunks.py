"""Visits a graph's edges in plain PyTorch, a part at a time, so that no edges x features tensor is ever whole."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from opdock.ops.floats import widen
from opdock.ops.indices import INT32_MAX, owners_of
from opdock.ops.moe.row_maps import BAD, take

Target = Literal["u", "v", "e"]  # an edge's source, its destination, or the edge itself
Fold = Literal["sum", "max", "min"]
Term = Callable[[slice], Tensor]  # a value for each of some consecutive positions

_CPU_PART = 2**19  # elements, which stay in the cache
_DEVICE_PART = 2**23  # enough to outlast a launch
_GATHERS = 32
_PAIRWISE: dict[Fold, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Operand(NamedTuple):
    data: Tensor
    at: Target


@dataclass(frozen=True)
class EdgeChunks:
    """The edges in some order. Off the CPU no id is trusted: a bad one reads NaN, and bad offsets make all NaN."""

    rows: Mapping[Target, Tensor | None]  # what each position reads; None is the position itself
    count: int
    device: torch.device
    owner: Target = "v"
    offsets: Tensor | None = None  # present if the positions are sorted by `owner`
    in_parts: bool = True

    @staticmethod
    def by_id(edges: Tensor) -> "EdgeChunks":
        return EdgeChunks({"u": edges[0], "v": edges[1], "e": None}, edges.shape[1], edges.device)

    @staticmethod
    def grouped(table: Tensor, offsets: Tensor, owner: Target) -> "EdgeChunks":
        rows: dict[Target, Tensor | None] = {owner: table[0], "u" if owner == "v" else "v": table[1], "e": table[2]}
        return EdgeChunks(rows, table.shape[1], table.device, owner, offsets)

    @staticmethod
    def segments(lengths: Tensor, count: int) -> "EdgeChunks":
        """Each segment is a node, and each value an edge into it."""
        wide = lengths.long()
        ends = torch.where(wide < 0, count + 1, wide.clamp(max=count + 1)).cumsum(0)  # bad lengths cannot cancel
        offsets = torch.cat([ends.new_zeros(1), ends])
        return EdgeChunks({"v": owners_of(ends, count), "e": None}, count, lengths.device, "v", offsets)

    def at_once(self) -> "EdgeChunks":
        """For autograd, which would keep every part, and give each a gradient the size of the whole."""
        return replace(self, in_parts=False)

    def ids(self, at: Target, part: slice) -> Tensor:
        rows = self.rows[at]
        return torch.arange(part.start, part.stop, device=self.device) if rows is None else rows[part]

    def read(self, operand: Operand, part: slice) -> Tensor:
        data, rows = operand.data, self.rows[operand.at]
        if rows is None:
            found = data[part]
        elif self.device.type == "cpu" and not self.in_parts:
            # Autograd adds a row's gradients one by one. Separate gathers shorten those sums, at about the same cost.
            gathers = max(1, min(self.count // max(data.shape[0], 1), _GATHERS))
            wide = rows[part].long()  # as torch 2.7's vmap needs them
            found = torch.cat([data.index_select(0, some) for some in wide.chunk(gathers)])
        elif self.device.type == "cpu":
            found = data.index_select(0, rows[part])
        else:
            rows = torch.where((rows[part] >= 0) & (rows[part] < data.shape[0]), rows[part], BAD)
            found = take(data, rows)
        return widen(found) if found.is_floating_point() else found

    def degrees(self, ndim: int) -> Tensor:
        assert self.offsets is not None
        return along_rows(self.offsets.diff(), ndim)

    def checked(self, result: Tensor) -> Tensor:
        """`result`, or NaN if the offsets do not span the edges."""
        if self.device.type == "cpu" or self.offsets is None or not result.is_floating_point():
            return result
        return torch.where((self.offsets[0] == 0) & (self.offsets[-1] == self.count), result, torch.nan)

    def fold(self, term: Term, features: Sequence[int], how: Fold) -> Tensor:
        """For each owner, its terms combined; with no term, the identity. The order is the same on every run."""
        assert self.offsets is not None
        size, total = self.offsets.shape[0] - 1, None
        for part in self.parts(features):
            values, owners = term(part), self.ids(self.owner, part).long()
            dtype = values.dtype
            if self.device.type == "cpu" and how == "sum" and dtype.is_floating_point:
                values = values.double()  # index_add is sequential, which loses a hub's later terms in fp32
            if total is None:
                total = values.new_full((size + 1, *values.shape[1:]), _identity(how, dtype))
            if self.device.type != "cpu":
                _fold_by_doubling(total, owners, values, how)
            elif how == "sum":
                total.index_add_(0, owners, values)
            else:
                total.scatter_reduce_(0, along_rows(owners, values.ndim).expand_as(values), values, f"a{how}")
        assert total is not None
        return total[:size].to(dtype, copy=True)

    def each(self, term: Term, features: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The terms, in the order of the edge ids."""
        out, ids = None, self.rows["e"]
        for part in self.parts(features):
            values = self.checked(term(part)).to(dtype)
            if out is None:
                out = values.new_empty(self.count, *values.shape[1:])
            if ids is None:
                out[part] = values
            else:
                out.index_copy_(0, ids[part].clamp(0, max(self.count - 1, 0)).long(), values)
        assert out is not None
        return out

    def parts(self, features: Sequence[int]) -> Iterator[slice]:
        """At least one, so that a result gets its shape, its dtype and its place in the autograd graph."""
        if not self.in_parts:
            yield slice(0, self.count)
            return
        step = max(1, (_CPU_PART if self.device.type == "cpu" else _DEVICE_PART) // max(1, math.prod(features)))
        for start in range(0, max(self.count, 1), step):
            yield slice(start, min(start + step, self.count))


def along_rows(values: Tensor, ndim: int) -> Tensor:
    """One value for each row, shaped to broadcast against `ndim` dimensions."""
    return values[(slice(None), *[None] * (ndim - 1))]


def _identity(how: Fold, dtype: torch.dtype) -> float:
    largest = math.inf if dtype.is_floating_point else INT32_MAX
    return 0 if how == "sum" else largest if how == "min" else -largest


def _fold_by_doubling(total: Tensor, owners: Tensor, values: Tensor, how: Fold) -> None:
    """A scan within each run of owners. Atomic adds would round differently from run to run.

    Only a run's last position writes to its owner. The others write to the spare last row of `total`.
    """
    pair, spare, step = _PAIRWISE[how], total.shape[0] - 1, 1
    while step < owners.shape[0]:
        same = along_rows(owners[step:] == owners[:-step], values.ndim)
        values = torch.cat([values[:step], torch.where(same, pair(values[:-step], values[step:]), values[step:])])
        step *= 2
    is_last = owners != torch.cat([owners[1:], owners[-1:] + 1])
    places = torch.where(is_last & (owners >= 0) & (owners < spare), owners, spare)
    if how == "sum":
        total.index_add_(0, places, values)
    else:
        total.index_copy_(0, places, pair(total.index_select(0, places), values))
