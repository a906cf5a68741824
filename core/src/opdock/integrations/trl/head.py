"""Puts opdock's op into the forward that TRL's `add_fused_lm_head` sets on a model.

That forward stays TRL's code, with its shifting, its masks and its auxiliary loss. It runs over a copy of its globals,
in which the function that scores the rows is ours.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from opdock.integrations import patching, report, wrappers
from opdock.integrations.transformers.guards import is_altered, why_weight_unsupported
from opdock.integrations.trl import log_probs

OP = "llm.fused_linear_log_probs"
_SCORER, _DROPS_ROWS = "_ChunkedLogProbFunction", "_use_triton"  # among the forward's globals
_OPTIONS = {"outputs", "temperature", "logit_scale", "final_logit_softcapping"}  # in its closure
_CHANGED = "TRL's code for its head has been changed, or differs in this release"
_forwards: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_trls(function: Any) -> bool:
    return patching.defined_in(function, "trl.trainer.utils") and function.__code__.co_name == "_fused_forward"


def _is_ours(function: Any) -> bool:
    return inspect.isfunction(function) and function in _forwards


def _find(model: nn.Module) -> Any:
    """TRL's forward or ours in its place, under whatever has wrapped it since. None if it has neither."""
    found = []

    def is_wanted(function: Any) -> bool:
        if _is_trls(function) or _is_ours(function):
            found.append(function)
        return function in found

    # One at a time, and not accelerate's `_original_forward`, which may be that of an earlier trainer.
    for name in ("forward", "_old_forward"):
        holder: Any = SimpleNamespace(forward=vars(model).get(name))
        wrappers.reaches_own_forward(holder, is_wanted)
    return found[0] if found else None


def is_trls(model: nn.Module) -> bool:
    return _is_trls(_find(model))


def is_running(model: nn.Module) -> bool:
    """Whether a call would now reach opdock's op."""
    forward = _find(model)
    return _is_ours(forward) and not forward.opdock_head.why_not_now(model)


def _why_not_weights(model: Any) -> str:
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        return f"the head is a {patching.stock_class(layer).__module__}.{type(layer).__name__}, not a plain nn.Linear"
    if is_altered(layer):
        return "the head has a hook or another forward"
    if hasattr(layer.weight, "ds_id"):
        return "the head is sharded by DeepSpeed"
    return why_weight_unsupported(layer.weight)


def _why_not_forward(forward: Any) -> str:
    if forward is None:
        return "the model's forward is not the one that TRL's add_fused_lm_head sets"
    own = forward.opdock_head.own if _is_ours(forward) else forward
    found = inspect.getclosurevars(own)
    is_known = found.nonlocals.keys() >= _OPTIONS and found.globals.keys() >= {_SCORER, _DROPS_ROWS}
    if not is_known or not log_probs.is_equivalent(found.globals[_SCORER]):
        return _CHANGED
    outputs = found.nonlocals["outputs"]
    if unknown := [name for name in outputs if name not in log_probs.OUTPUTS]:
        return f"the trainer wants {unknown[0]}, which the op does not compute"
    if "mean_logits" in outputs and found.nonlocals["final_logit_softcapping"] is not None:
        return "the trainer logs the mean of softcapped logits, which the op does not compute"
    for name in sorted(_OPTIONS - {"outputs"}):
        if (value := found.nonlocals[name]) is not None and not 0 < value < math.inf:
            return f"{name} is {value}"
    return ""


def why_not(trainer: Any, models: Sequence[nn.Module]) -> str:
    """One answer for all the trainer's models: two heads that round differently would make rewards of that."""
    if trainer.is_fsdp_enabled:
        return "the head is sharded by FSDP"
    if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
        return "the log-probabilities are normalised over vLLM's sampling mask"
    return next(filter(None, (_why_not_forward(_find(model)) or _why_not_weights(model) for model in models)), "")


def _with_our_op(own: Any) -> Any:
    trl_drops_rows = own.__globals__[_DROPS_ROWS]

    def drops_rows(device: torch.device) -> bool:
        """TRL keeps the ignored rows where a new size might compile a kernel, which on the CPU none does."""
        return device.type == "cpu" or bool(trl_drops_rows(device))

    return patching.with_globals(own, {_SCORER: SimpleNamespace(apply=log_probs.apply), _DROPS_ROWS: drops_rows})


def replace(model: nn.Module, together: Iterable[nn.Module], *, strict: bool) -> None:
    """If any model of `together` needs TRL's code at a call, this one runs that too."""
    own, others = _find(model), [weakref.ref(other) for other in together if other is not model]
    ours, scope = _with_our_op(own), own.__globals__

    def code() -> tuple[Any, ...]:
        return own.__code__, *(id(scope.get(name)) for name in own.__code__.co_names), log_probs.code_of(scope[_SCORER])

    at_first = code()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def why_not_now(self: nn.Module) -> str:
        alive = [self, *(found for other in others if (found := other()) is not None)]
        return _CHANGED if code() != at_first else next(filter(None, map(_why_not_weights, alive)), "")

    @functools.wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("fused_lm_head"):
            has_ids = kwargs.get("support_ids") is not None or kwargs.get("score_ids") is not None
            reason = "it is given support_ids or score_ids" if has_ids else why_not_now(self)
            if not reason:
                return ours(self, *args, **kwargs)
            report.fall_back(f"TRL's head of {type(self).__name__}", reason, strict=strict, is_optional=True)
        return own(self, *args, **kwargs)

    # In a namespace: a wrapper copies these attributes, and a function among them would pass for the one it wraps.
    vars(forward)["opdock_head"] = SimpleNamespace(own=own, why_not_now=why_not_now)
    _forwards.add(forward)
    wrappers.replace_forward(model, lambda function: function is own, forward, unbound=True)


def release(model: nn.Module) -> None:
    if _is_ours(forward := _find(model)):
        wrappers.replace_forward(model, _is_ours, forward.opdock_head.own, unbound=True)
