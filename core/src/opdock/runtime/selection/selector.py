"""Chooses the kernel for a described call: the manifests filter, then each candidate plans or refuses."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from opdock.runtime.base.environment import log, warn_once
from opdock.runtime.base.errors import FallbackError
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.contract import Implementation
from opdock.runtime.plugins.kernel import Chip, Refusal
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import ManifestEntry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.plugins.variant import Variant
from opdock.runtime.schema.call import Call, TensorMeta, dtype_name
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import Decision, Rejection
from opdock.runtime.selection.policy import AUTO, Policy, check_environment

# For these two reasons the reference runs, but no speed is lost.
_EMPTY = "core serves empty inputs for it"
TRACING = "its self-test runs when the traced graph runs"
NOT_READY = "the plugin is"
FAULTS = ("disabled", "its plan raised")  # how the reasons begin that are a kernel's fault


@dataclass(frozen=True)
class Candidate:
    plugin: Plugin
    entry: ManifestEntry
    implementation: Implementation
    chip: Chip

    def variant(self, call: Call) -> Variant:
        return Variant.of(call, self.entry, self.chip)


def select(
    spec: OpSpec,
    call: Call,
    policy: Policy,
    veto: str | None = None,
    untested: Mapping[tuple[str, str], str] | None = None,
    among: Sequence[Plugin] | None = None,
) -> tuple[Decision, Candidate | None]:
    """The decision, and its kernel unless that is the reference.

    `veto` is a reason why no kernel may run, and `unproven` has one for each (plugin, kernel) that may not run yet.
    `among` takes the place of the installed plugins.
    """
    plugins = registry.installed if among is None else among
    check_environment(policy)
    backend = policy.backend_for(spec.name)
    rejected: list[Rejection] = []
    chosen: tuple[Candidate, object] | None = None
    for plugin, entry in registry.entries_for(spec.name, plugins):
        reason = _steered_away(plugin, entry, call, backend) or _outside_entry(entry, call) or veto
        reason = reason or (untested or {}).get((plugin.name, entry.name))
        if reason is None and chosen:
            reason = f"ranks below {chosen[0].plugin.name}/{chosen[0].entry.name}"
        outcome = Refusal(reason) if reason else _plan(spec, call, plugin, entry)
        if isinstance(outcome, Refusal):
            rejected.append(Rejection(plugin.name, entry.name, outcome.reason))
        else:
            chosen = outcome
    rejected += [
        Rejection(plugin.name, entry.name, _why_skipped(plugin, entry, call, backend))
        for plugin in plugins
        for entry in plugin.manifest.skipped
        if entry.op == spec.name
    ]
    rejected += [
        Rejection(plugin.name, "", _not_ready(plugin))
        for plugin in plugins
        if not plugin.manifest.device_type  # its manifest could not be read, so it might have served
    ]
    if chosen is None:
        return Decision(spec.name, REFERENCE, REFERENCE, None, tuple(rejected)), None
    candidate, plan = chosen
    entry, evidence = candidate.entry, candidate.entry.evidence_on(candidate.chip)
    return Decision(spec.name, candidate.plugin.name, entry.name, plan, tuple(rejected), evidence), candidate


def announce(spec: OpSpec, decision: Decision, call: Call, policy: Policy) -> None:
    """Before a call runs: raise if a strict policy forbids its fallback, or else warn once for each op and reason."""
    log.info("%s", decision)
    backend = policy.backend_for(call.op)
    falls_back = (
        decision.plugin == REFERENCE
        and backend != REFERENCE
        and spec.needs_kernel
        and all(rejection.reason not in (_EMPTY, TRACING) for rejection in decision.rejected)
    )
    troubled = any(r.reason.startswith(FAULTS) for r in decision.rejected)
    if not (falls_back or troubled):
        return
    # Kernels for other devices explain nothing, unless there are no others or one was asked for.
    elsewhere = f" tensors, not {call.device.type}"
    here = [r for r in decision.rejected if backend != AUTO or not r.reason.endswith(elsewhere)]
    why = "; ".join(map(str, here or decision.rejected)) or "no installed plugin has a kernel for it"
    if backend != AUTO and not any(backend in (r.plugin, f"{r.plugin}/{r.kernel}") for r in decision.rejected):
        why = f"{backend} has no kernel for it"
    if falls_back and policy.strict:
        raise FallbackError(f"{call.op} on {call.device} would fall back to the reference, and strict is set: {why}")
    if not troubled and call.device.type == "cpu" and backend == AUTO:
        return
    down = {r.plugin: r.reason for r in here if r.kernel and r.reason.startswith(NOT_READY)}
    if down and all(r.plugin in down for r in here):  # every op would give this same reason
        why = "; ".join(f"{plugin}: {reason}" for plugin, reason in down.items())
        warn_once((call.device.type, why), f"ops on {call.device.type} fall back to the reference: {why}")
    else:
        key = call.op, re.sub(r"\b\d+\b", "N", f"{call.device.type} {why}")  # a new size is not a new reason
        warn_once(key, f"{call.op} on {call.device.type} falls back to {decision.plugin}: {why}")


def _steered_away(plugin: Plugin, entry: ManifestEntry, call: Call, backend: str) -> str | None:
    if backend == AUTO:
        is_opt_in = entry.priority < 0 and entry.device_type == call.device.type
        return "runs only when asked for by name" if is_opt_in else None
    return None if backend in (plugin.name, f"{plugin.name}/{entry.name}") else f"{backend} was asked for"


def _outside_entry(entry: ManifestEntry, call: Call) -> str | None:
    if entry.device_type != call.device.type:
        return f"serves {entry.device_type} tensors, not {call.device.type}"
    tensors = [meta for meta in call.args.values() if isinstance(meta, TensorMeta)]
    beside = [meta.dtype for meta in tensors if meta.dtype.is_floating_point and meta.dtype != torch.float32]
    for dtype in (call.dtype, *beside):
        if dtype not in entry.dtypes:
            return f"takes {', '.join(map(dtype_name, entry.dtypes))}, not {dtype_name(dtype)}"
    if call.deterministic and not entry.deterministic:
        return "is not deterministic, and torch.use_deterministic_algorithms is on"
    sizes = {
        "max_width": tensors[0].shape[-1] if tensors[0].ndim else 1,
        "max_elements": max(meta.numel for meta in (*tensors, *call.outputs)),
    }
    for key, limit in entry.limits.items():
        if sizes[key] > limit:
            return f"{sizes[key]} is above its {key} of {limit}"
    if entry.requires.get("non_empty") and any(meta.numel == 0 for meta in tensors):
        return _EMPTY
    return None


def _why_skipped(plugin: Plugin, entry: ManifestEntry, call: Call, backend: str) -> str:
    if plugin.is_ruled_out:
        return _not_ready(plugin)
    reason = _steered_away(plugin, entry, call, backend) or _outside_entry(entry, call)
    return reason or f"disabled: {entry.why_skipped}"


def _not_ready(plugin: Plugin) -> str:
    return f"{NOT_READY} {plugin.status}: {plugin.reason or 'it is still loading'}"


def _plan(spec: OpSpec, call: Call, plugin: Plugin, entry: ManifestEntry) -> tuple[Candidate, object] | Refusal:
    implementation = plugin.implementation(entry)
    if why := plugin.absent.get(entry.name):
        return Refusal(f"{plugin.absence}: {why}")
    chip = plugin.chip(call.device) if implementation else None
    if implementation is None or chip is None:
        return Refusal(_not_ready(plugin))
    if why := entry.why_unfit(chip):
        return Refusal(f"{plugin.absence}: {why}")
    if plugin.disabled and (why := plugin.why_disabled(Variant.of(call, entry, chip))):
        return Refusal(f"disabled: {why}")
    for parameter in spec.parameters[implementation.forward_arity :]:
        if call[parameter.name] != parameter.default:
            return Refusal(f"does not take `{parameter.name}`")
    if entry.requires.get("contiguous"):
        args = {name: value.dense() if isinstance(value, TensorMeta) else value for name, value in call.args.items()}
        call = dataclasses.replace(call, args=args)
    try:
        plan = implementation.kernel.plan(call, chip)
    except Exception as error:  # a plan is pure, so this is a bug in one plugin and not a fault of the device
        log.debug("the plan of %s/%s raised", plugin.name, entry.name, exc_info=True)
        return Refusal(f"its plan raised {type(error).__name__}: {error}")
    return plan if isinstance(plan, Refusal) else (Candidate(plugin, entry, implementation, chip), plan)
