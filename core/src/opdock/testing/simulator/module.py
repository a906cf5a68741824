"""The module `torch.NAME`, with the functions that vendors model on torch.cuda's."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.testing.simulator.backend import DEVICES
from opdock.testing.simulator.driver import Driver

Device = int | str | torch.device | None


def device_module(driver: Driver, generators: Sequence[torch.Generator]) -> types.ModuleType:
    name = driver.name

    def resolve(device: Device = None) -> torch.device:
        index = device if isinstance(device, int | None) else torch.device(device).index
        index = driver.backend.current_device() if index is None else index
        if not 0 <= index < DEVICES:
            raise RuntimeError(f"there is no {name}:{index}: the simulator has {DEVICES} devices")
        return torch.device(name, index)

    class Stream(torch.Stream):
        def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> "Stream":
            base: Any = super()
            return base.__new__(cls, **identity) if identity else base.__new__(cls, resolve(device))  # type: ignore[no-any-return]

    class Event(torch.Event):
        def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> "Event":
            base: Any = super()
            return base.__new__(cls, name, enable_timing=enable_timing)  # type: ignore[no-any-return]

        def elapsed_time(self, other: torch.Event) -> float:  # torch's own takes no subclass
            return driver.nanoseconds_between(self.event_id, other.event_id) / 1e6

    setattr(Stream, f"{name}_stream", property(lambda stream: driver.handle(stream.stream_id)))

    def with_id(stream_id: int, index: int) -> Stream:
        return Stream(
            stream_id=stream_id, device_index=index, device_type=torch._C._autograd.DeviceType.PrivateUse1.value
        )

    def current_stream(device: Device = None) -> Stream:
        index = resolve(device).index
        return with_id(driver.backend.current_stream(index), index)

    def set_device(device: Device) -> None:
        torch.accelerator.set_device_index(resolve(device).index)

    @contextlib.contextmanager
    def device(device: Device) -> Iterator[None]:
        previous = driver.backend.current_device()
        set_device(device)
        try:
            yield
        finally:
            set_device(previous)

    @contextlib.contextmanager
    def stream(stream: torch.Stream) -> Iterator[None]:
        previous = current_stream(stream.device)
        with device(stream.device):
            torch.accelerator.set_stream(stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(previous)

    def manual_seed_all(seed: int) -> None:
        for generator in generators:
            generator.manual_seed(seed)

    def set_rng_state(state: Tensor, device: Device = None) -> None:
        generators[resolve(device).index].set_state(state)

    module = types.ModuleType(f"torch.{name}")
    vars(module).update(
        Event=Event,
        Stream=Stream,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,  # without it, some releases take the device for unused and skip its syncs
        current_device=driver.backend.current_device,
        current_stream=current_stream,
        default_stream=lambda device=None: with_id(resolve(device).index, resolve(device).index),
        device=device,
        device_count=lambda: DEVICES,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_device_name=lambda device=None: f"simulated {name}",
        get_rng_state=lambda device=None: generators[resolve(device).index].get_state(),
        is_available=lambda: True,
        is_bf16_supported=lambda: True,
        is_current_stream_capturing=lambda: False,
        is_initialized=lambda: True,
        manual_seed_all=manual_seed_all,
        set_device=set_device,
        set_rng_state=set_rng_state,
        set_stream=torch.accelerator.set_stream,
        stream=stream,
        synchronize=lambda device=None: driver.finish_device(resolve(device).index, drain=True),
    )
    return module
