"""Gives one attention class opdock's rope.

Its forward finds the rotary function among its module's globals, and rebinding that would change every model in the
process. So the patched class runs the same code object over a copy of those globals. Where its source is there,
that code also gets its projections and its norms of q and k fused.
"""

import builtins
import inspect
import re
from typing import Any

from torch import nn

from opdock.integrations import patching
from opdock.integrations.transformers import bytecode, fusion, head_norms, rope
from opdock.integrations.transformers.linears import Linears
from opdock.integrations.transformers.replacement import FallBack, Kind, Replacement
from opdock.integrations.transformers.source import Source, redecorated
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
    redecorated(forward, inner)


def _fused(inner: Any, rotations: dict[str, rope.Rotation]) -> Any:
    try:
        source = Source(inner)
    except NoMatch:
        return inner
    Linears().fuse_in(source)
    head_norms.fuse_in(source, {name: rotation.is_plain for name, rotation in rotations.items()})
    return source.compiled()


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    forward, inner = stock.forward, inspect.unwrap(stock.forward)
    names = [attribute(scope_of(inner), name) for name in _globals_of(inner)]
    rotations, failure = {}, "its forward calls no rotary function"
    attempts = Assumptions()  # what a function that stays in place rests on need not be tested at each call
    for name in names:
        assumptions.watch(name, with_code=False)  # a copied global is still called, with whatever code it has
        if _takes_tables(name.value) or (_ROTARY.search(name.name) and callable(name.value)):
            try:
                rotations[name.name] = rope.match(name, own := Assumptions())
            except NoMatch as error:
                failure = f"in {name.name}, {error}" if _ROTARY.search(name.name) else failure
                attempts.include(own)
            else:
                assumptions.include(own)
    if not rotations:
        assumptions.include(attempts)
        raise NoMatch(failure)
    _require_copyable(forward, inner, assumptions)

    def build(fall_back: FallBack) -> Any:
        ours = {name: rotation.build(fall_back) for name, rotation in rotations.items()}
        return redecorated(forward, patching.with_globals(_fused(inner, rotations), ours))

    op = next(iter(rotations.values())).op
    return Replacement(build, lambda module: (op, ""), fusions=(fusion.PROJECTIONS, fusion.NORM_ROPE))


def _looks_like(module: nn.Module) -> bool:
    forward = inspect.unwrap(patching.own_class(module).forward)
    names = [name for name in _globals_of(forward) if _ROTARY.search(name)]
    return any(inspect.isfunction(layers(forward.__globals__[name])[-1]) for name in names)


KIND = Kind("rope", ("llm.rope", "llm.llama4_rope"), _match, _looks_like, is_inlined=True)
