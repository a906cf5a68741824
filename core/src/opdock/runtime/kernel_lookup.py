"""Whether a plugin would serve an op, for code that has another way to do the work if none would."""

import torch

from opdock.runtime import query
from opdock.runtime.base import caches
from opdock.runtime.plugins import registry
from opdock.runtime.selection.policy import AUTO, Policy

_answers = caches.new_cache()


def has_kernel(op: str, device_type: str, dtype: torch.dtype, policy_text: str) -> bool:
    """By the manifests. The kernel may still refuse a call."""
    return bool(plugin_for(op, device_type, dtype, policy_text))


def plugin_for(op: str, device_type: str, dtype: torch.dtype, policy_text: str) -> str:
    """The name of the one whose kernel is tried first, or an empty string."""
    key = op, device_type, dtype, policy_text
    if (answer := _answers.get(key)) is None:
        backend = Policy.decode(policy_text).backend_for(op)
        names = (
            plugin.name
            for plugin, entry in registry.entries_for(op)
            if (entry.priority >= 0 if backend == AUTO else backend in (plugin.name, f"{plugin.name}/{entry.name}"))
            and entry.device_type == device_type
            and dtype in entry.dtypes
            and plugin.implementation(entry) is not None
        )
        name = next(names, "")
        answer = _answers[key] = name if name and query.supports(op, device_type, dtype) else ""
    return str(answer)
