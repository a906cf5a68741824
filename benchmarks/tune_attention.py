"""python -m benchmarks.tune_attention [GRAPH ...]: times graph attention over candidate tunings, to set `TUNING`.

Each of the three kernels is swept while the others keep today's tuning. A line gives the milliseconds of forward and
backward together, for today's tuning and for the best five.
"""

import itertools
from collections.abc import Iterator
from unittest import mock

from benchmarks import tune_graph
from benchmarks.graph import ATTENTION_OPS, Case
from benchmarks.graph_data import Step, time_ms
from benchmarks.results import OURS
from opdock.runtime.base import caches
from opdock.simt.graph.attention import TUNING, Tuning

_COLUMNS, _LOADED, _SLABS = (4, 8, 16), (64, 128, 256), (256, 512, 1024)
_CHUNKS, _ROUNDS = (32, 64, 128), (1, 4, 8, 16)


def _time(step: Step, device: str, op: str, tunings: dict[str, Tuning]) -> float:
    with mock.patch.dict(TUNING[f"graph.{op}"], tunings):
        caches.invalidate()
        found = time_ms({"step": step}, device)["step"]
    caches.invalidate()
    return found


def _candidates(op: str, kernel: str) -> Iterator[Tuning]:
    """The tile's three constants act together. The chunk and the rounds are each tried alone."""
    today = TUNING[f"graph.{op}"][kernel]
    for columns, loaded, slab in itertools.product(_COLUMNS, _LOADED, _SLABS):
        yield today._replace(columns=columns, loaded=loaded, slab=slab)
    yield from (today._replace(chunk=chunk) for chunk in _CHUNKS)
    if (op, kernel) == ("gatv2_attention", "at_sources"):
        yield from (today._replace(rounds=rounds) for rounds in _ROUNDS)


def sweep(case: Case, most: int | None = None) -> Iterator[str]:
    for op in ATTENTION_OPS:
        step = case.attention_steps(op, peers=False)[OURS]
        rule = _time(step, case.device, op, {})
        for kernel in TUNING[f"graph.{op}"]:
            candidates = itertools.islice(dict.fromkeys(_candidates(op, kernel)), most)
            times = sorted((_time(step, case.device, op, {kernel: tuning}), tuning) for tuning in candidates)
            best = ", ".join(f"{tuning} {time:.3f}" for time, tuning in times[:5])
            yield f"{op}, {kernel}, {case.name}: rule {rule:.3f}; {best}"


if __name__ == "__main__":
    tune_graph.main(sweep, "benchmarks.tune_attention", __doc__, shuffled=True)
