"""Times one kernel against the reference, as a program would call it."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

from opdock import streams
from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.schema.results import as_tuple
from opdock.runtime.schema.samples import Arguments, Placed
from opdock.runtime.selection import policy
from opdock.testing.conformance.target import Target, as_leaves, require_close, roots

_ROUNDS = 5
_ROUND_SECONDS = 0.02


def compare(target: Target, rows: int) -> dict[str, Any]:
    """One row of `opdock bench`. Times are medians over rounds in which the two take turns."""
    row: dict[str, Any] = {"kernel": target.backend, "op": target.spec.name, "dtype": dtype_name(target.dtype)}
    row |= {"device": str(target.device), "shape": [], "forward": None, "training": None, "failed": False, "note": ""}
    try:
        small = target.checker(target.ordinary())
        require_close(small, small.run().results, small.exact(), "not timed, as on a sample")
        sample = target.workload(rows) if target.spec.workload else target.sample(target.pick(torch.Size.numel))
        checker = target.checker(sample)
        row["shape"] = list(nested.only(Tensor, checker.sample)[0].shape)
        args, grads = (Placed(values, target.device).values for values in (checker.sample, checker.grads))
        row["forward"] = _against_reference(target, _step(target, args, frozenset(), ()))
        if checker.call.needs_grad:
            row["training"] = _against_reference(target, _step(target, args, checker.call.needs_grad, grads))
    except SkipTest as reason:
        row["note"] = str(reason)
    except Exception as error:
        row |= {"failed": True, "note": f"{type(error).__name__}: {error}"}
    return row


def _step(target: Target, args: Arguments, trainable: frozenset[str], grads: Sequence[Tensor]) -> Callable[[], object]:
    named = as_leaves(target.spec, args, trainable)
    forward = partial(FUNCTIONS[target.spec.name], **named)
    leaves = [tensor for tensor in nested.only(Tensor, named.values()) if tensor.requires_grad]

    def train() -> None:
        outputs, incoming = zip(*roots(as_tuple(forward()), grads), strict=True)
        torch.autograd.grad(outputs, leaves, incoming)

    return train if trainable else forward


def _against_reference(target: Target, step: Callable[[], object]) -> dict[str, float]:
    stream = streams.current(target.device)

    def seconds(backend: str, calls: int) -> float:
        with policy.use(ops={target.spec.name: backend}, strict=True):  # a fallback's time is not the kernel's
            stream.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            stream.synchronize()
            return (time.perf_counter() - start) / calls

    backends = dict.fromkeys((target.backend, REFERENCE))
    calls = {name: 1 + int(_ROUND_SECONDS / min(seconds(name, 1), seconds(name, 1))) for name in backends}
    rounds = [{name: seconds(name, calls[name]) for name in backends} for _ in range(_ROUNDS)]
    ours, theirs = (1e3 * statistics.median(times[name] for times in rounds) for name in (target.backend, REFERENCE))
    return {"ms": ours, "reference_ms": theirs, "speedup": theirs / ours}
