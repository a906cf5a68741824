"""Runs a Hugging Face transformers model's norms, gated MLPs, experts and rotary embedding on opdock's ops."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from opdock.integrations import patching
from opdock.integrations.patching import Entry, Report, unpatch
from opdock.integrations.transformers import families

__all__ = ["Report", "patch", "unpatch"]


def patch(
    model: nn.Module,
    *,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] = (),
    fused_loss: Literal["auto", False] = "auto",
    strict: bool = False,
) -> Report:
    """Change this one model in place, and report what was and was not replaced.

    Args:
        include, exclude: op names ("rope", "llm.rope") or module paths ("model.layers.0"), with wildcards.
        fused_loss: "auto" fuses the loss where opdock has an op for it. It has none, so the model's own runs.
        strict: raise, and change nothing, if a module that was not excluded cannot be replaced, or if none can.
    """
    patching.check_model("patch", model)
    if fused_loss is not False and fused_loss != "auto":
        raise ValueError(f"patch: `fused_loss` is {fused_loss!r}; expected 'auto' or False")
    modules = dict(model.named_modules())
    included = patching.matcher("include", "*" if include is None else include, families.OPS, modules)
    excluded = patching.matcher("exclude", exclude, families.OPS, modules)

    has_experts = any(map(families.in_family_with_experts, modules.values()))
    replaced, skipped, failures = [], [], []
    for path, module in modules.items():
        if (verdict := families.inspect_module(module, has_experts)) is None:
            continue
        op, reason = verdict
        name = type(module).__name__
        if excluded(op, path) or not included(op, path):
            if not isinstance(module, patching.Patched):
                skipped.append(Entry(path, name, op, "left out by include or exclude"))
        elif reason:
            skipped.append(Entry(path, name, op, reason))
            failures.append(f"{path} ({name}): {reason}")
        else:
            replaced.append(Entry(path, name, op))
    if not replaced and not skipped:
        skipped.append(Entry("", type(model).__name__, "", families.UNKNOWN))
    if strict and (failures or not replaced):
        raise ValueError(f"patch: strict is set, and {failures[0] if failures else skipped[0].reason}")
    for entry in replaced:
        module = modules[entry.path]
        if not isinstance(module, patching.Patched):
            module.__class__ = families.patched_class(type(module), _restore)
    return Report(tuple(replaced), tuple(skipped))


def _restore(stock: Any) -> nn.Module:
    """Pickled models name this function. If the class can no longer be patched, the module loads with its own code."""
    cls: Any = stock if families.class_obstacle(stock) else families.patched_class(stock, _restore)
    return cls.__new__(cls)  # type: ignore[no-any-return]
