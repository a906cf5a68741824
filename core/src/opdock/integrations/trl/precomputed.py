"""Keeps the reference log-probabilities that a trainer precomputes in step with how its policy rounds."""

import hashlib
import importlib
from collections.abc import Callable
from typing import Any

from opdock.integrations.trl import models

_RECORD = "_opdock_precomputed_with"  # an attribute of the trainer


def is_used(trainer: Any) -> bool:
    return bool(getattr(trainer, "precompute_ref_logps", False))


def _reference_rounding(trainer: Any) -> dict[models.Key, bool]:
    found = models.of(trainer)
    return models.rounding(found.get("ref_model", found["model"]))


def recorded(trainer: Any) -> dict[models.Key, bool]:
    """How they were computed. With no record, that was before anything could have been patched."""
    return vars(trainer).get(_RECORD) or dict.fromkeys(_reference_rounding(trainer), False)


def compute(own: Callable[..., Any], trainer: Any, dataset: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Around TRL's method, whose cache on disk goes by the weights alone and would serve a stock model's values."""
    rounding, weights = _reference_rounding(trainer), trainer._precompute_model_hash
    if patched := sorted(key for key, is_patched in rounding.items() if is_patched):
        trainer._precompute_model_hash = hashlib.sha256(repr((weights, patched)).encode()).hexdigest()
    try:
        result = own(trainer, dataset, name, *args, **kwargs)
    finally:
        trainer._precompute_model_hash = weights
    if name == "train":
        vars(trainer)[_RECORD] = rounding
    return result


def _why_not_repeatable(trainer: Any) -> str:
    """Without a reference model or adapters to disable, the reference was the policy as it was at first."""
    if trainer.ref_model is not None:
        return ""
    if trainer.is_fsdp_enabled:
        return "under FSDP the trainer has freed its reference model. Pass it a `ref_model`"
    if hasattr(trainer.model, "disable_adapter"):
        return ""
    weights = importlib.import_module("trl.trainer.utils").hash_module(trainer.model)
    return "" if weights == trainer._precompute_model_hash else "the policy's weights have changed. Patch it first"


def refresh(trainer: Any) -> str:
    """Compute them again if the models now round otherwise. Returns why that is needed and cannot be done, if so."""
    if not is_used(trainer) or not models.uneven(recorded(trainer), _reference_rounding(trainer)):
        return ""
    if reason := _why_not_repeatable(trainer):
        return reason

    def again(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: again(each, key, batch_size) for key, each in dataset.items()}
        stale = [column for column in dataset.column_names if column.startswith("ref_") and column.endswith("logps")]
        size = trainer.args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset.remove_columns(stale), name, size)

    if trainer.eval_dataset is not None:
        trainer.eval_dataset = again(trainer.eval_dataset, "eval", trainer.args.per_device_eval_batch_size)
    trainer.train_dataset = again(trainer.train_dataset, "train", trainer.args.per_device_train_batch_size)
    return ""
