"""`opdock info`: this machine's devices, what runs on each, and the state of each plugin."""

import contextlib
import dataclasses
import fnmatch
import json
import platform
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

from opdock.cli import info_text, waiting
from opdock.cli.shared import AsJson, OpPattern, plugin_names, stop
from opdock.runtime import query
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.plugins import known, registry
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import API_VERSION, ManifestEntry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.schema.spec import CATALOGUE, why_unknown

Record = dict[str, Any]


def info(
    op: OpPattern = "*",
    device: Annotated[str | None, typer.Option(help="One device or type of device, such as 'cuda:1' or 'npu'.")] = None,
    plugin: Annotated[str | None, typer.Option(help="One plugin, with its kernels even if it cannot run.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Only kernels for this dtype, such as 'bfloat16'.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Also list the kernels that cannot run here.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show this machine's devices, the kernels that run on each, and why each plugin is or is not ready."""
    plugin_names(plugin, op)
    asked, absent_too = (device or "").strip().lower(), everything or bool(plugin or device)
    with contextlib.redirect_stdout(sys.stderr):  # vendor runtimes print banners when they load
        report = _report(op, asked, plugin, _dtype(dtype), absent_too)
    if as_json:
        typer.echo(json.dumps(report, indent=2, default=_to_json))
    else:
        info_text.show(report, in_detail=op != "*", absent_too=absent_too)


def _dtype(name: str | None) -> torch.dtype | None:
    dtypes = {key: value for key, value in vars(torch).items() if isinstance(value, torch.dtype)}
    if name is not None and name not in dtypes:
        stop(f"--dtype is an {unknown_name('dtype', name, dtypes)}")
    return dtypes.get(name or "")


def _report(op: str, device: str, name: str | None, dtype: torch.dtype | None, absent_too: bool) -> Record:
    kind, problems = device.partition(":")[0], waiting.load_ops(op)
    plugins = [p for p in registry.installed if name in (None, p.name) and (not kind or _may_serve(p, kind))]
    for plugin in plugins:
        waiting.load(plugin.name)
    ops = sorted(fnmatch.filter(CATALOGUE, op))
    if not ops:
        stop(why_unknown(op))
    devices = [d for d in _devices(plugins) if not device or device in (d["device"], d["device"].partition(":")[0])]
    if device and not devices and (device != kind or not (plugins or known.plugin_for(kind))):
        here = [d["device"] for d in _devices(registry.installed)]
        stop(f"--device is an {unknown_name('device', device, [*here, *_device_types()])}")
    if device and not devices:
        problems.append(known.what_is_missing(kind, registry.installed))

    devices = [entry for entry in devices if name in (None, entry["plugin"])]
    declared = [c for one in ops for c in query.capabilities(one, dtype=dtype, plugin=name)]
    declared = [c for c in declared if not kind or c.device_type in (kind, query.ANY_DEVICE)]
    for entry in devices:
        entry["kernels"] = [k for k in entry["kernels"] if k["op"] in ops and dtype in (None, *k["dtypes"])]
    return {
        "opdock": query.core_version(),
        "api_version": API_VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "plugins": [dataclasses.asdict(found) for found in (*map(query.info, plugins), query.reference_info())],
        "devices": devices,
        "capabilities": [_capability(capability, absent_too) for capability in declared],
        "notes": list(dict.fromkeys(filter(None, problems))),
    }


def _may_serve(plugin: Plugin, kind: str) -> bool:
    """One whose manifest cannot be read has no device type."""
    return plugin.manifest.device_type in (kind, "") or any(e.device_type == kind for e in plugin.manifest.entries)


def _device_types() -> set[str]:
    return {plugin.manifest.device_type for plugin in registry.installed if plugin.manifest.device_type}


def _capability(declared: query.Capability, absent_too: bool) -> Record:
    """With its evidence on the current device of its type, where there is one."""
    here = (
        query.capabilities(declared.op, device=declared.device_type, plugin=declared.plugin) if declared.ran_on else []
    )
    capability = next((found for found in here if found.kernel == declared.kernel), declared)
    # Without its device, a plugin's kernels are loaded only on request: that imports their compiler.
    is_loaded = all(plugin.status == "ready" for plugin in registry.installed if plugin.name == declared.plugin)
    return dataclasses.asdict(capability) | {
        "has_backward": capability.has_backward if is_loaded or absent_too else None
    }


def _devices(plugins: list[Plugin]) -> list[Record]:
    """An entry for each device and ready plugin, and one for the reference on the CPU and where no plugin is ready."""
    found: list[Record] = []
    for plugin in (plugin for plugin in plugins if plugin.status == "ready"):
        with plugin.isolated("listing its devices"):
            found += [_served(plugin, device) for device in _devices_of(plugin.manifest.device_type)]
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kinds = ["cpu"]
    if accelerator and not any(entry["device"].partition(":")[0] == accelerator.type for entry in found):
        kinds.append(accelerator.type)
    fallbacks = [
        {"device": str(device), "plugin": REFERENCE, "chip": {}, "notes": [], "kernels": []}
        for kind in kinds
        for device in _devices_of(kind)
    ]
    for entry in (*fallbacks, *found):
        entry["missing"] = known.what_is_missing(entry["device"].partition(":")[0], registry.installed)
    return [*fallbacks, *found]


def _devices_of(kind: str) -> Iterator[torch.device]:
    if kind == "cpu":
        yield torch.device(kind)
    elif streams := registry.streams_for(kind):
        yield from (torch.device(kind, index) for index in range(streams.device_count()))


def _served(plugin: Plugin, device: torch.device) -> Record:
    chip = dict(registry.chip_for(plugin, device) or {})
    entries = [entry for entry in plugin.manifest.entries if entry.device_type == device.type and entry.op in CATALOGUE]
    kernels = [
        {
            "op": entry.op,
            "kernel": entry.name,
            "rank": _rank(plugin, entry),
            "evidence": entry.evidence_on(chip),
            "dtypes": entry.dtypes,
            "has_backward": implementation.kernel.backward is not None,
        }
        for entry in entries
        if not entry.why_unfit(chip) and (implementation := plugin.implementation(entry))
    ]
    notes = dict.fromkeys(note for entry in entries for note in query.chip_notes(entry, chip))
    return {"device": str(device), "plugin": plugin.name, "chip": chip, "notes": list(notes), "kernels": kernels}


def _rank(plugin: Plugin, entry: ManifestEntry) -> int:
    """Its place among the op's kernels for this device type, of which the first is tried first."""
    rivals = [pair for pair in registry.entries_for(entry.op) if pair[1].device_type == entry.device_type]
    return rivals.index((plugin, entry))


def _to_json(value: object) -> str:
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)
