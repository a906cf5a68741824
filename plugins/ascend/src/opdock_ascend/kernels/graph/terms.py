"""Describes what an edge contributes, and turns that into the arguments of `device.terms.term`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Refusal, TensorMeta
from opdock_ascend.kernels.device import terms as device
from opdock_ascend.kernels.graph.edge_orders import EdgeOrder
from opdock_ascend.kernels.layouts import as_floats, unused, with_room

LEFT, MUL, ADD, SUB, DIV, EXP, RIGHT, ONE, INVERSE, SLOPE = (
    int(getattr(device, name).value)
    for name in ("LEFT", "MUL", "ADD", "SUB", "DIV", "EXP", "RIGHT", "ONE", "INVERSE", "SLOPE")
)
_OPS = {"add": ADD, "sub": SUB, "mul": MUL, "dot": MUL, "div": DIV, "copy_lhs": LEFT, "copy_rhs": LEFT}
# A message's slope along each of its operands, and the operands that each slope reads.
_SLOPES = {LEFT: (ONE, ONE), ADD: (ONE, ONE), SUB: (ONE, ONE), MUL: (RIGHT, LEFT), DIV: (INVERSE, SLOPE)}
_READS_A, _READS_B = (LEFT, SLOPE), (RIGHT, INVERSE, SLOPE)
Features = tuple[int, int]  # heads and columns


class Operand(NamedTuple):
    data: Tensor  # [rows, heads or 1, columns or 1]
    at: str  # "u", "v" or "e"


def features_of(op: str, *operands: TensorMeta | None) -> list[Features] | Refusal:
    """Each operand's features as heads and columns, such that it has all of each or just one."""
    shapes = [meta.shape[1:] if meta else () for meta in operands]
    ndim = max(map(len, shapes))
    shapes = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    whole = [max(sizes) for sizes in zip(*shapes, strict=True)]
    for cut in [max(ndim - 1, 0)] if op == "dot" else range(ndim + 1):
        found = [(math.prod(shape[:cut]), math.prod(shape[cut:])) for shape in shapes]
        if all(h in (1, math.prod(whole[:cut])) and c in (1, math.prod(whole[cut:])) for h, c in found):
            return found
    return Refusal("the features broadcast in more than two runs of dimensions")


def operand(data: Tensor | None, features: Features, at: str) -> Operand | None:
    return None if data is None else Operand(data.reshape(data.shape[0], *features), at)


@dataclass(frozen=True)
class Term:
    """`scale * (a op b)`, or with `g` that times g. With `marks`, which lie like g, only an edge that won counts."""

    op: int
    a: Operand | None
    b: Operand | None = None
    g: Operand | None = None
    scale: float = 1.0
    marks: Tensor | None = None  # int32 for the edge that won, or fp32 for the result of `message` that did
    message: int = LEFT

    @staticmethod
    def of(op: str, lhs: Operand | None, rhs: Operand | None) -> "Term":
        return Term(_OPS[op], lhs or rhs, lhs and rhs)

    def gradient(self, side: int, grad: Operand, marks: Tensor | None = None) -> "Term":
        """Along the left operand, 0, or the right one. It reads only the operands that it depends on."""
        slope, scale = _SLOPES[self.op][side], -1.0 if side and self.op in (SUB, DIV) else 1.0
        if marks is None and slope != SLOPE:
            other = self.a if slope == LEFT else None if slope == ONE else self.b
            if other and slope != INVERSE and grad.data.shape[2] < other.data.shape[2]:
                grad, other = other, grad  # only the second operand is read as one number for all columns
            return Term(LEFT if slope == ONE else DIV if slope == INVERSE else MUL, grad, other, scale=scale)
        sends_again = marks is not None and marks.is_floating_point()
        a, b = (
            self.a if sends_again or slope in _READS_A else None,
            self.b if sends_again or slope in _READS_B else None,
        )
        return Term(slope, a, b, grad, scale, marks, self.op)

    def common_dtype(self, columns: int) -> torch.dtype:
        """The kernel has one dtype for its rows. Operands that differ in theirs are widened."""
        rows = [self.a] if self._is_narrow(columns) else [self.a, self.b]
        dtypes = {given.data.dtype for given in rows if given}
        return dtypes.pop() if len(dtypes) == 1 and self.g is None else torch.float32

    def arguments(self, walk: EdgeOrder, columns: int, block: int, dtype: torch.dtype) -> list[Tensor | float]:
        like = next(given.data for given in (self.a, self.b, self.g) if given)
        no_rows, no_floats, no_ids = (unused(like, kind) for kind in (dtype, torch.float32, torch.int32))

        def laid_out(data: Tensor, at: str) -> Tensor:
            full = data.expand(-1, -1, columns)
            return with_room(full, columns, block) if at in walk.ids else full.contiguous()

        def described(given: Operand | None, narrow: bool = False) -> list[Tensor | float]:
            if given is None:
                return [no_rows, no_ids, 0, 1, 0, 0]
            (rows, heads, _), width = given.data.shape, 1 if narrow else columns
            mode = device.PRESENT.value | device.BY_ID.value * (given.at in walk.ids) | device.NARROW.value * narrow
            data = no_rows if narrow else laid_out(given.data.to(dtype), given.at)
            return [data, walk.ids.get(given.at, no_ids), mode, rows, heads * width, width * (heads > 1)]

        narrow, winners, extremes, marks = self._is_narrow(columns), no_ids, no_floats, device.UNMARKED
        if self.marks is not None and self.g:
            found = laid_out(self.marks.reshape(self.g.data.shape), self.g.at)
            if found.is_floating_point():
                extremes, marks = found, device.SPLIT
            else:
                winners, marks = found, device.FIRST
        return [
            *described(self.a),
            *described(self.b, narrow),
            *described(self.g),
            as_floats(self.b.data) if self.b and narrow else no_floats,
            *(winners, extremes, walk.ids.get("e", no_ids), device.BY_ID.value * ("e" in walk.ids)),
            *(self.op, self.message, marks.value, self.scale, walk.count, columns),
        ]

    def _is_narrow(self, columns: int) -> bool:
        return self.b is not None and self.b.data.shape[2] < columns
