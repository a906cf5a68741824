"""When one op may stand for several modules: nothing stands between them, and it has the kernel that they would."""

from typing import Any

import torch
from torch import nn

from opdock.integrations import patching
from opdock.integrations.transformers.guards import is_altered
from opdock.runtime.base import caches, torch_private
from opdock.runtime.kernel_lookup import plugin_for
from opdock.runtime.selection import policy

ADD_NORM, NORM_ROPE = "llm.fused_add_rms_norm", "llm.qk_norm_rope"
MLP, PROJECTIONS, TOP_K = "llm.gated_mlp", "llm.multi_linear", "moe.topk_softmax"
_PARTS = {
    ADD_NORM: ("llm.rms_norm",),
    NORM_ROPE: ("llm.rms_norm", "llm.rope"),
    MLP: ("llm.swiglu", "llm.geglu"),
    PROJECTIONS: ("llm.lora_linear",),
    TOP_K: (),
}
_answers = caches.new_cache()


def form_of(module: Any, kind: type) -> Any:
    """What a replaced module was found to compute, if a call of it would now run that op and nothing else."""
    cls = type(module)
    forward, call, verdict = getattr(cls, "opdock_replaced", (None, None, None))
    if verdict is None or type(form := verdict.result.form) is not kind:
        return None
    is_same = cls.forward is forward and cls.__call__ is call and getattr(module, patching.SETTING)
    return form if is_same and not is_altered(module) and not verdict.why_not_now(module) else None


def runs(op: str, module: nn.Module, x: Any, fits: Any) -> bool:
    """Whether the op is to run for this module's call. `fits` is true if its own checks have passed on the tensor x.

    Ask even if they have not: a hook may be gone by the time that a checkpoint runs the module again.
    """
    is_wanted = False
    if fits:  # torch 2.11 cannot trace `bool` of a tuple
        is_wanted = op not in getattr(module, patching.UNFUSED, ())
    kind = ("cuda" if x.is_cuda else x.device.type) if is_wanted else ""
    if torch.compiler.is_dynamo_compiling():  # an exported program keeps each module's ops apart
        return is_wanted and not patching.is_exporting() and _is_served_alike(op, kind, x.dtype, policy.ambient.policy)
    # Selective checkpointing and FLOP counters look for torch's matmuls.
    is_watched = torch_private.jit_tracing() or (op in (MLP, PROJECTIONS) and torch_private.dispatch_modes())
    is_wanted = is_wanted and not is_watched and _is_served_alike(op, kind, x.dtype, policy.current())
    return patching.as_in_forward(module, op, is_wanted) and bool(fits)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_served_alike(op: str, device_type: str, dtype: torch.dtype, policy_text: str) -> bool:
    """A plugin's or a user's kernel for one of its parts must not be passed over, nor one that `use` has chosen."""
    key = op, device_type, dtype, policy_text
    if (answer := _answers.get(key)) is None:
        backend_for = policy.Policy.decode(policy_text).backend_for
        choices = {(backend_for(name), plugin_for(name, *key[1:])) for name in (op, *_PARTS[op])}
        backend, plugin = choices.pop()
        is_worthwhile = op != TOP_K or plugin or backend == "reference"  # its reference sorts, which topk need not
        answer = _answers[key] = not choices and is_worthwhile
    return bool(answer)
