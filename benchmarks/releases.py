"""opdock's own times on other releases of Triton, over those on the installed one.

TRITON_FOLDERS lists folders that each hold a release, as `pip install --no-deps --target` leaves it. Each release runs
in a process of its own, and they take turns on one core. The last also runs as if it were an untried release.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import opdock
from benchmarks import graph_data, harness, head, llm, moe, timing
from benchmarks.results import Figure
from opdock.ops import graph

_ROUNDS, _UNTRIED = 15, "as if untried"
_SMALL_CALL = "rms_norm 8x4096, no grad"
_EAGER, _REPLAYED = ("experts fine",), ("rms_norm 16384x4096", "swiglu 16384x14336", "cross_entropy 4096x128256")


def _workloads() -> dict[str, harness.Workload]:
    nodes, edges = graph_data.SMALL.nodes, graph_data.random_edges(graph_data.SMALL, "cuda")
    spmm = harness.Workload(
        "spmm sum, small",
        lambda: [torch.randn(nodes, 128, device="cuda", requires_grad=True)],
        partial(graph.spmm, graph.Graph.from_edge_index(edges, nodes).prepare(), "copy_lhs", "sum"),
        lambda x: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]),
        {},
        0,
    )
    small = harness.Workload(
        _SMALL_CALL, lambda: [llm.random(8, 4096), llm.random(4096)], opdock.ops.llm.rms_norm, llm.plain_rms_norm, {}, 0
    )
    known = {workload.name: workload for source in (llm, head, moe) for workload in source.workloads()}
    return {_SMALL_CALL: small} | {name: known[name] for name in (*_EAGER, *_REPLAYED)} | {spmm.name: spmm}


def _clock(workload: harness.Workload) -> Callable[[], float]:
    """Checks the workload, and returns a function that times it, in µs for the small call and otherwise in ms."""
    inputs, grads = harness.draw(workload)
    make = partial(harness.step_on_copies, workload.ours, inputs, grads)
    harness.require_right(workload, make()(), harness.exact_results(workload, inputs, grads))
    if workload.name == _SMALL_CALL:
        return lambda: timing.wall_us({"": partial(workload.ours, *inputs)}, rounds=5)[""]
    step = make() if workload.name in _EAGER else timing.as_graph(make)
    return lambda: statistics.median(timing.device_times_ms(step, 10))


def _serve(is_untried: bool) -> None:
    """Compiles, and says its release. Then it times a round for each line on stdin, after a check at the first."""
    from opdock_cuda import triton_compat

    label = f"{triton_compat.VERSION} {_UNTRIED}" if is_untried else triton_compat.VERSION
    if is_untried:
        triton_compat.VERSION += ".post1"
    opdock.set_default("cuda", strict=True)
    workloads = _workloads()
    for workload in workloads.values():
        harness.step_on_copies(workload.ours, *harness.draw(workload))()
        torch.cuda.empty_cache()
    print(json.dumps(label), flush=True)
    clocks: dict[str, Callable[[], float]] = {}
    for _ in sys.stdin:
        if not clocks:
            clocks = {name: _clock(workload) for name, workload in workloads.items()}
            torch.cuda.empty_cache()
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        print(json.dumps({name: clock() for name, clock in clocks.items()}), flush=True)


def _start(folder: str, *arguments: str) -> "subprocess.Popen[str]":
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    command, pipe = [sys.executable, "-m", __name__, *arguments], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdin=pipe, stdout=pipe, text=True)


def _answer(process: Any, *, ask: bool = True) -> Any:
    if ask:
        print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(folders: list[str]) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(process) for process in (*map(_start, ["", *folders]), _start(folders[-1], _UNTRIED))
        ]
        processes = {_answer(process, ask=False): process for process in started}
        rounds = [{label: _answer(process) for label, process in processes.items()} for _ in range(1 + _ROUNDS)][1:]
    installed, *others = processes
    for name in rounds[0][installed]:
        times = {label: statistics.median(each[label][name] for each in rounds) for label in processes}
        beside = ", ".join(f"{label}: {times[label] / times[installed]:.2f}x" for label in others)
        target = {_SMALL_CALL: "at most 1.15x", _EAGER[0]: "at most 1.03x"}.get(name, "")
        replayed = ", replayed" * (name not in (_SMALL_CALL, *_EAGER))
        yield Figure(f"{name}{replayed}", times[installed], "µs" if name == _SMALL_CALL else "ms", beside, target)


_FOLDERS = list(filter(None, os.environ.get("TRITON_FOLDERS", "").split(os.pathsep)))
ROWS: dict[str, Callable[[], Iterator[Figure]]] = {"releases": partial(compare, _FOLDERS)} if _FOLDERS else {}

if __name__ == "__main__":
    _serve(_UNTRIED in sys.argv)
