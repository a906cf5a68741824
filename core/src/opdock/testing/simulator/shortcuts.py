"""Spares Triton's interpreter work that changes no result."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any


def take_shortcuts(interpreter: Any) -> None:
    _patch_once_per_launch(interpreter)
    _skip_unreported_checks(interpreter)
    # In these releases a type is known never to change once built.
    if interpreter.triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9.")):
        _build_each_type_once(interpreter)
        _list_builtins_once(interpreter)
        _pass_over_equal_shapes(interpreter)


def _patch_once_per_launch(interpreter: Any) -> None:
    """The interpreter patches all of `triton.language` anew for each call of a jit function, even `tl.sum`."""
    original_patch, original_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: dict[int, Any] = {}  # by the function's globals, which decide what is patched

    def patch(function: Any) -> Any:
        key = id(function.__globals__)
        if key not in patched:
            patched[key] = original_patch(function)
        return patched[key]

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        patched.clear()  # the last launch undid its patches
        original_launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch


def _list_builtins_once(interpreter: Any) -> None:
    """Each launch searches all of `triton.language` for the functions to patch."""
    is_builtin = interpreter.tl.core.is_builtin

    @functools.cache
    def names_in(owner: Any) -> list[str]:
        return [name for name, _ in interpreter.inspect.getmembers(owner, is_builtin)]

    def patch(owner: Any, *rest: Any) -> None:
        for name in names_in(owner):
            if is_builtin(member := getattr(owner, name)):  # or this launch has patched it
                interpreter._patch_attr(owner, name, member, *rest)

    interpreter._patch_builtin = patch


def _pass_over_equal_shapes(interpreter: Any) -> None:
    """Triton builds several shapes to find that two blocks need no broadcast."""
    semantic, block = interpreter.TritonSemantic, interpreter.tl.block_type
    original = semantic.broadcast_impl_value

    def broadcast(self: Any, lhs: Any, rhs: Any) -> Any:
        if type(lhs.type) is type(rhs.type) is block and lhs.type.shape.values == rhs.type.shape.values:
            return lhs, rhs
        return original(self, lhs, rhs)

    semantic.broadcast_impl_value = broadcast


def _skip_unreported_checks(interpreter: Any) -> None:
    """The interpreter checks each int32 operation for overflow, in nine more, but reports it only in debug mode."""
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _build_each_type_once(interpreter: Any) -> None:
    """Each operation builds and names several types and shapes, which takes longer than its arithmetic."""
    core = interpreter.tl.core

    def remembered(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
        results: dict[Hashable, Any] = {}

        def recall(*args: Any) -> Any:
            if (known := key(*args)) is None:
                return function(*args)
            if known not in results:
                results[known] = function(*args)
            return results[known]

        return recall

    def fields_of(kind: Any) -> Callable[..., dict[str, Any]]:
        initialise = kind.__init__

        def fields(*args: Any) -> dict[str, Any]:
            initialise(blank := kind.__new__(kind), *args)
            return dict(vars(blank))

        return fields

    def sizes(values: Any) -> tuple[int, ...] | None:
        return tuple(values) if all(type(value) is int for value in values) else None

    def name_of(kind: Any) -> str | None:
        return kind.name if type(kind) in (core.dtype, core.pointer_type, core.block_type) else None

    def block_key(element: Any, shape: Any) -> Hashable:
        found = sizes([getattr(size, "value", size) for size in shape]) if type(shape) in (list, core.tuple) else None
        return found and (element.name, found)

    block = remembered(fields_of(core.block_type), block_key)
    tensor = remembered(fields_of(core.tensor), lambda handle, kind: name_of(kind))
    core.block_type.__init__ = lambda self, element_ty, shape: self.__dict__.update(block(element_ty, shape))
    core.tensor.__init__ = lambda self, handle, type: self.__dict__.update(tensor(None, type), handle=handle)
    core.block_type.with_element_ty = remembered(
        core.block_type.with_element_ty, lambda kind, element: (kind.name, element.name)
    )
    core.block_type.to_ir = remembered(
        core.block_type.to_ir, lambda kind, builder: kind.name if builder is interpreter.interpreter_builder else None
    )
    core._type_for_tuple_values = remembered(
        core._type_for_tuple_values, lambda values, fields=None: None if fields else sizes(values)
    )
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, name_of)
