"""The plugins of this process: those installed, and those that `register_kernel` makes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from opdock.runtime.base import caches, forks
from opdock.runtime.base.errors import PluginError
from opdock.runtime.devices.host_streams import HostStreams
from opdock.runtime.devices.streams import Streams
from opdock.runtime.plugins import discovery
from opdock.runtime.plugins.contract import check_kernel
from opdock.runtime.plugins.kernel import Kernel
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import Manifest, ManifestEntry, read_entries
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.schema.spec import Op, find_spec

REFERENCE = "reference"

installed: list[Plugin] = discovery.discover()
_lock = forks.brief_lock()
_registered: dict[str, Plugin] = {}
_HOST_STREAMS, _ACCELERATOR_STREAMS = HostStreams(), Streams()


@forks.in_each_child
def _forget_other_threads() -> None:
    for plugin in installed:
        plugin.forget_other_threads()


def entries_for(op: str, among: Iterable[Plugin] | None = None) -> list[tuple[Plugin, ManifestEntry]]:
    """Every kernel declared for `op`, the highest priority first."""
    plugins = installed if among is None else among
    found = [(plugin, entry) for plugin in plugins for entry in plugin.manifest.entries if entry.op == op]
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
    argument_dtypes: Mapping[str, Sequence[torch.dtype]] | None = None,
) -> None:
    """Add a kernel from a running program. `name` is "library/kernel"; the other keywords are a manifest's keys."""
    spec = find_spec(op)
    library, _, kernel_name = name.partition("/")
    table = {
        "op": spec.name,
        "name": kernel_name or "default",
        "dtypes": [dtype_name(dtype) for dtype in dtypes],
        "argument_dtypes": {
            argument: list(map(dtype_name, allowed)) if isinstance(allowed, list | tuple) else allowed
            for argument, allowed in (argument_dtypes or {}).items()
        },
        "evidence": evidence,
        "priority": priority,
        "deterministic": deterministic,
        "capturable": capturable,
        "requires": dict(requires or {}),
        "limits": dict(limits or {}),
    }
    try:
        discovery.check_plugin_name(library)
        entries = read_entries(table, device_type, f"register_kernel({spec.name})")
        implementation = check_kernel(spec, kernel, name)
    except PluginError as error:
        raise ValueError(str(error)) from None
    if entries[0].why_skipped:
        raise ValueError(entries[0].why_skipped)
    if why := entries[0].why_misnamed(spec.typed_names):
        raise ValueError(f"register_kernel({spec.name}): {why}")
    key = spec.name, entries[0].name, device_type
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
        plugin.manifest = dataclasses.replace(plugin.manifest, entries=(*plugin.manifest.entries, *entries))
    caches.invalidate()
