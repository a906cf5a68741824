"""The target-neutral description of one call: all that validation and plans may look at."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from opdock.runtime.schema import nested

Strides = tuple[Any, ...]  # ints, or for a list of tensors the strides of each


@dataclass(frozen=True)
class TensorMeta:
    """A tensor without its data. Strides count elements."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> TensorMeta:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride())

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> TensorMeta:
        return cls(tuple(shape), dtype, _dense_strides(shape, range(len(shape))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def dense(self, *, keep_order: bool = False) -> TensorMeta:
        """The same shape with no gaps: contiguous, or with its dimensions in their present order in memory."""
        order = list(range(self.ndim))
        if keep_order:
            # A broadcast or size-1 dimension has no place in memory, so it stays where it is.
            placed = [dim for dim in order if not (_is(self.shape[dim], 1) or _is(self.strides[dim], 0))]
            for place, dim in zip(placed, sorted(placed, key=lambda dim: -self.strides[dim]), strict=True):
                order[place] = dim
        return TensorMeta(self.shape, self.dtype, _dense_strides(self.shape, order))

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def metas_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """With a TensorMeta in place of each tensor."""
    return nested.mapped(Tensor, TensorMeta.of, values)


def strides_of(value: Any) -> Strides | None:
    """Of a tensor, a TensorMeta, a list of either, or None."""
    if isinstance(value, tuple):
        return tuple(map(strides_of, value))
    return None if value is None else value.strides if isinstance(value, TensorMeta) else value.stride()


def takes_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is(size: int, value: int) -> bool:
    """A size that depends on data cannot be compared while tracing, and counts as any other."""
    if not isinstance(size, torch.SymInt):
        return size == value
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it is slow to import

    return statically_known_true(size == value)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of memory from a tensor's first to its last, gaps included."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        size = shape[dim]
        strides[dim] = step
        step *= max(size, 1) if isinstance(size, int) else size  # a symbolic size must stay a plain factor
    return tuple(strides)


@dataclass(frozen=True)
class RowAccess:
    """`count` indexed reads from, or writes to, a table of `rows` rows of `width` elements."""

    kind: Literal["gather", "scatter"]
    rows: int
    width: int
    count: int
    dtype: torch.dtype
    combine: Literal["sum", "mean", "max", "min"] | None = None  # what happens when writes collide
    order: Literal["any", "sorted", "unique"] = "any"  # what the op guarantees about the indices


class BackwardStrides:
    """The strides of the tensors that backward will get, by name, and None for one that is None.

    Core notes which of them a plan reads, and plans again if one of those turns out otherwise.
    """

    def __init__(self, strides: Mapping[str, Strides | None]) -> None:
        self._strides, self._read = strides, dict[str, Strides | None]()

    def __getitem__(self, name: str) -> Any:
        if name not in self._strides:
            raise KeyError(f"backward_strides has {list(self._strides)}, and no {name!r}; read it in `plan`")
        return self._read.setdefault(name, self._strides[name])

    def close(self) -> Mapping[str, Strides | None]:
        """What was read. Nothing else can be from now on."""
        self._strides = self._read
        return self._read


@dataclass(frozen=True)
class Call:
    """One call of an op. `call["x"]` is an argument: a TensorMeta for a tensor, otherwise its value.

    For a list of tensors, the argument and its entry in `gradients` are tuples with an item for each.

    An op's `check` and shape functions see it before `outputs`, `residuals` and `gradients` are filled in.
    """

    op: str
    args: Mapping[str, Any]
    device: torch.device
    dtype: torch.dtype  # of the first floating-point tensor, or else of the first tensor
    needs_grad: frozenset[str]  # names of the inputs that backward must differentiate
    deterministic: bool
    debug: bool  # OPDOCK_DEBUG: read indices on the host on every device, and check every call's results
    outputs: tuple[Any, ...] = ()  # a TensorMeta each, or None for an optional one that is absent
    residuals: tuple[TensorMeta | None, ...] = ()  # None where backward will not need it
    gradients: tuple[Any, ...] = ()  # a TensorMeta each, or None where the input needs none
    backward_strides: Any = field(default=None, compare=False, repr=False)  # in a plan, a BackwardStrides
    describe: Callable[[Call], Sequence[RowAccess]] | None = field(default=None, compare=False, repr=False)

    @property
    def accesses(self) -> tuple[RowAccess, ...]:
        """The op's indexed reads and writes."""
        return tuple(self.describe(self)) if self.describe else ()

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    def error(self, name: str, found: str, expected: str, kind: type[Exception] = ValueError) -> Exception:
        """The error for a bad argument, as in `raise call.error("x", "has 1 dimension", "2")`."""
        return argument_error(self.op, name, found, expected, kind)


def argument_error(op: str, name: str, found: str, expected: str, kind: type[Exception]) -> Exception:
    return kind(f"{op}: `{name}` {found}; expected {expected}")


class IndexRule(NamedTuple):
    """`good` must be true throughout. It judges `values`, which are the argument `name` or are computed from it."""

    name: str
    values: Tensor
    good: Tensor
    expected: str
    verb: str = "holds"

    def require(self, op: str) -> None:
        """Read the answer on the host, and raise an IndexError that names the first bad value."""
        if not bool(self.good.all()):
            position = int((~self.good).flatten().nonzero()[0])
            found = f"{self.verb} {int(self.values.flatten()[position])}"
            place = f" at position {position}" if self.values.ndim else ""
            raise argument_error(op, self.name, found + place, self.expected, IndexError)


def like(name: str, *, keep_order: bool = False) -> Callable[[Call], TensorMeta]:
    """A shape function for `define_op`: a fresh tensor with the shape and dtype of the input `name`."""

    def shape(call: Call) -> TensorMeta:
        meta: TensorMeta = call[name]
        return meta.dense(keep_order=keep_order)

    return shape


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
