"""One plugin and its state. Its code is imported only when needed, and whatever that code raises stays here."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch

from opdock.runtime.base import caches
from opdock.runtime.base.environment import log
from opdock.runtime.base.errors import PluginError, unknown_name
from opdock.runtime.devices.streams import Streams
from opdock.runtime.plugins.contract import Implementation, check_kernel
from opdock.runtime.plugins.kernel import Chip, Refusal
from opdock.runtime.plugins.manifest import Manifest, ManifestEntry
from opdock.runtime.plugins.variant import Variant
from opdock.runtime.schema.spec import CATALOGUE

Status = Literal["ready", "unavailable", "broken", "disabled"]
ABSENT = "cannot run on this machine"


class _Hooks(threading.local):
    running = 0


_hooks = _Hooks()


def inside_a_hook() -> bool:
    return _hooks.running > 0


class Plugin:
    """A plugin whose `package` holds its hooks. One without a package is ready from the start."""

    absence = ABSENT  # what is said of a kernel in `absent`

    def __init__(self, name: str, version: str, manifest: Manifest, package: str | None = None) -> None:
        self.name, self.version, self.manifest = name, version, manifest
        self.reason = ""
        self.implementations: dict[tuple[str, str, str], Implementation] = {}
        self.disabled: dict[Variant, str] = {}  # and why
        self.absent: dict[str, str] = {}  # kernel name -> what this machine lacks for it
        self.self_tested: set[Variant] = set()
        self._simulator: Any = None
        self.stands_in = False  # the simulated device has another type than the plugin's own
        self._loading = False
        self._package = package
        self._status: Status | None = None if package else "ready"
        self._lock = threading.RLock()
        self._manager: Any = None
        self._kernels: Mapping[str, Mapping[str, object]] = {}
        self._chips: dict[torch.device, Chip] = {}
        self._streams: Streams | None = None

    def retire(self, status: Status, reason: str) -> None:
        if self._status == "ready":
            caches.invalidate()
        self.reason, self._status = reason, status
        self.implementations, self._kernels = {}, {}

    def why_disabled(self, variant: Variant) -> str | None:
        """A failure in inference rules out training too, which runs the same forward. The reverse does not hold."""
        return self.disabled.get(variant) or self.disabled.get(variant._replace(training=False))

    def forget_other_threads(self) -> None:
        """After a fork. An import that another thread had begun can never be finished in this process."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        self._lock, self._loading = threading.RLock(), False
        if self._status is None:
            self.retire("unavailable", "another thread was loading it when this process was forked")

    def move_to(self, simulator: Any) -> None:
        """Load the plugin afresh, to run on a simulated device in place of its own."""
        with self._lock:
            if self._package is None or self._simulator or self.is_ruled_out:
                return
            self._simulator, self.stands_in = simulator, simulator.name != self.manifest.device_type
            self.manifest = self.manifest.on(simulator.name)
            self._status, self.reason, self._chips, self._streams = None, "", {}, None
            caches.invalidate()

    def forget(self, op: str, kernel: str | None = None) -> None:
        """Drop the verdicts on this op's kernels, or on one of them, as its code has changed."""

        def is_stale(variant: Variant) -> bool:
            return variant.op == op and kernel in (None, variant.kernel)

        self.self_tested = {variant for variant in self.self_tested.copy() if not is_stale(variant)}
        self.disabled = {variant: why for variant, why in self.disabled.copy().items() if not is_stale(variant)}

    @property
    def is_installed(self) -> bool:
        """False for one that `register_kernel` made."""
        return self._package is not None

    @property
    def is_ruled_out(self) -> bool:
        """Whether it is known to be broken or disabled, so that none of its code may run. Asking loads nothing."""
        return self._status in ("broken", "disabled")

    @property
    def status(self) -> Status:
        """Imports, probes and checks the plugin when first read."""
        with self._lock:
            if self._loading:  # one of its own hooks is calling an op
                caches.invalidate()
                return "unavailable"
            if self._status is None:
                self._loading = True
                try:
                    with self.isolated("loading"):
                        self._load()
                finally:
                    self._loading = False
            return self._status or "broken"

    def implementation(self, entry: ManifestEntry) -> Implementation | None:
        """None unless the plugin is ready, and this machine has what the kernel needs."""
        with self._lock:
            if self.status == "ready" and entry.name not in self.absent:
                with self.isolated("loading"):
                    return self._checked(entry)
            return None

    def chip(self, device: torch.device) -> Chip | None:
        """What this plugin knows of `device`; None if asking for that broke it. Plans get `registry.chip_for`."""
        with self._lock, self.isolated("opdock_chip"):
            if device not in self._chips:
                chips = self.manifest.chips
                if self._simulator and "simulated" in chips:
                    answer: Any = "simulated"
                else:
                    answer = None if self.stands_in else self._call("opdock_chip", device=device)
                if isinstance(answer, str) and answer not in chips:
                    raise PluginError(f"opdock_chip returned an {unknown_name('chip', answer, chips)}")
                if not isinstance(answer, str | Mapping | None):
                    raise PluginError(f"opdock_chip returned {answer!r}; expected a chip's name or a mapping of facts")
                self._chips[device] = answer if isinstance(answer, Mapping) else chips.get(answer or "default", {})
            return self._chips[device]
        return None

    def notes(self) -> tuple[str, ...]:
        with self._lock:
            if self.status == "ready":
                with self.isolated("opdock_notes"):
                    answer = self._call("opdock_notes") or ()
                    if not (isinstance(answer, list | tuple) and all(isinstance(note, str) for note in answer)):
                        raise PluginError(f"opdock_notes returned {answer!r}; expected a list of strings")
                    return tuple(answer)
            return ()

    def streams(self) -> Streams | None:
        with self._lock:
            if self._streams is None and not self.stands_in and self.status == "ready":
                with self.isolated("opdock_streams"):
                    answer = self._call("opdock_streams")
                    if not isinstance(answer, Streams | None):
                        raise PluginError(f"opdock_streams returned {answer!r}; expected an opdock.plugin.Streams")
                    self._streams = answer
            return self._streams

    def commands(self) -> Mapping[str, Callable[..., Any]]:
        with self._lock:
            if not self.is_ruled_out:
                with self.isolated("opdock_commands"):
                    return dict(self._call("opdock_commands") or {})
            return {}

    def _load(self) -> None:
        if self._simulator and self._hook("opdock_simulate").get_hookimpls():
            hook, reason = "opdock_simulate", self._call("opdock_simulate", simulator=self._simulator)
        elif self.stands_in:
            why = "it has no opdock_simulate hook to say that its kernels can run on another type of device"
            self.retire("unavailable", why)
            return
        else:
            hook, reason = "opdock_probe", self._call("opdock_probe")
        if not isinstance(reason, str | None):
            raise PluginError(f"{hook} returned {reason!r}; expected None, or a reason as a string")
        if reason is not None:
            self.retire("unavailable", reason)
            return
        self._accept(self._call("opdock_kernels"))

    def _accept(self, kernels: Mapping[str, Any] | None) -> None:
        self._kernels = kernels or {}
        self.absent = {name: given.reason for name, given in self._kernels.items() if isinstance(given, Refusal)}
        for entry in self.manifest.entries:
            if entry.op in CATALOGUE and entry.name not in self.absent:  # a library may define the others later
                self._checked(entry)
        self._status = "ready"

    def _checked(self, entry: ManifestEntry) -> Implementation:
        key = entry.op, entry.name, entry.device_type
        if key not in self.implementations:
            kernel = self._kernels.get(entry.name, {}).get(entry.op)
            if kernel is None:
                raise PluginError(f"the manifest claims {entry.name!r} for {entry.op}, but opdock_kernels gave none")
            self.implementations[key] = check_kernel(CATALOGUE[entry.op], kernel, f"{self.name}/{entry.name}")
        return self.implementations[key]

    def _call(self, hook: str, **arguments: Any) -> Any:
        if self._package is None:
            return None
        return self._hook(hook)(**arguments)

    def _hook(self, name: str) -> Any:
        if self._manager is None:
            from opdock.runtime.plugins.hookspecs import manager_for  # so that `import opdock` leaves out pluggy

            self._manager = manager_for(importlib.import_module(self._package or ""), self.name)
        return getattr(self._manager.hook, name)

    @contextlib.contextmanager
    def isolated(self, step: str) -> Iterator[None]:
        _hooks.running += 1
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # SystemExit too
            log.debug("plugin %s is broken", self.name, exc_info=True)
            cause = str(error) if isinstance(error, PluginError) else f"{step} raised {type(error).__name__}: {error}"
            self.retire("broken", cause)
        finally:
            _hooks.running -= 1
