"""Each op's plan, which its kernel makes with torch alone and its Pallas program follows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opdock_tpu import steps


@dataclass(frozen=True)
class Planned:
    """An op's plan. With its tensors' shapes and dtypes, it fixes all that is compiled."""

    device_kind: str = field(repr=False)


@dataclass(frozen=True)
class Program:
    """`function(plan, *arrays)`, which takes and returns None for a tensor that is not there."""

    function: Callable[..., tuple[Any, ...]]
    plan: Planned
    given: tuple[bool, ...]
    wanted: tuple[bool, ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        """Takes and returns only those that are there."""
        results = self.function(self.plan, *spread(arrays, self.given))
        return [result for result, wanted in zip(results, self.wanted, strict=True) if wanted]


def spread(values: Any, there: tuple[bool, ...]) -> tuple[Any, ...]:
    rest = iter(values)
    return tuple(next(rest) if is_there else None for is_there in there)


@dataclass(frozen=True)
class RmsNormPlan(Planned):
    rows: int  # in a block
    eps: float = field(repr=False)
    offset: float = field(repr=False)
    rounds: bool = field(repr=False)  # the normalised row, before it is weighted
    needs_grad: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class GluPlan(Planned):
    block: tuple[int, int]


@dataclass(frozen=True)
class EmbeddingPlan(Planned):
    forward: steps.AnyGather
    backward: steps.AnyScatter | None
    rows: int = field(repr=False)
    padding_idx: int | None = field(repr=False)


@dataclass(frozen=True)
class GatherScatterPlan(Planned):
    gather: steps.AnyGather | None
    scatter: steps.AnyScatter | None
    dots: steps.Dots | None  # for the weights' gradient
    experts: int = field(repr=False)
    top_k: int = field(repr=False)


@dataclass(frozen=True)
class SegmentPlan(Planned):
    forward: steps.Segments
    backward: steps.Gather | None
    winners: steps.Segments | None  # finds or counts the rows that gave a maximum or minimum
    mean: bool = field(repr=False)
    splits: bool = field(repr=False)
    count: int = field(repr=False)


@dataclass(frozen=True)
class SpmmPlan(Planned):
    forward: steps.Segments
    grad_x: steps.Segments | None
    grad_w: steps.Dots | steps.Gather | None
    mean: bool = field(repr=False)
