"""Runs a Hugging Face transformers model's embedding, norms, gated MLPs, experts, rope and loss on opdock's ops."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from opdock.integrations import patching
from opdock.integrations.patching import Entry, Report, unpatch
from opdock.integrations.transformers import embedding, families, loss

__all__ = ["Report", "patch", "unpatch"]


def patch(
    model: nn.Module,
    *,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] = (),
    fused_loss: Literal["auto"] | bool = "auto",
    strict: bool = False,
) -> Report:
    """Change this one model in place, and report what was and was not replaced.

    Args:
        include, exclude: op names ("rope", "llm.rope") or module paths ("model.layers.0"), with wildcards.
        fused_loss: when a call with labels gets its loss without the logits, leaving those until they are used:
            "auto" in training mode with gradients on, True always, and False never.
        strict: raise, and change nothing, if a module that was not excluded cannot be replaced, or if none can.
            An embedding may always keep its own code, and so may the loss unless `fused_loss` is True.
    """
    patching.check_model("patch", model)
    if not isinstance(fused_loss, bool) and fused_loss != "auto":
        raise ValueError(f"patch: `fused_loss` is {fused_loss!r}; expected 'auto', True or False")
    modules = dict(model.named_modules())
    included = patching.matcher("include", "*" if include is None else include, families.OPS, modules)
    excluded = patching.matcher("exclude", exclude, families.OPS, modules)

    settings = {embedding.OP: True, loss.OP: fused_loss}
    optional = (embedding.OP,) if fused_loss is True else (embedding.OP, loss.OP)
    replaced, skipped, failures, switched = [], [], [], []
    for path, op, reason in families.inspect_model(modules):
        module = modules[path]
        name = type(module).__name__
        target = f"{path}.lm_head".removeprefix(".") if op == loss.OP else path
        chosen = included(op, target) and not excluded(op, target)
        if op in settings and (chosen or settings[op] is False):
            switched.append((module, settings[op]))
        if settings.get(op) is False:
            continue
        if not chosen:
            if not isinstance(module, patching.Patched):
                skipped.append(Entry(path, name, op, "left out by include or exclude"))
        elif reason:
            skipped.append(Entry(path, name, op, reason))
            if op not in optional:
                failures.append(f"{path or 'the model'} ({name}): {reason}")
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
    for module, setting in switched:
        if setting is False:
            patching.release(module)
        elif isinstance(module, patching.Patched):
            vars(module)[patching.SETTING] = setting
    return Report(tuple(replaced), tuple(skipped))


def _restore(stock: Any) -> nn.Module:
    """Pickled models name this function. If the class can no longer be patched, the module loads with its own code."""
    cls: Any = stock if families.why_class_unsupported(stock) else families.patched_class(stock, _restore)
    return cls.__new__(cls)  # type: ignore[no-any-return]
