"""What an edge computes from two operands: its shape, its value and its gradients. spmm and sddmm share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from opdock.ops.floats import check_floating
from opdock.ops.graph.cpu_spmm import sum_of_products
from opdock.ops.graph.edge_chunks import EdgeChunks, Operand, Target
from opdock.plugin import Call

Binary = Literal["add", "sub", "mul", "div", "copy_lhs", "copy_rhs"]
BinaryOrDot = Literal["add", "sub", "mul", "div", "copy_lhs", "copy_rhs", "dot"]
LHS, RHS = 0, 1
_HALVES = (torch.float16, torch.bfloat16)
_WHAT = {"u": "source node", "v": "destination node", "e": "edge"}


def used(op: str, lhs: Tensor | None, rhs: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return None if op == "copy_rhs" else lhs, None if op == "copy_lhs" else rhs


def check_rows(call: Call, name: str, at: Target, rows: int) -> None:
    check_floating(call, name)
    shape = call[name].shape
    if not shape or shape[0] != rows:
        raise call.error(name, f"has shape {list(shape)}", f"[{rows}, ...], a row for each {_WHAT[at]}")


def check_operands(call: Call, lhs: tuple[str, Target, int], rhs: tuple[str, Target, int]) -> None:
    """Each operand is given by its name, its target and the rows that it must have."""
    op = call["op"]
    for (name, at, rows), is_used in ((lhs, op != "copy_rhs"), (rhs, op != "copy_lhs")):
        if is_used != (call[name] is not None):
            found, expected = ("is None", "a tensor") if is_used else ("is a tensor", "None")
            raise call.error(name, found, f"{expected}, as `op` is {op!r}", TypeError)
        if is_used:
            check_rows(call, name, at, rows)
    left, right = call[lhs[0]], call[rhs[0]]
    if left is None or right is None:
        return
    dtypes = {left.dtype, right.dtype}
    if len(dtypes) > 1 and not (torch.float32 in dtypes and dtypes.intersection(_HALVES)):
        expected = f"{left.dtype}, as `{lhs[0]}` has; only float32 mixes with a half type"
        raise call.error(rhs[0], f"has dtype {right.dtype}", expected, TypeError)
    ndim = max(left.ndim, right.ndim)
    pairs = list(zip(padded(left.shape, ndim)[1:], padded(right.shape, ndim)[1:], strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        expected = (
            f"dimensions after the first that broadcast, from the right, with {list(left.shape[1:])} of `{lhs[0]}`"
        )
        raise call.error(rhs[0], f"has shape {list(right.shape)}", expected)
    if op == "dot" and pairs and pairs[-1][0] != pairs[-1][1]:
        expected = f"a last dimension of {pairs[-1][0]}, as `{lhs[0]}` has, for 'dot'"
        raise call.error(rhs[0], f"has shape {list(right.shape)}", expected)


def unread_operands(call: Call, lhs: str, rhs: str) -> list[str]:
    """A gradient reads the other factor of a product, and a divisor. `create_graph` finds a maximum again."""
    if call.args.get("reduce") in ("max", "min"):
        return []
    is_product = call["op"] in ("mul", "div", "dot")
    reads = {
        lhs: is_product and rhs in call.needs_grad,
        rhs: call["op"] == "div" or (is_product and lhs in call.needs_grad),
    }
    return [name for name, is_read in reads.items() if not is_read]


def padded(shape: Sequence[int], ndim: int) -> tuple[int, ...]:
    """Broadcasting leaves the first dimension alone, so the missing ones go after it."""
    return shape[0], *[1] * (ndim - len(shape)), *shape[1:]


def broadcast_features(*shapes: Sequence[int]) -> tuple[int, ...]:
    ndim = max(map(len, shapes))
    first, last = padded(shapes[0], ndim)[1:], padded(shapes[-1], ndim)[1:]
    return tuple(b if a == 1 else a for a, b in zip(first, last, strict=True))


def result_features(call: Call, *names: str) -> tuple[int, ...]:
    features = broadcast_features(*[call[name].shape for name in names if call[name] is not None])
    return (*features[:-1], 1) if call["op"] == "dot" and features else features


@dataclass(frozen=True)
class Message:
    """`op` of two operands that have as many dimensions. A copy has its one operand on both sides."""

    op: str
    operands: tuple[Operand, Operand]
    features: tuple[int, ...]  # before a dot product sums the last

    @staticmethod
    def of(op: str, lhs: Tensor | None, lhs_at: Target, rhs: Tensor | None, rhs_at: Target) -> "Message":
        given = [Operand(data, at) for data, at in ((lhs, lhs_at), (rhs, rhs_at)) if data is not None]
        features = broadcast_features(*[data.shape for data, _ in given])
        given = [Operand(data.reshape(padded(data.shape, len(features) + 1)), at) for data, at in given]
        op = "copy" if len(given) == 1 else "mul" if op == "dot" and not features else op
        return Message(op, (given[0], given[-1]), features)

    @property
    def dtype(self) -> torch.dtype:
        return self.operands[LHS].data.dtype

    def values(self, walk: EdgeChunks, part: slice, only: Tensor | None = None) -> Tensor:
        """Zero outside `only`, where autograd then multiplies no infinite or NaN operand by zero."""

        def read(side: int) -> Tensor:
            rows = walk.read(self.operands[side], part)
            return rows if only is None else torch.where(only, rows, 1)

        found = read(LHS) if self.op == "copy" else _VALUES[self.op](read(LHS), read(RHS))
        return found if only is None else torch.where(only, found, 0)

    def sums(self, walk: EdgeChunks) -> Tensor:
        fast = None
        if self.op in ("copy", "mul"):
            fast = sum_of_products(walk, *self.operands[: 1 + (self.op == "mul")])
        return walk.fold(lambda part: self.values(walk, part), self.features, "sum") if fast is None else fast

    def gradient(
        self, walk: EdgeChunks, side: int, grad: Operand, like: Tensor, only: Callable[[slice], Tensor] | None = None
    ) -> Tensor:
        """Of the operand `like`. One on nodes needs a walk that they own. Messages outside `only` get nothing."""
        own, other = self.operands[side], self.operands[1 - side]
        negated = side == RHS and self.op in ("sub", "div")

        def term(part: slice) -> Tensor:
            found = walk.read(grad, part)
            if self.op == "div":
                divisor = walk.read(self.operands[RHS], part)
                found = found / divisor if side == LHS else found * (walk.read(other, part) / divisor / divisor)
            elif self.op in ("mul", "dot"):
                found = found * walk.read(other, part)
            found = -found if negated else found
            return _narrowed(found if only is None else torch.where(only(part), found, 0), own.data)

        if own.at == "e":
            return walk.each(term, self.features, like.dtype).view(like.shape)
        total = None
        if only is None and self.op != "div" and not negated:
            total = sum_of_products(walk, *((grad, other) if self.op in ("mul", "dot") else (grad,)))
        total = walk.fold(term, self.features, "sum") if total is None else _narrowed(total, own.data)
        return walk.checked(total).to(like.dtype).view(like.shape)


def _narrowed(values: Tensor, operand: Tensor) -> Tensor:
    """Summed over the features along which `operand` was broadcast."""
    return values.sum_to_size(values.shape[0], *operand.shape[1:])


_VALUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "dot": lambda lhs, rhs: (lhs * rhs).sum(-1, keepdim=True),
}
