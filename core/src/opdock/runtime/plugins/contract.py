"""Checks a Kernel's functions against its op, so that a mistake is caught when the kernel is registered."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opdock.runtime.base.errors import PluginError
from opdock.runtime.plugins import wrapped
from opdock.runtime.plugins.kernel import FunctionKernel, Kernel
from opdock.runtime.schema.call import Call
from opdock.runtime.schema.signature import REQUIRED
from opdock.runtime.schema.spec import OpSpec

_HINT = "`Kernel.from_function` makes a kernel of an existing function, with its own backward"


@dataclass(frozen=True)
class Implementation:
    """A checked Kernel. Ops gain parameters only at the end, so an older kernel takes a prefix of them."""

    kernel: Kernel
    forward_arity: int
    backward_parameters: tuple[str, ...]  # after the plan: output gradients under any names, then saved tensors
    wraps_backward: bool = False  # its backward is autograd's, through an existing function

    def backward_takes(self, spec: OpSpec, call: Call) -> tuple[int, ...]:
        """Positions in `spec.backward_names`."""
        if self.wraps_backward:
            return tuple(range(len(spec.backward_names)))
        graded = spec.graded(call)
        return *graded, *map(spec.backward_names.index, self.backward_parameters[len(graded) :])

    def backward_problem(self, spec: OpSpec, call: Call) -> str:
        """Only a call's dtypes say which outputs have gradients, so registration cannot rule this out."""
        if self.wraps_backward or not (self.kernel.backward and call.needs_grad):
            return ""
        outputs = [spec.output_names[position] for position in spec.graded(call)]
        found = self.backward_parameters
        return "" if _fits(spec, found, len(outputs)) else _wrong_backward(spec, found, outputs)


def check_kernel(spec: OpSpec, kernel: object, label: str) -> Implementation:
    where = f"{label} for {spec.name}"
    if not isinstance(kernel, Kernel):
        hint = f". {_HINT}" * callable(kernel)
        raise PluginError(f"{where} has type {type(kernel).__name__}; expected an opdock.plugin.Kernel{hint}")
    if not callable(kernel.plan):
        raise PluginError(f"{where}: plan is {kernel.plan!r}; expected a function (call, chip)")
    if isinstance(kernel, FunctionKernel):
        fitted, arity = wrapped.fit(spec, kernel, where)
        return Implementation(fitted, arity, (), wraps_backward=fitted.backward is not None)
    if wrapped.is_existing(kernel.forward):
        raise PluginError(f"{where}: forward is {kernel.forward!r}, which takes no plan. {_HINT}")

    taken = _positional_names(kernel.forward, f"{where}: forward")[1:]
    later = spec.parameters[len(taken) :]
    if taken != spec.names[: len(taken)] or any(parameter.default is REQUIRED for parameter in later):
        raise PluginError(
            f"{where}: forward takes (plan, {', '.join(taken)}); expected (plan, {', '.join(spec.names)})"
        )
    if kernel.backward is None:
        return Implementation(kernel, len(taken), ())

    found = _positional_names(kernel.backward, f"{where}: backward")[1:]
    outputs = [name for name in spec.output_names if name not in spec.non_differentiable]
    if not any(_fits(spec, found, count) for count in range(min(1, len(outputs)), len(outputs) + 1)):
        raise PluginError(f"{where}: {_wrong_backward(spec, found, outputs)}")
    return Implementation(kernel, len(taken), found)


def _fits(spec: OpSpec, found: tuple[str, ...], gradients: int) -> bool:
    return len(found) >= gradients and set(found[gradients:]) <= set(spec.saves)


def _wrong_backward(spec: OpSpec, found: tuple[str, ...], outputs: list[str]) -> str:
    names = ", ".join([*(f"grad_{name}" for name in outputs), *spec.saves])
    expected = f"(plan, {names}), with the saved tensors that it needs under these names"
    return f"backward takes (plan, {', '.join(found)}); expected {expected}"


def _positional_names(function: Callable[..., Any], where: str) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise PluginError(f"{where} is {function!r}; expected a Python function with named parameters") from error
    for p in parameters:
        if p.kind is p.VAR_POSITIONAL or (p.kind is p.KEYWORD_ONLY and p.default is REQUIRED):
            raise PluginError(f"{where}: `{p.name}` is {p.kind.description}; expected named, positional parameters")
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
