"""Binds a kernel to its plan, adding only what it needs from core, so that the usual call goes straight to it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opdock.runtime.devices.streams import on_device
from opdock.runtime.execution import reference
from opdock.runtime.plugins import registry
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import Call, Strides, span, strides_of
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.selector import Candidate, Planned

Step = Callable[..., Any]


def bind(spec: OpSpec, call: Call, planned: Planned | None) -> tuple[Step, Step]:
    """`forward(*arguments)` and `backward(*output_gradients, *saved)`. The reference fills in for what is missing.

    Backward's tensors must have the strides that the plan has `assumed`.
    """
    forward: Step = partial(reference.forward, spec, call)
    backward: Step = partial(reference.backward, spec, call)
    if planned:
        candidate, implementation = planned.candidate, planned.candidate.implementation
        kernel, taken = implementation.kernel, tuple(range(implementation.forward_arity))
        forward = _adapt(partial(kernel.forward, planned.plan), candidate, call, taken, len(spec.names))
        if kernel.backward and call.needs_grad:
            taken = implementation.backward_takes(spec, call)
            backward = _adapt(partial(kernel.backward, planned.plan), candidate, call, taken, len(spec.backward_names))
    return forward, backward


def unexpected_strides(spec: OpSpec, call: Call, tensors: Sequence[Any]) -> dict[str, Strides | None]:
    """Those of backward's tensors that do not lie as forward left them, to plan with."""
    pairs = zip(spec.backward_metas(call).items(), tensors, strict=False)
    return {name: strides_of(t) for (name, m), t in pairs if m and t is not None and strides_of(t) != strides_of(m)}


def _adapt(step: Step, candidate: Candidate, call: Call, taken: tuple[int, ...], given: int) -> Step:
    if taken != tuple(range(given)):
        step = partial(_with_only, step, taken)
    requires = candidate.entry.requires
    if requires.get("contiguous") or requires.get("alignment"):
        step = partial(_with_copies, step, requires)
    streams = None if call.device.index is None else registry.streams_for(call.device.type)
    if streams and streams.device_count() > 1:
        step = partial(on_device, step, streams, call.device.index)
    return step


def _with_only(step: Step, positions: Sequence[int], *args: Any) -> Any:
    return step(*[args[position] for position in positions])


def _with_copies(step: Step, requires: Mapping[str, Any], *args: Any) -> Any:
    def prepare(tensor: Tensor) -> Tensor:
        if requires.get("contiguous"):
            tensor = tensor.contiguous()
        if tensor.data_ptr() % requires.get("alignment", 1) == 0:
            return tensor
        # The plan was made for these strides, so the span of memory is copied and the strides are kept.
        memory = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
        return memory.clone().as_strided(tensor.shape, tensor.stride())

    if tuple in map(type, args):
        return step(*nested.mapped(Tensor, prepare, args))
    return step(*(prepare(value) if isinstance(value, Tensor) else value for value in args))
