"""A call bound to its kernel and plan. Eager and compiled code both find one in the cache, and run it."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from operator import itemgetter
from typing import Any

from torch import Tensor

from opdock.runtime.base import caches, torch_private
from opdock.runtime.base.errors import CompileError
from opdock.runtime.execution import assertions, index_checks
from opdock.runtime.execution.binding import Step, bind, unexpected_strides
from opdock.runtime.plugins.kernel import Kernel
from opdock.runtime.plugins.wrapped import Tape
from opdock.runtime.schema.call import Call, Strides, strides_of
from opdock.runtime.schema.results import Results, conform
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import Cause, note, recordings
from opdock.runtime.selection.fallbacks import announce
from opdock.runtime.selection.policy import Policy
from opdock.runtime.selection.selector import select
from opdock.runtime.verify import self_test

_picker = cache(itemgetter)  # a template can share only what is the same object for every size


class BoundKernel:
    """Valid for one set of shapes, strides, dtypes and options, one policy and one autocast state.

    A template rebuilds it for other sizes, so it refers to itself nowhere. Those copies share `trusted`, which says for
    "forward" and "backward" whether the kernel's results came as declared. `find` is `KernelCache.find_for`.
    """

    trusted_forward: Step | None = None
    trusted_backward: Step | None = None
    _as_declared: Any = None

    def __init__(
        self,
        spec: OpSpec,
        call: Call,
        policy: str,
        find: Callable[..., "BoundKernel"],
        trusted: dict[str, bool],
        backward_strides: Mapping[str, Strides | None],
    ) -> None:
        self.spec, self.call, self.policy, self._find, self._trusted = spec, call, policy, find, trusted
        self.options = tuple(call[parameter.name] for parameter in spec.parameters if not parameter.is_tensor)
        self.differentiates, self.unread = bool(call.needs_grad), spec.unread_positions(call)
        self.ungraded = spec.ungraded(call)
        # From (*gradients, None) to what autograd takes: None for the bound kernel, then one for each argument.
        self.spread = _picker(-1, *(spec.gradient_of[n] if n in call.needs_grad else -1 for n in spec.names))
        self._autocast = torch_private.any_autocast()
        self._choose(backward_strides)

    def announce(self) -> None:
        announce(self.spec, self.decision, self.call, Policy.decode(self.policy))

    def forward(self, *args: Any) -> Results:
        """The outputs, then the residuals."""
        try:
            results: Results = (self.trusted_forward or self._checked_forward)(*args)
        except CompileError as error:
            self._disable(error, {})
            return self.forward(*args)
        if recordings:
            note(self.decision)
        return results

    def backward(self, *tensors: Any) -> Results:
        """From the outputs' gradients and the saved tensors, one gradient or None per differentiable input."""
        for position, strides in self._assumed:
            value = tensors[position]
            if (strides_of(value) if type(value) is tuple else value.stride()) != strides:
                return self._for_strides_of(tensors).backward(*tensors)
        step = self.trusted_backward or self._checked_backward
        try:
            results: Results = without_autocast(step, *tensors) if torch_private.any_autocast() else step(*tensors)
        except CompileError as error:  # residuals belong to the spec, so any kernel can take over here
            self._disable(error, unexpected_strides(self.spec, self.call, tensors))
            return self.backward(*tensors)
        return results

    def forward_on(self, tape: Tape, *args: Any) -> Results:
        """Where it `wraps_backward`. If the function fills the tape, the residuals may hold no values."""
        tape.step = self._backward  # this kernel's, even if another has replaced it by then
        with tape:
            return self.forward(*args)

    def backward_on(self, tape: Tape, *tensors: Any) -> Results:
        spec, call = self.spec, self.call
        with tape:
            returned = without_autocast(tape.step, *tensors)
        return conform(returned, spec.gradient_names, call.gradients, tensors, call.device, self._who[1])

    def backward_as_declared(self, *tensors: Any) -> Results:
        """The same, checked for each layout that the gradients come in, as a graph relies on the declared one."""
        returned, spec, call = self.backward(*tensors), self.spec, self.call
        layout = self.trusted_backward, [t.stride() if type(t) is Tensor else strides_of(t) for t in tensors]
        if layout == self._as_declared:
            return returned
        results = conform(returned, spec.gradient_names, call.gradients, tensors, call.device, spec.name)
        if results is returned and self.trusted_backward:
            self._as_declared = layout
        return results

    def _choose(self, backward_strides: Mapping[str, Strides | None]) -> None:
        spec, call, policy = self.spec, self.call, Policy.decode(self.policy)
        admit = partial(self_test.admit, spec, call)
        self.decision, planned = select(spec, call, policy, admit=admit, backward_strides=backward_strides)
        name = f"{self.decision.plugin}/{self.decision.kernel}"
        self._who = tuple(f"{spec.name}: the {step} of {name}" for step in ("forward", "backward"))
        waits = any(rejection.cause in (Cause.WAITING, Cause.TRACING) for rejection in self.decision.rejected)
        self.lasts = not (waits or self_test.is_running())  # only then may it be cached
        self._candidate = planned.candidate if planned else None
        self._assumed = planned.assumed if planned else ()
        kernel = self._candidate.implementation.kernel if self._candidate else None
        self.check_indices = index_checks.for_call(spec, call, kernel)
        self._guard = index_checks.if_refused if index_checks.raises_itself(call, kernel) else after
        forward, backward = self._steps(kernel, *bind(spec, call, planned))
        if assertions.is_deferred(call.device):
            backward = partial(assertions.unless_failed, call.device, backward)
        self._forward, self._backward = self._prepared(forward), backward
        self.wraps_backward = bool(self._candidate and self._candidate.implementation.wraps_backward)

    def _steps(self, kernel: Kernel | None, forward: Step, backward: Step) -> tuple[Step, Step]:
        return forward, backward

    def _prepared(self, forward: Step) -> Step:
        if self.check_indices:
            forward = partial(self._guard, self.check_indices, forward)
        if assertions.is_deferred(self.call.device):
            forward = partial(assertions.unless_failed, self.call.device, forward)
        return partial(without_autocast, forward) if self._autocast else forward

    def _checked_forward(self, *args: Any) -> Results:
        """With its results checked and mended. A plugin's kernel that needs no mending is checked only once."""
        results: Results = self._forward(*args)
        if not self._trusted.get("forward"):
            return self._conform("forward", results, args)
        self.trusted_forward = self._forward
        return results

    def _checked_backward(self, *tensors: Any) -> Results:
        results: Results = self._backward(*tensors)
        if not self._trusted.get("backward"):
            return self._conform("backward", results, tensors)
        self.trusted_backward = self._backward
        return results

    def _conform(self, step: str, returned: Any, given: tuple[Any, ...]) -> Results:
        spec, call = self.spec, self.call
        if step == "forward":
            names, metas = spec.result_names, call.outputs + call.residuals
        else:
            names, metas = spec.gradient_names, call.gradients
        results = conform(returned, names, metas, given, call.device, self._who[step == "backward"])
        is_like_a_kernel = spec.is_built_in and spec.forward and not spec.needs_kernel
        if (self._candidate or is_like_a_kernel) and not call.debug:
            self._trusted.setdefault(step, results is returned)
        return results

    def _for_strides_of(self, tensors: tuple[Any, ...]) -> "BoundKernel":
        """Gradients come in any layout, and hooks may repack saved tensors. That is another call, found like any."""
        key = tuple([t.stride() if type(t) is Tensor else strides_of(t) for t in tensors])
        others = vars(self).setdefault("_others", {})
        if (other := others.get(key)) is None:
            call, strides = self.call, unexpected_strides(self.spec, self.call, tensors)
            other = self._find(self.policy, list(call.args.values()), call.device, call.needs_grad, strides)
            if other.lasts:
                others[key] = other
        return other  # type: ignore[no-any-return]

    def _disable(self, error: CompileError, backward_strides: Mapping[str, Strides | None]) -> None:
        if self._candidate is None:
            raise error
        variant = self._candidate.variant(self.call)
        self._candidate.plugin.disabled[variant] = f"it failed to compile in {variant}: {error}"
        caches.invalidate()
        self._trusted, self.trusted_forward, self.trusted_backward = {}, None, None
        self._choose(backward_strides)
        self.announce()


def after(check: Step, step: Step, *args: Any) -> Any:
    check(*args)
    return step(*args)


def without_autocast(step: Step, *args: Any) -> Results:
    with torch_private.without_autocast():
        results: Results = step(*args)
    return results
