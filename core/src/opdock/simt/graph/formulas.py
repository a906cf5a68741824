"""Describes a term to the kernels: its operands' broadcasting as heads and columns, and its formula."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opdock.plugin import Refusal, TensorMeta
from opdock.simt.graph.terms import BY_COLUMN, BY_HEAD, EDGE, OTHER, OWNER, POSITION

LHS, RHS = 0, 1
IN_ORDER = "position"  # the target of edge data that lies in the order of a grouping's table
MOST = 2**31 - 2**17  # positions are int32, and run a little past the end

# By op, for each side: the term of its gradient, and which of the operands that reads.
_GRADIENTS = {
    "add": (("g", ""), ("g", "")),
    "sub": (("g", ""), ("-g", "")),
    "mul": (("g*b", "b"), ("g*a", "a")),
    "div": (("g/b", "b"), ("-g*a/b/b", "ab")),
    "copy_lhs": (("g", ""), ("g", "")),
    "copy_rhs": (("g", ""), ("g", "")),
}


class Sizes(NamedTuple):
    """How many rows each target has."""

    u: int
    v: int
    e: int


class Operand(NamedTuple):
    at: str  # "u", "v", "e" or IN_ORDER
    heads: int  # the term's number, or 1
    columns: int
    itemsize: int


@dataclass(frozen=True)
class Term:
    form: str
    op: str
    heads: int
    columns: int
    a: Operand | None
    b: Operand | None
    g: Operand | None = None
    marked: bool = False  # only the messages that won count

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand in (self.a, self.b, self.g) if operand]

    def gradient(self, side: int, g: Operand, ties: str | None = None) -> "Term":
        """Of a message. To find ties that are split, the kernel computes the message again."""
        form, reads = _GRADIENTS[self.op][side]
        a, b = (
            operand if name in reads or ties == "split" else None for name, operand in (("a", self.a), ("b", self.b))
        )
        return replace(self, form=form, a=a, b=b, g=g, marked=ties is not None)

    def constants(self, owner: str, needs_edge: bool = False) -> dict[str, Any]:
        def bits(operand: Operand | None) -> int:
            if operand is None:
                return 0
            row = {"e": EDGE, IN_ORDER: POSITION, owner: OWNER}.get(operand.at, OTHER)
            return int(row.value | BY_HEAD.value * (operand.heads > 1) | BY_COLUMN.value * (operand.columns > 1))

        a, b, g = bits(self.a), bits(self.b), bits(self.g)
        ids = a | b | g | EDGE.value * (needs_edge or self.marked)
        layout = {"A_IS": a, "B_IS": b, "G_IS": g, "IDS": ids, "H": self.heads, "D": self.columns}
        return {"FORM": self.form, "OP": self.op, **layout}

    def dense(self, a: Any, b: Any, g: Any, marks: Any) -> list[Any]:
        """The tensors that the kernel reads, and None for the others."""
        return [
            a.contiguous() if self.a else None,
            b.contiguous() if self.b else None,
            g.contiguous() if self.g else None,
            marks.contiguous() if self.marked else None,
        ]


def message(
    op: str, lhs: TensorMeta | None, rhs: TensorMeta | None, targets: Sequence[str], out: TensorMeta, sizes: Sizes
) -> tuple[Term, Operand] | Refusal:
    """The message, and how its result lies. Neighbouring dimensions that the same tensors have count as one."""
    metas, ndim = (lhs, rhs, out), out.ndim - 1
    features = [(1,) * (ndim - meta.ndim + 1) + meta.shape[1:] if meta else (1,) * ndim for meta in metas]
    groups: list[tuple[int, ...]] = []
    for dim in (dim for dim in zip(*features, strict=True) if max(dim) > 1):
        if groups and [size > 1 for size in groups[-1]] == [size > 1 for size in dim]:
            groups[-1] = tuple(map(math.prod, zip(groups[-1], dim, strict=True)))
        else:
            groups.append(dim)
    if len(groups) > 2:
        return Refusal("the features broadcast in more than two runs of dimensions")
    heads, columns = [(1, 1, 1)] * (2 - len(groups)) + groups
    if max(*sizes, max(heads) * max(columns)) > MOST:
        return Refusal(f"it takes at most {MOST} nodes, edges or features")
    a, b, result = (
        Operand(at, height, width, meta.dtype.itemsize) if meta else None
        for meta, at, height, width in zip(metas, targets, heads, columns, strict=True)
    )
    assert result is not None
    return Term("message", "mul" if op == "dot" else op, max(heads), max(columns), a, b), result
