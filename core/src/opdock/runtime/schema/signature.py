"""An op's parameters, read from the annotations of its reference, and the checks that follow from them."""

import inspect
import json
import math
import numbers
import sys
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from opdock.runtime.schema.call import argument_error

REQUIRED = inspect.Parameter.empty
LOCAL_TENSOR = "a local tensor, such as its full_tensor(): this call has no rule for sharded inputs"


def is_int(value: Any) -> bool:
    return isinstance(value, (int, numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def check_choice(where: str, name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise argument_error(where, name, f"is {value!r}", "one of " + ", ".join(map(repr, choices)), ValueError)


def _as_int(value: Any) -> Any:
    return value if isinstance(value, torch.SymInt) else int(value)


def is_dtensor(value: Any) -> bool:
    if value is None or type(value) is Tensor or type(value) is torch.nn.Parameter:
        return False  # so that a compiled graph of plain tensors has no guard on sys.modules
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and absent from some builds
    return isinstance(value, getattr(module, "DTensor", ()))


@dataclass(frozen=True)
class Kind:
    schema: str  # its type in a torch.library schema
    expected: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


TENSOR = Kind("Tensor", "a tensor", lambda value: isinstance(value, Tensor))
TENSORS = Kind("Tensor[]", "a list or tuple of tensors", lambda value: isinstance(value, list | tuple), tuple)
DTYPE = Kind("ScalarType", "a torch.dtype", lambda value: isinstance(value, torch.dtype))
INT = Kind("SymInt", "an int", is_int, _as_int)
INTS = Kind(
    "SymInt[]",
    "a list or tuple of ints",
    lambda value: isinstance(value, list | tuple) and all(map(is_int, value)),
    lambda value: tuple(map(_as_int, value)),
)
_KINDS: dict[Any, Kind] = {
    Tensor: TENSOR,
    list[Tensor]: TENSORS,
    torch.dtype: DTYPE,
    tuple[int, ...]: INTS,
    int: INT,
    float: Kind("float", "a number", lambda v: isinstance(v, numbers.Real) and not isinstance(v, bool), float),
    bool: Kind("bool", "True or False", lambda value: isinstance(value, bool)),
    str: Kind("str", "a string", lambda value: isinstance(value, str)),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    optional: bool
    choices: tuple[str, ...]
    default: Any
    keyword_only: bool

    @property
    def is_tensor(self) -> bool:
        """Whether it is a tensor or a list of them, and so no option."""
        return self.kind is TENSOR or self.kind is TENSORS

    @property
    def schema(self) -> str:
        return f"{self.kind.schema}{'?' * self.optional} {self.name}"

    @property
    def schema_default(self) -> str | None:
        """The default as a schema spells it, where it can."""
        if isinstance(self.default, str):
            return json.dumps(self.default) if self.default.isascii() and self.default.isprintable() else None
        if self.default is None or (isinstance(self.default, int | float) and math.isfinite(self.default)):
            return repr(self.default)
        return None

    def clean(self, op: str, value: Any, takes_dtensor: bool = False) -> Any:
        """`value` as the plain Python type that kernels expect, or an error."""
        if value is None and self.optional:
            return None
        if not self.kind.accepts(value):
            raise argument_error(
                op, self.name, _found(value), self.kind.expected + " or None" * self.optional, TypeError
            )
        if self.choices:
            check_choice(op, self.name, value, self.choices)
        if self.kind is TENSOR:
            _check_tensor(op, self.name, value, takes_dtensor)
        elif self.kind is TENSORS:
            for index, item in enumerate(value):
                _check_tensor(op, f"{self.name}[{index}]", item)
        return self.kind.convert(value)


def _found(value: Any) -> str:
    return "is None" if value is None else f"has type {type(value).__name__}"


def _check_tensor(op: str, name: str, value: Any, takes_dtensor: bool = False) -> None:
    if not isinstance(value, Tensor):
        raise argument_error(op, name, _found(value), TENSOR.expected, TypeError)
    if value.layout is not torch.strided or value.is_nested:
        found = "is a nested tensor" if value.is_nested else f"has layout {value.layout}"
        raise argument_error(op, name, found, "a dense tensor", TypeError)
    if type(value) is not Tensor and not takes_dtensor and is_dtensor(value):
        raise argument_error(op, name, "is a DTensor", LOCAL_TENSOR, TypeError)


def read_parameters(op: str, function: Callable[..., Any]) -> tuple[Parameter, ...]:
    hints = typing.get_type_hints(function)
    parameters = tuple(_read(op, p, hints.get(p.name)) for p in inspect.signature(function).parameters.values())
    if not any(parameter.is_tensor for parameter in parameters):
        raise TypeError(f"{op}: no parameter is annotated as a Tensor; expected at least one")
    return parameters


def _read(op: str, parameter: inspect.Parameter, hint: Any) -> Parameter:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise argument_error(op, name, f"is {parameter.kind.description}", "a named parameter", TypeError)
    if name.startswith(("_", "opdock_")) or not name.isascii():
        raise argument_error(op, name, "is a reserved name", "ASCII that starts with neither _ nor opdock_", TypeError)
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    optional = type(None) in members
    base, *others = [member for member in members if member is not type(None)] or [None]
    choices = typing.get_args(base) if typing.get_origin(base) is Literal else ()
    if choices and all(isinstance(choice, str) for choice in choices):
        base = str
    if others or base not in _KINDS:
        expected = (
            "Tensor, list[Tensor], int, float, bool, str, torch.dtype, a Literal of strings or tuple[int, ...], "
            "each with or without None"
        )
        raise argument_error(op, name, f"has the annotation {hint}", expected, TypeError)
    return Parameter(name, _KINDS[base], optional, choices, parameter.default, parameter.kind is parameter.KEYWORD_ONLY)


def read_results(op: str, function: Callable[..., Any]) -> tuple[tuple[bool, ...], Callable[..., Any] | None]:
    """For each of the function's results whether it may be None, and the NamedTuple that holds them, if any."""
    hint = typing.get_type_hints(function).get("return")
    if hint is Tensor:
        return (False,), None
    named = hint if hasattr(hint, "_fields") else None
    members = typing.get_type_hints(named).values() if named else typing.get_args(hint)
    is_tuple = named or typing.get_origin(hint) is tuple
    if not is_tuple or len(members) < 2 or any(member not in (Tensor, Tensor | None) for member in members):
        expected = "Tensor, or a tuple of two or more, each Tensor or Tensor | None"
        raise TypeError(f"{op}: the return annotation is {hint}; expected {expected}")
    return tuple(member is not Tensor for member in members), named
