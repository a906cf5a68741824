"""The plugins of this process: those installed, and those that `register_kernel` makes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opdock.runtime.base import caches, forks
from opdock.runtime.base.errors import PluginError
from opdock.runtime.devices.host_streams import HostStreams
from opdock.runtime.devices.streams import Streams
from opdock.runtime.plugins import discovery, ranking
from opdock.runtime.plugins.contract import check_kernel
from opdock.runtime.plugins.kernel import Chip, Kernel
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import Manifest, ManifestEntry, read_entries
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.schema.spec import Op, find_spec

REFERENCE = "reference"

installed: list[Plugin]  # found when it is first read
_lock = forks.brief_lock()
_registered: dict[str, Plugin] = {}
_by_device_type = caches.new_cache()
_HOST_STREAMS, _ACCELERATOR_STREAMS = HostStreams(), Streams()


def _plugins() -> list[Plugin]:
    # With no lock, which a fork could leave held. If two threads both look, one's list is kept.
    state = globals()
    found: list[Plugin] = state["installed"] if "installed" in state else discovery.discover()
    return state.setdefault("installed", found)  # type: ignore[no-any-return]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "installed":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _plugins()


@forks.in_each_child
def _forget_other_threads() -> None:
    for plugin in globals().get("installed", ()):
        plugin.forget_other_threads()


def entries_for(op: str, among: Iterable[Plugin] | None = None) -> list[tuple[Plugin, ManifestEntry]]:
    """Every kernel declared for `op`, in the order in which they are tried."""
    return ranking.kernels(op, _plugins() if among is None else among)


def plugins_for(device_type: str) -> Sequence[Plugin]:
    """The installed plugins for this device type, its main one first."""
    found: Sequence[Plugin] | None = _by_device_type.get(device_type)
    if found is None:
        serving = [
            plugin for plugin in _plugins() if plugin.is_installed and plugin.manifest.device_type == device_type
        ]
        found = _by_device_type[device_type] = sorted(serving, key=ranking.of_plugin)
    return found


def streams_for(device_type: str) -> Streams | None:
    """The stream wrapper of the first ready plugin that has one, or else core's own, if torch knows the device."""
    for plugin in plugins_for(device_type):
        if streams := plugin.streams():
            return streams
    if device_type == "cpu":
        return _HOST_STREAMS
    accelerator = torch.accelerator.current_accelerator()
    return _ACCELERATOR_STREAMS if accelerator is not None and accelerator.type == device_type else None


def chip_for(plugin: Plugin, device: torch.device) -> Chip | None:
    """What a ready plugin's plans get: its own properties of `device`, over those of the device's main plugin.

    None if asking for them broke the plugin.
    """
    own = plugin.chip(device)
    if own is None:
        return None
    main = next((other for other in plugins_for(device.type) if other is plugin or other.status == "ready"), plugin)
    return own if main is plugin else {**(main.chip(device) or {}), **own}


def forget_op(op: str) -> None:
    """For an op that is defined again. The kernels that the program registered were for what it used to compute."""
    plugins = _plugins()
    with _lock:
        for plugin in plugins:
            plugin.forget(op)
            plugin.implementations = {key: found for key, found in plugin.implementations.items() if key[0] != op}
            if not plugin.is_installed:
                kept = tuple(entry for entry in plugin.manifest.entries if entry.op != op)
                plugin.manifest = dataclasses.replace(plugin.manifest, entries=kept)
    caches.invalidate()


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
    """Add a kernel from a running program. `name` is "library/kernel"; the other keywords are a manifest's keys.

    It replaces an earlier one of that name for the same op and device type, so a notebook's cell can run twice.
    """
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
    (entry,), plugins = entries, _plugins()
    key = spec.name, entry.name, device_type
    with _lock:
        plugin = next((plugin for plugin in plugins if plugin.name == library), None)
        if plugin is None:
            plugin = _registered[library] = Plugin(library, "", Manifest(device_type))
            plugins.append(plugin)
        if plugin is not _registered.get(library):
            raise ValueError(f"register_kernel({spec.name}): {library!r} is the name of an installed plugin")
        if key in plugin.implementations:
            plugin.forget(spec.name, entry.name)
        plugin.implementations[key] = implementation
        by_key = {(old.op, old.name, old.device_type): old for old in plugin.manifest.entries} | {key: entry}
        plugin.manifest = dataclasses.replace(plugin.manifest, entries=tuple(by_key.values()))
    caches.invalidate()
