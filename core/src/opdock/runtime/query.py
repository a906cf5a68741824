"""Questions about plugins, kernels and calls. None of them runs a kernel."""

import dataclasses
import importlib.metadata
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opdock.runtime.base.environment import warn_once
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.dispatch.function import autocast_dtype
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.kernel import Chip
from opdock.runtime.plugins.loading import ABSENT, Plugin, Status
from opdock.runtime.plugins.manifest import DROPPED, ManifestEntry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.plugins.targets import NOWHERE, Target, implementation_for_planning, planner_for
from opdock.runtime.schema import libraries, nested, wrappers
from opdock.runtime.schema.call import TensorMeta, metas_of
from opdock.runtime.schema.spec import CATALOGUE, Op, find_spec, why_unknown
from opdock.runtime.selection import policy
from opdock.runtime.selection.decision import Decision
from opdock.runtime.selection.selector import select

ANY_DEVICE = "any"


@dataclass(frozen=True)
class PluginInfo:
    name: str
    version: str
    device_type: str  # empty if the manifest could not be read
    status: Status
    reason: str  # empty when ready
    notes: tuple[str, ...] = ()  # what was skipped, disabled or turned off


@dataclass(frozen=True)
class Capability:
    """One kernel for one op, as its plugin's manifest declares it."""

    op: str
    plugin: str
    kernel: str
    device_type: str
    dtypes: tuple[torch.dtype, ...]
    evidence: str
    priority: int = 0
    deterministic: bool = True
    capturable: bool = True
    limits: Mapping[str, int] = field(default_factory=dict, hash=False)
    ran_on: Mapping[str, Sequence[Any]] = field(default_factory=dict, hash=False)  # the chips that `hardware` is for
    argument_dtypes: Mapping[str, tuple[torch.dtype, ...]] = field(default_factory=dict, hash=False)

    @property
    def has_backward(self) -> bool | None:
        """Whether it computes gradients itself, rather than leave them to the reference. Asking imports its plugin.

        None if this machine cannot load the kernel, even to plan.
        """
        if self.plugin == REFERENCE:
            return bool(CATALOGUE[self.op].differentiable)
        for owner, entry in registry.entries_for(self.op):
            if (owner.name, entry.name, entry.device_type) == (self.plugin, self.kernel, self.device_type):
                found = owner.implementation(entry) or implementation_for_planning(owner, entry)
                return None if found is None else found.kernel.backward is not None
        return None


def core_version() -> str:
    try:
        return importlib.metadata.version("opdock")
    except importlib.metadata.PackageNotFoundError:  # imported straight from a source tree
        return "unknown"


def plugins() -> list[PluginInfo]:
    """Every installed plugin, then the reference. The first call imports and probes them."""
    return [*map(info, registry.installed), reference_info()]


def reference_info() -> PluginInfo:
    return PluginInfo(REFERENCE, core_version(), ANY_DEVICE, "ready", "")


def info(plugin: Plugin) -> PluginInfo:
    turned_off, status, manifest = plugin.notes(), plugin.status, plugin.manifest
    notes = [
        *manifest.notes,
        *(f"{c.name}: {DROPPED} for an {why}" for c in manifest.entries if (why := why_unknown(c.op))),
        *(
            f"{c.name}: {DROPPED}, as {why}"
            for c in manifest.entries
            if c.op in CATALOGUE and (why := c.why_misnamed(CATALOGUE[c.op].typed_names))
        ),
        *(f"{kernel} {ABSENT}: {why}" for kernel, why in plugin.absent.items()),
        *(f"{v.kernel} for {v.op} is disabled: {why}" for v, why in plugin.disabled.items()),
        *turned_off,
    ]
    return PluginInfo(plugin.name, plugin.version, manifest.device_type, status, plugin.reason, tuple(notes))


def capabilities(
    op: Op | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    plugin: str | None = None,
) -> list[Capability]:
    """The kernels that match, whether or not their hardware is present.

    Without `op`, this imports the packages that define ops of their own. With a `device` that is present,
    `evidence` is that device's. Otherwise it is the manifest's, for `ran_on`.
    """
    device_type = None if device is None else _device_type(device)
    _check_dtype(dtype)
    known = [REFERENCE, *(installed.name for installed in registry.installed)]
    if plugin is not None and plugin not in known:
        raise ValueError(unknown_name("plugin", plugin, known))
    for problem in libraries.load("*") if op is None else ():
        warn_once(problem, problem)
    found = []
    for name in sorted(CATALOGUE) if op is None else [find_spec(op).name]:
        found += [
            Capability(
                name,
                owner.name,
                c.name,
                c.device_type,
                c.dtypes,
                _evidence(owner, c, device),
                c.priority,
                c.deterministic,
                c.capturable,
                dict(c.limits),
                {fact: tuple(values) for fact, values in c.ran_on.items()},
                dict(c.argument_dtypes),
            )
            for owner, c in registry.entries_for(name)
        ]
        spec = CATALOGUE[name]
        found.append(
            Capability(
                name,
                REFERENCE,
                REFERENCE,
                ANY_DEVICE,
                spec.dtypes,
                "hardware",
                capturable=spec.capturable,
                argument_dtypes=dict(spec.argument_dtypes),
            )
        )
    return [
        capability
        for capability in found
        if (device_type is None or capability.device_type in (device_type, ANY_DEVICE))
        and (dtype is None or dtype in capability.dtypes)
        and plugin in (None, capability.plugin)
    ]


def _evidence(plugin: Plugin, entry: ManifestEntry, device: str | torch.device | None) -> str:
    if device is None or not entry.ran_on or entry.device_type != _device_type(device):
        return entry.evidence
    chip = _chip(plugin, device)
    return entry.evidence if chip is None else entry.evidence_on(chip)


def _chip(plugin: Plugin, device: str | torch.device) -> Chip | None:
    """None if the plugin is not ready. Without an index, the device is the current one."""
    kind = _device_type(device)
    streams = registry.streams_for(kind) if plugin.status == "ready" else None
    if streams is None or kind == "cpu":
        return registry.chip_for(plugin, torch.device(kind)) if plugin.status == "ready" else None
    index, count = torch.device(str(device).strip().lower()).index, streams.device_count()
    if index is not None and index >= count:  # asking the plugin for it would break the plugin
        raise ValueError(f"`device` is {device!r}; expected an index below {count}, the number of {kind} devices")
    return registry.chip_for(plugin, torch.device(kind, streams.current_device() if index is None else index))


def chip_notes(entry: ManifestEntry, chip: Chip) -> list[str]:
    """What this chip means for a kernel, if it is not one of those that the kernel has run on."""
    if why := entry.why_unfit(chip):
        return [f"{entry.name} cannot run on this chip: {why}"]
    if why := entry.why_untried(chip):
        return [f"{entry.name} is untried here, so it is checked against fp64 before its first use: {why}"]
    return []


def supports(op: Op, device: str | torch.device, dtype: torch.dtype | None = None) -> bool:
    """Whether a ready plugin, the reference aside, has a kernel for this. One that fails only in training counts."""
    device_type = _device_type(device)
    _check_dtype(dtype)
    # Reading a device's properties may initialise it, so the kernels that need them are asked last.
    entries = sorted(registry.entries_for(find_spec(op).name), key=lambda pair: "chip" in pair[1].requires)
    return any(
        entry.device_type == device_type
        and any(dtype in (None, usable) for usable in _usable_dtypes(plugin, entry))
        and plugin.implementation(entry) is not None
        and not ("chip" in entry.requires and entry.why_unfit(_chip(plugin, device) or {}))
        for plugin, entry in entries
    )


def _usable_dtypes(plugin: Plugin, entry: ManifestEntry) -> set[torch.dtype]:
    kernel = entry.op, entry.name, entry.device_type
    failed = [v for v in plugin.disabled.copy() if (v.op, v.kernel, v.device_type) == kernel and not v.training]
    return set(entry.dtypes) - {variant.dtype for variant in failed}


def explain(op: Op | Target, /, *args: Any, **kwargs: Any) -> Decision:
    """The Decision that `op(*args, **kwargs)` would get now. It neither warns of a fallback nor raises for one.

    `explain(Target(plugin, chip), op, *args, **kwargs)` gives that plugin's on that chip, from any machine. Only the
    tensors' layouts count, so meta tensors will do. The target comes first because every keyword belongs to the op.
    """
    if not isinstance(op, Target):
        return _decide(op, args, kwargs)
    if not args:
        raise TypeError("opdock.explain: no op follows the target; expected explain(target, op, *args, **kwargs)")
    return _decide(args[0], args[1:], kwargs, planner_for(op))


def _decide(op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any], planner: Plugin | None = None) -> Decision:
    spec = find_spec(op)
    positional, keywords = wrappers.lowered(op, args, kwargs)
    try:
        bound = inspect.signature(spec.reference).bind(*positional, **keywords)
    except TypeError as error:
        raise TypeError(f"{spec.name}: {error}") from None
    bound.apply_defaults()
    for name, read in spec.from_data.items():
        if bound.arguments[name] is None:
            bound.arguments[name] = read(*bound.arguments.values())
    values = spec.clean(list(bound.arguments.values()))
    metas = list(metas_of(values))
    for position in map(spec.names.index, spec.autocast):
        metas[position] = nested.each(torch.Tensor, _after_autocast, values[position])
    if spec.lacks_seed(values):  # a question must not move the generator
        metas[spec.names.index(spec.seed)] = TensorMeta.contiguous((), torch.int64)
    device = spec.device_of(values)
    call = spec.call_from_metas(metas, NOWHERE if planner else device, spec.needs_grad(values))
    current, among = policy.Policy.decode(policy.current()), [planner] if planner else None
    decision, planned = select(spec, call, current, veto=spec.why_aten(values), among=among)
    if planned is None:
        return decision
    chosen = planned.candidate
    turned_off = () if planner else chosen.plugin.notes()  # those are about this machine
    return dataclasses.replace(decision, notes=(*chip_notes(chosen.entry, chosen.chip), *turned_off))


def _after_autocast(tensor: torch.Tensor) -> TensorMeta:
    return dataclasses.replace(TensorMeta.of(tensor), dtype=autocast_dtype(tensor) or tensor.dtype)


def _device_type(device: str | torch.device) -> str:
    if not isinstance(device, str | torch.device):
        raise TypeError(f"`device` is {device!r}; expected a torch.device or a string such as 'cpu'")
    # Not through torch.device, which rejects a vendor's device type until its runtime is imported.
    return str(device).partition(":")[0].strip().lower()


def _check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype | None):
        raise TypeError(f"`dtype` is {dtype!r}; expected a torch.dtype such as torch.float32")
