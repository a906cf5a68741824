"""Fits an existing function, such as an autograd.Function or an op in torch.ops, to the contract of a kernel.

Only the spec says what is saved, so the function's own graph cannot pass through a checkpoint or a compiled graph.
There backward runs the function again, from the saved inputs. In plain eager mode a Tape keeps the graph instead.
"""

import dataclasses
import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.base.errors import PluginError
from opdock.runtime.plugins.kernel import Chip, Kernel, Refusal
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import BackwardStrides, Call, TensorMeta, takes_gradient
from opdock.runtime.schema.results import Results, as_tuple
from opdock.runtime.schema.signature import REQUIRED
from opdock.runtime.schema.spec import OpSpec


class _Open(threading.local):
    tape: "Tape | None" = None


_open = _Open()


class Tape:
    """The graph of one forward, for one backward. Inside `with tape:` the op's wrapped function takes it."""

    step: Callable[..., Any]  # the backward that goes with it

    def __init__(self, op: str) -> None:
        self.op = op
        self._inputs: Sequence[Any] = ()
        self._outputs: Results = ()
        self._versions: list[int] | None = None

    def __enter__(self) -> None:
        _open.tape = self

    def __exit__(self, *exception: object) -> None:
        _open.tape = None

    def fill(self, inputs: Sequence[Any], outputs: Results) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._versions = self._versions_now()

    def is_fresh(self) -> bool:
        """False once it is used, or the caller has changed a tensor that the function may have saved."""
        return self._versions == self._versions_now()

    def empty(self) -> tuple[Sequence[Any], Results]:
        graph = self._inputs, self._outputs
        self._inputs, self._outputs, self._versions = (), (), None
        return graph

    def _versions_now(self) -> list[int]:
        return [torch_private.version(tensor) for tensor in nested.only(Tensor, (*self._inputs, *self._outputs))]


class Plan:
    def __init__(self, call: Call, name: str) -> None:
        self.call, self._name = call, name

    def __repr__(self) -> str:
        return f"call {self._name}"


def is_existing(function: object) -> bool:
    """Whether it is an autograd.Function, the `apply` of one, or an op in torch.ops."""
    return _autograd_function(function) is not None or torch_private.schemas(function) is not None


def fit(spec: OpSpec, given: Kernel, where: str) -> tuple[Kernel, int]:
    """The kernel for one from `Kernel.from_function`, and how many of the op's parameters it takes."""
    if not callable(given.forward):
        raise PluginError(f"{where}: the function is {given.forward!r}; expected one that can be called")
    owner, arity = _autograd_function(given.forward), _arity(spec, given.forward, where)
    function = owner.apply if owner else given.forward
    name = getattr(owner or function, "__name__", type(function).__name__)
    has_backward = bool(given.backward and spec.differentiable)

    def plan(call: Call, chip: Chip) -> Plan | Refusal:
        # The function's backward takes any strides, so the user's plan cannot tie itself to some.
        call = dataclasses.replace(call, backward_strides=BackwardStrides({}))
        if isinstance(answer := given.plan(call, chip), Refusal):
            return answer
        if has_backward and call.needs_grad and (why := _why_not_again(spec, call)):
            return Refusal(why)
        return Plan(dataclasses.replace(call, backward_strides=None), name)

    run = partial(_run, spec, function, arity, where)

    # As lists, which core checks and mends at every call: the function was not written to return fresh, dense tensors.
    def forward(plan: Plan, *args: Any) -> list[Any]:
        return list(_forward(spec, run, plan.call, args))

    def backward(plan: Plan, *tensors: Any) -> list[Any]:
        return list(_backward(spec, run, where, plan.call, tensors))

    forward.__module__ = str(getattr(owner or function, "__module__", ""))  # its self-test waits for that import
    return Kernel(plan, forward, backward if has_backward else None), arity


def with_residuals(spec: OpSpec, call: Call, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Backward's tensors after a forward on a tape, with values in the residuals, for any kernel to read."""
    if not any(call.residuals):
        return tensors
    computed = dict(zip(spec.residuals, _residuals(spec, call, _saved_arguments(spec, call, tensors)), strict=True))
    named = [computed.get(name, tensor) for name, tensor in zip(spec.backward_names, tensors, strict=False)]
    return *named, *tensors[len(named) :]


def _autograd_function(function: object) -> Any:
    owner = getattr(function, "__self__", None) if getattr(function, "__name__", "") == "apply" else function
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _parameters(function: Any, where: str) -> list[tuple[str, bool]] | None:
    """The name of each positional parameter and whether it is required. None if it takes any number."""
    if (schemas := torch_private.schemas(function)) is not None:
        if len(schemas) != 1 or schemas[0].is_mutable:
            raise PluginError(f"{where}: {function} has several overloads or writes to an argument; expected neither")
        return [(a.name, not a.has_default_value()) for a in schemas[0].arguments if not a.kwarg_only]
    owner = _autograd_function(function)
    try:
        found = list(inspect.signature(owner.forward if owner else function).parameters.values())
    except (TypeError, ValueError) as error:
        raise PluginError(f"{where}: {function!r} has no signature; call it from a lambda that has one") from error
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in found):
        return None
    takes_ctx = bool(owner) and owner.setup_context is torch.autograd.Function.setup_context
    return [(p.name, p.default is REQUIRED) for p in found[takes_ctx:] if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _arity(spec: OpSpec, function: Any, where: str) -> int:
    """A parameter may have another name than the op's, unless it has a default: then it may be for something else."""
    parameters = _parameters(function, where)
    if parameters is None:
        return len(spec.names)
    names = [name for name, _ in parameters]
    matches = [required or name == own for (name, required), own in zip(parameters, spec.names, strict=False)]
    arity = [*matches, False].index(False)
    left_out = [required for _, required in parameters[arity:]] + [
        p.default is REQUIRED for p in spec.parameters[arity:]
    ]
    if any(left_out) or any(name in spec.names and name != own for name, own in zip(names, spec.names, strict=False)):
        raise PluginError(
            f"{where}: the function takes ({', '.join(names)}); expected ({', '.join(spec.names)}), in this order. "
            "Call it from a lambda that takes those"
        )
    return arity


def _unknown_inputs(spec: OpSpec, call: Call) -> list[str]:
    """The tensors whose values backward does not get."""
    unread = {spec.saves[position] for position in spec.unread_positions(call)}
    return [name for name in spec.tensor_names if call[name] is not None and (name in unread or name not in spec.saves)]


def _why_not_again(spec: OpSpec, call: Call) -> str:
    """If the gradients follow from the saved inputs alone, zeros can stand for the other floating-point ones."""
    results = dict(zip(spec.result_names, (*call.outputs, *call.residuals), strict=True))
    saves_a_result = any(results.get(name) for name in spec.saves)
    for name in _unknown_inputs(spec, call):
        if saves_a_result or not all(takes_gradient(meta.dtype) for meta in nested.only(TensorMeta, [call[name]])):
            return (
                f"its function cannot train, as {spec.name} does not save `{name}`, so a checkpoint or a compiled "
                "backward could not run it again; write a Kernel with a backward, or pass backward=False"
            )
    return ""


def _saved_arguments(spec: OpSpec, call: Call, tensors: Sequence[Any]) -> list[Any]:
    def zeros(meta: TensorMeta) -> Tensor:
        return meta.dense(keep_order=True).empty(call.device).zero_()

    saved, unknown = dict(zip(spec.backward_names, tensors, strict=False)), _unknown_inputs(spec, call)
    return [
        nested.each(TensorMeta, zeros, value) if name in unknown else saved.get(name, value)
        for name, value in call.args.items()
    ]


def _residuals(spec: OpSpec, call: Call, args: Sequence[Any]) -> Results:
    assert spec.forward is not None
    with torch.no_grad(), torch_private.without_autocast():
        found = as_tuple(spec.forward(call, *args))[len(spec.output_names) :]
        return tuple(m and m.empty(call.device).copy_(found[i]) for i, m in enumerate(call.residuals))


def _leaves(spec: OpSpec, args: Sequence[Any], trainable: frozenset[str]) -> list[Any]:
    def leaf(trains: bool, tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(trains and takes_gradient(tensor.dtype))

    pairs = zip(spec.names, args, strict=False)
    return [nested.each(Tensor, partial(leaf, name in trainable), value) for name, value in pairs]


def _run(spec: OpSpec, function: Callable[..., Any], arity: int, where: str, args: Sequence[Any]) -> Results:
    """The outputs, then the residuals if the function returns them."""
    pairs = zip(spec.names[:arity], args, strict=False)
    returned = function(*[list(value) if name in spec.list_names and value else value for name, value in pairs])
    results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if len(results) not in (len(spec.output_names), len(spec.result_names)):
        raise PluginError(f"{where} returned {len(results)} values; expected ({', '.join(spec.output_names)})")
    return results


def _take_tape(spec: OpSpec) -> Tape | None:
    """Only once, as the function may call ops, its own among them."""
    tape = _open.tape
    if tape is None or tape.op != spec.name:
        return None
    _open.tape = None
    return tape


def _forward(spec: OpSpec, run: Callable[..., Results], call: Call, args: Sequence[Any]) -> Results:
    tape, count = _take_tape(spec), len(spec.output_names)
    if tape is not None:
        with torch_private.with_autograd():
            leaves = _leaves(spec, args, call.needs_grad)
            results = run(leaves)
        tape.fill(leaves, results[:count])
    else:
        with torch.no_grad():
            results = run(_leaves(spec, args, frozenset()))
    results = nested.mapped(Tensor, Tensor.detach, results)
    if len(results) > count or not spec.residuals:
        return results
    if tape is not None or not any(call.residuals):
        return *results, *(meta and meta.empty(call.device) for meta in call.residuals)
    return *results, *_residuals(spec, call, (*args, *list(call.args.values())[len(args) :]))


def _backward(spec: OpSpec, run: Callable[..., Results], where: str, call: Call, tensors: Sequence[Any]) -> Results:
    tape, count = _take_tape(spec), len(spec.output_names)
    leaves: Sequence[Any]
    with torch_private.with_autograd():
        if tape is None:
            leaves = _leaves(spec, _saved_arguments(spec, call, tensors), call.needs_grad)
            outputs = run(leaves)
        else:
            leaves, outputs = tape.empty()
        pairs = zip(outputs, tensors[:count], strict=False)
        roots = {position: out for position, (out, grad) in enumerate(pairs) if grad is not None and out.requires_grad}
        named = dict(zip(spec.names, leaves, strict=False))
        inputs = {name: leaf for name, leaf in nested.named(Tensor, named.items()) if leaf.requires_grad}
        grads = [tensors[position] for position in roots]
        found = torch.autograd.grad([*roots.values()], [*inputs.values()], grads, allow_unused=True) if roots else ()
    gradients = {id(leaf): gradient for leaf, gradient in zip(inputs.values(), found, strict=False)}
    if missing := [f"`{name}`" for name, leaf in inputs.items() if gradients.get(id(leaf)) is None]:
        raise PluginError(
            f"{where} gave no gradient for {', '.join(missing)}. If the function has no backward, pass backward=False"
        )
    by_group = {spec.gradient_of[name]: named[name] for name in spec.names if name in call.needs_grad}
    return nested.mapped(
        Tensor, lambda leaf: gradients.get(id(leaf)), map(by_group.get, range(len(spec.differentiable)))
    )
