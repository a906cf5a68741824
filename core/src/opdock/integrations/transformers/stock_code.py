"""The code and the attributes that a replacement stands for. If anyone changes them, the changed code must run."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdock.integrations.patching import home_of
from opdock.integrations.transformers import bytecode
from opdock.integrations.transformers.guards import overrides

_LIBRARIES = ("torch", "transformers", "kernels", "builtins", "math")
_CACHED = type(functools.cache(int))
# These only place or allocate tensors. Vendors' runtimes wrap them, to turn "cuda" into their own device.
_PLACEMENT = frozenset({"to", "type", "arange", "empty", "empty_like", "zeros", "zeros_like", "new_zeros", "new_empty"})


class NoMatch(Exception):
    """A module is not shown to compute what an op does. The message is the reason that the report gives."""


class Name(NamedTuple):
    """An attribute of a module, a class or a function, and the value that it had."""

    owner: Any
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


def attribute(owner: Any, name: str) -> Name:
    return Name(owner, name, getattr(owner, name))


def scope_of(function: Any) -> ModuleType:
    """The module that holds its globals, where a change to one can be seen."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if module is None or vars(module) is not function.__globals__:
        raise NoMatch(f"its {function.__name__} does not run on the globals of an imported module")
    return module


def named_by(function: Any) -> Iterator[Name]:
    """What its code reaches from its globals, such as `F` and then `F.silu`, and the tensor methods that it names."""
    module, found = scope_of(function), None
    for instruction in bytecode.instructions(function.__code__):
        name, is_attribute = instruction.argval, instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
            found = attribute(module, name)
        elif is_attribute and found and isinstance(found.value, ModuleType):
            found = attribute(found.value, name) if hasattr(found.value, name) else None
        elif is_attribute and callable(getattr(Tensor, name, None)):
            found = attribute(Tensor, name)
        else:
            found = None
        if found and (found.name not in _PLACEMENT or found.owner is module):
            yield found


def _reached_from(*roots: Name) -> list[Name]:
    """The roots and the functions, classes and modules that they name, through the functions of their own modules."""
    homes = {_home(layers(root.value)[-1]) for root in roots} - {nn.functional.__name__}  # it only dispatches
    found: dict[tuple[int, str], Name] = {}
    waiting = list(roots)
    while waiting:
        name = waiting.pop(0)
        if found.setdefault((id(name.owner), name.name), name) is name:
            function = layers(name.value)[-1]
            if inspect.isfunction(function) and _home(function) in homes and not _is_foreign(name):
                waiting += [n for n in named_by(function) if callable(n.value) or isinstance(n.value, ModuleType)]
    return list(found.values())


def layers(value: Any) -> list[Any]:
    """A value, then what each of its decorators wraps. One of transformers' turns a function into a module."""
    if isinstance(value, nn.Module):
        forward = type(value).forward
        inner = inspect.getclosurevars(forward).nonlocals.get("func") if inspect.isfunction(forward) else None
    else:
        inner = getattr(value, "__wrapped__", None) if callable(value) else None
    return [value] if inner is None else [value, *layers(inner)]


def _home(value: Any) -> str:
    if inspect.isfunction(value):
        return home_of(value)
    if isinstance(value, ModuleType):
        return value.__name__
    return (value if isinstance(value, type) else type(value)).__module__


def _is_foreign(name: Name) -> bool:
    """Whether other code stands there, or under its decorators, or another of torch's functions does."""
    found = [layer for layer in layers(name.value) if not isinstance(layer, _CACHED)]
    if any(_home(layer).partition(".")[0] not in _LIBRARIES for layer in found):
        return True
    is_torchs = name.owner in (torch, nn.functional) and inspect.isroutine(found[-1])
    return is_torchs and found[-1].__name__ != name.name


class Assumptions:
    """All that a verdict on a module rests on. Each call of a replaced module tests them."""

    def __init__(self) -> None:
        self._names: dict[tuple[int, str], Name] = {}
        self._conditions: dict[str, str] = {}  # an expression in `self`, and what it is about
        self._scope: dict[str, Any] = {}  # without `__name__`: Dynamo would look these up in the module of that name
        self._traits: list[tuple[Callable[[Any], Any], Any]] = []

    def watch(self, name: Name, *, with_code: bool = True) -> None:
        """The name keeps its value, and its functions their code, which a hot patch or %autoreload swaps."""
        self._names.setdefault((id(name.owner), name.name), name)
        for layer in layers(name.value) if with_code else ():
            if inspect.isfunction(layer):
                self.watch(attribute(layer, "__code__"), with_code=False)

    def trust(self, *roots: Name) -> None:
        """For code that is known by its name in a library, and all that it calls there."""
        for name in _reached_from(*roots):
            self.watch(name)
            if _is_foreign(name):
                raise NoMatch(f"another library has replaced {name}")

    def require(self, subject: str, condition: str, *values: Any) -> None:
        """`condition` has a `{}` for each of the values. Only names from bytecode are ever written into it."""
        names = [f"given{id(value)}" for value in values]
        self._scope.update(zip(names, values, strict=True))
        self._conditions[condition.format(*names)] = subject

    def is_overridden(self, module: Any, method: Name) -> bool:
        """Whether the module has another method than this one of its own class. That must stay as it is."""
        found = overrides(module, method.name, method.value)
        self.watch(method)
        self.require(f"its {method.name}", f"{{}}(self, '{method.name}', {{}}) is {found}", overrides, method.value)
        return found

    def distinguish(self, module: Any, trait: Callable[[Any], Any]) -> None:
        """A module in which this differs needs a verdict of its own. Calls that go on with this one stay right."""
        self._traits.append((trait, trait(module)))

    def has_same_traits(self, module: Any) -> bool:
        return all(trait(module) == value for trait, value in self._traits)

    def include(self, others: "Assumptions") -> None:
        self._names |= others._names
        self._conditions |= others._conditions
        self._scope |= others._scope
        self._traits += others._traits

    def _test(self, names: list[Name]) -> Callable[[Any], bool]:
        """One expression, as Python caches its look-ups, and not those of a loop."""
        scope = dict(self._scope)
        for i, name in enumerate(names):
            scope[f"owner{i}"], scope[f"value{i}"] = name.owner, name.value
        terms = [*(f"owner{i}.{name.name} is value{i}" for i, name in enumerate(names)), *self._conditions]
        return eval(f"lambda self: {' and '.join(terms)}", scope)  # type: ignore[no-any-return]

    def test(self) -> Callable[[Any], bool]:
        return self._test(list(self._names.values()))

    def traced_test(self) -> Callable[[Any], bool]:
        """The same for Dynamo, which guards each name that it reads."""
        # It honours no change to Tensor anyway. What is cached is a test of versions, which torch 2.7 cannot compare.
        names = [n for n in self._names.values() if n.owner is not Tensor and not isinstance(n.value, _CACHED)]
        watched, conditions = tuple(map(tuple, names)), self._test([]) if self._conditions else lambda self: True
        return lambda self: all(getattr(owner, name) is value for owner, name, value in watched) and conditions(self)

    def what_changed(self, module: Any) -> str:
        names = (str(name) for name in self._names.values() if getattr(name.owner, name.name) is not name.value)
        subjects = (s for test, s in self._conditions.items() if not eval(test, self._scope, {"self": module}))
        return next(names, None) or next(subjects, "its code")
