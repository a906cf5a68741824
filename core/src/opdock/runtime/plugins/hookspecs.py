"""The hooks that a plugin's package may implement, each marked with `opdock.plugin.hookimpl`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import pluggy
import torch

from opdock.runtime.devices.streams import Streams
from opdock.runtime.plugins.kernel import Chip, Kernel, Refusal

hookspec = pluggy.HookspecMarker("opdock")
hookimpl = pluggy.HookimplMarker("opdock")


def manager_for(package: ModuleType, name: str) -> pluggy.PluginManager:
    """Each plugin has its own, so one that fails halfway through registering leaves nothing behind."""
    manager = pluggy.PluginManager("opdock")
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(package, name)
    manager.check_pending()
    return manager


@hookspec(firstresult=True)
def opdock_probe() -> str | None:
    """Return None if the plugin can run on this machine, or else the reason. Initialise no device."""


@hookspec(firstresult=True)
def opdock_simulate(simulator: Any) -> str | None:
    """Get ready to run on an opdock.testing.Simulator, or return why not. Called in place of the probe."""


@hookspec(firstresult=True)
def opdock_kernels() -> Mapping[str, Mapping[str, Kernel] | Refusal] | None:
    """Return {kernel name: {op name: Kernel}} for every manifest entry. Called once, if the probe passed.

    A Refusal in place of a name's kernels says what this machine lacks for them, such as an optional compiler.
    To plan for an opdock.Target, a plugin without opdock_plans gets this call too, with no probe before it.
    """


@hookspec(firstresult=True)
def opdock_plans() -> Mapping[str, Mapping[str, Kernel] | Refusal] | None:
    """Return what opdock_kernels would on a machine that has everything. Only the plans run, for an opdock.Target."""


@hookspec(firstresult=True)
def opdock_chip(device: torch.device) -> str | Chip | None:
    """Return the device properties that plans get, or the name of a [chips.NAME] table. The default is "default"."""


@hookspec(firstresult=True)
def opdock_notes() -> Sequence[str] | None:
    """Return what is turned off on this machine, and why, for `opdock info` and `explain`. Called if it is ready."""


@hookspec(firstresult=True)
def opdock_streams() -> Streams | None:
    """Return the stream wrapper for the plugin's device type. The default works through torch.accelerator."""


@hookspec(firstresult=True)
def opdock_commands() -> Mapping[str, Callable[..., Any]] | None:
    """Return {name: function} to add to the `opdock` command, as Typer commands. Called with or without hardware."""
