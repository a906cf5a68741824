"""Stops a trainer whose policy and reference are patched differently, which would turn rounding into rewards.

A trainer builds its reference model itself, where `transformers.patch` cannot see it. So the check is on TRL's classes,
from when both TRL and the transformers integration have been imported. It changes nothing that they compute.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opdock.integrations import patching, report
from opdock.integrations.trl import head, models, precomputed

_REMEDY = "opdock.integrations.trl.patch(trainer)"


def _check_alike(trainer: Any) -> None:
    found = models.of(trainer)
    if precomputed.is_used(trainer):
        reference, what = precomputed.recorded(trainer), "the model that precomputed its reference log-probabilities"
    elif "ref_model" in found:
        reference, what = models.rounding(found["ref_model"]), "its reference model"
    else:
        return
    if uneven := models.uneven(models.rounding(found["model"]), reference):
        raise RuntimeError(
            f"{type(trainer).__name__}: opdock runs {len(uneven)} modules, such as {min(uneven)[0]}, in only one of "
            f"the policy and {what}. They round differently, and that would count as reward. "
            f"Call {_REMEDY}, which patches both alike"
        )


def _checked(own: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _check_alike(trainer)
    return own(trainer, *args, **kwargs)


def _train(own: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _check_alike(trainer)
    model = models.of(trainer).get("model")
    if isinstance(model, patching.Patched) and head.is_trls(model):
        reason = f"TRL computes the loss with its own head. {_REMEDY} replaces that"
        report.fall_back(type(model).__name__, reason, strict=bool(vars(model).get(patching.STRICT)), is_optional=True)
    return own(trainer, *args, **kwargs)


def _wrap(cls: Any, name: str, around: Callable[..., Any]) -> None:
    own = vars(cls).get(name)

    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    @functools.wraps(getattr(cls, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(own or inherited, self, *args, **kwargs)

    setattr(cls, name, method)


def install(module: ModuleType) -> None:
    """On the trainer that this module of TRL defines."""
    for name, cls in list(vars(module).items()):
        if not (name.endswith("Trainer") and getattr(cls, "__module__", None) == module.__name__):
            continue
        if name.endswith("BaseTrainer"):
            _wrap(cls, "train", _train)
            continue
        _wrap(cls, "compute_loss", _checked)
        if hasattr(cls, "_precompute_ref_logps"):
            _wrap(cls, "_precompute_ref_logps", precomputed.compute)
