"""Holds a call to its op's rules for indices: by reading them on the CPU, and by an assertion on an accelerator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opdock.runtime.execution import assertions
from opdock.runtime.plugins.kernel import Kernel
from opdock.runtime.schema.call import Call, IndexRule
from opdock.runtime.schema.spec import OpSpec


def for_call(spec: OpSpec, call: Call, kernel: Kernel | None) -> Callable[..., None] | None:
    """What to run on this call's arguments before `kernel`, or before the reference."""
    waits_anyway = kernel is None and not spec.capturable
    if call.debug or call.device.type == "cpu" or waits_anyway:
        return partial(_read, spec, call) if spec.index_rules or spec.check_indices else None
    return partial(_assert, spec) if spec.index_rules and not (kernel and kernel.checks_indices) else None


def raises_itself(call: Call, kernel: Kernel | None) -> bool:
    return bool(kernel and kernel.checks_indices) and call.device.type == "cpu" and not call.debug


def if_refused(check: Callable[..., None], step: Callable[..., Any], *args: Any) -> Any:
    """Run a kernel that raises for a bad index. Only then is the check run, to name the argument and the value."""
    try:
        return step(*args)
    except IndexError as error:
        refusal = error
    check(*args)
    raise refusal


def _read(spec: OpSpec, call: Call, *args: Any) -> None:
    for rule in spec.index_rules(dict(zip(spec.names, args, strict=True))) if spec.index_rules else ():
        rule.require(spec.name)
    if spec.check_indices:
        spec.check_indices(call, *args)


def _assert(spec: OpSpec, *args: Any) -> None:
    assert spec.index_rules
    for rule in spec.index_rules(dict(zip(spec.names, args, strict=True))):
        assertions.assert_all(rule.good, _message(spec, rule))


def as_aten(spec: OpSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, checked in a way that torch.func and Dynamo can follow."""
    checked = dict(arguments)
    for rule in spec.index_rules(arguments) if spec.index_rules else ():
        checked[rule.name] = assertions.checked(checked[rule.name], rule.good, _message(spec, rule))
    return checked


def on_any_path(spec: OpSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    """The checked arguments of a call that no one kernel serves, in eager or traced code."""
    if not torch.compiler.is_compiling():
        call = spec.call([arguments[name] for name in spec.names], frozenset())
        if check := for_call(spec, call, None):
            check(*[arguments[name] for name in spec.names])
        return arguments
    return as_aten(spec, arguments)


def _message(spec: OpSpec, rule: IndexRule) -> str:
    found = f"{spec.name}: `{rule.name}` holds a bad value"
    return found if torch.compiler.is_compiling() else f"{found}; expected {rule.expected}"  # its sizes may be symbolic
