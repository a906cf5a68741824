"""Runs a workload's forward and backward for opdock and each peer: checks the values first, then times them."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.results import BEST, OURS, Comparison
from opdock.runtime.schema.results import as_tuple

_ROUND_MS = 50  # at the floor; a long workload is repeated less often
_MAX_ERROR = 1e-2  # relative, in the 2-norm: a few roundings to bf16


@dataclass(frozen=True)
class Workload:
    """A new op's benchmark is one of these."""

    name: str
    inputs: Callable[[], Sequence[Tensor]]  # random; those that require a gradient are differentiated
    ours: Callable[..., Any]
    exact: Callable[..., Any]  # the same function in plain PyTorch, to be run in fp64
    peers: Mapping[str, Callable[..., Any]]
    least_bytes: int  # each input read once and each output written once, forward and backward
    target: float | None = None  # the speed-up wanted over the best peer
    flops: int = 0  # of matrix products
    eager_only: Sequence[str] = ()  # peers that read on the host, or whose captured memory would not fit
    other_targets: Mapping[str, float] = field(default_factory=dict)  # by peer
    # By peer: turns the inputs into the layouts and dtypes that it likes best, outside its time.
    conversions: Mapping[str, Callable[..., Sequence[Tensor]]] = field(default_factory=dict)


def step_on_copies(
    function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor], dtype: torch.dtype | None = None
) -> Callable[[], tuple[Tensor, ...]]:
    """Forward and backward on private copies of the data, which keep their strides."""

    def copy(tensor: Tensor) -> Tensor:
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=wanted, device=tensor.device)
        return twin.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    inputs, grads = [copy(tensor) for tensor in inputs], [copy(grad) for grad in grads]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def step() -> tuple[Tensor, ...]:
        outputs = as_tuple(function(*inputs))
        return outputs + torch.autograd.grad(outputs[: len(grads)], leaves, grads) if leaves else outputs

    return step


def relative_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest of any result, in the 2-norm. It is 1 for integers that are not all equal."""

    def error(a: Tensor, b: Tensor) -> Tensor:
        if not b.is_floating_point():
            return (a != b).any().double()
        relative: Tensor = (a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-300)
        return relative

    errors = [error(a.detach(), b.detach()) for a, b in zip(found, exact, strict=True)]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


def by_name(*workloads: Workload) -> dict[str, Callable[[], Iterator[Comparison]]]:
    return {workload.name: partial(_measure, workload) for workload in workloads}


def draw(workload: Workload) -> tuple[Sequence[Tensor], list[Tensor]]:
    """The inputs, and a gradient for each floating-point output. Those come first."""
    torch.manual_seed(0)
    inputs = workload.inputs()
    return inputs, [torch.randn_like(out) for out in as_tuple(workload.ours(*inputs)) if out.is_floating_point()]


def exact_results(workload: Workload, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach() for tensor in step_on_copies(workload.exact, inputs, grads, torch.float64)()]


def require_right(workload: Workload, found: Sequence[Tensor], exact: Sequence[Tensor]) -> None:
    if not (error := relative_error(found, exact)) < _MAX_ERROR:
        raise AssertionError(f"{workload.name}: wrong values, with a relative error of {error:.3g}")


def why_unable(peer: str, error: Exception) -> str:
    """For the stored run. The traceback is printed, as a peer that cannot run may only be set up badly."""
    print(f"{peer} cannot run:", *traceback.format_exception(error), file=sys.stderr)
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _converting(function: Callable[..., Any], convert: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Any:
    return function(*convert(*inputs))


def _measure(workload: Workload) -> Iterator[Comparison]:
    torch.compiler.reset()
    inputs, grads = draw(workload)
    exact, steps, unable = exact_results(workload, inputs, grads), {}, {}
    for name, function in {OURS: workload.ours, **workload.peers}.items():
        convert = workload.conversions.get(name, lambda *inputs: inputs)
        try:
            require_right(workload, step_on_copies(partial(_converting, function, convert), inputs, grads)(), exact)
            steps[name] = partial(step_on_copies, function, convert(*inputs), grads)
        except Exception as error:
            if name == OURS:
                raise
            unable[name] = why_unable(name, error)
    del exact

    targets = ({BEST: workload.target} if workload.target else {}) | dict(workload.other_targets)
    if inputs[0].is_cpu:
        made = {name: make() for name, make in steps.items()}
        times, peaks = timing.host_ms(made), {name: timing.host_peak_bytes(step) for name, step in made.items()}
        least_ms = workload.least_bytes / timing.host_copy_bytes_per_ms()
        yield Comparison(workload.name, times, peaks, {}, least_ms, targets, unable)
        return

    floor = timing.floor_ms(workload.least_bytes, workload.flops)
    repeats = max(3, min(30, round(_ROUND_MS / floor)))
    eager = timing.device_ms(steps, 7 if repeats > 8 else 3, repeats)
    graphs = {name: partial(timing.as_graph, make) for name, make in steps.items() if name not in workload.eager_only}
    replayed = timing.device_ms(graphs, 2, repeats)
    peaks = {name: timing.peak_bytes(make()) for name, make in steps.items()}
    yield Comparison(workload.name, eager, peaks, replayed, floor, targets, unable)
