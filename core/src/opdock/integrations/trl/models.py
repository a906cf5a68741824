"""A trainer's models, and which of their modules round as opdock's ops do."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from opdock.integrations import patching
from opdock.integrations.trl import head

Key = tuple[str, str]  # a module's path and the name of its class
_WRAPPERS = re.compile(r"\.(modules_to_save\.\w+|original_module|_(fsdp|checkpoint)_wrapped_module|_orig_mod)\b")


def _is_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings") and hasattr(type(module), "base_model_prefix")


def of(trainer: Any) -> dict[str, nn.Module]:
    """The policy and any reference model, by the trainer's names for them, inside peft's and any other wrapper."""
    given = {name: getattr(trainer, name, None) for name in ("model", "ref_model")}
    return {
        name: next(filter(_is_transformers, model.modules()), model)
        for name, model in given.items()
        if isinstance(model, nn.Module)
    }


@functools.cache  # the guard asks at every step
def _unwrapped(path: str) -> str:
    return _WRAPPERS.sub("", f".{path}")[1:]


def key_of(path: str, module: nn.Module) -> Key:
    """The same for a module and its counterpart in a model that is wrapped otherwise."""
    return _unwrapped(path), type(module).__name__


def layers(model: nn.Module) -> dict[Key, bool]:
    """Whether each module is patched. An embedding rounds nothing, and TRL never calls the model's own loss."""
    return {
        key_of(path, module): isinstance(module, patching.Patched) and bool(getattr(module, patching.SETTING))
        for path, module in model.named_modules()
        if path and not isinstance(module, (nn.Embedding, nn.Linear))
    }


def rounding(model: nn.Module) -> dict[Key, bool]:
    return layers(model) | {("lm_head", "head"): head.is_running(model)}


def uneven(one: Mapping[Key, bool], other: Mapping[Key, bool]) -> set[Key]:
    """The modules that both models have, and that are patched in only one."""
    return {key for key, is_patched in one.items() if other.get(key, is_patched) != is_patched}
