"""Sizes that record the arithmetic done on them, as torch.SymInt does, but as Python source and in microseconds.

A comparison gives a plain bool and leaves a guard. Whatever needs the number itself, such as `range`, `hash` or an
f-string, gets it and leaves a guard on that exact value. So wherever all the guards hold, code takes the same path.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BITWISE = {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}  # on the right


class Trace:
    """Straight-line code: each step is an assignment to a name, or a guard, which has none."""

    def __init__(self) -> None:
        self.steps: dict[str, str | None] = {}  # by expression
        self.pinned: set[str] = set()  # the names whose exact value was needed

    def assign(self, expression: str, value: Any) -> "Size":
        name = self.steps.setdefault(expression, f"s{len(self.steps)}")
        assert name
        return Size(self, name, value)

    def guard(self, condition: str, holds: bool = True) -> bool:
        self.steps.setdefault(f"({condition})" if holds else f"not ({condition})")
        return holds


class Size:
    """An int, or a float computed from one. It is no subclass, because C code would read one of those unseen."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self.value)

    def pin(self) -> Any:
        self.trace.pinned.add(self.name)
        self.trace.guard(f"{self.name} == {self.value!r}")
        return self.value

    def bit_length(self) -> "Size":
        return self.trace.assign(f"{self.name}.bit_length()", self.value.bit_length())

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value))

    def __neg__(self) -> "Size":
        return self.trace.assign(f"-{self.name}", -self.value)

    def __abs__(self) -> "Size":
        return self.trace.assign(f"abs({self.name})", abs(self.value))

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


def _source(value: Any) -> str | None:
    if type(value) is Size:
        return value.name
    return f"({value!r})" if type(value) in (int, bool) or (type(value) is float and math.isfinite(value)) else None


def _value(operand: Any) -> Any:
    return operand.value if type(operand) is Size else operand


def _binary(name: str, symbol: str, *, reflected: bool = False) -> Callable[[Size, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(size: Size, other: Any) -> Any:
        left, right = (other, size) if reflected else (size, other)
        if _source(other) is None:
            if not isinstance(other, int | float):
                return NotImplemented
            return function(other, size.pin()) if reflected else function(size.pin(), other)
        value, expression = function(_value(left), _value(right)), f"{_source(left)} {symbol} {_source(right)}"
        if name in _COMPARISONS:
            return value if _source(left) == _source(right) else size.trace.guard(expression, value)
        if (
            type(other) is int
            and other == _NEUTRAL.get(symbol)
            and type(size.value) is int
            and (not reflected or symbol in "+*")
        ):
            return size
        return size.trace.assign(expression, value)

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, *args: function(size.pin(), *args)


for _name, _symbol in (_ARITHMETIC | _BITWISE).items():
    setattr(Size, f"__{_name}__", _binary(_name, _symbol))
    setattr(Size, f"__r{_name}__", _binary(_name, _symbol, reflected=True))
for _name, _symbol in _COMPARISONS.items():
    setattr(Size, f"__{_name}__", _binary(_name, _symbol))
for _function in (operator.index, int, float, hash, repr, str, format, round, math.ceil, math.floor):
    setattr(Size, f"__{_function.__name__}__", _pinning(_function))
