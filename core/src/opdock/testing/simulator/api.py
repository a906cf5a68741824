"""`simulate`, and the object that configures and observes the simulated devices."""

import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import backend_registration

from opdock.testing.simulator.aten import Aten
from opdock.testing.simulator.backend import DEVICES, Backend, SimulatorError
from opdock.testing.simulator.driver import Driver
from opdock.testing.simulator.interpreter import interpret_triton
from opdock.testing.simulator.module import device_module

_UNCLAIMED = "privateuseone"


class Simulator:
    """Two devices of type `name`, from `simulate`. docs/plugins/simulator.md says what is and is not modelled."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._driver = driver = Driver(name, Backend())
        backend_registration.rename_privateuse1_backend(name)
        driver.backend.install(driver)
        self._aten = Aten(driver)
        torch._register_device_module(name, device_module(driver, self._aten.generators))
        backend_registration.generate_methods_for_privateuse1_backend()
        interpret_triton(driver)

    def configure(
        self, *, missing_ops: Iterable[str] = (), host_queue: bool = False, default_stream_is_null: bool = True
    ) -> None:
        """Model one vendor's runtime. Each call replaces the last.

        Args:
            missing_ops: aten ops, such as "segment_reduce", that raise NotImplementedError.
            host_queue: aten ops reach their stream only when a raw handle is read or torch waits for something.
            default_stream_is_null: if false, handle 0 is a stream of its own, which nothing waits for.
        """
        if isinstance(missing_ops, str):
            raise TypeError(f"`missing_ops` is the string {missing_ops!r}; expected a list of names")
        self._driver.finish()
        self._aten.lack(missing_ops)
        self._driver.scheduler.uses_host_queue = host_queue
        self._driver.default_stream_is_null = default_stream_is_null

    def native(self, function: Callable[..., object]) -> Callable[..., None]:
        """Turn a host function into a kernel, `kernel(handle, *args)`, that queues `function(*args)` on that stream.

        Like a driver call, it goes past the host queue. Pointers stay as they are, and tensors become CPU aliases.
        """
        name = getattr(function, "__name__", "a native kernel")

        def kernel(handle: int, *args: Any) -> None:
            self._driver.launch(name, function, handle, args, {})

        return kernel

    def native_synchronize(self) -> None:
        """The driver's own wait for the current device. Unlike torch's, it leaves the host queue alone."""
        self._driver.finish_device(self._driver.backend.current_device(), drain=False)

    @property
    def device_syncs(self) -> int:
        """How often the host has waited for a whole device."""
        return self._driver.device_syncs

    def take_races(self) -> list[str]:
        """Finish all work, and return the races logged since the last call."""
        scheduler = self._driver.scheduler
        try:
            self._driver.finish()
            return list(scheduler.races)
        finally:
            scheduler.races.clear()


_lock = threading.Lock()
_simulator: Simulator | None = None
_failure: SimulatorError | None = None


def simulate(name: str = "sim") -> Simulator:
    """Give this process two simulated devices, `name:0` and `name:1`. It cannot be undone, nor given a second name.

    Call it before the first `backward()` and before Triton is imported. Raises SimulatorError if it cannot be done.
    """
    global _simulator, _failure
    with _lock:
        if _failure:
            raise _failure
        if _simulator is None or _simulator.name != name:
            _check_name(name)
            simulator = Simulator(name)
            if _failure := _autograd_failure(name):
                raise _failure
            _simulator = simulator
        return _simulator


def running() -> Simulator | None:
    return _simulator


def is_built_in(name: str) -> bool:
    """Whether torch keeps this device type for itself."""
    try:
        torch.device(name)
    except RuntimeError:
        return False
    return name != torch._C._get_privateuse1_backend_name() or name == _UNCLAIMED


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch("[a-z_]+", name):
        raise ValueError(f"simulate: `name` is {name!r}; expected lower-case letters and '_', such as 'npu'")
    if (owner := torch._C._get_privateuse1_backend_name()) != _UNCLAIMED:
        advice = "use a new process" if _simulator else "set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and do not import it"
        raise SimulatorError(f"torch has one PrivateUse1 slot, and {owner!r} holds it; to simulate {name!r}, {advice}")
    if is_built_in(name) or hasattr(torch, name) or hasattr(torch.Tensor, name):
        raise ValueError(f"simulate: torch already uses the name {name!r}; expected a new one, such as 'sim'")


def _autograd_failure(name: str) -> SimulatorError | None:
    """Autograd counts the devices once, at its first backward pass."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.ones((), device=f"{name}:{DEVICES - 1}", requires_grad=True)
            torch.autograd.grad(leaf * leaf, leaf)[0].item()
    except Exception as error:
        late = "device_ready_queues_" in str(error)
        why = "it must be installed before the process's first backward()" if late else f"its self-test raised {error}"
        return SimulatorError(f"torch {torch.__version__} cannot host the simulator: {why}")
    return None
