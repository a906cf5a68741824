"""The two steps that make up spmm, sddmm and segment_reduce: a reduction at each node, and a term for each edge.

Features are viewed as [outer, inner]. An operand either has or broadcasts each of the two.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Refusal, TensorMeta
from opdock_cpu.library import empty, run

Strides = tuple[int, int, int]  # between rows, outer features and inner ones
Formula = tuple[Any, ...]  # the fields of terms.h's

OWNER, OTHER, EDGE = range(3)  # the rows of a grouping's table
POSITION = -1  # in place of a row: the walk's position itself
LHS, RHS = 0, 1
_OPS = {"copy_lhs": 0, "copy_rhs": 0, "add": 1, "sub": 2, "mul": 3, "dot": 3, "div": 4}
_ABSENT = (None, 0, POSITION, 0, 0, 0)


class Features(NamedTuple):
    outer: int
    inner: int


class Walk(NamedTuple):
    """The edges in some order, as in walk.h."""

    table: Tensor | None
    size: int
    edge_at: int = POSITION
    offsets: Tensor | None = None
    owners: int = 0

    @staticmethod
    def grouped(table: Tensor, offsets: Tensor) -> "Walk":
        return Walk(table.contiguous(), table.shape[1], EDGE, offsets.contiguous(), offsets.shape[0] - 1)

    @staticmethod
    def by_id(edges: Tensor) -> "Walk":
        return Walk(edges.contiguous(), edges.shape[1])

    @staticmethod
    def segments(lengths: Tensor, rows: int, *, with_owners: bool) -> "Walk":
        segments = lengths.shape[0]
        offsets, owners = empty((segments + 1,), torch.int32), empty((rows,), torch.int32) if with_owners else None
        run("walk_segments", lengths.contiguous(), offsets, owners, segments, rows)
        return Walk(owners, rows, POSITION, offsets, segments)


class Operand(NamedTuple):
    data: Tensor
    strides: Strides
    at: int  # the row of the walk's table that says which row of `data` an edge uses


class Layout(NamedTuple):
    features: Features
    lhs: Strides
    rhs: Strides
    out: Strides


def layout(lhs: TensorMeta | None, rhs: TensorMeta | None, *, is_dot: bool = False) -> Layout | Refusal:
    """An operand that is None gets the other's strides."""
    given = [meta.shape[1:] for meta in (lhs, rhs) if meta]
    ndim = max(map(len, given))
    left, right = ((1,) * (ndim - len(shape)) + shape for shape in (given[0], given[-1]))
    dimensions = [
        (max(a, b), (a != 1, b != 1, not (is_dot and dim == ndim - 1)))
        for dim, (a, b) in enumerate(zip(left, right, strict=True))
        if a != 1 or b != 1
    ]
    runs = [(math.prod(size for size, _ in same), has) for has, same in groupby(dimensions, lambda pair: pair[1])]
    if len(runs) > 2:
        return Refusal("its operands' features alternate more than once between broadcasting and not")
    (outer, have_outer), (inner, have_inner) = [(1, (True, True, True))] * (2 - len(runs)) + runs

    def strides(has_outer: bool, has_inner: bool) -> Strides:
        run_length = inner if has_inner else 1
        return run_length * (outer if has_outer else 1), run_length if has_outer else 0, int(has_inner)

    return Layout(Features(outer, inner), *map(strides, have_outer, have_inner))


def fields_of(operands: Sequence[Operand | None]) -> list[Any]:
    fields: list[Any] = []
    for operand in operands:
        if operand is None:
            fields += _ABSENT
        else:
            fields += operand.data.contiguous(), operand.data.shape[0], operand.at, *operand.strides
    return fields


def message(op: str, lhs: Operand | None, rhs: Operand | None) -> Formula:
    return _OPS[op], 0, *fields_of((lhs or rhs, lhs and rhs, None, None, None))


def gradient(
    op: str,
    side: int,
    lhs: Operand | None,
    rhs: Operand | None,
    grad: Operand,
    winners: Operand | None = None,
    extremes: Operand | None = None,
) -> Formula:
    """Of the operand at `side`. An operand that it does not depend on is left out, as it may not have been saved."""
    is_product, negates = op in ("mul", "dot"), op == "sub" and side == RHS
    if not (winners or extremes or negates or op == "div"):
        return message("mul", grad, rhs if side == LHS else lhs) if is_product else message("copy_lhs", grad, None)
    if extremes:
        lhs, rhs, winners = lhs or rhs, lhs and rhs, None
    else:
        lhs = lhs if side == RHS and (is_product or op == "div") else None
        rhs = rhs if op == "div" or (side == LHS and is_product) else None
    return _OPS[op], 1 + side, *fields_of((lhs, rhs, grad, winners, extremes))


def node_sums(
    formula: Formula, walk: Walk, features: Features, out: Tensor, strides: Strides, *, is_mean: bool = False
) -> Tensor:
    run("node_sums", *formula, *walk, *features, out, walk.owners, POSITION, *strides, is_mean)
    return out


def edge_terms(formula: Formula, walk: Walk, features: Features, out: Tensor, strides: Strides) -> Tensor:
    run("edge_terms", *formula, *walk, *features, out, walk.size, walk.edge_at, *strides)
    return out
