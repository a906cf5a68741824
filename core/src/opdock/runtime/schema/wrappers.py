"""Public functions that take objects, such as a graph, and unpack them for an op that takes their tensors."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from opdock.runtime.schema.spec import Op, find_spec

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Lower = Callable[..., tuple[Any, ...]]
_LOWER: dict[Op, _Lower] = {}  # by the function, and by the op's name for its first wrapper


def wrapper_of(op: Op, lower: _Lower) -> Callable[[_Function], _Function]:
    """Let a function stand for `op` wherever one is named. `lower` turns its arguments into the op's."""

    def mark(function: _Function) -> _Function:
        function.opdock_name = name = find_spec(op).name  # type: ignore[attr-defined]
        _LOWER[function] = lower
        _LOWER.setdefault(name, lower)
        return function

    return mark


def lowered(op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    lower = _LOWER.get(op)
    return (args, kwargs) if lower is None else (lower(*args, **kwargs), {})
