"""opdock runs one PyTorch program's specialised ops on any vendor's accelerator.

The ops are in `opdock.ops`. This module asks which kernels serve them, steers that choice, and declares new ops.
"""

import importlib
import sys
from typing import Any

if "torch" not in sys.modules:
    importlib.import_module("opdock.runtime.base.startup")

from opdock import integrations, ops, plugin, streams
from opdock.integrations.on_import import when_imported as _when_imported
from opdock.runtime.base.errors import FallbackError
from opdock.runtime.define import define_op
from opdock.runtime.dispatch.function import complete_all as _complete_all
from opdock.runtime.plugins.registry import register_kernel
from opdock.runtime.plugins.targets import Target
from opdock.runtime.query import Capability, PluginInfo, capabilities, core_version, explain, plugins, supports
from opdock.runtime.selection.decision import Decision, record
from opdock.runtime.selection.policy import set_default, use

__all__ = [
    "Capability",
    "Decision",
    "FallbackError",
    "PluginInfo",
    "Target",
    "capabilities",
    "define_op",
    "explain",
    "integrations",
    "ops",
    "plugin",
    "plugins",
    "record",
    "register_kernel",
    "set_default",
    "streams",
    "supports",
    "use",
]

_when_imported("torch._dynamo", lambda module: _complete_all())


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return core_version()
    if name in ("parallel", "testing"):
        return importlib.import_module(f"opdock.{name}")
    raise AttributeError(f"module 'opdock' has no attribute {name!r}")
