"""Runs unmodified MegaBlocks on opdock's ops, by supplying the modules that need CUDA or Triton."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from opdock.integrations.megablocks import extension, grouped_gemm, kernels, stk
from opdock.runtime.base.tables import render_table

__all__ = ["Installation", "install"]

_EXTENSION, _KERNELS = "megablocks_ops", "megablocks.backend.kernels"
# The members of each supplied module.
_MODULES: dict[str, Mapping[str, Any]] = {
    _EXTENSION: {name: getattr(extension, name) for name in extension.__all__},
    _KERNELS: {name: getattr(kernels, name) for name in kernels.__all__},
    **stk.MODULES,
    **grouped_gemm.MODULES,
}
_ROOTS = (_EXTENSION, _KERNELS, "stk", "grouped_gemm")


@dataclass(frozen=True)
class Installation:
    """The names of the modules that opdock supplies, and of the real ones that it left in place."""

    supplied: tuple[str, ...]
    kept: tuple[str, ...]

    def __str__(self) -> str:
        rows = [(name, "opdock") for name in self.supplied] + [(name, "the installed one") for name in self.kept]
        return render_table(("module", "served by"), rows)


class _Importer(MetaPathFinder, Loader):
    """An importer, rather than entries in `sys.modules`, as the kernels belong to a package that is not loaded yet."""

    def __init__(self, installation: Installation) -> None:
        self.installation = installation

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _MODULES or not any(_is_within(name, root) for root in self.installation.supplied):
            return None
        return ModuleSpec(name, self, origin="opdock", is_package=bool(_children(name)))

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])
        for child in _children(module.__name__):
            importlib.import_module(child)


def install(*, force: bool = False) -> Installation:
    """Call this before `import megablocks`. It lasts for the process, and calling it again changes nothing.

    Args:
        force: supply every module, even where a real one is installed.
    """
    if not isinstance(force, bool):
        raise TypeError(f"install: `force` is {force!r}; expected True or False")
    earlier = next((finder for finder in sys.meta_path if isinstance(finder, _Importer)), None)
    if earlier and not (force and earlier.installation.kept):
        return earlier.installation
    if "megablocks" in sys.modules:
        raise RuntimeError(
            "install: MegaBlocks is already imported and bound to its modules; call this before `import megablocks`"
        )
    kept = () if force else _serviceable()
    installation = Installation(tuple(root for root in _ROOTS if root not in kept), kept)
    # An import that failed halfway leaves its finished submodules behind.
    for name in list(sys.modules):
        if any(_is_within(name, root) for root in ("megablocks", *installation.supplied)):
            del sys.modules[name]
    sys.meta_path[:] = [_Importer(installation), *(finder for finder in sys.meta_path if finder is not earlier)]
    return installation


def _serviceable() -> tuple[str, ...]:
    """The real modules to keep. MegaBlocks' Triton kernels go with its extension: both serve only CUDA."""
    kept: list[str] = []
    if sys.modules.get(_EXTENSION) or importlib.util.find_spec(_EXTENSION):
        if error := _import_error(_EXTENSION):
            advice = "pass force=True to use opdock's in its place"
            raise RuntimeError(f"install: {_EXTENSION} is installed but fails to import ({error}); {advice}") from error
        kept += [_EXTENSION, _KERNELS]
    if not any(map(_import_error, stk.MODULES)):
        kept.append("stk")
    if torch.cuda.is_available() and not any(map(_import_error, grouped_gemm.MODULES)):
        kept.append("grouped_gemm")
    return tuple(kept)


def _import_error(name: str) -> Exception | None:
    try:
        importlib.import_module(name)
    except Exception as error:  # a missing driver or another release of Triton raises more than ImportError
        return error
    return None


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def _children(package: str) -> list[str]:
    return [name for name in _MODULES if name.rpartition(".")[0] == package]
