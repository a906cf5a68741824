"""When a graph may read or keep its tensors, and how kept ones pass from one stream to another."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock import streams
from opdock.runtime.base import torch_private
from opdock.runtime.plugins import registry


def is_capturing(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta") and registry.is_capturing(device)


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can read values computed from `tensor` now."""
    if torch.compiler.is_compiling():
        return False
    return torch_private.is_plain(tensor) and not torch_private.tracing() and not is_capturing(tensor.device)


def is_keepable(tensor: Tensor) -> bool:
    """Whether what is computed from `tensor` now is real, and outlives any mode or transform."""
    if not is_readable(tensor):
        return False
    return not (torch_private.dispatch_modes() or torch_private.transforms_active() or torch_private.jit_tracing())


class StreamCached:
    """Tensors that were made on one stream, for use on any."""

    def __init__(self, *tensors: Tensor, just_made: bool = True) -> None:
        self._tensors = tensors
        self._made: streams.Event | None = None
        self._streams: list[Any] = []  # the vendor's own, which have waited for `_made`
        if just_made and is_readable(tensors[0]):
            device = tensors[0].device
            if device.type != "cpu" and (wrapper := registry.streams_for(device.type)):
                stream = streams.Stream(wrapper, device, wrapper.current_stream(device))
                self._made, self._streams = stream.record_event(), [stream.native]
                self._current = partial(wrapper.current_stream, device)

    @staticmethod
    def together(*groups: tuple[Tensor, ...]) -> list["StreamCached"]:
        """For groups that were all just made on one stream. They share an event, which costs more than a launch."""
        first = StreamCached(*groups[0])
        rest = [StreamCached(*tensors, just_made=False) for tensors in groups[1:]]
        if first._made is not None:
            for each in rest:
                each._made, each._streams, each._current = first._made, [*first._streams], first._current
        return [first, *rest]

    def get(self) -> tuple[Tensor, ...]:
        if torch.compiler.is_compiling() or self._made is None or self._current() in self._streams:
            return self._tensors
        stream = streams.current(self._made.device)
        # A capture may not wait for an event from outside it. It starts with the device idle.
        if not is_capturing(stream.device):
            stream.wait_event(self._made)
            for tensor in self._tensors:
                streams.record_stream(tensor, stream)
            self._streams.append(stream.native)
        return self._tensors
