"""A call bound to its kernel and plan. Both lanes cache one per distinct call, and run it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opdock.runtime.base import caches, torch_private
from opdock.runtime.base.errors import CompileError
from opdock.runtime.execution import assertions, index_checks, reference
from opdock.runtime.execution.binding import Step, bind
from opdock.runtime.schema.call import Call, TensorMeta
from opdock.runtime.schema.results import Results, conform
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import note, recordings
from opdock.runtime.selection.policy import Policy
from opdock.runtime.selection.selector import announce
from opdock.runtime.verify import purity
from opdock.runtime.verify.self_test import select_tested


class BoundKernel:
    """Valid for one set of shapes, strides, dtypes and options, one policy and one autocast state.

    Cache it only if it `lasts`: it does not while a better kernel is waiting for its self-test.
    """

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
            self._disable(error)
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
            self._disable(error)  # residuals belong to the spec, so any kernel can take over here
            return self.backward(*tensors)
        return results

    def backward_as_declared(self, *tensors: Any) -> Results:
        """The same, checked every time: gradients come in any layout, and a graph relies on the declared one."""
        return conform(self.backward(*tensors), self._gradients, tensors, self.call.device, self.spec.name)

    def _choose(self) -> None:
        spec, call, policy = self.spec, self.call, Policy.decode(self.policy)
        self.decision, self._candidate, self.lasts = select_tested(spec, call, policy)
        announce(spec, self.decision, call, policy)
        forward, backward = bind(spec, call, self._candidate, self.decision.plan)
        kernel = self._candidate.implementation.kernel if self._candidate else None
        self.check_indices = index_checks.for_call(spec, call, kernel)
        self.recomputes = not (spec.backward or (kernel and kernel.backward))
        self.open_forward: Step | None = None  # for a library's op: its function, in sight of autograd
        if not spec.is_built_in:
            if kernel:
                forward = partial(_after, partial(purity.check_unfrozen, spec, call), forward)
            else:
                forward = partial(purity.watched, spec, "forward", forward)
            if self.recomputes:
                backward = partial(_recompute, spec, call, kernel is None and spec.forward is None)
            elif kernel and kernel.backward:
                backward = partial(_with_first, len(spec.backward_names), backward)
            else:
                backward = partial(purity.watched, spec, "backward", backward)
        if assertions.is_deferred(call.device):
            backward = partial(assertions.unless_failed, call.device, backward)
        self._gradients = spec.gradient_metas(call)
        self.trusted_forward: Step | None = None
        self.trusted_backward: Step | None = None
        self._checked_forward = self._checked("forward", self._prepared(forward), spec.result_metas(call))
        self._checked_backward = self._checked("backward", backward, self._gradients)
        if not spec.is_built_in:
            if kernel is None or spec.outputs:  # otherwise meta tensors have shown what the reference does
                self._check_purity_first("_checked_forward", "forward", serves=kernel is None)
            if spec.backward and not (kernel and kernel.backward):
                self._check_purity_first("_checked_backward", "backward", serves=True)
            if not (kernel or spec.forward or (spec.backward and call.needs_grad)):
                step = self._prepared(partial(_under_autograd, spec))
                self.open_forward = self._checked("forward", step, spec.result_metas(call))
                self._check_purity_first("open_forward", "forward", serves=True)

    def _prepared(self, forward: Step) -> Step:
        if self.check_indices:
            forward = partial(_after, self.check_indices, forward)
        if assertions.is_deferred(self.call.device):
            forward = partial(assertions.unless_failed, self.call.device, forward)
        return partial(_without_autocast, forward) if self._autocast else forward

    def _check_purity_first(self, attribute: str, name: str, *, serves: bool) -> None:
        """The check then takes itself out, so that later calls do not pass through it."""
        step = getattr(self, attribute)

        def first(*args: Any) -> Any:
            purity.check(self.spec, self.call, name, args, serves=serves)
            setattr(self, attribute, step)
            return step(*args)

        setattr(self, attribute, first)

    def _checked(self, name: str, step: Step, expected: Sequence[tuple[str, TensorMeta | None]]) -> Step:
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

    def _disable(self, error: CompileError) -> None:
        if self._candidate is None:
            raise error
        variant = self._candidate.variant(self.call)
        self._candidate.plugin.disabled[variant] = f"it failed to compile in {variant}: {error}"
        caches.invalidate()
        self._choose()


def _under_autograd(spec: OpSpec, *args: Any) -> Results:
    """The caller may change an output in place, so it must not be a tensor that autograd has saved."""
    return tuple(t.clone() if isinstance(t, Tensor) and t.requires_grad else t for t in spec.run_reference(args))


def _recompute(spec: OpSpec, call: Call, same_code: bool, *tensors: Any) -> Any:
    count = len(spec.backward_names)
    guarded = purity.for_recomputing(spec, tensors[count:], same_code=same_code)
    return reference.backward(guarded, call, *tensors[:count])


def _with_first(count: int, step: Step, *args: Any) -> Any:
    return step(*args[:count])


def _after(check: Step, step: Step, *args: Any) -> Any:
    check(*args)
    return step(*args)


def _without_autocast(step: Step, *args: Any) -> Results:
    with torch_private.without_autocast():
        results: Results = step(*args)
    return results
