"""Streams for the CPU, where work has finished when its call returns, so that one program runs everywhere."""

import threading
import time

import torch
from torch import Tensor

from opdock.runtime.devices.streams import Streams


class _HostQueue:
    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def query(self) -> bool:
        return True

    def wait_event(self, event: object) -> None:
        """Every recorded event has happened."""


class _HostEvent(_HostQueue):
    seconds = 0.0

    def record(self, stream: object) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.seconds - self.seconds) * 1e3


class HostStreams(Streams):
    """The wrapper for one device whose work needs no ordering by the program."""

    def __init__(self) -> None:
        self._default = _HostQueue()
        self._thread = threading.local()

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, index: int) -> None:
        """There is one host."""

    def new_stream(self, device: torch.device) -> _HostQueue:
        return _HostQueue()

    def current_stream(self, device: torch.device) -> _HostQueue:
        return getattr(self._thread, "stream", self._default)

    def set_stream(self, stream: _HostQueue) -> None:
        self._thread.stream = stream

    def new_event(self, device: torch.device, timing: bool) -> _HostEvent:
        return _HostEvent()

    def handle(self, stream: _HostQueue) -> int:
        return 0

    def record_stream(self, tensor: Tensor, stream: _HostQueue) -> None:
        """Host memory is never in use after a call returns."""
