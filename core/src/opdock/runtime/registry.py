"""The plugins of this process: those installed, and those that `register_kernel` makes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from opdock.runtime import caches, discovery, forks
from opdock.runtime.call import dtype_name
from opdock.runtime.contract import check_kernel
from opdock.runtime.errors import PluginError
from opdock.runtime.host_streams import HostStreams
from opdock.runtime.kernel import Kernel
from opdock.runtime.loading import Plugin
from opdock.runtime.manifest import Claim, Manifest, read_claims
from opdock.runtime.spec import Op, find_spec
from opdock.runtime.streams import Streams

REFERENCE = "reference"

installed: list[Plugin] = discovery.discover()
_lock = forks.brief_lock()
_registered: dict[str, Plugin] = {}
_HOST_STREAMS, _ACCELERATOR_STREAMS = HostStreams(), Streams()


@forks.in_each_child
def _forget_other_threads() -> None:
    for plugin in installed:
        plugin.forget_other_threads()


def claims_for(op: str, among: Iterable[Plugin] | None = None) -> list[tuple[Plugin, Claim]]:
    """Every kernel declared for `op`, the highest priority first."""
    plugins = installed if among is None else among
    found = [(plugin, claim) for plugin in plugins for claim in plugin.manifest.claims if claim.op == op]
    return sorted(found, key=lambda pair: -pair[1].priority)


def streams_for(device_type: str) -> Streams | None:
    """The stream wrapper of a ready plugin for this device type, or else core's own, if torch knows the device."""
    for plugin in installed:
        if plugin.manifest.device_type == device_type and (streams := plugin.streams()):
            return streams
    if device_type == "cpu":
        return _HOST_STREAMS
    accelerator = torch.accelerator.current_accelerator()
    return _ACCELERATOR_STREAMS if accelerator is not None and accelerator.type == device_type else None


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured, as in a CUDA graph."""
    streams = streams_for(device.type)
    return streams is not None and streams.is_capturing(device)


def register_kernel(
    op: Op,
    kernel: Kernel,
    *,
    name: str,
    device_type: str,
    dtypes: Iterable[torch.dtype],
    evidence: str = "simulated",
    priority: int = 0,
    deterministic: bool = True,
    capturable: bool = True,
    requires: Mapping[str, Any] | None = None,
    limits: Mapping[str, int] | None = None,
) -> None:
    """Add a kernel from a running program. `name` is "library/kernel"; the other keywords are a manifest's keys."""
    spec = find_spec(op)
    library, _, kernel_name = name.partition("/")
    entry = {
        "op": spec.name,
        "name": kernel_name or "default",
        "dtypes": [dtype_name(dtype) for dtype in dtypes],
        "evidence": evidence,
        "priority": priority,
        "deterministic": deterministic,
        "capturable": capturable,
        "requires": dict(requires or {}),
        "limits": dict(limits or {}),
    }
    try:
        discovery.check_plugin_name(library)
        claims = read_claims(entry, device_type, f"register_kernel({spec.name})")
        implementation = check_kernel(spec, kernel, name)
    except PluginError as error:
        raise ValueError(str(error)) from None
    if claims[0].why_skipped:
        raise ValueError(claims[0].why_skipped)
    key = spec.name, claims[0].name, device_type
    with _lock:
        plugin = next((plugin for plugin in installed if plugin.name == library), None)
        if plugin is None:
            plugin = _registered[library] = Plugin(library, "", Manifest(device_type))
            installed.append(plugin)
        if plugin is not _registered.get(library):
            raise ValueError(f"register_kernel({spec.name}): {library!r} is the name of an installed plugin")
        if key in plugin.implementations:
            raise ValueError(f"register_kernel({spec.name}): {name!r} is already registered for {device_type}")
        plugin.implementations[key] = implementation
        plugin.manifest = dataclasses.replace(plugin.manifest, claims=(*plugin.manifest.claims, *claims))
    caches.invalidate()
