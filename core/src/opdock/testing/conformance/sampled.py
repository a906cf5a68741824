"""The checks that look at each of an op's samples. All share two runs of the kernel on poisoned memory."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from unittest import SkipTest

import torch
from torch import Tensor

from opdock.runtime.schema import nested
from opdock.runtime.schema.call import TensorMeta
from opdock.runtime.schema.samples import bits, same_bits
from opdock.runtime.verify.kernel_checker import KernelChecker, Run
from opdock.testing.conformance.poison import LARGE, NAN, Freed, Poison
from opdock.testing.conformance.target import Target, fail, require_close


@dataclass(frozen=True)
class _Observation:
    checker: KernelChecker
    exact: dict[str, Tensor]
    first: Run
    second: Run
    overrun: str | None
    saved: dict[str, tuple[Tensor, Tensor]]  # what backward got, and a copy from before it ran

    def require_close(self, names: Sequence[str]) -> None:
        for run, when in ((self.first, ""), (self.second, "on the second call")):
            found = {name: tensor for name, tensor in run.results.items() if name.partition("[")[0] in names}
            require_close(self.checker, found, self.exact, when)


@functools.lru_cache(maxsize=1)  # a sample's cases follow one another
def _observe(target: Target, label: str) -> _Observation:
    checker = target.checker(target.sample(label))
    poison = Poison(NAN, target.device, _results(checker))
    saved: dict[str, tuple[Tensor, Tensor]] = {}

    def remember(name: str, tensor: Tensor) -> Tensor:
        return saved.setdefault(name, (tensor, tensor.clone()))[0]

    first = checker.run(around=Freed(LARGE, target.device, _results(checker)), before_backward=remember)
    second = checker.run(around=poison)
    return _Observation(checker, checker.exact(), first, second, poison.overrun(), saved)


def _results(checker: KernelChecker) -> tuple[TensorMeta | None, ...]:
    return *checker.call.outputs, *checker.call.residuals, *nested.flat(checker.call.gradients)


def values(target: Target, label: str) -> None:
    seen = _observe(target, label)
    seen.require_close(target.spec.output_names)
    if seen.checker.call.needs_grad:
        checker = target.checker(seen.checker.sample, trainable=())
        found = checker.run(around=Freed(NAN, target.device, checker.call.outputs)).results
        require_close(checker, found, seen.exact, "with no gradient needed")


def residuals(target: Target, label: str) -> None:
    seen = _observe(target, label)
    if not any(seen.checker.call.residuals):
        raise SkipTest("this sample has no residual")
    seen.require_close(list(target.spec.residuals))


def gradients(target: Target, label: str) -> None:
    seen = _observe(target, label)
    seen.require_close(target.spec.gradient_names)
    require_own_backward(seen.checker)


def require_own_backward(checker: KernelChecker) -> None:
    if not checker.call.needs_grad:
        raise SkipTest("the plan refuses to train on this sample, or no input takes a gradient")
    if checker.planned and checker.planned.candidate.implementation.kernel.backward is None:
        raise SkipTest("left to the reference: the kernel has no backward")


def inputs(target: Target, label: str) -> None:
    seen = _observe(target, label)
    changed = [f"`{name}`" for name, (tensor, copy) in seen.saved.items() if not same_bits(tensor, copy)]
    changed += seen.checker.changed(seen.first) + seen.checker.changed(seen.second)
    if changed:
        fail(f"it wrote to or beside {', '.join(dict.fromkeys(changed))}")


def written(target: Target, label: str) -> None:
    seen = _observe(target, label)
    if seen.overrun:
        fail(f"it wrote past the end of a {seen.overrun} that it allocated")
    for name, first in seen.first.results.items():
        second = seen.second.results[name]
        if first.numel() and first.data_ptr() == second.data_ptr():
            fail(f"two calls returned `{name}` in the same memory")
        unwritten = (bits(second) == NAN).all(-1)
        if unwritten.any():  # unless that is its value
            third = seen.checker.run(around=Poison(LARGE, target.device, _results(seen.checker))).results[name]
            unwritten &= (bits(third) == LARGE).all(-1)
        if unwritten.any():
            index = unwritten.nonzero()[0].tolist()
            fail(f"{int(unwritten.sum())} of {first.numel()} elements of `{name}` were never written, from {index}")


def determinism(target: Target, label: str) -> None:
    seen = _observe(target, label)
    for name, first in seen.first.results.items():
        differs = (bits(first) != bits(seen.second.results[name])).any(-1)
        if differs.any():
            count = int(torch.count_nonzero(differs))
            fail(f"two calls differ in {count} elements of `{name}`, but the manifest has deterministic = true")


def checks(target: Target) -> list[Callable[[Target, str], None]]:
    spec = target.spec
    wanted = {
        values: True,
        residuals: spec.residuals,
        gradients: spec.differentiable,
        inputs: True,
        written: True,
        determinism: target.entry.deterministic,
    }
    return [check for check, applies in wanted.items() if applies]
