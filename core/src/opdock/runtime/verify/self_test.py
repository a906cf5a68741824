"""The self-test: a kernel without `hardware` evidence must match fp64 on a small sample, and write to no
tensor that it is given, before it runs a call with that dtype and those settings.

A self-test runs on a thread of its own, so that the caller's modes, autocast and saved-tensor hooks never see it, and
draws from a private generator, so that the caller's random numbers stay as they were.
"""

import contextlib
import sys
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import caches, forks, torch_private
from opdock.runtime.base.environment import log
from opdock.runtime.execution import index_checks
from opdock.runtime.plugins import loading, registry
from opdock.runtime.plugins.variant import Settings, Variant, setting, settings_of
from opdock.runtime.schema import nested, samples
from opdock.runtime.schema.call import Call, TensorMeta, metas_of, span
from opdock.runtime.schema.dtypes import dtypes_in
from opdock.runtime.schema.signature import TENSORS, Parameter
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import Cause, unrecorded
from opdock.runtime.selection.selector import Candidate, Objection
from opdock.runtime.verify.kernel_checker import KernelChecker

_SMALL = 2**22  # elements in a sample's largest tensor
_DEVICE_FAULTS = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError))

_locks: dict[Hashable, threading.Lock] = {}
_lacked_a_sample: set[Hashable] = set()
_waived: list[tuple[str, str]] = []
forks.in_each_child(_locks.clear)


class _NoSample(Exception):
    """There is nothing to test the kernel on."""


class _Testing(threading.local):
    chain: tuple[tuple[str, str], ...] = ()  # a kernel may call ops, its own among them


_testing = _Testing()


def admit(spec: OpSpec, call: Call, candidate: Candidate) -> Objection | None:
    """None if the kernel needs no self-test for this call, or passes it."""
    if candidate.entry.evidence_on(candidate.chip) == "hardware":
        return None
    kernel, plugin, variant = (spec.name, _backend(candidate)), candidate.plugin, candidate.variant(call)
    tested = variant._replace(
        settings=settings_of(spec.parameters, call.args.values(), candidate.entry.argument_dtypes)
    )
    if tested in plugin.self_tested or kernel in _waived or kernel in _testing.chain:
        return None
    if torch_private.tracing():
        return Cause.TRACING, "its self-test runs when the traced graph runs"
    if reason := _reason_to_wait(call.device, candidate):
        return Cause.WAITING, reason
    try:
        _run_self_test(spec, call, candidate, tested)
    except _NoSample as lack:
        return Cause.FAULT, (
            f"disabled for this call: {lack}, so it cannot have its self-test. Give `define_op` "
            "`samples=`, a function of `make` that yields (label, keyword arguments) for such a call"
        )
    why = plugin.why_disabled(variant)
    return (Cause.FAULT, f"disabled: {why}") if why else None


def is_running() -> bool:
    """Whether this thread is a self-test's, in which the kernel under test is admitted for the time being."""
    return bool(_testing.chain)


@contextlib.contextmanager
def waived(op: str, backend: str) -> Iterator[None]:
    """Let a kernel run untested, for the conformance suite to say what is wrong with it."""
    _waived.append((op, backend))
    try:
        yield
    finally:
        _waived.remove((op, backend))
        caches.invalidate()


def _backend(candidate: Candidate) -> str:
    return f"{candidate.plugin.name}/{candidate.entry.name}"


def _reason_to_wait(device: torch.device, candidate: Candidate) -> str | None:
    # In these two the self-test's thread could wait for a lock that this one holds: a plugin's, or a module's.
    if loading.inside_a_hook():
        return "it has not passed its self-test yet, and a plugin is loading"
    if _is_being_imported(candidate.implementation.kernel.forward):
        return "it has not passed its self-test yet, and its package is still being imported"
    if registry.is_capturing(device):
        return "it has not passed its self-test yet, and a graph is being captured; call the op once before the capture"
    return None


def _is_being_imported(function: object) -> bool:
    package = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)


def _run_self_test(spec: OpSpec, call: Call, candidate: Candidate, tested: Variant) -> None:
    """Record a verdict, or raise _NoSample. A call of another shape then tries again."""
    plugin, variant = candidate.plugin, candidate.variant(call)
    chain, outcome = (*_testing.chain, (spec.name, _backend(candidate))), Future[str | None]()

    def work() -> None:
        _testing.chain = chain
        try:
            # The caller may be autograd's own thread.
            with unrecorded(), torch.autograd.set_multithreading_enabled(False):
                outcome.set_result(_fault(spec, call, candidate, tested.settings))
        except BaseException as error:
            outcome.set_exception(error)

    with _locks.setdefault((plugin.name, variant), threading.Lock()):
        if tested in plugin.self_tested or plugin.why_disabled(variant):
            return
        threading.Thread(target=work, name="opdock-self-test", daemon=True).start()
        try:
            fault = outcome.result()
        except _NoSample:
            _lacked_a_sample.add((plugin.name, tested))
            raise
        if fault:
            where = f"{variant} with {_names(tested.settings)}" if tested.settings else variant
            plugin.disabled[variant] = f"it failed its self-test in {where}: {fault}"
        else:
            plugin.self_tested.add(tested)
        if fault or (plugin.name, tested) in _lacked_a_sample:  # calls that passed it over may now take it
            caches.invalidate()


def _names(settings: Settings) -> str:
    return ", ".join(sorted({f"`{name}`" for name, _ in settings}))


def _fault(spec: OpSpec, call: Call, candidate: Candidate, settings: Settings) -> str | None:
    if call.device.index is not None and (streams := registry.streams_for(call.device.type)):
        streams.set_device(call.device.index)  # a new thread starts on device 0
    try:
        checkers = _checkers(spec, call, candidate, settings)
    except Exception as error:  # not the kernel's doing
        raise _NoSample(error) from error
    try:
        for checker, exact in checkers:
            run = checker.run()
            if changed := checker.changed(run):
                return f"it wrote beside {', '.join(changed)}"
            if mismatch := checker.mismatch(run.results, exact):
                return mismatch
    except _DEVICE_FAULTS:
        raise
    except Exception as error:
        log.debug("the self-test of %s for %s raised", _backend(candidate), spec.name, exc_info=True)
        return f"{type(error).__name__}: {error}"
    return None


def _checkers(
    spec: OpSpec, call: Call, candidate: Candidate, wanted: Settings
) -> list[tuple[KernelChecker, dict[str, Tensor]]]:
    """Checkers and their exact results: one with the call's settings, or failing that, a few that have each of them."""
    checkers: list[tuple[KernelChecker, dict[str, Tensor]]] = []
    missing, trainable, problem = wanted, spec.gradient_of if call.needs_grad else (), ""
    for sample in _nearest_first(spec, call, candidate, wanted):
        settings = settings_of(spec.parameters, metas_of(sample), candidate.entry.argument_dtypes)
        if checkers and not settings & missing:
            continue
        try:
            checker = KernelChecker(spec, sample, call.device, _backend(candidate), trainable, read_only=True)
            if checker.refusal or checker.call.dtype != call.dtype:
                continue
            if check_indices := index_checks.for_call(spec, spec.call(sample, frozenset()), None):
                check_indices(*sample)
            checkers.append((checker, checker.exact()))
        except Exception as error:  # the call's options need not suit a sample's tensors
            problem = problem or f" (one raised {type(error).__name__}: {error})"
            continue
        if not (missing := missing - settings):
            return checkers
    having = f" with {_names(missing)}" if missing else ""
    raise LookupError(f"the op has no small sample{having} that the kernel takes{problem}")


def _nearest_first(spec: OpSpec, call: Call, candidate: Candidate, wanted: Settings) -> Iterator[samples.Arguments]:
    """Samples that have or can take the call's settings, then random values in its shapes, then the other samples."""
    make, typed = samples.maker(call.dtype), candidate.entry.argument_dtypes
    dtypes = {name: tuple(dtype for _, dtype in dtypes_in(name, call[name])) for name in typed}

    def settings(sample: samples.Arguments) -> Settings:
        return settings_of(spec.parameters, metas_of(sample), typed)

    def nearer(parameter: Parameter, own: Any, asked: Any) -> Any:
        if isinstance(asked, TensorMeta) or setting(parameter, own) == setting(parameter, asked):
            return own
        if parameter.kind is TENSORS and asked:
            return own and own[: len(asked)]
        return asked

    def adapted(sample: samples.Arguments) -> samples.Arguments:
        changed = tuple(map(nearer, spec.parameters, sample, call.args.values()))
        return samples.seeded(spec, samples.retyped(spec, changed, dtypes), make)

    def random(meta: TensorMeta) -> Tensor:
        return make(span(meta.shape, meta.strides), dtype=meta.dtype).as_strided(meta.shape, meta.strides)

    drawn = [sample for _, sample in samples.draw(spec, make) if 0 < max(samples.elements(spec, sample)) <= _SMALL]
    if candidate.entry.first_use_sample == "largest":
        drawn.sort(key=lambda sample: -sum(samples.elements(spec, sample)))
    else:
        # A sample's own value is chosen to show, where the call's may be too near the default to, as `eps=1e-5` is.
        drawn.sort(key=lambda sample: -len(settings(sample) & wanted))
    changed = list(map(adapted, drawn))
    yield from (sample for sample in changed if settings(sample) == wanted)
    unseeded = [None if name == spec.seed else value for name, value in call.args.items()]
    metas = nested.only(TensorMeta, unseeded)
    small = all(meta.dtype.is_floating_point and span(meta.shape, meta.strides) <= _SMALL for meta in metas)
    if small and any(meta.numel for meta in metas):
        yield samples.seeded(spec, nested.mapped(TensorMeta, random, unseeded), make)
    yield from sorted(changed + drawn, key=lambda sample: len(settings(sample) ^ wanted))
