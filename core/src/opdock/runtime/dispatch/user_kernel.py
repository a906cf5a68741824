"""A bound kernel for an op that a library defines, whose function may turn out not to be pure."""

from functools import partial
from typing import Any

from torch import Tensor

from opdock.runtime.dispatch.bound_kernel import BoundKernel, after
from opdock.runtime.execution import reference
from opdock.runtime.execution.binding import Step
from opdock.runtime.plugins.kernel import Kernel
from opdock.runtime.schema.call import Call
from opdock.runtime.schema.results import Results
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.verify import purity


class BoundUserKernel(BoundKernel):
    """Where it `is_open`, the op's function can run in sight of autograd, through `open_forward`."""

    def _steps(self, kernel: Kernel | None, forward: Step, backward: Step) -> tuple[Step, Step]:
        spec, call, has_backward = self.spec, self.call, bool(kernel and kernel.backward)
        self.recomputes = not (spec.backward or has_backward)
        self.is_open = not (kernel or spec.forward or (spec.backward and call.needs_grad))
        self._open_forward = self._prepared(partial(_under_autograd, spec))
        # The steps that are still to be tried for side effects. Without `outputs`, meta tensors have shown forward's.
        self._untried = {"forward": kernel is None} if kernel is None or spec.outputs else {}
        if spec.backward and not has_backward:
            self._untried["backward"] = True

        if kernel:
            forward = partial(after, partial(purity.check_unfrozen, spec, call), forward)
        else:
            forward = partial(purity.watched, spec, "forward", forward)
        if self.recomputes:
            return forward, partial(_recompute, spec, call, kernel is None and spec.forward is None)
        if has_backward:
            return forward, partial(_with_first, len(spec.backward_names), backward)
        return forward, partial(purity.watched, spec, "backward", backward)

    def open_forward(self, *args: Any) -> Results:
        self._try("forward", args)
        return self._conform("forward", self._open_forward(*args), args)

    def _checked_forward(self, *args: Any) -> Results:
        self._try("forward", args)
        return super()._checked_forward(*args)

    def _checked_backward(self, *tensors: Any) -> Results:
        self._try("backward", tensors)
        return super()._checked_backward(*tensors)

    def _try(self, step: str, args: tuple[Any, ...]) -> None:
        if (serves := self._untried.get(step)) is not None:
            purity.check(self.spec, self.call, step, args, serves=serves)
            self._untried.pop(step, None)


def _under_autograd(spec: OpSpec, *args: Any) -> Results:
    """The caller may change an output in place, so it must not be a tensor that autograd has saved."""
    return tuple(t.clone() if isinstance(t, Tensor) and t.requires_grad else t for t in spec.run_reference(args))


def _recompute(spec: OpSpec, call: Call, same_code: bool, *tensors: Any) -> Any:
    count = len(spec.backward_names)
    guarded = purity.for_recomputing(spec, tensors[count:], same_code=same_code)
    return reference.backward(guarded, call, *tensors[:count])


def _with_first(count: int, step: Step, *args: Any) -> Any:
    return step(*args[:count])
