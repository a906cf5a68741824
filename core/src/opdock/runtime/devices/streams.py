"""The interface that puts a vendor's devices, streams and events behind `opdock.streams`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Streams:
    """The default stream wrapper, over torch.accelerator. A plugin overrides what its vendor does differently.

    The streams and events that it returns are the vendor's own, with the methods of torch.Stream and torch.Event.
    """

    def device_count(self) -> int:
        return torch.accelerator.device_count()

    def current_device(self) -> int:
        return torch.accelerator.current_device_index()

    def set_device(self, index: int) -> None:
        torch.accelerator.set_device_index(index)

    def new_stream(self, device: torch.device) -> Any:
        return torch.Stream(device)

    def current_stream(self, device: torch.device) -> Any:
        return torch.accelerator.current_stream(device)

    def set_stream(self, stream: Any) -> None:
        torch.accelerator.set_stream(stream)

    def new_event(self, device: torch.device, timing: bool) -> Any:
        return torch.Event(device, enable_timing=timing)

    def handle(self, stream: Any) -> int:
        """The raw handle that a native launch takes."""
        if hasattr(stream, "native_handle"):
            return int(stream.native_handle)
        # In older releases only a vendor's own stream class has it, by custom as `.cuda_stream` has.
        kind = stream.device.type
        own = getattr(getattr(torch, kind, None), "Stream", None)
        if not hasattr(own, f"{kind}_stream"):
            raise NotImplementedError(
                f"torch {torch.__version__} gives no raw handle for {kind} streams; install a plugin for this device"
            )
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return int(getattr(own(**identity), f"{kind}_stream"))  # type: ignore[misc]

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        tensor.record_stream(stream)

    def is_capturing(self, device: torch.device) -> bool:
        """Whether the current stream is capturing a graph."""
        ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
        return bool(ask and ask())


class DeviceModuleStreams(Streams):
    """The wrapper over a module that is modelled on torch.cuda, such as `torch.npu` for the device type "npu".

    `handle` names the attribute of its streams that holds the raw handle, if that is not `npu_stream` or the like.
    """

    def __init__(self, device_type: str, *, handle: str | None = None) -> None:
        self._module, self._handle = torch.get_device_module(device_type), handle or f"{device_type}_stream"

    def device_count(self) -> int:
        return int(self._module.device_count())

    def current_device(self) -> int:
        return int(self._module.current_device())

    def set_device(self, index: int) -> None:
        self._module.set_device(index)

    def new_stream(self, device: torch.device) -> Any:
        return self._module.Stream(device)

    def current_stream(self, device: torch.device) -> Any:
        return self._module.current_stream(device)

    def set_stream(self, stream: Any) -> None:
        self._module.set_stream(stream)

    def new_event(self, device: torch.device, timing: bool) -> Any:
        return self._module.Event(enable_timing=timing)

    def handle(self, stream: Any) -> int:
        """The vendor's own attribute, as `cuda_stream` is. Where ops wait on the host, reading it submits them."""
        return int(getattr(stream, self._handle))


def on_device(function: Callable[..., Any], streams: Streams, index: int, *args: Any) -> Any:
    previous = streams.current_device()
    if previous == index:
        return function(*args)
    streams.set_device(index)
    try:
        return function(*args)
    finally:
        streams.set_device(previous)
