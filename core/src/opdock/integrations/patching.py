"""What every `patch` shares: changing one module's class and nothing else.

A forward bound to an instance would stay bound to the original in DataParallel's replicas. A class does not.
"""

import fnmatch
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from opdock.integrations import wrappers
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.base.torch_private import (
    dispatch_mode_at,
    dispatch_modes,
    function_mode_at,
    function_modes,
    in_backward,
    may_hook_saved_tensors,
)

# Attributes of a module, which pickles hold. A patched forward runs the stock code unless the first is true, so that it
# can be switched off where another library keeps hold of it or of its class.
SETTING, STRICT = "_opdock_setting", "_opdock_strict"
UNFUSED = "_opdock_unfused"  # the ops that may not stand for it and its children together
_forwards: weakref.WeakSet[Any] = weakref.WeakSet()

# Their modes place, trace, cache or count ops, and know what to do with a custom one.
_KNOWN_MODES = ("torch.", "opdock.")
# By id, the modules whose last checkpointed call was under a user's mode. A WeakSet is slow to ask if it is empty.
_checkpointed_as_stock: dict[int, weakref.ref[nn.Module]] = {}
_checkpointed_choices: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
_Choice = TypeVar("_Choice")


class Patched:
    """Marks the classes that `subclass` makes."""

    opdock_stock: type[nn.Module]
    _opdock_setting: Any = True
    _opdock_unfused: tuple[str, ...] = ()

    def opdock_own_forward(self) -> Callable[..., Any]:
        """What `unpatch` gives back."""
        return self.opdock_stock.forward


@functools.cache
def _metaclass(base: Any) -> Any:
    """FSDP's wrap policies take the first layer's class, and test the others against it, patched or not."""

    def __instancecheck__(cls: Any, instance: Any) -> bool:
        return bool(base.__instancecheck__(vars(cls).get("opdock_stock", cls), instance))

    return type(base.__name__, (base,), {"__instancecheck__": __instancecheck__})


def subclass(
    stock: type[nn.Module], forward: Callable[..., Any], restore: Callable[[Any], nn.Module], **members: Any
) -> type[nn.Module]:
    """`stock` with another forward. Pickles of it call `restore(stock)`, so that function's name must never change."""

    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        reduced = stock.__reduce_ex__(self, max(protocol, 2))
        return (restore, (stock,), *reduced[2:]) if type(self) is patched else reduced

    # The name is kept: libraries pick layers to shard, initialise and quantise by it.
    members |= {"forward": forward, "opdock_stock": stock, "__reduce_ex__": __reduce_ex__}
    members["__qualname__"] = stock.__qualname__
    base: Any = type(stock)
    patched: type[nn.Module] = _metaclass(base)(stock.__name__, (stock, Patched), {"__module__": __name__, **members})
    _forwards.add(patched.forward)  # a base class may have wrapped it
    return patched


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before it was patched."""
    return vars(type(module)).get("opdock_stock", type(module))  # type: ignore[no-any-return]


def own_class(module: nn.Module) -> type[nn.Module]:
    """The same, and before torch wrapped it."""
    inner = wrappers.inner_class(type(module))
    return vars(inner).get("opdock_stock", inner)  # type: ignore[no-any-return]


def with_signature_of(stock: Callable[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    return functools.update_wrapper(forward, stock, assigned=("__name__", "__qualname__", "__doc__"), updated=())


def copy_function(function: Any, scope: dict[str, Any], closure: Any, code: Any = None) -> Any:
    # A code object of its own, as Dynamo keeps compiled graphs on code objects.
    copy = FunctionType(code or function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__qualname__", "__module__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def with_globals(function: Any, replaced: dict[str, Any]) -> Any:
    """A copy of it that sees these values in place of its module's."""
    # Without `__name__`: Dynamo would look these globals up in the module of that name.
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    return copy_function(function, scope | replaced, function.__closure__)


def defined_in(function: Any, module_name: str) -> bool:
    return inspect.isfunction(function) and home_of(function) == module_name


def home_of(function: Any) -> str:
    """The module in whose file it is written. Empty if its code is from elsewhere, or runs on a copy of the globals.

    `functools.wraps` copies a function's `__module__`, but neither its globals nor its code's file.
    """
    scope = function.__globals__
    name = scope.get("__name__", "")
    is_own = getattr(sys.modules.get(name), "__dict__", None) is scope
    return name if is_own and function.__code__.co_filename == scope.get("__file__") else ""


def under_users_mode(module: nn.Module) -> bool:
    """Whether this call must run the stock code, for a function or dispatch mode that may change any of its ops."""
    if is_dynamo_compiling():  # it guards the function modes, and leaves to Python what a dispatch mode should see
        return _has_users_function_mode()
    if not (function_modes() or dispatch_modes() or _checkpointed_as_stock):
        return False
    found = _has_users_function_mode() or _has_users_dispatch_mode()
    if (found or _checkpointed_as_stock) and may_hook_saved_tensors():
        key = id(module)
        # A checkpoint must save the same tensors when backward runs it again, by when a function mode is always off.
        if in_backward():
            return key in _checkpointed_as_stock
        if found:
            _checkpointed_as_stock[key] = weakref.ref(module, functools.partial(_checkpointed_as_stock.pop, key))
        else:
            _checkpointed_as_stock.pop(key, None)
    return found


def as_in_forward(module: nn.Module, name: str, choice: _Choice) -> _Choice:
    """A checkpoint must take the same path when backward runs it again, where `use` and modes may not reach."""
    if not is_dynamo_compiling() and may_hook_saved_tensors():
        choices = _checkpointed_choices.setdefault(module, {})
        if in_backward():
            return choices.get(name, choice)  # type: ignore[no-any-return]
        choices[name] = choice
    return choice


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Some releases of Dynamo take torch's function for true under `torch.compile` as well."""
    return torch.compiler.is_exporting()


def _has_users_function_mode() -> bool:
    for level in range(function_modes()):
        if not type(function_mode_at(level)).__module__.startswith(_KNOWN_MODES):
            return True
    return False


def _has_users_dispatch_mode() -> bool:
    for level in range(dispatch_modes()):
        if not type(dispatch_mode_at(level)).__module__.startswith(_KNOWN_MODES):
            return True
    return False


def check_model(where: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{where}: `model` has type {type(model).__name__}; expected a torch.nn.Module")


def is_ours(function: Any) -> bool:
    return function in _forwards


def unpatch(model: nn.Module) -> None:
    """Give every module of `model` its own code back."""
    check_model("unpatch", model)
    for module in model.modules():
        release(module)


def release(module: nn.Module) -> None:
    """Give one module its own code back."""
    if not isinstance(module, Patched):
        return
    members = vars(wrappers.inner_class(type(module)))
    is_edited = "opdock_stock" not in members or not is_ours(members["forward"])  # or someone has derived from it
    if is_edited or wrappers.is_pinned(module):
        vars(module)[SETTING] = False
        return
    own = module.opdock_own_forward()
    for name in (SETTING, STRICT, UNFUSED):
        vars(module).pop(name, None)
    wrappers.set_inner_class(module, module.opdock_stock)
    if own is not wrappers.inner_class(type(module)).forward:
        vars(module).setdefault("forward", MethodType(own, module))
    wrappers.replace_forward(module, is_ours, own, unbound=False)


def matcher(
    keyword: str, patterns: str | Iterable[str], ops: Iterable[str], paths: Iterable[str]
) -> Callable[[str, str], bool]:
    """A test of (op, path). A pattern names an op, with or without its family, or a module and all below it."""
    patterns, ops, paths = [patterns] if isinstance(patterns, str) else list(patterns), list(ops), list(paths)
    patterns = [getattr(pattern, "opdock_name", pattern) for pattern in patterns]

    def matches(pattern: str, op: str, path: str) -> bool:
        names = op, op.partition(".")[2], path
        return any(fnmatch.fnmatchcase(name, pattern) for name in names) or fnmatch.fnmatchcase(path, f"{pattern}.*")

    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"patch: `{keyword}` holds {pattern!r}; expected ops, op names or module paths")
        if not any(matches(pattern, op, "") for op in ops) and not any(matches(pattern, "", path) for path in paths):
            raise ValueError(
                f"patch: `{keyword}` matches no module's path, and has an {unknown_name('op', pattern, ops)}"
            )
    return lambda op, path: any(matches(pattern, op, path) for pattern in patterns)
