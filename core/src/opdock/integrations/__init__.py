"""Runs other libraries' models on opdock's ops. Each integration is imported when it is first used."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from opdock.integrations import dropped_logits as dropped_logits  # loading an exported model needs its class

if TYPE_CHECKING:
    from opdock.integrations import dgl, megablocks, pyg, transformers

__all__ = ["dgl", "megablocks", "pyg", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
