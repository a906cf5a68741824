"""Tells the user when a call falls back to the reference: by a warning, or under `strict` by an error."""

import re

from opdock.runtime.base.environment import log, warn_once
from opdock.runtime.base.errors import FallbackError
from opdock.runtime.plugins import known, ranking, registry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema.call import Call
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import Cause, Decision, Rejection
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
    _warn_of_a_tie(decision, call)
    kind = call.device.type
    is_quiet = not (troubled or policy.strict) and kind == "cpu" and backend == AUTO
    if is_quiet or not (falls_back or troubled):
        return
    here = [r for r in decision.rejected if _matters(r, kind, backend)]
    down = {r.plugin: r.reason for r in here if r.kernel and r.cause is Cause.NOT_READY}
    missing = known.what_is_missing(kind, registry.installed) if falls_back and backend == AUTO else ""
    why = "; ".join(map(str, here)) or missing or f"no plugin for {kind} has a kernel for it"
    if backend != AUTO and not any(backend in (r.plugin, f"{r.plugin}/{r.kernel}") for r in decision.rejected):
        why = f"{backend} has no kernel for it"
    if falls_back and policy.strict:
        raise FallbackError(f"{call.op} on {call.device} would fall back to the reference, and strict is set: {why}")
    if (down or missing) and all(r.plugin in down for r in here):  # every op would give this same reason
        why = "; ".join(filter(None, [*(f"{plugin}: {reason}" for plugin, reason in down.items()), missing]))
        has_others = not down and any(plugin.status == "ready" for plugin in registry.plugins_for(kind))
        subject = "ops without a kernel" if has_others else "ops"
        warn_once((kind, why), f"{subject} on {kind} fall back to the reference: {why}")
    else:
        key = call.op, re.sub(r"\b\d+\b", "N", f"{kind} {why}")  # a new size is not a new reason
        warn_once(key, f"{call.op} on {kind} falls back to {decision.plugin}: {why}")


def _matters(rejection: Rejection, device_type: str, backend: str) -> bool:
    """Other vendors' kernels explain nothing, unless one was asked for."""
    if backend != AUTO:
        return rejection.cause is not Cause.NOT_ASKED
    return rejection.cause is not Cause.OTHER_DEVICE and not known.is_for_another_build(rejection.plugin, device_type)


def _warn_of_a_tie(decision: Decision, call: Call) -> None:
    """Two plugins whose manifests are level are left in the order of their names, which must not decide in silence."""
    rivals = {
        (r.plugin, r.kernel) for r in decision.rejected if r.cause is Cause.OUTRANKED and r.plugin != decision.plugin
    }
    if not rivals:
        return
    ranked = {
        (p.name, e.name): (p, ranking.of_kernel(p, e)) for p, e in registry.entries_for(call.op) if p.is_installed
    }
    _, best = ranked.get((decision.plugin, decision.kernel), (None, None))
    for name, (plugin, rank) in ranked.items():
        if name in rivals and rank == best and plugin.status == "ready":
            warn_once(
                (decision.plugin, plugin.name),
                f"the plugins {decision.plugin} and {plugin.name} rank alike for {call.op} on {call.device.type}, and "
                f"{decision.plugin} runs it; choose one with opdock.use or OPDOCK_USE, or give one a `priority`",
            )
