"""Walks over an op's values, each of which may be a tensor, a list of tensors or something else.

Inside core such a list is a tuple. `kind` is Tensor or TensorMeta.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_Leaf = TypeVar("_Leaf")


def each(kind: type[_Leaf], function: Callable[[_Leaf], Any], value: Any) -> Any:
    """`value`, with `function` applied to it or to its items, where they are of this kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (tuple, list)) and any(isinstance(item, kind) for item in value):
        return tuple([function(item) if isinstance(item, kind) else item for item in value])
    return value


def mapped(kind: type[_Leaf], function: Callable[[_Leaf], Any], values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple([function(value) if isinstance(value, kind) else each(kind, function, value) for value in values])


def flat(values: Iterable[Any]) -> list[Any]:
    """With each list's items in its place."""
    return [item for value in values for item in (value if isinstance(value, (tuple, list)) else (value,))]


def only(kind: type[_Leaf], values: Iterable[Any]) -> list[_Leaf]:
    return [item for item in flat(values) if isinstance(item, kind)]


def named(kind: type[_Leaf], pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, _Leaf]]:
    """Each of this kind, under a name such as `x` or `xs[2]`."""
    found: list[tuple[str, _Leaf]] = []
    for name, value in pairs:
        if isinstance(value, kind):
            found.append((name, value))
        elif isinstance(value, (tuple, list)):
            found += [(f"{name}[{index}]", item) for index, item in enumerate(value) if isinstance(item, kind)]
    return found


def lengths(values: Iterable[Any]) -> list[int | None]:
    """What `grouped` needs to undo `flat`."""
    return [len(value) if isinstance(value, (tuple, list)) else None for value in values]


def grouped(items: Iterable[Any], counts: Iterable[int | None]) -> tuple[Any, ...]:
    rest = iter(items)
    return tuple([next(rest) if count is None else tuple([next(rest) for _ in range(count)]) for count in counts])
