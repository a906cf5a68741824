"""A call bound to its kernel and plan. Both lanes cache one per distinct call, and run it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opdock.runtime import caches, reference, registry, torch_private
from opdock.runtime.call import Call, TensorMeta
from opdock.runtime.decision import note, recordings
from opdock.runtime.errors import CompileError
from opdock.runtime.policy import Policy
from opdock.runtime.results import Results, conform
from opdock.runtime.selection import Candidate, announce, select
from opdock.runtime.spec import OpSpec
from opdock.runtime.streams import Streams

_Step = Callable[..., Any]


class Route:
    """Valid for one set of shapes, strides, dtypes and options, one policy and one autocast state."""

    def __init__(self, spec: OpSpec, call: Call, policy: str) -> None:
        self.spec, self.call, self.policy = spec, call, policy
        self.differentiates = bool(call.needs_grad)
        self._autocast = torch_private.any_autocast()
        self._choose()

    def forward(self, *args: Any) -> Results:
        """The outputs, then the residuals."""
        try:
            results: Results = (self.trusted_forward or self._checked_forward)(*args)
        except CompileError as error:
            self._set_aside(error)
            return self.forward(*args)
        if recordings:
            note(self.decision)
        return results

    def backward(self, *tensors: Any) -> Results:
        """From the outputs' gradients and the saved tensors, one gradient or None per differentiable input."""
        step = self.trusted_backward or self._checked_backward
        try:
            results: Results = _without_autocast(step, *tensors) if torch_private.any_autocast() else step(*tensors)
        except CompileError as error:
            self._set_aside(error)  # residuals belong to the spec, so any kernel can take over here
            return self.backward(*tensors)
        return results

    def backward_as_declared(self, *tensors: Any) -> Results:
        """The same, checked every time: gradients come in any layout, and a graph relies on the declared one."""
        return conform(self.backward(*tensors), self._gradients, tensors, self.call.device, self.spec.name)

    def _choose(self) -> None:
        spec, call, policy = self.spec, self.call, Policy.decode(self.policy)
        decision, candidate = select(spec, call, policy)
        announce(decision, call, policy)
        self.decision, self._candidate = decision, candidate
        forward: _Step = partial(reference.forward, spec, call)
        backward: _Step = partial(reference.backward, spec, call)
        if candidate:
            implementation = candidate.implementation
            kernel = implementation.kernel
            forward = self._adapt(candidate, kernel.forward, implementation.forward_arity, len(spec.names))
            if kernel.backward and self.differentiates:
                given = len(spec.output_names) + len(spec.saves)
                backward = self._adapt(candidate, kernel.backward, implementation.backward_arity, given)
        if self._autocast:
            forward = partial(_without_autocast, forward)
        results = zip((*spec.output_names, *spec.residuals), (*call.outputs, *call.residuals), strict=True)
        self._gradients = [(f"grad_{g[0]}", meta) for g, meta in zip(spec.differentiable, call.gradients, strict=True)]
        self.trusted_forward: _Step | None = None
        self.trusted_backward: _Step | None = None
        self._checked_forward = self._checked("forward", forward, list(results))
        self._checked_backward = self._checked("backward", backward, self._gradients)

    def _adapt(self, candidate: Candidate, function: _Step, arity: int, given: int) -> _Step:
        """Add only what this kernel needs from core, so that the usual call goes straight to it."""
        step: _Step = partial(function, self.decision.plan)
        if arity < given:
            step = partial(_with_first, step, arity)
        requires = candidate.claim.requires
        if requires.get("contiguous") or requires.get("alignment"):
            step = partial(_with_copies, step, requires)
        device = self.call.device
        streams = None if device.index is None else registry.streams_for(device.type)
        if streams and streams.device_count() > 1:
            step = partial(_on_device, step, streams, device.index)
        return step

    def _checked(self, name: str, step: _Step, expected: Sequence[tuple[str, TensorMeta | None]]) -> _Step:
        """`step` with its results checked and mended. A plugin's kernel that needs no mending is checked only once."""
        who = f"{self.spec.name}: the {name} of {self.decision.plugin}/{self.decision.kernel}"
        device, may_trust = self.call.device, self._candidate is not None and not self.call.debug

        def checked(*args: Any) -> Results:
            nonlocal may_trust
            returned = step(*args)
            results = conform(returned, expected, args, device, who)
            may_trust = may_trust and results is returned
            if may_trust:
                setattr(self, f"trusted_{name}", step)
            return results

        return checked

    def _set_aside(self, error: CompileError) -> None:
        if self._candidate is None:
            raise error
        claim = self._candidate.claim
        self._candidate.plugin.set_aside[claim.op, claim.name] = f"it failed to compile: {error}"
        caches.invalidate()
        self._choose()


def _without_autocast(step: _Step, *args: Any) -> Results:
    with torch_private.without_autocast():
        results: Results = step(*args)
    return results


def _with_first(step: _Step, count: int, *args: Any) -> Any:
    return step(*args[:count])


def _with_copies(step: _Step, requires: Mapping[str, Any], *args: Any) -> Any:
    def prepare(tensor: Tensor) -> Tensor:
        if requires.get("contiguous"):
            tensor = tensor.contiguous()
        if tensor.data_ptr() % requires.get("alignment", 1) == 0:
            return tensor
        # The plan was made for these strides, so the span of memory is copied and the strides are kept.
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())

    return step(*(prepare(value) if isinstance(value, Tensor) else value for value in args))


def _on_device(step: _Step, streams: Streams, index: int, *args: Any) -> Any:
    previous = streams.current_device()
    if previous == index:
        return step(*args)
    streams.set_device(index)
    try:
        return step(*args)
    finally:
        streams.set_device(previous)
