"""Runs a PyTorch Geometric model's convolutions and attention layers on opdock's graph ops."""

from typing import Any

from torch import nn

from opdock.integrations import patching
from opdock.integrations.report import Entry, Report
from opdock.ops.graph import edge_index

__all__ = ["Report", "patch", "unpatch"]


def patch(model: nn.Module) -> Report:
    """Change this one model in place, and report which of its message passing layers were and were not replaced."""
    patching.check_model("patch", model)
    from opdock.integrations.pyg import classes  # imports PyG

    replaced, skipped = [], []
    for path, module in model.named_modules():
        if (verdict := classes.inspect_module(module)) is None:
            continue
        entry = Entry(path, type(module).__name__, *verdict)
        if entry.reason:
            skipped.append(entry)
            continue
        replaced.append(entry)
        if not isinstance(module, patching.Patched):
            module.__class__ = classes.patched_class(type(module), _restore)
    if not replaced and not skipped:
        skipped.append(Entry("", type(model).__name__, "", "holds no message passing layer"))
    return Report(tuple(replaced), tuple(skipped))


def unpatch(model: nn.Module) -> None:
    """Give every module of `model` its own code back, and free the sorted graphs."""
    patching.unpatch(model)
    edge_index.forget()


def _restore(stock: Any) -> nn.Module:
    """Pickled models name this function. If the class can no longer be patched, the module loads with its own code."""
    from opdock.integrations.pyg import classes

    cls: Any = stock if classes.why_class_unsupported(stock) else classes.patched_class(stock, _restore)
    return cls.__new__(cls)  # type: ignore[no-any-return]
