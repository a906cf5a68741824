"""The checks of where a kernel runs: on its tensors' device, on the current stream, and with no wait by the host."""

import functools
import math
import time
from unittest import SkipTest

import torch
from torch import Tensor

from opdock import streams
from opdock.runtime.devices.host_streams import HostStreams
from opdock.runtime.plugins import registry
from opdock.runtime.schema.samples import Placed
from opdock.testing.conformance.target import Target, Variants, fail, require_close

# Seconds for which a real stream is held up. A longer delay is tried when a slow host could explain the outcome.
_DELAYS = (0.1, 0.5, 2.5)


def device(target: Target) -> Variants:
    def not_current() -> None:
        wrapper = registry.streams_for(target.device.type)
        if wrapper is None or wrapper.device_count() < 2:
            raise SkipTest(f"needs two {target.device.type} devices")
        current = wrapper.current_device()
        for index in (current, (current + 1) % wrapper.device_count(), current):  # what a kernel keeps would show
            there = torch.device(target.device.type, index)
            checker = target.checker(target.ordinary(), device=there)
            found = target.call(checker, Placed(checker.sample, there).values, Placed(checker.grads, there).values)
            require_close(checker, found, checker.exact(), f"on {there} while device {current} was current")
            if (left := wrapper.current_device()) != current:
                wrapper.set_device(current)
                fail(f"it left device {left} current, in place of {current}")

    yield "not-current", not_current


def stream(target: Target) -> Variants:
    def late_inputs() -> None:
        """A kernel on any other stream starts before its inputs arrive."""
        for _ in range(2):  # a handle kept from one call is wrong for the next
            _SideStream(target).with_late_inputs(_DELAYS[1] / 2)

    def busy_device() -> None:
        """A kernel on the default stream ends after its results are read, and a device-wide wait outlasts it."""
        if not any(_SideStream(target).beside_other_work(seconds) for seconds in _DELAYS):
            fail("it waited for work on another stream, as a device-wide sync does")

    def no_host_wait() -> None:
        if not any(_SideStream(target).with_late_inputs(seconds) for seconds in _DELAYS):
            fail("it made the host wait for its stream, but the manifest has capturable = true")

    def two_streams() -> None:
        """Calls that overlap must share no workspace."""
        first, second = _SideStream(target), _SideStream(target, seed=2)
        for side, found in [(side, side.start()) for side in (first, second)]:
            side.finish(found, "while another stream ran it too")

    yield "late-inputs", late_inputs
    yield "busy-device", busy_device
    yield "two-streams", two_streams
    if target.entry.capturable:
        yield "no-host-wait", no_host_wait


class _SideStream:
    """A kernel that has run on the current stream and on a new one, but only on NaN and zeros, or on valid indices."""

    def __init__(self, target: Target, seed: int = 0) -> None:
        wrapper = registry.streams_for(target.device.type)
        if wrapper is None or isinstance(wrapper, HostStreams):
            raise SkipTest(f"{target.device.type} has no streams")
        self._target, self._checker = target, target.checker(target.ordinary(seed=seed))
        values = (*self._checker.sample, *self._checker.grads)
        self._real, self._blank, warm_up = (Placed(values, target.device) for _ in range(3))
        for blank, harmless in zip(self._blank.buffers, warm_up.buffers, strict=True):
            blank.fill_(torch.nan if blank.is_floating_point() else 0)
            if blank.is_floating_point() or not target.spec.index_rules:  # zeros may break one, and stop the program
                harmless.copy_(blank)
        self._main, self._side = streams.current(target.device), streams.new(target.device)
        for queue in (self._main, self._side):  # compiling and allocating may wait for the device, so they come first
            with queue:
                self._run(warm_up)
                self._hold_up(0)
            queue.synchronize()

    def with_late_inputs(self, seconds: float) -> bool:
        """Whether the stream was still held up when the op returned."""
        with self._side:
            released = self._hold_up(seconds)
            for blank, real in zip(self._blank.buffers, self._real.buffers, strict=True):
                blank.copy_(real)
            found = self._run(self._blank)
        still_busy = not released.query()
        self.finish(found, "when its inputs arrived late on a side stream")
        return still_busy

    def beside_other_work(self, seconds: float) -> bool:
        """Whether the other stream was still held up when the op returned."""
        released = self._hold_up(seconds)
        found = self.start()
        still_busy = not released.query()
        self.finish(found, "on a side stream while the default stream was busy")
        return still_busy

    def start(self) -> dict[str, Tensor]:
        with self._side:
            return self._run(self._real)

    def finish(self, found: dict[str, Tensor], when: str) -> None:
        self._side.synchronize()
        self._main.synchronize()
        require_close(self._checker, found, self._checker.exact(), when)

    def _run(self, placed: Placed) -> dict[str, Tensor]:
        count = len(self._checker.sample)
        found = self._target.call(self._checker, placed.values[:count], placed.values[count:])
        return {name: tensor.clone() for name, tensor in found.items()}  # what the next op on this stream would read

    def _hold_up(self, seconds: float) -> streams.Event:
        # A simulated stream stays busy until the host waits for it.
        size, each = (1, math.inf) if self._target.simulator else _slow_product(self._target.device)
        matrix = torch.zeros(size, size, dtype=torch.float32, device=self._target.device)
        for _ in range(1 + int(seconds / each)):
            torch.mm(matrix, matrix)
        return streams.current(self._target.device).record_event()


@functools.cache
def _slow_product(device: torch.device) -> tuple[int, float]:
    """The size and seconds of a matrix product so slow that a delay's worth of them cannot fill a launch queue."""
    for size in (512, 1024, 2048, 4096, 8192):
        matrix, times = torch.zeros(size, size, dtype=torch.float32, device=device), []
        for _ in range(3):
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            streams.current(device).synchronize()
            times.append(time.perf_counter() - start)
        if min(times) > 0.01:
            break
    return size, min(times)
