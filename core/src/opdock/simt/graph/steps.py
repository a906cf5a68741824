"""The two steps that every graph op is made of, each planned for one term and one size of graph."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import TensorMeta
from opdock.simt.common.gather_rows import plan_lookup
from opdock.simt.common.launch import Launch, Profile, ceil_div
from opdock.simt.graph import tiling
from opdock.simt.graph.edge_kernels import each_edge
from opdock.simt.graph.formulas import IN_ORDER, Operand, Sizes, Term
from opdock.simt.graph.node_kernels import BUNDLE, reduce_bundles, reduce_chunks, reduce_nodes

_SECONDS = {"first": torch.int32, "split": torch.int32, "softmax": torch.float32, "weighted": torch.float32}


def _bounds(sizes: Sizes, owner: str) -> tuple[int, ...]:
    owners, others = (sizes.u, sizes.v) if owner == "u" else (sizes.v, sizes.u)
    return sizes.e, owners, others, owners.bit_length()


@dataclass(frozen=True)
class AtNodes:
    """Reduces a term at each node. `accumulators` has the kinds of reduction."""

    nodes: Launch
    chunks: Launch | None
    bundles: Launch | None
    reorders: dict[int, Launch]  # by operand: they put edge data in the order of the table
    term: Term = field(repr=False)
    out: TensorMeta = field(repr=False)
    kind: str = field(repr=False)
    states: int = field(repr=False)  # elements

    @staticmethod
    def plan(
        term: Term, owner: str, sizes: Sizes, out: TensorMeta, profile: Profile, kind: str = "sum", reduce: str = "sum"
    ) -> "AtNodes":
        bounds = _bounds(sizes, owner)
        cached = tiling.cached_part(term, owner, sizes)
        chunk = tiling.chunk_for(sizes, cached)
        tile = tiling.node_tile(term, kind, sizes.e // bounds[1], cached, profile)
        chunks, bundles, features = sizes.e // chunk, sizes.e // (chunk * BUNDLE.value), tile.feature_tiles(term)
        shape = {"ROWS": tile.rows, "HEADS": tile.heads, "STEP": tile.step, "DEPTH": tile.depth, "BLOCK": tile.block}

        def launch(kernel: Any, rows: int, constants: dict[str, Any]) -> Launch:
            tiles = ceil_div(rows, tile.rows)
            return profile.launch(kernel, (tiles * features, 1, 1), (tiles, *bounds), constants | shape, tile.warps)

        reorders: dict[int, Launch] = {}
        for place, (name, operand) in enumerate((("a", term.a), ("b", term.b), ("g", term.g))):
            if cached and operand and operand.at == "e":  # or each narrow block would gather it anew
                reorders[place] = plan_lookup(sizes.e, sizes.e, operand.heads, (operand.heads, 1), profile)
                moved: dict[str, Any] = {name: operand._replace(at=IN_ORDER)}
                term = replace(term, **moved)
        terms = {"KIND": kind, "NEGATED": reduce == "min", **term.constants(owner, kind == "first"), "CHUNK": chunk}
        states = {name: terms[name] for name in ("KIND", "H", "D", "CHUNK")}
        return AtNodes(
            launch(reduce_nodes, bounds[1], {**terms, "MEAN": reduce == "mean"}),
            launch(reduce_chunks, chunks, terms) if chunks else None,
            launch(reduce_bundles, bundles, states) if bundles else None,
            reorders,
            term,
            out,
            kind,
            max(chunks + bundles, 1) * term.heads * term.columns,
        )

    def __call__(
        self, table: Tensor | None, offsets: Tensor, a: Any, b: Any = None, g: Any = None, marks: Any = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The result, the second half of its state if that is of use, and for "split" the result in fp32."""
        table, offsets = None if table is None else table.contiguous(), offsets.contiguous()
        operands, shape, second = self.term.dense(a, b, g, marks), self.out.shape, _SECONDS.get(self.kind)
        for place, reorder in self.reorders.items():
            assert table is not None
            given, operands[place] = operands[place], torch.empty_like(operands[place])
            reorder(table[2], given, operands[place])
        out = offsets.new_empty(size=shape, dtype=self.out.dtype)
        second_out = offsets.new_empty(size=shape, dtype=second) if second and self.kind != "weighted" else None
        unrounded = offsets.new_empty(size=shape, dtype=torch.float32) if self.kind == "split" else None
        firsts = offsets.new_empty(self.states, dtype=torch.float32)
        seconds = offsets.new_empty(self.states, dtype=second) if second else None
        if self.chunks:
            self.chunks(table, offsets, *operands, firsts, seconds)
        if self.bundles:
            self.bundles(table, offsets, firsts, seconds)
        self.nodes(table, offsets, *operands, firsts, seconds, out, second_out, unrounded)
        return out, second_out, unrounded


@dataclass(frozen=True)
class NodeGradient:
    """The gradient of an operand on nodes. One that was broadcast is reduced at full width first, in fp32."""

    step: AtNodes
    like: TensorMeta = field(repr=False)
    summed: tuple[int, ...] = field(repr=False)

    @staticmethod
    def plan(term: Term, own: Operand, sizes: Sizes, like: TensorMeta, profile: Profile) -> "NodeGradient":
        summed = (1,) * (own.heads < term.heads) + (2,) * (own.columns < term.columns)
        out = TensorMeta.contiguous((like.shape[0], term.heads, term.columns), torch.float32) if summed else like
        return NodeGradient(AtNodes.plan(term, own.at, sizes, out, profile), like, summed)

    def __call__(self, *tensors: Any) -> Tensor:
        total = self.step(*tensors)[0]
        return total.sum(self.summed).to(self.like.dtype).view(self.like.shape) if self.summed else total


@dataclass(frozen=True)
class AtEdges:
    """Writes a term for each edge, summed over the heads or the columns that `result` lacks."""

    launch: Launch
    term: Term = field(repr=False)
    out: TensorMeta = field(repr=False)

    @staticmethod
    def plan(
        term: Term, result: Operand, sizes: Sizes, out: TensorMeta, profile: Profile, *, by_destination: bool
    ) -> "AtEdges":
        """`by_destination` goes through the grouping by destination, or segments, and not the list of edges."""
        owner, tile = "v" if by_destination else "u", tiling.edge_tile(term, profile)
        summed = "heads" if result.heads < term.heads else "columns" if result.columns < term.columns else "none"
        constants = {**term.constants(owner), "GROUPED": by_destination, "SUM": summed}
        constants |= {"ROWS": tile.rows, "HEADS": tile.heads, "BLOCK": tile.block}
        grid = ceil_div(sizes.e, tile.rows), 1, 1
        return AtEdges(profile.launch(each_edge, grid, _bounds(sizes, owner), constants, tile.warps), term, out)

    def __call__(self, table: Any, offsets: Any, a: Any, b: Any = None, g: Any = None, marks: Any = None) -> Tensor:
        """`offsets` is for segments, which have no table."""
        ids = (None, offsets) if table is None else (table.contiguous(), None)
        out: Tensor = (offsets if table is None else table).new_empty(self.out.shape, dtype=self.out.dtype)
        self.launch(*ids, *self.term.dense(a, b, g, marks), out)
        return out
