"""The MUSA plugin's chips, and the simulator as one of them."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import opdock
import opdock_musa
from opdock.runtime.base import caches
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.loading import Plugin
from opdock_musa import simulation

PLUGIN = next(plugin for plugin in registry.installed if plugin.name == "musa")
CHIPS = PLUGIN.manifest.chips
NORM_SCHEMA = "_fused_rmsnorm_forward(Tensor x, SymInt[] shape, float eps, Tensor? weight=None) -> (Tensor, Tensor)"


def become_musa(simulator):
    """As under `opdock check --simulate`."""
    PLUGIN.move_to(simulator)
    caches.invalidate()  # an earlier test may have posed with another plugin
    assert opdock.supports("llm.rms_norm", "musa")
    opdock_musa.opdock_simulate(simulator)


def properties(arch, cores=56):
    return SimpleNamespace(name="MTT", major=arch // 10, minor=arch % 10, multi_processor_count=cores)


def pose_as_torch_musa(simulator, monkeypatch, *, arch=22, fused=("rms_norm", "swish_glu")):
    """Load the plugin as a card's owner would: through its probe, and with this machine's Triton, which is not MUSA's.

    Returns a list that gains the name and the input of each fused call.
    """
    calls = []

    def watched(function):
        return lambda x, *rest: calls.append((function.__name__, x)) or function(x, *rest)

    simulator.configure(missing_ops=simulation.MISSING_OPS)
    monkeypatch.setattr(simulation, "_prepared", False)
    monkeypatch.setitem(sys.modules, "torch_musa", torch.musa)
    monkeypatch.setattr(torch.musa, "get_device_properties", lambda device: properties(arch), raising=False)
    if "swish_glu" in fused:
        monkeypatch.setattr(F, "swish_glu", watched(simulation.swish_glu), raising=False)
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        if "rms_norm" in fused:
            library.impl(library.define(NORM_SCHEMA), lambda *args: None, "PrivateUse1")
            monkeypatch.setattr(F, "rms_norm", watched(simulation.rms_norm))
        plugin = Plugin(PLUGIN.name, PLUGIN.version, PLUGIN.manifest, "opdock_musa")
        monkeypatch.setattr(registry, "installed", [plugin])
        assert plugin.status == "ready", plugin.reason
    caches.invalidate()
    return calls


def listed_aten_ops(source):
    """The ops that a checkout of torch_musa gives a kernel, without their overloads' names."""
    listing = Path(source, "torch_musa/csrc/aten/ops/musa_functions.yaml").read_text("utf-8")
    return set(re.findall(r"^- func: (\w+)", listing, re.MULTILINE))
