"""The orders in which the kernels visit edges."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock_ascend.composites.offsets import owners


@dataclass(frozen=True)
class EdgeOrder:
    """`ids` has each position's source "u", destination "v" and edge "e". Without "e", the edge is the position."""

    count: int
    ids: Mapping[str, Tensor]
    owner: str = "v"
    offsets: Tensor | None = None  # of the edges by owner, which `at_nodes` needs the positions to be sorted by

    @staticmethod
    def by_id(edges: Tensor) -> "EdgeOrder":
        return EdgeOrder(edges.shape[1], dict(zip("uv", edges.contiguous().unbind(), strict=True)))

    @staticmethod
    def grouped(table: Tensor | None, offsets: Tensor | None, owner: str) -> "EdgeOrder":
        assert table is not None and offsets is not None
        ids = zip("vue" if owner == "v" else "uve", table.contiguous().unbind(), strict=True)
        return EdgeOrder(table.shape[1], dict(ids), owner, offsets.contiguous())

    @staticmethod
    def segments(lengths: Tensor, count: int) -> "EdgeOrder":
        """A bad length counts as too many rows, so that no other can make up for it."""
        wide = lengths.long()
        ends = torch.where(wide < 0, count + 1, wide.clamp(max=count + 1)).cumsum(0).clamp(max=count + 1).int()
        return EdgeOrder(count, {"v": owners(ends, count)}, "v", F.pad(ends, (1, 0)))

    def in_edge_order(self, *ends: str) -> "EdgeOrder":
        """The same edges by id, with only these ends. A result for each edge can then be written in runs."""
        if "e" not in self.ids:
            return self
        places = self.ids["e"].clamp(0, self.count - 1).long()
        ids = {end: torch.full_like(self.ids[end], -1).scatter_(0, places, self.ids[end]) for end in ends if end != "e"}
        return EdgeOrder(self.count, ids, self.owner, self.offsets)
