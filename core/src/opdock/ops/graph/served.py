"""Whether a plugin would serve an op, for code that has another way to do the work if none would."""

import torch

from opdock.runtime import query
from opdock.runtime.base import caches
from opdock.runtime.plugins import registry
from opdock.runtime.selection.policy import AUTO, Policy

_answers = caches.new_cache()


def has_kernel(op: str, device_type: str, dtype: torch.dtype, policy_text: str) -> bool:
    """By the manifests. The kernel may still refuse a call."""
    key = op, device_type, dtype, policy_text
    if (answer := _answers.get(key)) is None:
        backend = Policy.decode(policy_text).backend_for(op)
        answer = _answers[key] = any(
            (entry.priority >= 0 if backend == AUTO else backend in (plugin.name, f"{plugin.name}/{entry.name}"))
            and entry.device_type == device_type
            and dtype in entry.dtypes
            and plugin.implementation(entry) is not None
            for plugin, entry in registry.entries_for(op)
        ) and query.supports(op, device_type, dtype)
    return bool(answer)
