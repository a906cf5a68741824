"""Changes a module's class and forward underneath what other libraries have wrapped around them.

FSDP2 and parametrisations derive a class from the module's. accelerate's hooks and transformers' tensor and expert
parallelism set a forward on the module, which calls the one that it found there.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

Function = Callable[..., Any]
_SAVED_FORWARDS = ("_old_forward", "_original_forward")  # accelerate calls the first, and puts the second back


def _is_wrapper(cls: type) -> bool:
    """Whether torch made this class at run time, around its last base."""
    is_torchs = cls.__module__.startswith("torch.") and ("forward" not in vars(cls) or _is_wrapped_again(cls))
    return is_torchs and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls


def _is_wrapped_again(cls: Any) -> bool:
    """transformers wraps the forward of each class that is derived from a decoder layer, for checkpointing."""
    return getattr(cls.forward, "__wrapped__", None) is getattr(cls.__bases__[-1], "forward", cls)


def inner_class(cls: type) -> type[nn.Module]:
    return inner_class(cls.__bases__[-1]) if _is_wrapper(cls) else cls


@functools.cache
def _with_inner_class(cls: Any, inner: Any) -> Any:
    """Those wrappers must stay outermost: each finds the class that it wraps by its place among the bases."""
    if not _is_wrapper(cls):
        return inner
    *mixins, last = cls.__bases__
    members = {name: value for name, value in vars(cls).items() if name != "forward"}
    return type(cls.__name__, (*mixins, _with_inner_class(last, inner)), members)


def set_inner_class(module: Any, inner: Any) -> None:
    module.__class__ = _with_inner_class(module.__class__, inner)


def _held_by(value: Any) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
    """What a callable holds, each with a way to replace it, if there is one."""
    if isinstance(value, MethodType | functools.partial):
        yield (value.__func__ if isinstance(value, MethodType) else value.func), None
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    if not isinstance(value, MethodType | nn.Module | type):
        attributes = getattr(value, "__dict__", {})
        for name in attributes.keys() - {"__wrapped__"}:  # that only lends a signature
            yield attributes[name], functools.partial(attributes.__setitem__, name)


def _references(module: nn.Module, is_own: Callable[[Any], bool], *, unbound: bool) -> Iterator[Callable[[Any], None]]:
    """For each place where a wrapper holds the module's own forward, a function that puts another there."""
    attributes, seen = vars(module), set()
    waiting: list[tuple[Any, Any]] = [
        (attributes[name], functools.partial(attributes.__setitem__, name))
        for name in ("forward", *_SAVED_FORWARDS)
        if name in attributes
    ]
    while waiting:
        value, replace = waiting.pop()
        if isinstance(value, MethodType) and is_own(value.__func__):
            if replace and value.__self__ is module:
                yield functools.partial(_replace_bound, replace, module)
        elif isinstance(value, FunctionType) and is_own(value):
            if replace and unbound:
                yield replace
        elif callable(value) and id(value) not in seen:
            seen.add(id(value))
            waiting += _held_by(value)


def _replace_bound(replace: Callable[[Any], None], module: nn.Module, function: Function) -> None:
    replace(MethodType(function, module))


def is_pinned(module: nn.Module) -> bool:
    """Whether a forward set on it holds that of its outer class, which would stop checkpointing under another class."""
    return "forward" in vars(module) and _is_wrapper(type(module)) and "forward" in vars(type(module))


def reaches_own_forward(module: nn.Module, is_own: Callable[[Any], bool]) -> bool:
    """Whether calling it can be made to run another forward. `is_own` recognises the functions that may be replaced."""
    return "forward" not in vars(module) or (not is_pinned(module) and any(_references(module, is_own, unbound=True)))


def replace_forward(module: nn.Module, is_own: Callable[[Any], bool], function: Function, *, unbound: bool) -> None:
    """With `unbound`, also where it is held as a plain function. A copy of the module shares those places."""
    for replace in list(_references(module, is_own, unbound=unbound)):
        replace(function)
    if vars(module).get("forward") == MethodType(type(module).forward, module):
        del vars(module)["forward"]  # DataParallel's replicas would call the original through it
