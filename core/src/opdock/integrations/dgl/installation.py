"""install and uninstall: rebinds the names through which DGL's Python code reaches its kernels."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from opdock.integrations.dgl import kernels
from opdock.integrations.dgl.importing import import_dgl

# DGL looks these up on each call, so they also serve functions that were imported before `install`.
_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("dgl.ops.spmm", "gspmm_internal"): kernels.gspmm,
    ("dgl.ops.sddmm", "gsddmm_internal"): kernels.gsddmm,
    ("dgl.ops.edge_softmax", "edge_softmax_internal"): kernels.edge_softmax,
    ("dgl.backend", "segment_reduce"): kernels.segment_reduce,
    ("dgl.backend", "segment_mm"): kernels.segment_mm,
    ("dgl.backend", "gather_mm"): kernels.gather_mm,
    ("dgl.heterograph_index", "HeteroGraphIndex.get_relation_graph"): kernels.get_relation_graph,
    ("dgl.heterograph_index", "HeteroGraphIndex.copy_to"): kernels.copy_to,
    # These two would reach `segment_mm` anyway, but after a host sync, and with ids out of range taken for the last.
    ("dgl.ops", "gather_mm"): kernels.public_gather_mm,
    ("dgl.nn.pytorch.linear", "gather_mm"): kernels.public_gather_mm,
}
_originals: list[tuple[Any, str, Any]] = []


def install() -> None:
    """Import DGL, and put its ops, message passing and layers on opdock until `uninstall`. Twice is the same as once.

    Call it before `import dgl`, which by itself fails on a torch that DGL's graphbolt was not built for.
    """
    if _originals:
        return
    version = import_dgl().__version__
    if (backend := importlib.import_module("dgl.backend").backend_name) != "pytorch":
        raise RuntimeError(f"install: DGL's backend is {backend!r}; expected DGLBACKEND=pytorch")
    try:
        found = [_find(*place) for place in _REPLACEMENTS]
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"install: DGL {version} is not laid out as DGL 2.1 is ({error})") from error
    for (owner, name, original), replacement in zip(found, _REPLACEMENTS.values(), strict=True):
        setattr(owner, name, _over(original, replacement))
    _originals.extend(found)


def uninstall() -> None:
    """Give DGL its own kernels back."""
    while _originals:
        setattr(*_originals.pop())


def _find(module: str, path: str) -> tuple[Any, str, Any]:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    return owner, name, getattr(owner, name)


def _over(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # A module that imported this by name still holds it after `uninstall`.
        return replacement(original, *args, **kwargs) if _originals else original(*args, **kwargs)

    return call
