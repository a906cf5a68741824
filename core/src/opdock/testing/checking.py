"""`check_op`: the conformance suite for one op, from a test."""

import dataclasses

import torch

from opdock.runtime.plugins import registry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema.spec import Op, Samples, find_spec
from opdock.testing.conformance.cases import NothingToCheck, Result, cases_of, find_targets


def check_op(
    op: Op, *, plugin: str | None = None, device: str | torch.device | None = None, samples: Samples | None = None
) -> list[Result]:
    """Run the conformance suite on the op's kernels, in this process, and return each case's result.

    Raises AssertionError if a case fails or none runs.

    Args:
        plugin: by default, each ready plugin with a kernel for the op, or the reference if no plugin claims one.
        device: check only kernels for this device, and the reference there.
        samples: in place of those given to `define_op`.
    """
    spec = find_spec(op)
    spec = dataclasses.replace(spec, samples=samples) if samples else spec
    if spec.samples is None:
        raise ValueError(f"check_op: {spec.name} has no samples; expected `samples`, here or in define_op")
    claimants = list(dict.fromkeys(owner.name for owner, _ in registry.entries_for(spec.name)))
    results, problems = [], []
    for name in [plugin] if plugin else claimants or [REFERENCE]:
        try:
            targets = find_targets(name, spec.name, None if device is None else str(device), specs={spec.name: spec})
        except NothingToCheck as reason:
            if reason.is_fault:
                raise AssertionError(f"{name}: {reason}") from None
            problems.append(f"{name}: {reason}")
            continue
        results += [case.result() for target in targets for case in cases_of(target)]
    if failures := [result for result in results if result.outcome == "failed"]:
        firsts: dict[str, str] = {}
        for result in failures:
            firsts.setdefault(result.check, f"{result.id}: {result.message}")
        heading = f"{len(failures)} of {len(results)} cases failed. The first of each check:"
        raise AssertionError("\n".join([heading, *firsts.values()]))
    if not any(result.outcome == "passed" for result in results):
        raise AssertionError("\n".join([f"no case ran for {spec.name}", *problems]))
    return results
