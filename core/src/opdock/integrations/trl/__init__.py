"""Runs a TRL trainer's policy and reference model on opdock's ops, the head of its loss included."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from opdock.integrations import patching, transformers
from opdock.integrations.report import Entry, Report
from opdock.integrations.trl import head, models, precomputed

__all__ = ["Report", "patch", "unpatch"]

_HEAD_NAMES = head.OP, head.OP.partition(".")[2], "lm_head"
_UNEVEN = "it cannot be replaced in both the policy and the reference model"


def patch(trainer: Any, *, exclude: Iterable[str] = (), strict: bool = False) -> Report:
    """Change this trainer's models in place and alike, whatever was patched before, and report on both.

    Reference log-probabilities that the trainer has precomputed are computed again.

    Args:
        exclude: op names ("rope") or module paths ("model.layers.0"), with wildcards. "lm_head" keeps TRL's head.
        strict: raise if the head or a module that was not excluded cannot be replaced. Later, raise FallbackError if
            a replaced one would run its own code.
    """
    found = _models_of("patch", trainer)
    given = [exclude] if isinstance(exclude, str) else exclude
    patterns = [getattr(pattern, "opdock_name", pattern) for pattern in given]
    of_layers = [pattern for pattern in patterns if pattern not in _HEAD_NAMES]
    is_excluded = len(of_layers) < len(patterns)
    reason = "left out by exclude" if is_excluded else head.why_not(trainer, list(found.values()))
    if strict and reason and not is_excluded:
        raise ValueError(f"patch: strict is set, and TRL's head cannot be replaced: {reason}")

    if len({frozenset(models.layers(model)) for model in found.values()}) > 1:
        of_layers.append("llm.gated_mlp")  # only one has adapters, say. Its products need not round as torch's do
    reports = {name: _patch_layers(model, of_layers, strict) for name, model in found.items()}
    uneven = models.uneven(*map(models.layers, found.values())) if len(found) > 1 else set()
    entries = []
    for name, model in found.items():
        for entry in (*reports[name].replaced, *reports[name].skipped):
            module = model.get_submodule(entry.path)
            is_uneven = not entry.reason and models.key_of(entry.path, module) in uneven
            if is_uneven:
                patching.release(module)
            entries.append(replace(entry, path=f"{name}.{entry.path}", reason=_UNEVEN if is_uneven else entry.reason))
        head.release(model)
        if not reason:
            head.replace(model, found.values(), strict=strict)
        entries.append(Entry(name, type(model).__name__, head.OP, reason, "head"))
    if problem := precomputed.refresh(trainer):
        raise RuntimeError(f"patch: the reference log-probabilities cannot be precomputed again, as {problem}")
    replaced, skipped = ([entry for entry in entries if bool(entry.reason) == kept] for kept in (False, True))
    return Report(tuple(replaced), tuple(skipped), reports["model"].note)


def unpatch(trainer: Any) -> None:
    """Give the trainer's models their own code back, and TRL's head."""
    found = _models_of("unpatch", trainer)
    for model in found.values():
        head.release(model)
        transformers.unpatch(model)
    precomputed.refresh(trainer)  # if it cannot, the trainer's work is usually done, and the guard stops any more


def _models_of(where: str, trainer: Any) -> dict[str, nn.Module]:
    is_trls = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    if not is_trls or not isinstance(getattr(trainer, "model", None), nn.Module):
        raise TypeError(f"{where}: `trainer` has type {type(trainer).__name__}; expected one of TRL's trainers")
    return models.of(trainer)


def _patch_layers(model: nn.Module, exclude: list[str], strict: bool) -> Report:
    """TRL never calls the model's own loss. An earlier patch is undone, but only once the arguments have passed."""
    apply = partial(transformers.patch, model, exclude=exclude, fused_loss=False, strict=strict)
    if any(isinstance(module, patching.Patched) for module in model.modules()):
        apply()
        transformers.unpatch(model)
    return apply()
