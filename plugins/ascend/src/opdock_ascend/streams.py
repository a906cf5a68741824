"""torch_npu's streams and events.

Its ops wait in a queue on the host before they reach their stream, and its default stream is not the null stream. So
a native launch is in order only if it takes the current stream's handle, read just before it.
"""

from typing import Any

import torch

from opdock.plugin import Streams


class NpuStreams(Streams):
    def __init__(self) -> None:
        self._npu = torch.npu  # type: ignore[attr-defined]

    def device_count(self) -> int:
        return int(self._npu.device_count())

    def current_device(self) -> int:
        return int(self._npu.current_device())

    def set_device(self, index: int) -> None:
        self._npu.set_device(index)

    def new_stream(self, device: torch.device) -> Any:
        return self._npu.Stream(device)

    def current_stream(self, device: torch.device) -> Any:
        return self._npu.current_stream(device)

    def set_stream(self, stream: Any) -> None:
        self._npu.set_stream(stream)

    def new_event(self, device: torch.device, timing: bool) -> Any:
        return self._npu.Event(enable_timing=timing)

    def handle(self, stream: Any) -> int:
        return int(stream.npu_stream)  # reading it submits the host queue, and waits for no device
