"""Gives one attention class opdock's rope.

Its forward finds the rotary function among its module's globals, and rebinding that would change every model in the
process. So the patched class runs the same code object over a copy of those globals.
"""

import builtins
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from opdock.integrations import patching
from opdock.integrations.transformers import bytecode, rope
from opdock.integrations.transformers.replacement import FallBack, Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute, layers, scope_of

_ROTARY = re.compile("(?i)rotary|rope")


def _globals_of(function: Any) -> list[str]:
    steps = bytecode.instructions(function.__code__) if inspect.isfunction(function) else ()
    return [
        name for name in dict.fromkeys(s.argval for s in steps if "GLOBAL" in s.opname) if name in function.__globals__
    ]


def _takes_tables(value: Any) -> bool:
    function = layers(value)[-1]
    return inspect.isfunction(function) and function.__code__.co_argcount >= 3


def _require_copyable(forward: Any, inner: Any, assumptions: Assumptions) -> None:
    """It must do the same over a copy of its globals."""
    steps = bytecode.instructions(inner.__code__)
    if {step.opname for step in steps} & {"STORE_GLOBAL", "DELETE_GLOBAL"} or "globals" in inner.__code__.co_names:
        raise NoMatch("its forward writes to a global")
    for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}:
        if name not in inner.__globals__ and not hasattr(builtins, name):  # the copy would never get it
            assumptions.require(name, "{} not in {}", name, inner.__globals__)
            raise NoMatch(f"its forward uses {name}, which is not defined yet")
    if _rebuilt(forward, inner) is None:
        raise NoMatch("its forward is wrapped in a way that cannot be copied")


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    forward, inner = stock.forward, inspect.unwrap(stock.forward)
    names = [attribute(scope_of(inner), name) for name in _globals_of(inner)]
    ops, builders, failure = [], {}, "its forward calls no rotary function"
    attempts = Assumptions()  # what a function that stays in place rests on need not be tested at each call
    for name in names:
        assumptions.watch(name, with_code=False)  # a copied global is still called, with whatever code it has
        if _takes_tables(name.value) or (_ROTARY.search(name.name) and callable(name.value)):
            try:
                op, builders[name.name] = rope.match(name, own := Assumptions())
            except NoMatch as error:
                failure = f"in {name.name}, {error}" if _ROTARY.search(name.name) else failure
                attempts.include(own)
            else:
                ops.append(op)
                assumptions.include(own)
    if not builders:
        assumptions.include(attempts)
        raise NoMatch(failure)
    _require_copyable(forward, inner, assumptions)

    def build(fall_back: FallBack) -> Any:
        ours = {name: builder(fall_back) for name, builder in builders.items()}
        return _rebuilt(forward, patching.with_globals(inner, ours))

    return Replacement(build, lambda module: (ops[0], ""))


def _looks_like(module: nn.Module) -> bool:
    forward = inspect.unwrap(patching.own_class(module).forward)
    names = [name for name in _globals_of(forward) if _ROTARY.search(name)]
    return any(inspect.isfunction(layers(forward.__globals__[name])[-1]) for name in names)


def _rebuilt(function: Any, inner: Callable[..., Any]) -> Callable[..., Any] | None:
    """`function`'s decorators again, around `inner`. None if one does not hold what it wraps in its closure."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return inner
    replacement, cells = _rebuilt(wrapped, inner), getattr(function, "__closure__", None) or ()
    if replacement is None or not any(cell.cell_contents is wrapped for cell in cells):
        return None
    closure = tuple(types.CellType(replacement) if cell.cell_contents is wrapped else cell for cell in cells)
    copy = patching.copy_function(function, function.__globals__, closure)
    copy.__wrapped__ = replacement
    return copy  # type: ignore[no-any-return]


KIND = Kind("rope", ("llm.rope", "llm.llama4_rope"), _match, _looks_like)
