"""Runs a transformers model's embedding, norms, gated MLPs, experts, rope, LoRA and loss on opdock's ops."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from torch import nn

from opdock.integrations import patching
from opdock.integrations.patching import unpatch
from opdock.integrations.report import Entry, Report
from opdock.integrations.transformers import embedding, fusion, lora, loss, recognition, residual, router

__all__ = ["Report", "patch", "unpatch"]

_OPS = [op for kind in recognition.KINDS for op in kind.ops] + [fusion.NORM_ROPE, fusion.MLP, fusion.PROJECTIONS]
_LEFT_OUT = "left out by include or exclude"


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
            "auto" wherever they can still be computed and in all training, True always, and False never.
        strict: raise, and change nothing, if a module that was not excluded cannot be replaced, or if none can. Later,
            raise FallbackError if a replaced one would run its own code. An embedding, a LoRA layer, a residual add
            or a router may always keep its own code, and so may the loss unless `fused_loss` is True.
    """
    patching.check_model("patch", model)
    if not isinstance(fused_loss, bool) and fused_loss != "auto":
        raise ValueError(f"patch: `fused_loss` is {fused_loss!r}; expected 'auto', True or False")
    modules = dict(model.named_modules())
    included = patching.matcher("include", "*" if include is None else include, _OPS, modules)
    excluded = patching.matcher("exclude", exclude, _OPS, modules)

    def is_chosen(op: str, target: str) -> bool:
        return included(op, target) and not excluded(op, target)

    def has_excluded_layer(op: str, path: str) -> bool:
        layers = (name for name, child in modules[path].named_children() if isinstance(child, nn.Linear))
        return any(excluded(op, f"{path}.{name}".strip(".")) for name in layers)

    embeddings = embedding.token_embeddings(modules.values())

    replaced, skipped, failures, changes, released = [], [], [], [], []
    for path, module in modules.items():
        if (isinstance(module, nn.Embedding) and module not in embeddings) or not (
            found := recognition.examine(module)
        ):
            continue
        is_loss, name = found.kind is loss.KIND, patching.own_class(module).__name__
        is_required = not found.kind.is_optional or (is_loss and fused_loss is True)
        target = f"{path}.{found.part}".strip(".")
        if is_loss and fused_loss is False:
            released.append(module)
        elif not is_chosen(found.op, target) or (found.kind is residual.KIND and not is_chosen("llm.rms_norm", target)):
            if getattr(module, patching.SETTING, False):  # by an earlier call
                replaced.append(Entry(path, name, found.op, kind=found.kind.name))
            else:
                skipped.append(Entry(path, name, found.op, _LEFT_OUT, found.kind.name))
        elif found.reason:
            skipped.append(Entry(path, name, found.op, found.reason, found.kind.name))
            failures += [f"{path or 'the model'} ({name}): {found.reason}"] * is_required
        else:
            replaced.append(Entry(path, name, found.op, kind=found.kind.name))
            setting = lora.setting(modules[path.rpartition(".")[0]]) if found.kind is lora.KIND else True
            unfused = vars(module).get(patching.UNFUSED, found.verdict.result.fusions)
            state = {
                patching.SETTING: fused_loss if is_loss else setting,
                patching.STRICT: strict and is_required,
                patching.UNFUSED: tuple(
                    op for op in unfused if not is_chosen(op, target) or has_excluded_layer(op, path)
                ),
            }
            changes.append((module, found, state))
    if not replaced and not skipped:
        skipped.append(Entry("", type(model).__name__, "", "none of its modules computes what an op does"))
    if strict and (failures or not replaced):
        raise ValueError(f"patch: strict is set, and {failures[0] if failures else skipped[0].reason}")
    for module in released:
        patching.release(module)
    for module, found, state in changes:
        vars(module).update(state)
        recognition.replace(module, found, _restore)
    report = Report(tuple(replaced), tuple(skipped), _note(replaced, skipped))
    if not replaced:
        warnings.warn(f"opdock replaced nothing in this {type(model).__name__}:\n{report}", stacklevel=2)
    return report


def _note(replaced: Sequence[Entry], skipped: Sequence[Entry]) -> str:
    """A model's time is in its layers, and not at its two ends, nor in its adapters, adds or routers."""
    ends = embedding.KIND.name, loss.KIND.name, lora.KIND.name, residual.KIND.name, router.KIND.name
    done, kept = (sum(entry.kind not in ends for entry in entries) for entries in (replaced, skipped))
    if not done:
        return "Little was replaced: no norm, gated MLP, rope or experts. The layers run as fast as before."
    return f"Little was replaced: {done} of {done + kept} norms, gated MLPs, ropes and experts." * (done < kept)


def _restore(stock: Any) -> nn.Module:
    """Pickled models name this function. If a module no longer matches an op, it loads with its own code."""
    cls = recognition.awaiting_state(stock, _restore)
    return cls.__new__(cls)  # type: ignore[no-any-return]
