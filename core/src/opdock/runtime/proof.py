"""The first-use proof: a kernel without `hardware` evidence must match fp64 on a small sample, and write to no
tensor that it is given, before it serves a call with that dtype and those settings.

A proof runs on a thread of its own, so that the caller's modes, autocast and saved-tensor hooks never see it, and
draws from a private generator, so that the caller's random numbers stay as they were.
"""

import contextlib
import sys
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import Future

import torch
from torch import Tensor

from opdock.runtime import caches, forks, index_checks, loading, registry, samples, torch_private
from opdock.runtime.call import Call, TensorMeta, span
from opdock.runtime.decision import Decision, unrecorded
from opdock.runtime.environment import log
from opdock.runtime.policy import Policy
from opdock.runtime.selection import TRACING, Candidate, select
from opdock.runtime.spec import OpSpec
from opdock.runtime.trial import Trial
from opdock.runtime.variant import Settings, Variant, setting, settings_of

_SMALL = 2**22  # elements in a sample's largest tensor
_DEVICE_FAULTS = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError))

_locks: dict[Hashable, threading.Lock] = {}
_lacked_a_sample: set[Hashable] = set()
_waived: list[tuple[str, str]] = []
forks.in_each_child(_locks.clear)


class _NoProof(Exception):
    """There is nothing to prove the kernel on."""


class _Proving(threading.local):
    chain: tuple[tuple[str, str], ...] = ()  # a kernel may call ops, its own among them


_proving = _Proving()


def select_proven(spec: OpSpec, call: Call, policy: Policy) -> tuple[Decision, Candidate | None, bool]:
    """As `select`, among kernels that need no proof or pass it. The flag is false if the choice holds only for now."""
    passed_over: dict[tuple[str, str], str] = {}
    lasts = True
    while True:
        decision, candidate = select(spec, call, policy, unproven=passed_over)
        if candidate is None or decision.evidence == "hardware":
            return decision, candidate, lasts
        kernel, name = (spec.name, _backend(candidate)), (candidate.plugin.name, candidate.claim.name)
        variant = candidate.variant(call)._replace(settings=settings_of(spec.parameters, call.args.values()))
        if variant in candidate.plugin.proven or kernel in _waived:
            return decision, candidate, lasts
        if kernel in _proving.chain:
            return decision, candidate, False
        if reason := _reason_to_wait(call.device, candidate):
            passed_over[name], lasts = reason, False
            continue
        try:
            _prove(spec, call, candidate, variant)
        except _NoProof as lack:
            passed_over[name] = (
                f"set aside for this call: {lack}, so it cannot have its first-use proof. Give `define_op` "
                "`samples=`, a function of `make` that yields (label, keyword arguments) for such a call"
            )


@contextlib.contextmanager
def waived(op: str, backend: str) -> Iterator[None]:
    """Let a kernel run unproven, for the conformance suite to say what is wrong with it."""
    _waived.append((op, backend))
    try:
        yield
    finally:
        _waived.remove((op, backend))
        caches.invalidate()


def _backend(candidate: Candidate) -> str:
    return f"{candidate.plugin.name}/{candidate.claim.name}"


def _reason_to_wait(device: torch.device, candidate: Candidate) -> str | None:
    if torch_private.tracing():
        return TRACING
    # In these two the proof's thread could wait for a lock that this one holds: a plugin's, or a module's.
    if loading.inside_a_hook():
        return "it has not proved itself yet, and a plugin is loading"
    if _is_being_imported(candidate.implementation.kernel.forward):
        return "it has not proved itself yet, and its package is still being imported"
    if registry.is_capturing(device):
        return "it has not proved itself yet, and a graph is being captured; call the op once before the capture"
    return None


def _is_being_imported(function: object) -> bool:
    package = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)


def _prove(spec: OpSpec, call: Call, candidate: Candidate, proof: Variant) -> None:
    """Record a verdict, or raise _NoProof. A call of another shape then tries again."""
    plugin, variant = candidate.plugin, candidate.variant(call)
    chain, outcome = (*_proving.chain, (spec.name, _backend(candidate))), Future[str | None]()

    def work() -> None:
        _proving.chain = chain
        try:
            # The caller may be autograd's own thread.
            with unrecorded(), torch.autograd.set_multithreading_enabled(False):
                outcome.set_result(_fault(spec, call, candidate, proof.settings))
        except BaseException as error:
            outcome.set_exception(error)

    with _locks.setdefault((plugin.name, variant), threading.Lock()):
        if proof in plugin.proven or plugin.why_set_aside(variant):
            return
        threading.Thread(target=work, name="opdock-proof", daemon=True).start()
        try:
            fault = outcome.result()
        except _NoProof:
            _lacked_a_sample.add((plugin.name, proof))
            raise
        if fault:
            where = f"{variant} with {_names(proof.settings)}" if proof.settings else variant
            plugin.set_aside[variant] = f"it failed its first-use proof in {where}: {fault}"
        else:
            plugin.proven.add(proof)
        if fault or (plugin.name, proof) in _lacked_a_sample:  # routes that passed it over may now take it
            caches.invalidate()


def _names(settings: Settings) -> str:
    return ", ".join(sorted(f"`{name}`" for name, _ in settings))


def _fault(spec: OpSpec, call: Call, candidate: Candidate, settings: Settings) -> str | None:
    if call.device.index is not None and (streams := registry.streams_for(call.device.type)):
        streams.set_device(call.device.index)  # a new thread starts on device 0
    try:
        trials = _trials(spec, call, candidate, settings)
    except Exception as error:  # not the kernel's doing
        raise _NoProof(error) from error
    try:
        for trial, exact in trials:
            run = trial.run()
            if changed := trial.changed(run):
                return f"it wrote beside {', '.join(changed)}"
            if mismatch := trial.mismatch(run.results, exact):
                return mismatch
    except _DEVICE_FAULTS:
        raise
    except Exception as error:
        log.debug("the proof of %s for %s raised", _backend(candidate), spec.name, exc_info=True)
        return f"{type(error).__name__}: {error}"
    return None


def _trials(spec: OpSpec, call: Call, candidate: Candidate, wanted: Settings) -> list[tuple[Trial, dict[str, Tensor]]]:
    """Trials and their exact results: one with the call's settings, or failing that, a few that have each of them."""
    trials: list[tuple[Trial, dict[str, Tensor]]] = []
    missing, trainable, problem = wanted, spec.gradient_of if call.needs_grad else (), ""
    for sample in _nearest_first(spec, call, candidate, wanted):
        settings = settings_of(spec.parameters, sample)
        if trials and not settings & missing:
            continue
        try:
            trial = Trial(spec, sample, call.device, _backend(candidate), trainable, read_only=True)
            if trial.refusal or trial.call.dtype != call.dtype:
                continue
            if check_indices := index_checks.for_call(spec, spec.call(sample, frozenset()), None):
                check_indices(*sample)
            trials.append((trial, trial.exact()))
        except Exception as error:  # the call's options need not suit a sample's tensors
            problem = problem or f" (one raised {type(error).__name__}: {error})"
            continue
        if not (missing := missing - settings):
            return trials
    having = f" with {_names(missing)}" if missing else ""
    raise LookupError(f"the op has no small sample{having} that the kernel takes{problem}")


def _nearest_first(spec: OpSpec, call: Call, candidate: Candidate, wanted: Settings) -> Iterator[samples.Arguments]:
    """Samples that have or can take the call's settings, then random values in its shapes, then the other samples."""
    make = samples.maker(call.dtype)

    def settings(sample: samples.Arguments) -> Settings:
        return settings_of(spec.parameters, sample)

    def adapted(sample: samples.Arguments) -> samples.Arguments:
        triples = zip(spec.parameters, sample, call.args.values(), strict=True)
        return tuple(
            own if isinstance(asked, TensorMeta) or setting(p, own) == setting(p, asked) else asked
            for p, own, asked in triples
        )

    def random(meta: TensorMeta) -> Tensor:
        return make(span(meta.shape, meta.strides), dtype=meta.dtype).as_strided(meta.shape, meta.strides)

    drawn = [sample for _, sample in samples.draw(spec, make) if 0 < max(samples.elements(sample)) <= _SMALL]
    if candidate.claim.first_use_sample == "largest":
        drawn.sort(key=lambda sample: -sum(samples.elements(sample)))
    else:
        # A sample's own value is chosen to show, where the call's may be too near the default to, as `eps=1e-5` is.
        drawn.sort(key=lambda sample: -len(settings(sample) & wanted))
    changed = list(map(adapted, drawn))
    yield from (sample for sample in changed if settings(sample) == wanted)
    metas = [value for value in call.args.values() if isinstance(value, TensorMeta)]
    small = all(meta.dtype.is_floating_point and span(meta.shape, meta.strides) <= _SMALL for meta in metas)
    if small and any(meta.numel for meta in metas):
        yield tuple(random(value) if isinstance(value, TensorMeta) else value for value in call.args.values())
    yield from sorted(changed + drawn, key=lambda sample: len(settings(sample) ^ wanted))
