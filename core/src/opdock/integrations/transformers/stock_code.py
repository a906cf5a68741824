"""The code that a replacement stands for. If anyone changes that code, before or after `patch`, it must run."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from opdock.integrations.patching import home_of, under_users_mode, with_signature_of

_LIBRARIES = ("torch", "transformers", "kernels", "builtins", "math")
_CACHED = type(functools.cache(int))
# These only place or allocate tensors. Vendors' runtimes wrap them, to turn "cuda" into their own device.
_PLACEMENT = frozenset({"to", "type", "arange", "empty", "empty_like", "zeros", "zeros_like", "new_zeros", "new_empty"})


class Name(NamedTuple):
    """An attribute of a module, a class or a function, and the value that it had."""

    owner: Any
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


def attribute(owner: Any, name: str) -> Name:
    return Name(owner, name, getattr(owner, name))


def _named_by(function: Any) -> Iterator[Name]:
    """The functions, classes and modules that its code reaches from its globals, such as `F` and then `F.silu`."""
    module, found = sys.modules[_home(function)], None
    for instruction in dis.get_instructions(function.__code__):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
            found = attribute(module, name)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and found and isinstance(found.value, ModuleType):
            found = attribute(found.value, name) if hasattr(found.value, name) else None
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and callable(getattr(Tensor, name, None)):
            found = attribute(Tensor, name)
        elif instruction.opname != "EXTENDED_ARG":
            found = None
        if found and found.name not in _PLACEMENT and (callable(found.value) or isinstance(found.value, ModuleType)):
            yield found


def reached_from(*roots: Name) -> list[Name]:
    """The roots and all that they name, through the functions of their own modules."""
    homes = {_home(_layers(root.value)[-1]) for root in roots}
    found: dict[tuple[int, str], Name] = {}
    waiting = list(roots)
    while waiting:
        name = waiting.pop(0)
        if found.setdefault((id(name.owner), name.name), name) is name:
            function = _layers(name.value)[-1]
            if inspect.isfunction(function) and _home(function) in homes and not _is_foreign(name):
                waiting += _named_by(function)
    return list(found.values())


def _layers(value: Any) -> list[Any]:
    """A value, then what each of its decorators wraps. One of transformers' turns a function into a module."""
    if isinstance(value, nn.Module):
        inner = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    else:
        inner = None if isinstance(value, ModuleType) else getattr(value, "__wrapped__", None)
    return [value] if inner is None else [value, *_layers(inner)]


def _home(value: Any) -> str:
    if inspect.isfunction(value):
        return home_of(value)
    if isinstance(value, ModuleType):
        return value.__name__
    return (value if isinstance(value, type) else type(value)).__module__


def _is_foreign(name: Name) -> bool:
    """Whether other code stands there, or under its decorators, or another of torch's functions does."""
    layers = [layer for layer in _layers(name.value) if not isinstance(layer, _CACHED)]
    if any(_home(layer).partition(".")[0] not in _LIBRARIES for layer in layers):
        return True
    is_torchs = name.owner in (torch, nn.functional) and inspect.isroutine(layers[-1])
    return is_torchs and layers[-1].__name__ != name.name


@dataclass(frozen=True)
class StockCode:
    replaced: tuple[Name, ...]  # what opdock's op runs in place of
    copied: tuple[Name, ...] = ()  # what still runs, but from a copy of the globals

    @staticmethod
    def of(roots: Iterable[Name], copied: Iterable[Name] = ()) -> "StockCode":
        return StockCode(tuple(reached_from(*roots)), tuple(copied))

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(id(name.value) for name in (*self.replaced, *self.copied))

    def why_unsupported(self) -> str:
        foreign = next(filter(_is_foreign, self.replaced), None)
        return f"another library has replaced {foreign}" if foreign else ""

    def watched(self) -> list[Name]:
        """Each name once, and the code of the functions, which a hot patch or %autoreload swaps under their names."""
        # A copied global is still called, with whatever code it has. A copied method is not.
        bypassed = (*self.replaced, *(name for name in self.copied if isinstance(name.owner, type)))
        functions = [layer for name in bypassed for layer in _layers(name.value) if inspect.isfunction(layer)]
        names = (*self.replaced, *self.copied, *(attribute(function, "__code__") for function in functions))
        return list({(id(name.owner), name.name): name for name in names}.values())


def _eager_test(names: list[Name]) -> Callable[[], bool]:
    """Whether every name still has its value. Python caches the look-ups of one expression, and not those of a loop."""
    scope: dict[str, Any] = {}
    for i, name in enumerate(names):
        scope[f"owner{i}"], scope[f"value{i}"] = name.owner, name.value
    source = " and ".join(f"owner{i}.{name.name} is value{i}" for i, name in enumerate(names))
    return eval(f"lambda: {source}", scope)  # type: ignore[no-any-return]


def _traced_test(names: list[Name]) -> Callable[[], bool]:
    """The same for Dynamo, which guards each name that it reads."""
    # It honours no change to Tensor anyway. What is cached is a test of versions, which torch 2.7 cannot compare.
    traceable = tuple(tuple(name) for name in names if name.owner is not Tensor and not isinstance(name.value, _CACHED))
    return lambda: all(getattr(owner, name) is value for owner, name, value in traceable)


def unless_changed(code: StockCode, stock: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A forward that runs `ours`, or else the forward that the stock class has at the time."""
    names = code.watched()
    eager_test, traced_test = _eager_test(names), _traced_test(names)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not under_users_mode(self) and (traced_test() if is_dynamo_compiling() else eager_test()):
            return ours(self, *args, **kwargs)
        return stock.forward(self, *args, **kwargs)

    # Without `__wrapped__`: accelerate follows that to its end when it takes its own wrapper off.
    del with_signature_of(stock.forward, forward).__wrapped__  # type: ignore[attr-defined]
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    forward.__annotations__ = stock.forward.__annotations__
    return forward
