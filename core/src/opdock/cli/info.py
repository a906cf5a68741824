"""`opdock info`: the plugins, their devices and their kernels."""

import contextlib
import dataclasses
import json
import platform
import sys
from typing import Any

import torch
import typer

from opdock.cli.shared import AsJson, table
from opdock.runtime import query
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.manifest import API_VERSION
from opdock.runtime.schema.call import dtype_name


def info(as_json: AsJson = False) -> None:
    """Show the plugins, why each is or is not ready, the devices, and the kernels for each op."""
    with contextlib.redirect_stdout(sys.stderr):  # vendor runtimes print banners when they load
        report = _report()
    typer.echo(json.dumps(report, indent=2, default=_to_json) if as_json else _text(report))


def _report() -> dict[str, Any]:
    devices = _devices()  # first, as asking for them can show a plugin to be broken
    return {
        "opdock": query.core_version(),
        "api_version": API_VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "plugins": [dataclasses.asdict(plugin) for plugin in query.plugins()],
        "devices": devices,
        "capabilities": [dataclasses.asdict(capability) for capability in _capabilities()],
    }


def _capabilities() -> list[query.Capability]:
    """Each with its evidence on the current device of its type, where there is one."""
    declared = query.capabilities()
    kinds = {capability.device_type for capability in declared if capability.ran_on}
    here = {(c.op, c.plugin, c.kernel): c for kind in kinds for c in query.capabilities(device=kind) if c.ran_on}
    return [here.get((c.op, c.plugin, c.kernel), c) for c in declared]


def _devices() -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = [{"device": "cpu", "plugin": registry.REFERENCE, "chip": {}, "notes": []}]
    for plugin in registry.installed:
        kind = plugin.manifest.device_type
        if plugin.status != "ready":
            continue
        with plugin.isolated("listing its devices"):
            streams = registry.streams_for(kind)
            for index in range(streams.device_count() if streams else 0):
                device = torch.device(kind) if kind == "cpu" else torch.device(kind, index)
                chip = dict(plugin.chip(device) or {})
                notes = {note: None for entry in plugin.manifest.entries for note in query.chip_notes(entry, chip)}
                devices.append({"device": str(device), "plugin": plugin.name, "chip": chip, "notes": list(notes)})
    return devices


def _to_json(value: object) -> str:
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)


def _text(report: dict[str, Any]) -> str:
    plugins, capabilities = report["plugins"], report["capabilities"]
    columns = ("name", "version", "device_type", "status", "reason")
    devices = [
        (d["device"], d["plugin"], ", ".join(f"{k}={v}" for k, v in d["chip"].items())) for d in report["devices"]
    ]
    names = sorted({c["plugin"] for c in capabilities}, key=lambda name: (name == registry.REFERENCE, name))

    def cell(op: str, plugin: str) -> str:
        if plugin == registry.REFERENCE:
            return "yes"
        own = [c for c in capabilities if (c["op"], c["plugin"]) == (op, plugin)]
        return (
            "\n".join(f"{c['kernel']} ({c['evidence']}): {' '.join(map(dtype_name, c['dtypes']))}" for c in own) or "-"
        )

    ops = dict.fromkeys(capability["op"] for capability in capabilities)
    sections = [
        "opdock {opdock}, plugin API {api_version}, torch {torch}, Python {python}".format_map(report),
        table(("plugin", "version", "device", "status", "reason"), [[p[c] for c in columns] for p in plugins]),
        "\n".join(f"note on {plugin['name']}: {note}" for plugin in plugins for note in plugin["notes"]),
        table(("device", "plugin", "chip"), devices),
        "\n".join(f"note on {d['device']}: {d['plugin']}/{note}" for d in report["devices"] for note in d["notes"]),
        table(("op", *names), [(op, *(cell(op, name) for name in names)) for op in ops]),
    ]
    return "\n\n".join(filter(None, sections))
