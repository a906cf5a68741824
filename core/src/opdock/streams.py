"""Streams and events with one interface on every device, the CPU included."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.devices.streams import Streams, on_device
from opdock.runtime.execution import assertions
from opdock.runtime.plugins import registry

__all__ = ["Event", "Stream", "current", "launch", "new", "record_stream"]


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[int, Any]] = []  # the device and stream to go back to, for each open `with`


_entered = _Entered()


class Stream:
    """A queue of device work, from `new` or `current`. Inside `with stream:` it and its device are current."""

    def __init__(self, wrapper: Streams, device: torch.device, native: Any) -> None:
        self._wrapper = wrapper
        self.device = device
        self.native = native  # the vendor's own stream object

    @property
    def handle(self) -> int:
        """The raw handle. Read it just before each launch: on some devices, reading it submits queued work."""
        return self._wrapper.handle(self.native)

    def record_event(self, event: Event | None = None) -> Event:
        """Mark the work queued so far."""
        event = Event() if event is None else _require(event, Event, "record_event")
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """Make later work on this stream wait for `event`. The host does not wait."""
        if _require(event, Event, "wait_event").native is not None:
            _require_same_type(event.device, self.device, "wait_event")
            self.native.wait_event(event.native)

    def wait_stream(self, other: Stream) -> None:
        """Make later work on this stream wait for all that `other` holds now. The host does not wait."""
        self.wait_event(_require(other, Stream, "wait_stream").record_event())

    def synchronize(self) -> None:
        """Block the host until this stream is empty."""
        self.native.synchronize()
        assertions.raise_if_failed(self.device)

    def query(self) -> bool:
        """Whether all the work queued so far has finished."""
        return bool(self.native.query())

    def __enter__(self) -> Stream:
        wrapper = self._wrapper
        _entered.stack.append((wrapper.current_device(), wrapper.current_stream(self.device)))
        wrapper.set_device(self.device.index or 0)
        wrapper.set_stream(self.native)
        return self

    def __exit__(self, *exception: object) -> None:
        device, stream = _entered.stack.pop()
        self._wrapper.set_stream(stream)
        self._wrapper.set_device(device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.device == other.device and bool(self.native == other.native)

    def __hash__(self) -> int:
        return hash(self.device)  # hashing a vendor's stream can drain its host queue

    def __repr__(self) -> str:
        return f"<opdock Stream on {self.device}>"


class Event:
    """A point in a stream's work. It belongs to the device on which it is first recorded."""

    def __init__(self, *, enable_timing: bool = False) -> None:
        self.device: torch.device | None = None
        self.native: Any = None
        self._timing = enable_timing

    def record(self, stream: Stream | None = None) -> None:
        stream = current(self.device) if stream is None else _require(stream, Stream, "record")
        if self.native is None:
            self.device, self.native = stream.device, stream._wrapper.new_event(stream.device, self._timing)
        elif self.device != stream.device:
            raise ValueError(f"record: the stream is on {stream.device}; expected {self.device}, the event's device")
        self.native.record(stream.native)

    def wait(self, stream: Stream | None = None) -> None:
        """Make `stream`, by default the current one, wait for this event."""
        (current(self.device) if stream is None else _require(stream, Stream, "wait")).wait_event(self)

    def synchronize(self) -> None:
        if self.device is not None:
            self.native.synchronize()
            assertions.raise_if_failed(self.device)

    def query(self) -> bool:
        return self.native is None or bool(self.native.query())

    def elapsed_time(self, end: Event) -> float:
        """Milliseconds from this event to `end`, waiting for both."""
        for event in (self, _require(end, Event, "elapsed_time")):
            if not event._timing or event.native is None:
                raise ValueError("elapsed_time: both events must be made with enable_timing=True, and recorded")
            event.synchronize()
        return float(self.native.elapsed_time(end.native))


def new(device: str | torch.device | None = None) -> Stream:
    """A new stream on `device`: by default the current accelerator, or the CPU if there is none."""
    wrapper, device = _resolve(device)
    return Stream(wrapper, device, wrapper.new_stream(device))


def current(device: str | torch.device | None = None) -> Stream:
    """The stream on which ops on `device` run now, in this thread."""
    wrapper, device = _resolve(device)
    return Stream(wrapper, device, wrapper.current_stream(device))


def record_stream(tensor: Tensor, stream: Stream) -> None:
    """Once `tensor` is freed, keep its memory from reuse until `stream` has finished the work it then holds."""
    _require(tensor, Tensor, "record_stream")
    _require_same_type(tensor.device, _require(stream, Stream, "record_stream").device, "record_stream")
    stream._wrapper.record_stream(tensor, stream.native)


def launch(kernel: Callable[..., Any], /, *args: Any) -> Any:
    """Start a native kernel as `kernel(handle, *args)`, with an address for each tensor, and return its result.

    The tensors' device is made current, and `handle` is that of its current stream. So the kernel runs after the work
    that made its inputs and before whatever uses its results, in backward too, and nothing waits.
    """
    tensors = [value for value in args if isinstance(value, Tensor)]
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1:
        found = f"tensors on {' and '.join(sorted(map(str, devices)))}" if devices else "no tensor"
        raise ValueError(f"launch: the arguments have {found}; expected tensors on one device")
    if not all(torch_private.is_plain(tensor) and not tensor.is_conj() for tensor in tensors):
        raise TypeError(
            "launch: an argument is a meta, fake, sparse, subclassed or lazily negated or conjugated tensor"
        )
    if isinstance(kernel, ctypes._CFuncPtr) and kernel.argtypes is None:  # type: ignore[attr-defined]
        raise TypeError("launch: the ctypes function has no `argtypes`, so each address would be cut to 32 bits")
    wrapper, device = _resolve(devices.pop())
    values = [value.data_ptr() if isinstance(value, Tensor) else value for value in args]

    def start() -> Any:
        # Read last, and for each launch: that is what submits the work still in a vendor's host queue.
        return kernel(wrapper.handle(wrapper.current_stream(device)), *values)

    return on_device(start, wrapper, device.index or 0)


def _resolve(device: str | torch.device | None) -> tuple[Streams, torch.device]:
    if device is None:
        device = (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or "cpu"
    device = torch.device(device)
    wrapper = registry.streams_for(device.type)
    count = wrapper.device_count() if wrapper else 0
    if wrapper is None or (device.index or 0) >= count:
        raise ValueError(f"opdock.streams: `device` is {device}, but this machine has {count} {device.type} devices")
    if device.type == "cpu":
        return wrapper, torch.device("cpu")
    return wrapper, torch.device(device.type, wrapper.current_device() if device.index is None else device.index)


def _require(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{where}: got {value!r}; expected a {kind.__module__}.{kind.__name__}")
    return value


def _require_same_type(device: torch.device | None, expected: torch.device, where: str) -> None:
    if device is not None and device.type != expected.type:
        raise ValueError(f"{where}: the argument is on {device}; expected a {expected.type} device, as the stream has")
