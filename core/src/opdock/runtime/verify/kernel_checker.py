"""One kernel run on one sample, outside autograd, beside fp64. The self-test and the conformance suite use it."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.base.errors import PluginError
from opdock.runtime.execution.binding import bind
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema.call import TensorMeta
from opdock.runtime.schema.results import conform
from opdock.runtime.schema.samples import Arguments, Placed, bits, maker
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.policy import Policy
from opdock.runtime.selection.selector import Candidate, select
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
            name for name in trainable if named[name] is not None and named[name].is_floating_point()
        )
        metas = [TensorMeta.of(value) if isinstance(value, Tensor) else value for value in sample]
        self.call = spec.call_from_metas(metas, device, needs_grad)
        decision, self.candidate = select(spec, self.call, Policy(backend))
        reasons = (r.reason for r in decision.rejected if f"{r.plugin}/{r.kernel}" == backend)
        self.refusal = None if self.candidate or backend == REFERENCE else next(reasons, "it has no such kernel")
        candidate = _read_only(spec, self.candidate) if self.candidate and read_only else self.candidate
        self._forward, self._backward = bind(spec, self.call, candidate, decision.plan)
        self.grads = self.make_grads(maker(self.call.dtype, seed=1))

    def make_grads(self, make: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        """A gradient for each output, laid out as the output is."""
        outputs = self.call.outputs if self.call.needs_grad else ()
        return tuple(meta.empty(torch.device("cpu")).copy_(make(*meta.shape, dtype=meta.dtype)) for meta in outputs)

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

        def step(name: str, function: Callable[..., Any], args: Arguments, metas: Any) -> dict[str, Any]:
            with torch.no_grad(), torch_private.without_autocast(), around or contextlib.nullcontext():
                returned = function(*args)
            return dict(zip(dict(metas), conform(returned, metas, args, call.device, f"its {name}"), strict=True))

        results = step("forward", self._forward, arguments.values, spec.result_metas(call))
        if call.needs_grad:
            everything = dict(zip(spec.names, arguments.values, strict=True)) | results
            saved = [None if everything[n] is None else before_backward(n, everything[n]) for n in spec.saves]
            results |= step("backward", self._backward, (*incoming.values, *saved), spec.gradient_metas(call))
        return Run({name: tensor for name, tensor in results.items() if tensor is not None}, arguments, incoming)

    def changed(self, run: Run) -> list[str]:
        """The inputs and incoming gradients that `run` wrote to, or beside."""
        inputs = [f"`{self.spec.names[position]}`" for position in run.arguments.changed()]
        return inputs + [f"the gradient of `{self.spec.output_names[position]}`" for position in run.grads.changed()]

    def exact(self, sample: Arguments | None = None, grads: Sequence[Tensor] | None = None) -> dict[str, Tensor]:
        return accuracy.exact_results(self.spec, sample or self.sample, self.call.needs_grad, grads or self.grads)

    def mismatch(self, found: dict[str, Tensor], exact: dict[str, Tensor]) -> str | None:
        return accuracy.first_mismatch(self.spec, self.call.dtype, found, exact)


def _read_only(spec: OpSpec, candidate: Candidate) -> Candidate:
    """The kernel's own functions are watched, because a copy made for its `requires` would hide a write."""
    implementation = candidate.implementation
    kernel, saved = implementation.kernel, [spec.backward_names[position] for position in implementation.backward_takes]
    forward = partial(_watched, "forward", kernel.forward, spec.names)
    backward = partial(_watched, "backward", kernel.backward, saved) if kernel.backward else None
    kernel = replace(kernel, forward=forward, backward=backward)
    return replace(candidate, implementation=replace(implementation, kernel=kernel))


def _watched(step: str, function: Callable[..., Any], names: Sequence[str], plan: Any, *args: Any) -> Any:
    tensors = {name: value for name, value in zip(names, args, strict=False) if isinstance(value, Tensor)}
    before = {name: bits(tensor) for name, tensor in tensors.items()}
    returned = function(plan, *args)
    if written := [f"`{name}`" for name, tensor in tensors.items() if not torch.equal(bits(tensor), before[name])]:
        raise PluginError(f"its {step} wrote to {', '.join(written)}")
    return returned
