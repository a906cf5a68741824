"""Tells the user when a call falls back to the reference: by a warning, or under `strict` by an error."""

import re

from opdock.runtime.base.environment import log, warn_once
from opdock.runtime.base.errors import FallbackError
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema.call import Call
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import Cause, Decision
from opdock.runtime.selection.policy import AUTO, Policy

_HARMLESS = (Cause.EMPTY, Cause.TRACING)  # the reference runs, but no speed is lost


def announce(spec: OpSpec, decision: Decision, call: Call, policy: Policy) -> None:
    """Before a call runs: raise if a strict policy forbids its fallback, or else warn once for each op and reason."""
    log.info("%s", decision)
    backend = policy.backend_for(call.op)
    falls_back = (
        decision.plugin == REFERENCE
        and backend != REFERENCE
        and spec.needs_kernel
        and all(rejection.cause not in _HARMLESS for rejection in decision.rejected)
    )
    troubled = any(r.cause is Cause.FAULT for r in decision.rejected)
    if not (falls_back or troubled):
        return
    # Kernels for other devices explain nothing, unless there are no others or one was asked for.
    here = [r for r in decision.rejected if backend != AUTO or r.cause is not Cause.OTHER_DEVICE]
    why = "; ".join(map(str, here or decision.rejected)) or "no installed plugin has a kernel for it"
    if backend != AUTO and not any(backend in (r.plugin, f"{r.plugin}/{r.kernel}") for r in decision.rejected):
        why = f"{backend} has no kernel for it"
    if falls_back and policy.strict:
        raise FallbackError(f"{call.op} on {call.device} would fall back to the reference, and strict is set: {why}")
    if not troubled and call.device.type == "cpu" and backend == AUTO:
        return
    down = {r.plugin: r.reason for r in here if r.kernel and r.cause is Cause.NOT_READY}
    if down and all(r.plugin in down for r in here):  # every op would give this same reason
        why = "; ".join(f"{plugin}: {reason}" for plugin, reason in down.items())
        warn_once((call.device.type, why), f"ops on {call.device.type} fall back to the reference: {why}")
    else:
        key = call.op, re.sub(r"\b\d+\b", "N", f"{call.device.type} {why}")  # a new size is not a new reason
        warn_once(key, f"{call.op} on {call.device.type} falls back to {decision.plugin}: {why}")
