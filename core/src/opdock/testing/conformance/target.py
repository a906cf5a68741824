"""What one group of cases examines: a kernel, an op and a dtype on a device."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn
from unittest import SkipTest

import torch
from torch import Tensor

from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.plugins.manifest import ManifestEntry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema import nested, samples
from opdock.runtime.schema.results import as_tuple
from opdock.runtime.schema.samples import Arguments
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection import policy
from opdock.runtime.selection.decision import Cause, record
from opdock.runtime.verify.kernel_checker import KernelChecker
from opdock.testing.simulator.api import Simulator, running

Variants = Iterator[tuple[str, Callable[[], None]]]  # what a check yields: a label, and a function that may raise


def fail(message: str) -> NoReturn:
    raise AssertionError(message)


@dataclass(frozen=True, eq=False)
class Target:
    plugin: str
    entry: ManifestEntry
    spec: OpSpec
    dtype: torch.dtype
    device: torch.device

    @property
    def backend(self) -> str:
        return REFERENCE if self.plugin == REFERENCE else f"{self.plugin}/{self.entry.name}"

    @property
    def simulator(self) -> Simulator | None:
        simulator = running()
        return simulator if simulator and simulator.name == self.device.type else None

    @cached_property
    def labels(self) -> list[str]:
        """One for each of the op's samples, safe in a command."""
        labels: list[str] = []
        for label, _ in samples.draw(self.spec, samples.maker(self.dtype)):
            slug = re.sub(r"\W+", "-", label.lower()).strip("-") or "sample"
            labels.append(f"{slug}-{len(labels)}" if slug in labels else slug)
        return labels

    def sample(self, label: str, **options: Any) -> Arguments:
        """Drawn afresh, and without those that follow it. `options` go to `maker`."""
        return next(sample for found, sample in self._draw(**options) if found == label)

    @cached_property
    def served(self) -> dict[str, list[Any]]:
        """The shapes of the tensors in each sample that the kernel takes, empty ones aside."""
        return {
            label: [tensor.shape for tensor in nested.only(Tensor, sample)]
            for label, sample in self._draw()
            if min(samples.elements(self.spec, sample)) > 0 and not self._declines(sample)
        }

    def pick(self, size: Callable[[torch.Size], float] = lambda shape: 0) -> str:
        """The label of the served sample with the largest tensor by this measure; by default, of the first."""
        if not self.served:
            raise SkipTest("the kernel takes none of the samples")
        return max(self.served, key=lambda label: max(map(size, self.served[label])))

    def ordinary(self, **options: Any) -> Arguments:
        return self.sample(self.pick(), **options)

    def workload(self, rows: int, **width: int) -> Arguments:
        if self.spec.workload is None:
            raise SkipTest("the op has no `workload` to give other sizes")
        sample = samples.in_order(self.spec, self.spec.workload(samples.maker(self.dtype), rows, **width))
        return self._retyped(samples.retyped(self.spec, sample, self.spec.argument_dtypes))

    def checker(
        self, sample: Arguments, trainable: Iterable[str] | None = None, device: torch.device | None = None
    ) -> KernelChecker:
        """A Trial on this kernel and no other. By default it differentiates every input, if the plan allows."""
        attempt = partial(KernelChecker, self.spec, sample, device or self.device, self.backend)
        checker = attempt(self.spec.gradient_of if trainable is None else trainable)
        if trainable is None and checker.refusal and checker.cause is not Cause.FAULT:
            checker = attempt(())
        if checker.call.dtype != self.dtype:
            raise SkipTest("the sample has a dtype of its own")
        if checker.cause in (Cause.FAULT, Cause.NOT_READY):
            fail(f"the reference would run in its place: {checker.refusal}")
        if checker.refusal:
            raise SkipTest(f"left to the reference: {checker.refusal}")
        return checker

    def call(
        self,
        checker: KernelChecker,
        args: Sequence[Any],
        grads: Sequence[Tensor],
        function: Callable[..., Any] | None = None,
    ) -> dict[str, Tensor]:
        """The outputs and gradients of the op itself, through autograd. It is a failure if another kernel ran."""
        spec, needs_grad = self.spec, checker.call.needs_grad
        named = as_leaves(spec, args, needs_grad)
        with policy.use(ops={spec.name: self.backend}, strict=False), torch.enable_grad(), record() as calls:
            outputs = as_tuple((function or FUNCTIONS[spec.name])(**named))
            results = dict(zip(spec.output_names, outputs, strict=True))
            if pairs := roots(outputs, grads):
                inputs = [(spec.gradient_names[spec.gradient_of[name]], named[name]) for name in sorted(needs_grad)]
                leaves = {name: leaf for name, leaf in nested.named(Tensor, inputs) if leaf.requires_grad}
                found = torch.autograd.grad([p[0] for p in pairs], list(leaves.values()), [p[1] for p in pairs])
                results |= zip(leaves, found, strict=True)
        ran = [call for call in calls if call.op == spec.name]
        if not ran or any((call.plugin, call.kernel) != (self.plugin, self.entry.name) for call in ran):
            fail("another kernel ran in its place: " + "; ".join(map(str, ran)))
        return {name: tensor.detach() for name, tensor in nested.named(Tensor, results.items())}

    def _draw(self, **options: Any) -> Iterator[tuple[str, Arguments]]:
        drawn = samples.draw(self.spec, samples.maker(self.dtype, **options))
        return zip(self.labels, (self._retyped(sample) for _, sample in drawn), strict=True)

    def _retyped(self, sample: Arguments) -> Arguments:
        return samples.retyped(self.spec, sample, self.entry.argument_dtypes)

    def _declines(self, sample: Arguments) -> bool:
        try:
            self.checker(sample)
        except SkipTest:
            return True
        except AssertionError:  # each case that picks this sample will say so
            pass
        return False


def as_leaves(spec: OpSpec, args: Sequence[Any], trainable: frozenset[str]) -> dict[str, Any]:
    """The arguments by name, of which the `trainable` ones require a gradient."""

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    pairs = zip(spec.names, args, strict=True)
    return {name: nested.each(Tensor, leaf, value) if name in trainable else value for name, value in pairs}


def roots(outputs: Sequence[Any], grads: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    """The outputs that backward starts from, with their gradients."""
    return [(out, grad) for out, grad in zip(outputs, grads, strict=False) if out is not None and out.requires_grad]


def require_close(checker: KernelChecker, found: dict[str, Tensor], exact: dict[str, Tensor], when: str = "") -> None:
    if problem := checker.mismatch(found, exact):
        fail(f"{when}, {problem}" if when else problem)
