"""Runs other libraries' models on opdock's ops. Each integration is imported when it is first used."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opdock.integrations import dropped_logits as dropped_logits  # loading an exported model needs its class
from opdock.integrations.on_import import when_imported

if TYPE_CHECKING:
    from opdock.integrations import dgl, megablocks, pyg, transformers, trl

__all__ = ["dgl", "megablocks", "pyg", "transformers", "trl"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _experts_forward(*args: Any, **kwargs: Any) -> Any:
    from opdock.integrations.transformers.experts import registered_forward

    return registered_forward(*args, **kwargs)


def _register_experts(module: ModuleType) -> None:
    """For transformers' `experts_implementation="opdock"`."""
    if hasattr(module, "ALL_EXPERTS_FUNCTIONS"):
        module.ALL_EXPERTS_FUNCTIONS.register("opdock", _experts_forward)


def _guard_trainer(module: ModuleType) -> None:
    from opdock.integrations.trl.guard import install

    install(module)


def _guard_trl(_: ModuleType) -> None:
    """Until the transformers integration is imported no model can be patched, and TRL is left alone."""
    for name in ("base", "dpo", "grpo", "kto", "rloo"):
        when_imported(f"trl.trainer.{name}_trainer", _guard_trainer)


when_imported("transformers.integrations.moe", _register_experts)
when_imported(f"{__name__}.transformers", _guard_trl)
