"""Imports DGL beside a torch that it was not built for."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch

_GRAPHBOLT = "dgl.graphbolt"


def import_dgl() -> ModuleType:
    """`import dgl`, less `dgl.graphbolt` if that has no library for this torch. It changes none of DGL's ops.

    DGL 2 imports graphbolt, its newer data loader, whether or not a program uses it, and fails if it cannot.
    """
    if sys.modules.get("dgl"):
        return sys.modules["dgl"]
    spec = importlib.util.find_spec("dgl")
    if spec is None or spec.origin is None:
        advice = "run `pip install --no-deps dgl==2.1.0`, or use opdock.integrations.dgl.graph, which needs no DGL"
        raise ModuleNotFoundError(f"DGL is not installed; {advice}", name="dgl")
    release, folder = torch.__version__.partition("+")[0], Path(spec.origin).with_name("graphbolt")
    if folder.is_dir() and not any(folder.glob(f"*graphbolt_pytorch_{release}.*")):
        sys.modules.setdefault(_GRAPHBOLT, _placeholder(release))
    dgl = importlib.import_module("dgl")
    # Python does not bind a submodule that it finds loaded, as are those that a failed `import dgl` leaves behind.
    for name, module in list(sys.modules.items()):
        parent, _, child = name.rpartition(".")
        if name.startswith("dgl.") and sys.modules.get(parent):
            vars(sys.modules[parent]).setdefault(child, module)
    return dgl


def _placeholder(release: str) -> ModuleType:
    def missing(name: str) -> NoReturn:
        raise AttributeError(f"{_GRAPHBOLT}.{name} is unavailable: this DGL has no graphbolt for torch {release}")

    module = ModuleType(_GRAPHBOLT)
    vars(module)["__getattr__"] = missing
    return module
