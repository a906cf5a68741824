"""Which plugin a device lacks, and how to install it. It is advice for people, from the data in known.toml."""

import functools
import importlib.metadata
import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from opdock.runtime.base.resources import read_toml
from opdock.runtime.plugins.loading import Plugin


@functools.cache
def plugins() -> Mapping[str, Mapping[str, str]]:
    return read_toml("runtime/plugins/known.toml")


def plugin_for(device_type: str) -> str | None:
    """The name of the one for this device type on this build of torch."""
    for name, facts in plugins().items():
        build = facts.get("torch_build")
        if facts["device_type"] == device_type and (build is None or getattr(torch.version, build, None)):
            return name
    return None


def is_for_another_build(name: str, device_type: str) -> bool:
    """Whether it serves another vendor's devices, to which torch gives the same type."""
    return plugins().get(name, {}).get("device_type") == device_type and name != plugin_for(device_type)


def what_is_missing(device_type: str, installed: Iterable[Plugin]) -> str:
    """A sentence if the device type's own plugin is not installed, or else an empty string."""
    name, by_name = plugin_for(device_type), {plugin.name: plugin for plugin in installed}
    if name is not None:
        return "" if name in by_name else f"the {name} plugin is not installed; to add it, {_how_to_install(name)}"
    if any(entry.device_type == device_type for plugin in by_name.values() for entry in plugin.manifest.entries):
        return ""
    return f"no plugin for {device_type} is installed; ask its vendor for one, or start one with `opdock new-plugin`"


def _how_to_install(name: str) -> str:
    """From where core came. Never by name from an index, where a stranger may own that name."""
    from urllib.request import url2pathname  # it is slow to import

    try:
        origin = json.loads(importlib.metadata.distribution("opdock").read_text("direct_url.json") or "")
        url, version_control = origin["url"], origin.get("vcs_info")
        if version_control:
            source = f"{version_control['vcs']}+{url}@{version_control['commit_id']}#subdirectory=plugins/{name}"
            return f"run: pip install {shlex.quote(source)}"
        folder = Path(url2pathname(url.removeprefix("file://"))).parent / "plugins" / name
        if "dir_info" in origin and folder.is_dir():
            return f"run: pip install {shlex.quote(str(folder))}"
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError, KeyError):
        pass
    return f"run in a checkout of opdock: pip install ./plugins/{name}"
