"""Plans for a chip that a manifest names, on a machine that need not have it."""

import functools
from dataclasses import dataclass

import torch

from opdock.runtime.base.errors import PluginError, unknown_name
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.contract import Implementation
from opdock.runtime.plugins.kernel import Chip
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import ManifestEntry

NOWHERE = torch.device("meta")  # torch rejects a vendor's device type until its runtime is imported


@dataclass(frozen=True)
class Target:
    """A plugin, and one of the [chips] tables in its manifest. `explain` takes it before the op."""

    plugin: str
    chip: str

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                raise TypeError(f"opdock.Target: `{name}` is {value!r}; expected a name as a string")


class _Planner(Plugin):
    """A second load of a plugin, with no probe. What goes wrong in it leaves the plugin that runs calls alone."""

    absence = "cannot be planned on this machine"

    def __init__(self, plugin: Plugin, chip: str | None) -> None:
        manifest = plugin.manifest.on(NOWHERE.type)
        super().__init__(plugin.name, plugin.version, manifest, plugin._package)
        self._facts = {} if chip is None else manifest.chips[chip]

    def chip(self, device: torch.device) -> Chip:
        return self._facts

    def _load(self) -> None:
        plans = self._call("opdock_plans")
        self._accept(self._call("opdock_kernels") if plans is None else plans)


_planner = functools.lru_cache(maxsize=32)(_Planner)


def planner_for(target: Target) -> Plugin:
    """A plugin whose kernels take meta tensors, and are planned for the target's chip."""
    plugins = {plugin.name: plugin for plugin in reversed(registry.installed)}
    plugin = plugins.get(_normal(target.plugin))
    if plugin is None:
        raise ValueError(f"opdock.Target: {unknown_name('plugin', target.plugin, plugins)}")
    if plugin.is_ruled_out:
        raise PluginError(f"{plugin.name} cannot plan for {target.chip}, as it is {plugin.status}: {plugin.reason}")
    chips = plugin.manifest.chips
    chip = target.chip if target.chip in chips else {name.lower(): name for name in chips}.get(_normal(target.chip))
    if chip is None:
        raise ValueError(f"opdock.Target: {unknown_name(f'{plugin.name} chip', target.chip, chips)}")
    planner = _planner(plugin, chip)
    if planner.status != "ready":
        raise PluginError(f"{plugin.name} cannot plan for {chip} on this machine: {planner.reason}")
    return planner


def implementation_for_planning(plugin: Plugin, entry: ManifestEntry) -> Implementation | None:
    """To look at the kernel of a plugin that lacks its hardware. It must not run."""
    return None if plugin.is_ruled_out else _planner(plugin, None).implementation(entry)


def _normal(name: str) -> str:
    return name.strip().lower()
