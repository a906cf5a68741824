"""Finds out whether a `message` returns its sources' rows, weighted or not, by running its code on symbols.

That is sound only for code that can see nothing but its arguments, and can do nothing to them that a symbol would miss.
"""

import dis
import functools
import inspect
import itertools
from types import CodeType, FunctionType
from typing import Any

import torch

Steps = tuple[tuple[str, tuple[Any, ...]], ...]  # the views of a weight: each a method and its arguments
_VIEWS = ("view", "reshape", "unsqueeze")
_INSTRUCTIONS = (
    *("RESUME", "NOP", "NOT_TAKEN", "RETURN_VALUE", "POP_JUMP_", "JUMP_FORWARD", "IS_OP", "BINARY_", "BUILD_SLICE"),
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_ATTR", "LOAD_METHOD", "BUILD_TUPLE"),
    *("PRECALL", "CALL", "PUSH_NULL", "LOAD_ASSERTION_ERROR", "RAISE_VARARGS"),
)
_NOT_GATHERED = ("edge_index_j", "size_j")


class _Symbol:
    """An argument, or a view of one. Whatever it does not define raises."""

    def __init__(self, name: str, steps: Steps = ()) -> None:
        self.name, self.steps = name, steps

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._then, method)

    def __getitem__(self, index: Any) -> "_Symbol":
        return self._then("__getitem__", index)

    def __mul__(self, other: Any) -> "_Product":
        return _Product(self, other)

    def __bool__(self) -> bool:
        raise TypeError

    def _then(self, method: str, *args: Any) -> "_Symbol":
        values = [value for arg in args for value in (arg if isinstance(arg, tuple) else [arg])]
        if not all(type(value) is int or value in (None, ..., slice(None)) for value in values):
            raise TypeError
        return _Symbol(self.name, (*self.steps, (method, args)))


class _Product:
    __bool__ = _Symbol.__bool__

    def __init__(self, *factors: Any) -> None:
        self.factors = factors


# Without it `a *= b`, which writes to an argument, would fall back to `__mul__`.
_Symbol.__imul__ = None  # type: ignore[attr-defined]


@functools.lru_cache(256)
def _source_of(code: CodeType) -> str:
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or not set(code.co_names) <= set(_VIEWS):
        return ""
    instructions = list(dis.get_instructions(code))
    if code.co_freevars or not all(each.opname.startswith(_INSTRUCTIONS) for each in instructions):
        return ""
    for before, each in itertools.pairwise(instructions):
        if each.opname == "IS_OP" and (
            before.opname != "LOAD_CONST" or before.argval is not None or each.is_jump_target
        ):
            return ""
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return next((name for name in names if name.endswith("_j") and name not in _NOT_GATHERED), "")


@functools.lru_cache(256)
def _weight_of(code: CodeType, given: tuple[str, ...], absent: tuple[str, ...]) -> tuple[str, Steps] | None:
    arguments: dict[str, Any] = {name: _Symbol(name) for name in given} | dict.fromkeys(absent)
    source = arguments.get(_source_of(code))
    try:
        result = FunctionType(code, {})(object(), **arguments)
    except Exception:
        return None
    if source is not None and result is source:
        return "", ()
    if isinstance(result, _Product):
        for rows, weight in (result.factors, result.factors[::-1]):
            if rows is source and isinstance(weight, _Symbol):
                return weight.name, weight.steps
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def source_of(code: CodeType) -> str:
    """The argument that holds the sources' rows, if this code may be linear. Otherwise an empty string."""
    return _source_of(code)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def weight_of(code: CodeType, given: tuple[str, ...], absent: tuple[str, ...]) -> tuple[str, Steps] | None:
    """The argument by which it multiplies those rows, or "" for none, when the `absent` ones are None.

    None if it computes anything else.
    """
    return _weight_of(code, given, absent)
