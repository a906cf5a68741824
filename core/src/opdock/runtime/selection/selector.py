"""Chooses the kernel for a described call, in one pass: the manifest filters, the kernel plans, and it is admitted."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from opdock.runtime.base.environment import log
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.contract import Implementation
from opdock.runtime.plugins.kernel import Chip, Refusal
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import ManifestEntry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.plugins.variant import Variant
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import Call, Strides, TensorMeta, dtype_name, strides_of
from opdock.runtime.schema.dtypes import first_outside
from opdock.runtime.schema.spec import CATALOGUE, OpSpec
from opdock.runtime.selection.decision import Cause, Decision, Rejection
from opdock.runtime.selection.policy import AUTO, Policy, check_environment

Objection = tuple[Cause, str]  # a Rejection, less the kernel's name


@dataclass(frozen=True)
class Candidate:
    """A loaded kernel, on one chip."""

    plugin: Plugin
    entry: ManifestEntry
    implementation: Implementation
    chip: Chip

    def variant(self, call: Call) -> Variant:
        return Variant.of(call, self.entry, self.chip)


class Planned(NamedTuple):
    candidate: Candidate
    plan: Any
    assumed: tuple[tuple[int, Strides], ...]  # the strides that the plan read, by position among backward's tensors


def select(
    spec: OpSpec,
    call: Call,
    policy: Policy,
    *,
    veto: str | None = None,
    admit: Callable[[Candidate], Objection | None] = lambda candidate: None,
    among: Sequence[Plugin] | None = None,
    backward_strides: Mapping[str, Strides | None] | None = None,
) -> tuple[Decision, Planned | None]:
    """The decision, and its kernel unless that is the reference.

    `veto` is a reason why no kernel may run, and `admit` has the last word on one that has a plan. `among` takes the
    place of the installed plugins.
    """
    plugins = registry.installed if among is None else among
    check_environment(policy)
    backend = policy.backend_for(spec.name)
    rejected: list[Rejection] = []
    chosen: Planned | None = None
    for plugin, entry in registry.entries_for(spec.name, plugins):
        outcome: Planned | Objection | None = _not_asked_for(plugin, entry, call, backend) or outside_entry(entry, call)
        if outcome is None and veto:
            outcome = Cause.UNSUPPORTED, veto
        elif outcome is None and chosen:
            outcome = Cause.OUTRANKED, f"ranks below {chosen.candidate.plugin.name}/{chosen.candidate.entry.name}"
        outcome = outcome or plan_with(spec, call, plugin, entry, backward_strides or {})
        if isinstance(outcome, Planned):
            outcome = admit(outcome.candidate) or outcome
        if isinstance(outcome, Planned):
            chosen = outcome
        else:
            rejected.append(_rejection(plugin, entry.name, outcome))
    for plugin in plugins:
        skipped = [entry for entry in plugin.manifest.skipped if entry.op == spec.name]
        rejected += [_rejection(plugin, entry.name, _why_skipped(plugin, entry, call, backend)) for entry in skipped]
    # A plugin whose manifest could not be read might have had a kernel.
    rejected += [_rejection(plugin, "", _not_ready(plugin)) for plugin in plugins if not plugin.manifest.device_type]
    if chosen is None:
        return Decision(spec.name, REFERENCE, REFERENCE, None, tuple(rejected)), None
    plugin, entry = chosen.candidate.plugin, chosen.candidate.entry
    evidence = entry.evidence_on(chosen.candidate.chip)
    return Decision(spec.name, plugin.name, entry.name, chosen.plan, tuple(rejected), evidence), chosen


def _rejection(plugin: Plugin, kernel: str, objection: Objection) -> Rejection:
    return Rejection(plugin.name, kernel, objection[1], objection[0])


def _not_asked_for(plugin: Plugin, entry: ManifestEntry, call: Call, backend: str) -> Objection | None:
    if backend == AUTO:
        is_opt_in = entry.priority < 0 and entry.device_type == call.device.type
        return (Cause.NOT_ASKED, "runs only when asked for by name") if is_opt_in else None
    is_named = backend in (plugin.name, f"{plugin.name}/{entry.name}")
    return None if is_named else (Cause.NOT_ASKED, f"{backend} was asked for")


def outside_entry(entry: ManifestEntry, call: Call) -> Objection | None:
    """What the manifest alone has against this call."""
    if entry.device_type != call.device.type:
        return Cause.OTHER_DEVICE, f"serves {entry.device_type} tensors, not {call.device.type}"
    if entry.argument_dtypes and (why := entry.why_misnamed(CATALOGUE[call.op].typed_names)):
        return Cause.FAULT, f"disabled: {why}"
    if outside := first_outside(entry.argument_dtypes, call.args):
        return Cause.UNSUPPORTED, f"takes {outside[2]} for `{outside[0]}`, not {dtype_name(outside[1])}"
    tensors = nested.only(TensorMeta, call.args.values())
    others = nested.only(TensorMeta, [value for name, value in call.args.items() if name not in entry.argument_dtypes])
    beside = [meta.dtype for meta in others if meta.dtype.is_floating_point and meta.dtype != torch.float32]
    for dtype in (call.dtype, *beside):
        if dtype not in entry.dtypes:
            return Cause.UNSUPPORTED, f"takes {', '.join(map(dtype_name, entry.dtypes))}, not {dtype_name(dtype)}"
    if call.deterministic and not entry.deterministic:
        return Cause.UNSUPPORTED, "is not deterministic, and torch.use_deterministic_algorithms is on"
    for key, limit in entry.limits.items():
        sizes = tensors[0].shape[-1:] if key == "max_width" else [m.numel for m in (*tensors, *call.outputs) if m]
        if any(size > limit for size in sizes):
            return Cause.UNSUPPORTED, f"{max(sizes)} is above its {key} of {limit}"
    if entry.requires.get("non_empty") and any(0 in meta.shape for meta in tensors):
        return Cause.EMPTY, "core serves empty inputs for it"
    return None


def _why_skipped(plugin: Plugin, entry: ManifestEntry, call: Call, backend: str) -> Objection:
    if plugin.is_ruled_out:
        return _not_ready(plugin)
    objection = _not_asked_for(plugin, entry, call, backend) or outside_entry(entry, call)
    return objection or (Cause.FAULT, f"disabled: {entry.why_skipped}")


def _not_ready(plugin: Plugin) -> Objection:
    return Cause.NOT_READY, f"the plugin is {plugin.status}: {plugin.reason or 'it is still loading'}"


def plan_with(
    spec: OpSpec, call: Call, plugin: Plugin, entry: ManifestEntry, backward_strides: Mapping[str, Strides | None]
) -> Planned | Objection:
    """`backward_strides` has those of backward's tensors that do not lie as forward left them."""
    implementation = plugin.implementation(entry)
    if why := plugin.absent.get(entry.name):
        return Cause.UNSUPPORTED, f"{plugin.absence}: {why}"
    chip = registry.chip_for(plugin, call.device) if implementation else None
    if implementation is None or chip is None:
        return _not_ready(plugin)
    if why := entry.why_unfit(chip):
        return Cause.UNSUPPORTED, f"{plugin.absence}: {why}"
    if plugin.disabled and (why := plugin.why_disabled(Variant.of(call, entry, chip))):
        return Cause.FAULT, f"disabled: {why}"
    for parameter in spec.parameters[implementation.forward_arity :]:
        if call[parameter.name] != parameter.default:
            return Cause.UNSUPPORTED, f"does not take `{parameter.name}`"
    if problem := implementation.backward_problem(spec, call):
        return Cause.FAULT, f"disabled: its {problem}"

    args, is_copied = call.args, bool(entry.requires.get("contiguous"))
    if is_copied:
        dense = partial(nested.each, TensorMeta, TensorMeta.dense)
        args = {name: dense(value) for name, value in args.items()}
        backward_strides = {name: strides_of(dense(meta)) for name, meta in spec.backward_metas(call).items()}
    call = spec.for_planning(dataclasses.replace(call, args=args), backward_strides)
    try:
        plan = implementation.kernel.plan(call, chip)
    except Exception as error:  # a plan is pure, so this is a bug in one plugin and not a fault of the device
        log.debug("the plan of %s/%s raised", plugin.name, entry.name, exc_info=True)
        return Cause.FAULT, f"its plan raised {type(error).__name__}: {error}"
    if isinstance(plan, Refusal):
        return Cause.UNSUPPORTED, plan.reason
    read = call.backward_strides.close()
    assumed = [(spec.backward_names.index(name), strides) for name, strides in read.items() if strides is not None]
    return Planned(Candidate(plugin, entry, implementation, chip), plan, () if is_copied else tuple(assumed))
