"""Checks a Kernel's functions against its op, so that a mistake is caught when the kernel is registered."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opdock.runtime.base.errors import PluginError
from opdock.runtime.plugins.kernel import Kernel
from opdock.runtime.schema.signature import REQUIRED
from opdock.runtime.schema.spec import OpSpec


@dataclass(frozen=True)
class Implementation:
    """A checked Kernel. Ops gain parameters only at the end, so an older kernel takes a prefix of them."""

    kernel: Kernel
    forward_arity: int
    backward_takes: tuple[int, ...]  # positions in (*output gradients, *saved)


def check_kernel(spec: OpSpec, kernel: object, label: str) -> Implementation:
    where = f"{label} for {spec.name}"
    if not isinstance(kernel, Kernel):
        raise PluginError(f"{where} has type {type(kernel).__name__}; expected an opdock.plugin.Kernel")
    if not callable(kernel.plan):
        raise PluginError(f"{where}: plan is {kernel.plan!r}; expected a function (call, chip)")

    taken = _positional_names(kernel.forward, f"{where}: forward")[1:]
    later = spec.parameters[len(taken) :]
    if taken != spec.names[: len(taken)] or any(parameter.default is REQUIRED for parameter in later):
        raise PluginError(
            f"{where}: forward takes (plan, {', '.join(taken)}); expected (plan, {', '.join(spec.names)})"
        )
    if kernel.backward is None:
        return Implementation(kernel, len(taken), ())

    count, found = (
        len(spec.backward_names) - len(spec.saves),
        _positional_names(kernel.backward, f"{where}: backward")[1:],
    )
    if len(found) < count or not set(found[count:]) <= set(spec.saves):
        expected = f"(plan, {', '.join(spec.backward_names)}), with the saved tensors that it needs under these names"
        raise PluginError(f"{where}: backward takes (plan, {', '.join(found)}); expected {expected}")
    return Implementation(kernel, len(taken), (*range(count), *map(spec.backward_names.index, found[count:])))


def _positional_names(function: Callable[..., Any], where: str) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise PluginError(f"{where} is {function!r}; expected a Python function with named parameters") from error
    for p in parameters:
        if p.kind is p.VAR_POSITIONAL or (p.kind is p.KEYWORD_ONLY and p.default is REQUIRED):
            raise PluginError(f"{where}: `{p.name}` is {p.kind.description}; expected named, positional parameters")
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
