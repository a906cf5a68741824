"""One kernel run on one sample, outside autograd, beside fp64. The self-test and the conformance suite use it."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.base.errors import PluginError
from opdock.runtime.execution.binding import bind, unexpected_strides
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import Call, Strides, metas_of, strides_of
from opdock.runtime.schema.results import conform
from opdock.runtime.schema.samples import Arguments, Placed, bits, maker
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import Cause
from opdock.runtime.selection.selector import Candidate, Objection, Planned, outside_entry, plan_with
from opdock.runtime.verify import accuracy


@dataclass(frozen=True)
class Run:
    results: dict[str, Tensor]  # outputs, residuals and gradients by name, on the device
    arguments: Placed
    grads: Placed


class KernelChecker:
    """`backend` is "plugin/kernel" or "reference". `trainable` names the inputs to differentiate, where they can be.

    With `read_only`, a kernel that writes to a tensor that it is given raises PluginError. That waits for the device.
    """

    def __init__(
        self,
        spec: OpSpec,
        sample: Arguments,
        device: torch.device,
        backend: str,
        trainable: Iterable[str],
        *,
        read_only: bool = False,
    ) -> None:
        self.spec, self.sample = spec, sample
        named = dict(zip(spec.names, sample, strict=True))
        needs_grad = frozenset(
            name for name in trainable if any(t.is_floating_point() for t in nested.only(Tensor, [named[name]]))
        )
        self.call = spec.call_from_metas(metas_of(sample), device, needs_grad)
        self._backend, self._read_only = backend, read_only
        outcome = self._plan({})
        self.planned = outcome if isinstance(outcome, Planned) else None
        objection = None if isinstance(outcome, Planned) else outcome
        self.cause: Cause | None = objection[0] if objection else None
        self.refusal: str | None = objection[1] if objection else None
        self._forward = bind(spec, self.call, self.planned)[0]
        self.grads = self.make_grads(maker(self.call.dtype, seed=1))

    def _plan(self, backward_strides: Mapping[str, Strides | None]) -> Planned | Objection | None:
        spec, call = self.spec, self.call
        if self._backend == REFERENCE:
            return None
        outcome: Planned | Objection = Cause.UNSUPPORTED, "it has no such kernel"
        for plugin, entry in registry.entries_for(spec.name):
            if f"{plugin.name}/{entry.name}" == self._backend:
                outcome = outside_entry(entry, call) or plan_with(spec, call, plugin, entry, backward_strides)
                if isinstance(outcome, Planned) or outcome[0] is not Cause.OTHER_DEVICE:
                    break
        if isinstance(outcome, Planned) and self._read_only:
            return outcome._replace(candidate=_read_only(spec, call, outcome.candidate))
        return outcome

    def _backward(self, *tensors: Any) -> Any:
        planned = self.planned
        if planned and any(strides_of(tensors[position]) != strides for position, strides in planned.assumed):
            outcome = self._plan(unexpected_strides(self.spec, self.call, tensors))
            planned = outcome if isinstance(outcome, Planned) else None
        return bind(self.spec, self.call, planned)[1](*tensors)

    def make_grads(self, make: Callable[..., Tensor]) -> tuple[Any, ...]:
        """A gradient for each output, laid out as the output is, or None if it has none."""
        outputs, ungraded = self.call.outputs if self.call.needs_grad else (), self.spec.ungraded(self.call)
        return tuple(
            None if position in ungraded else meta.empty(torch.device("cpu")).copy_(make(*meta.shape, dtype=meta.dtype))
            for position, meta in enumerate(outputs)
        )

    def run(
        self,
        sample: Arguments | None = None,
        grads: Sequence[Tensor] | None = None,
        *,
        around: contextlib.AbstractContextManager[Any] | None = None,
        before_backward: Callable[[str, Tensor], Tensor] = lambda name, saved: saved,
    ) -> Run:
        """Forward, and backward if a gradient is needed. Another `sample` must have the same shapes and strides."""
        spec, call = self.spec, self.call
        arguments, incoming = Placed(sample or self.sample, call.device), Placed(grads or self.grads, call.device)

        def step(name: str, function: Callable[..., Any], args: Arguments, names: Any, metas: Any) -> dict[str, Any]:
            with torch.no_grad(), torch_private.without_autocast(), around or contextlib.nullcontext():
                returned = function(*args)
            return dict(zip(names, conform(returned, names, metas, args, call.device, f"its {name}"), strict=True))

        results = step("forward", self._forward, arguments.values, spec.result_names, call.outputs + call.residuals)
        if call.needs_grad:
            everything = dict(zip(spec.names, arguments.values, strict=True)) | results
            kept = [everything[name] for name in spec.saves]
            given = (before_backward(*pair) for pair in nested.named(Tensor, zip(spec.saves, kept, strict=True)))
            saved = nested.mapped(Tensor, lambda _: next(given), kept)
            results |= step("backward", self._backward, (*incoming.values, *saved), spec.gradient_names, call.gradients)
        return Run(dict(nested.named(Tensor, results.items())), arguments, incoming)

    def changed(self, run: Run) -> list[str]:
        """The inputs and incoming gradients that `run` wrote to, or beside."""
        inputs = [f"`{self.spec.names[position]}`" for position in run.arguments.changed()]
        return inputs + [f"the gradient of `{self.spec.output_names[position]}`" for position in run.grads.changed()]

    def exact(self, sample: Arguments | None = None, grads: Sequence[Tensor] | None = None) -> dict[str, Tensor]:
        return accuracy.exact_results(self.spec, sample or self.sample, self.call.needs_grad, grads or self.grads)

    def mismatch(self, found: dict[str, Tensor], exact: dict[str, Tensor]) -> str | None:
        return accuracy.first_mismatch(self.spec, self.call.dtype, found, exact)


def _read_only(spec: OpSpec, call: Call, candidate: Candidate) -> Candidate:
    """The kernel's own functions are watched, because a copy made for its `requires` would hide a write."""
    implementation = candidate.implementation
    kernel, taken = implementation.kernel, implementation.backward_takes(spec, call) if call.needs_grad else ()
    saved = [spec.backward_names[position] for position in taken]
    forward = partial(_watched, "forward", kernel.forward, spec.names)
    backward = partial(_watched, "backward", kernel.backward, saved) if kernel.backward else None
    kernel = replace(kernel, forward=forward, backward=backward)
    return replace(candidate, implementation=replace(implementation, kernel=kernel))


def _watched(step: str, function: Callable[..., Any], names: Sequence[str], plan: Any, *args: Any) -> Any:
    tensors = dict(nested.named(Tensor, zip(names, args, strict=False)))
    before = {name: bits(tensor) for name, tensor in tensors.items()}
    returned = function(plan, *args)
    if written := [f"`{name}`" for name, tensor in tensors.items() if not torch.equal(bits(tensor), before[name])]:
        raise PluginError(f"its {step} wrote to {', '.join(written)}")
    return returned
