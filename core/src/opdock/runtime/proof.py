"""The first-use proof: a kernel without `hardware` evidence must match fp64 on a small sample, and write to no
tensor that it is given, before it serves a call.

A proof runs on a thread of its own, so that the caller's modes, autocast and saved-tensor hooks never see it, and
draws from a private generator, so that the caller's random numbers stay as they were.
"""

import contextlib
import itertools
import sys
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import Future

import torch

from opdock.runtime import caches, forks, loading, registry, samples, torch_private
from opdock.runtime.call import Call, TensorMeta, span
from opdock.runtime.decision import Decision, unrecorded
from opdock.runtime.environment import log, warn_once
from opdock.runtime.policy import Policy
from opdock.runtime.selection import TRACING, Candidate, select
from opdock.runtime.spec import OpSpec
from opdock.runtime.trial import Trial

_SMALL = 2**22  # elements in a sample's largest tensor
_DEVICE_FAULTS = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError))

_locks: dict[Hashable, threading.Lock] = {}
_waived: list[tuple[str, str]] = []
forks.in_each_child(_locks.clear)


class _NoProof(Exception):
    """There is nothing to prove the kernel on."""


class _Proving(threading.local):
    chain: tuple[tuple[str, str], ...] = ()  # a kernel may call ops, its own among them


_proving = _Proving()


def select_proven(spec: OpSpec, call: Call, policy: Policy) -> tuple[Decision, Candidate | None, bool]:
    """As `select`, among kernels that need no proof or pass it. The flag is false if the choice holds only for now."""
    postponed: dict[tuple[str, str], str] = {}
    while True:
        decision, candidate = select(spec, call, policy, unproven=postponed)
        if candidate is None or decision.evidence == "hardware":
            return decision, candidate, not postponed
        kernel, variant = (spec.name, _backend(candidate)), candidate.variant(call)
        if variant in candidate.plugin.proven or kernel in _waived:
            return decision, candidate, not postponed
        if kernel in _proving.chain:
            return decision, candidate, False
        if reason := _reason_to_wait(call.device, candidate):
            postponed[candidate.plugin.name, candidate.claim.name] = reason
        elif not _prove(spec, call, candidate):
            return decision, candidate, not postponed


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


def _prove(spec: OpSpec, call: Call, candidate: Candidate) -> bool:
    """Whether there is a verdict. Without one, a call of another shape tries again."""
    plugin, variant = candidate.plugin, candidate.variant(call)
    chain, outcome = (*_proving.chain, (spec.name, _backend(candidate))), Future[str | None]()

    def work() -> None:
        _proving.chain = chain
        try:
            # The caller may be autograd's own thread.
            with unrecorded(), torch.autograd.set_multithreading_enabled(False):
                outcome.set_result(_fault(spec, call, candidate))
        except BaseException as error:
            outcome.set_exception(error)

    with _locks.setdefault((plugin.name, variant), threading.Lock()):
        if variant in plugin.proven or plugin.why_set_aside(variant):
            return True
        threading.Thread(target=work, name="opdock-proof", daemon=True).start()
        try:
            fault = outcome.result()
        except _NoProof as reason:
            message = f"{_backend(candidate)} serves {spec.name} without a first-use proof: {reason}"
            warn_once((plugin.name, variant), message)
            return False
        if fault:
            plugin.set_aside[variant] = f"it failed its first-use proof in {variant}: {fault}"
            caches.invalidate()
        else:
            plugin.proven.add(variant)
        return True


def _fault(spec: OpSpec, call: Call, candidate: Candidate) -> str | None:
    if call.device.index is not None and (streams := registry.streams_for(call.device.type)):
        streams.set_device(call.device.index)  # a new thread starts on device 0
    try:
        trial = _small_trial(spec, call, candidate)
        exact = trial.exact()
    except Exception as error:  # not the kernel's doing
        raise _NoProof(error) from error
    try:
        run = trial.run()
        if changed := trial.changed(run):
            return f"it wrote beside {', '.join(changed)}"
        return trial.mismatch(run.results, exact)
    except _DEVICE_FAULTS:
        raise
    except Exception as error:
        log.debug("the proof of %s for %s raised", _backend(candidate), spec.name, exc_info=True)
        return f"{type(error).__name__}: {error}"


def _small_trial(spec: OpSpec, call: Call, candidate: Candidate) -> Trial:
    """On one of the op's samples that the kernel takes, or else on random values in the shape of this call."""
    make = samples.maker(call.dtype)

    def random(meta: TensorMeta) -> torch.Tensor:
        return make(span(meta.shape, meta.strides), dtype=meta.dtype).as_strided(meta.shape, meta.strides)

    def like_the_call() -> Iterator[tuple[str, samples.Arguments]]:
        metas = [value for value in call.args.values() if isinstance(value, TensorMeta)]
        if all(meta.dtype.is_floating_point and span(meta.shape, meta.strides) <= _SMALL for meta in metas):
            yield "", tuple(random(value) if isinstance(value, TensorMeta) else value for value in call.args.values())

    drawn = samples.draw(spec, make)
    if candidate.claim.first_use_sample == "largest":
        drawn = iter(sorted(drawn, key=lambda labelled: -sum(samples.elements(labelled[1]))))
    for _, sample in itertools.chain(drawn, like_the_call()):
        if 0 < max(samples.elements(sample)) <= _SMALL:
            trainable = spec.gradient_of if call.needs_grad else ()
            trial = Trial(spec, sample, call.device, _backend(candidate), trainable, read_only=True)
            if trial.refusal is None and trial.call.dtype == call.dtype:
                return trial
    raise LookupError("the op has no small sample that the kernel takes")
