"""python -m benchmarks.cliffs [PATTERN ...]: each kernel against the reference, on shapes that no tuning aimed at.

It exits with 1 if a plan chose a kernel that is more than 10% slower than the reference, or if their values differ.
"""

import argparse
import fnmatch
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opdock
from benchmarks import timing
from benchmarks.awkward import CASES
from benchmarks.harness import relative_error
from benchmarks.results import BEST, OURS, Comparison, Group, save
from opdock.runtime.base.tables import render_table
from opdock.runtime.schema.results import as_tuple

_REFERENCE = "reference"
_LEAST_SPEEDUP = round(1 / 1.1, 2)
_MAX_ERROR = 2e-2  # both round to bf16
_ROUND_MS = 10


def _step(backend: str, call: "partial[Any]", grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    leaves = [value for value in call.args if isinstance(value, Tensor) and value.requires_grad]
    with opdock.use(backend, strict=False):
        outputs = as_tuple(call())
    return outputs + torch.autograd.grad(outputs, leaves, grads) if leaves else outputs


def measure(name: str, make: Callable[[], "partial[Any]"]) -> tuple[str, Comparison]:
    """The plugin that serves the call, and its times beside the reference's. The floor counts each tensor once."""
    torch.manual_seed(0)
    call = make()
    with opdock.record() as calls:
        grads = [torch.randn_like(output) for output in as_tuple(call()) if output.requires_grad]
    steps = {OURS: partial(_step, "auto", call, grads), _REFERENCE: partial(_step, _REFERENCE, call, grads)}
    results = steps[OURS]()
    if not (error := relative_error(results, steps[_REFERENCE]())) < _MAX_ERROR:
        raise AssertionError(f"{name}: the kernel differs from the reference, with a relative error of {error}")
    tensors = [value for value in (*call.args, *grads, *results) if isinstance(value, Tensor)]
    floor = timing.floor_ms(sum(tensor.nbytes for tensor in tensors))
    del results, tensors
    times = {who: timing.typical_ms(step, _ROUND_MS) for who, step in steps.items()}
    if times[_REFERENCE] < 1.5 * times[OURS]:  # close enough for the host's drift to matter
        repeats = max(2, min(30, round(_ROUND_MS / times[OURS])))
        times = timing.device_ms({who: partial(partial, step) for who, step in steps.items()}, 7, repeats)
    peaks = {who: timing.peak_bytes(step) for who, step in steps.items()}
    targets = {} if calls[0].plugin == _REFERENCE else {BEST: _LEAST_SPEEDUP}
    return calls[0].plugin, Comparison(name, times, peaks, floor_ms=floor, targets=targets)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="how names start, such as 'rope'")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    names = [name for name in CASES if any(fnmatch.fnmatchcase(name, f"{start}*") for start in options.patterns)]
    if not names or not torch.cuda.is_available():
        parser.error("this needs a GPU" if names else "no case matches")

    served = [measure(name, CASES[name]) for name in names]
    if options.json:
        run = {"Cliffs": Group({"device": torch.cuda.get_device_name()}, [row for _, row in served])}
        save(run, options.json)
    cells = [
        (row.name, plugin, f"{row.ms[OURS]:.3f}", f"{row.speedups[_REFERENCE]:.2f}", f"{row.over_floor:.1f}")
        for plugin, row in served
    ]
    print(render_table(("case", "served by", "ms", "speed-up over the reference", "over floor"), cells))
    slow = [row.name for _, row in served if row.missed]
    print(f"{len(slow)} of {len(served)} are more than 10% slower than the reference", *slow, sep="\n")
    return int(bool(slow))


if __name__ == "__main__":
    sys.exit(main())
