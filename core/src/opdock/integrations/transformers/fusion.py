"""When one op may stand for several modules: nothing stands between them, and it has the kernel that they would."""

from typing import Any

import torch
from torch import Tensor, nn

from opdock.integrations import patching
from opdock.integrations.transformers.guards import is_altered
from opdock.ops.graph.served import plugin_for
from opdock.runtime.base import caches, torch_private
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
    forward, verdict = getattr(type(module), "opdock_replaced", (None, None))
    if verdict is None or type(form := verdict.result.form) is not kind or type(module).forward is not forward:
        return None
    is_unchanged = getattr(module, patching.SETTING) and not is_altered(module) and not verdict.why_not_now(module)
    return form if is_unchanged else None


def may_run(op: str, module: nn.Module, x: Tensor) -> bool:
    """For an op on behalf of this module. An exported program keeps each module's ops apart."""
    if op in getattr(module, patching.UNFUSED, ()):
        return False
    kind = "cuda" if x.is_cuda else x.device.type
    if torch.compiler.is_dynamo_compiling():
        return not patching.is_exporting() and _is_served_alike(op, kind, x.dtype, policy.ambient.policy)
    # Selective checkpointing and FLOP counters look for torch's matmuls.
    is_watched = op in (MLP, PROJECTIONS) and (torch_private.dispatch_modes() or torch_private.jit_tracing())
    return patching.as_in_forward(module, op, not is_watched and _is_served_alike(op, kind, x.dtype, policy.current()))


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
