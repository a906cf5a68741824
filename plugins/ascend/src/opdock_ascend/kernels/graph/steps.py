"""Launches the two graph kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from opdock.plugin import Chip, RowAccess
from opdock_ascend.kernels.device import terms as device
from opdock_ascend.kernels.device.edges import at_edges
from opdock_ascend.kernels.device.nodes import at_nodes
from opdock_ascend.kernels.graph.edge_orders import EdgeOrder
from opdock_ascend.kernels.graph.terms import Operand, Term
from opdock_ascend.kernels.launch import Launch, Tiling, ceil_div
from opdock_ascend.kernels.layouts import unused

_BLOCKS = (16, 64, 128, 512)
SUMS = Tiling(at_nodes, _BLOCKS, 96, {"EXTREME": False, "THIRD": False}, indexes=True)
EXTREMES = Tiling(at_nodes, _BLOCKS, 96, {"EXTREME": True, "THIRD": False}, indexes=True)
EDGES = Tiling(at_edges, _BLOCKS, 96, {"THIRD": False}, indexes=True)
SUMS_OF_THREE = Tiling(at_nodes, _BLOCKS, 192, {"EXTREME": False, "THIRD": True}, indexes=True)
EDGES_OF_THREE = Tiling(at_edges, _BLOCKS, 192, {"THIRD": True}, indexes=True)


@dataclass(frozen=True)
class Steps:
    """The launches for terms of `heads` by `columns` features. Each result is [rows, heads or 1, columns or 1]."""

    heads: int
    columns: int
    of_sums: Launch
    of_edges: Launch
    of_extremes: Launch = field(repr=False)
    of_sums_of_three: Launch = field(repr=False)
    of_edges_of_three: Launch = field(repr=False)

    @staticmethod
    def plan(chip: Chip, count: int, heads: int, columns: int, accesses: Sequence[RowAccess] = ()) -> "Steps":
        def launch(tiling: Tiling) -> Launch:
            block = tiling.block_for(chip, columns, accesses)
            return tiling.launch(chip, count, block, heads * ceil_div(columns, block))

        return Steps(heads, columns, *map(launch, (SUMS, EDGES, EXTREMES, SUMS_OF_THREE, EDGES_OF_THREE)))

    def sums(self, walk: EdgeOrder, term: Term, dtype: torch.dtype, *, mean: bool = False) -> Tensor:
        launch = self.of_sums_of_three if term.g else self.of_sums
        return self._at_nodes(launch, walk, term, dtype, mean, None)[0]

    def extremes(
        self, walk: EdgeOrder, term: Term, dtype: torch.dtype, reduce: str, ties: str | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The maxima or minima, and with `ties` the residuals."""
        signed = replace(term, scale=1.0 if reduce == "max" else -1.0)
        return self._at_nodes(self.of_extremes, walk, signed, dtype, False, ties)

    def each(self, walk: EdgeOrder, term: Term, dtype: torch.dtype, heads: int, columns: int) -> Tensor:
        """For a walk in edge order. The term is summed over its heads or its columns if the result has just one."""
        launch, sums_columns = self.of_edges_of_three if term.g else self.of_edges, columns < self.columns
        inner = term.common_dtype(self.columns)
        inner = inner if sums_columns or inner == dtype else torch.float32
        arguments = term.arguments(walk, self.columns, launch.block, inner)
        like = arguments[0]
        assert isinstance(like, Tensor)
        out = unused(like, inner) if sums_columns else like.new_empty(walk.count, heads, columns)
        sums = like.new_empty(heads, walk.count, dtype=torch.float32) if sums_columns else unused(like)
        offsets = unused(like, torch.int32) if walk.offsets is None else walk.offsets
        launch(*arguments, offsets, offsets.shape[0] - 1, out, sums, heads, self.heads // heads, int(sums_columns))
        return (sums.t().unsqueeze(2).contiguous() if sums_columns else out).to(dtype)

    def gradient(self, walk: EdgeOrder, term: Term, own: Operand) -> Tensor:
        """The sum of `term` for each element of the operand `own`. If that is on nodes, they own the walk."""
        (_, heads, columns), dtype = own.data.shape, own.data.dtype
        if own.at == "e":
            ends = {given.at for given in (term.a, term.b, term.g) if given}
            return self.each(walk.in_edge_order(*ends), term, dtype, heads, columns)
        if (heads, columns) == (self.heads, self.columns):
            return self.sums(walk, term, dtype)
        return self.sums(walk, term, torch.float32).sum_to_size(own.data.shape).to(dtype)

    def _at_nodes(
        self, launch: Launch, walk: EdgeOrder, term: Term, dtype: torch.dtype, mean: bool, ties: str | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        offsets = walk.offsets
        assert offsets is not None
        inner = dtype if term.common_dtype(self.columns) == dtype else torch.float32
        shape = offsets.shape[0] - 1, self.heads, self.columns
        out = offsets.new_zeros(shape, dtype=inner)
        winners = offsets.new_full(shape, -1 if ties == "first" else 0) if ties else None
        extremes = offsets.new_zeros(shape, dtype=torch.float32) if ties == "split" else None
        wanted = device.UNMARKED if ties is None else device.FIRST if ties == "first" else device.SPLIT
        span = max(ceil_div(walk.count, launch.programs), launch.rows)
        launch(
            *term.arguments(walk, self.columns, launch.block, inner),
            *(walk.ids[walk.owner], offsets, shape[0], self.heads, span, out),
            unused(out, torch.int32) if winners is None else winners,
            unused(out) if extremes is None else extremes,
            *(int(mean), wanted.value),
        )
        return out.to(dtype), winners, extremes
