"""python -m benchmarks [PATTERN ...] [--json FILE]: opdock against its peers. Most rows need a GPU."""

import argparse
import contextlib
import fnmatch
import gc
import importlib.metadata
import os
import platform
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

import opdock
from benchmarks import (
    cpu_graph,
    cpu_llm,
    distillation,
    gnn,
    graph,
    harness,
    head,
    host,
    jobs,
    layer,
    llm,
    llm_vocabulary,
    models,
    moe,
    moe_index,
    new_sizes,
    releases,
    report,
    results,
    timing,
)
from benchmarks.graph_data import DENSE, LARGE
from benchmarks.results import Group, Result

Benchmarks = Mapping[str, Callable[[], Iterator[Result]]]
_LIBRARIES = "torch", "triton", "transformers", "torch_geometric"
_PEERS = "liger-kernel", "quack-kernels", "sonic-moe", "trl", "dgl"


def on_a_gpu() -> dict[str, Benchmarks]:
    return {
        "Whole jobs": jobs.ROWS,
        "More families": {**jobs.FAMILY_ROWS, **harness.by_name(*llm.family_workloads())},
        "Transformer ops": harness.by_name(*llm.workloads()),
        "Layer ops": harness.by_name(*layer.workloads()),
        "Head and loss": harness.by_name(*head.workloads(), llm_vocabulary.tvd(4096)),
        "The portable head": harness.by_name(*head.portable_workloads()),
        "Log-probabilities": harness.by_name(*head.log_prob_workloads()),
        "Distillation": harness.by_name(*distillation.workloads()),
        "Expert layers": harness.by_name(*moe.workloads()),
        "Triton releases": releases.ROWS,
        "More transformer ops": harness.by_name(*llm.more_workloads(), llm_vocabulary.embedding(16384)),
        "More expert layers": harness.by_name(*moe.more_workloads()),
        "Routing": {**harness.by_name(*moe.permutations()), **moe_index.ROWS},
        "Graphs": graph.ON_A_GPU,
        "The large graph": {"graph targets large": partial(graph.targets, LARGE)},
        "Graph attention": graph.ATTENTION_ROWS,
        "Attention on the dense graph": {"graph attention dense": partial(graph.attention, DENSE, peers=False)},
        "GNN steps": gnn.ON_A_GPU,
        "Models": models.ROWS,
        "Host costs": {**host.ON_A_GPU, **host.ON_ANY_MACHINE},
        "New sizes": new_sizes.rows("cuda"),
    }


def on_the_cpu() -> dict[str, Benchmarks]:
    return {
        "Transformer ops": cpu_llm.rows(),
        "Graph ops": cpu_graph.ROWS,
        "Graphs": {**graph.ON_ANY_MACHINE, **gnn.ON_ANY_MACHINE},
        "Host costs": host.ON_ANY_MACHINE,
        "New sizes": new_sizes.rows("cpu"),
    }


def _machine(has_gpu: bool) -> dict[str, Any]:
    machine = {"device": torch.cuda.get_device_name() if has_gpu else f"{torch.get_num_threads()} CPU cores"}
    for name in (*_LIBRARIES, *_PEERS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[name] = importlib.metadata.version(name)
    machine["Python"] = platform.python_version()
    if has_gpu:
        machine["copy"] = f"{timing.copy_bytes_per_ms() / 1e9:.2f} TB/s"
        machine["bf16 products"] = f"{timing.product_flops_per_ms() / 1e9:.0f} TFLOP/s"
    else:
        machine["instruction set"] = torch.backends.cpu.get_cpu_capability()
        machine["THP_MEM_ALLOC_ENABLE"] = os.environ.get("THP_MEM_ALLOC_ENABLE", "0")
        machine["copy"] = f"{timing.host_copy_bytes_per_ms() / 1e6:.0f} GB/s"
    return machine


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="how a row's or group's name starts, such as 'rope'")
    parser.add_argument("--json", type=Path, help="write the measured groups to this file, keeping its others")
    parser.add_argument("--cpu", action="store_true", help="run the CPU's rows, though there is a GPU")
    options = parser.parse_args()

    has_gpu = torch.cuda.is_available() and not options.cpu
    chosen = [
        (group, name, measure)
        for group, benchmarks in (on_a_gpu() if has_gpu else on_the_cpu()).items()
        for name, measure in benchmarks.items()
        if any(fnmatch.filter([name, group], f"{pattern}*") for pattern in options.patterns)
    ]
    if not chosen:
        parser.error("no row that can run on this machine matches")
    machine, failed = _machine(has_gpu), []
    run: results.Run = {}
    stored = results.load(options.json) if options.json and options.json.exists() else {}
    opdock.set_default(strict=has_gpu)  # the reference must not be timed in a kernel's name
    for group, name, measure in chosen:
        print(name, file=sys.stderr, flush=True)
        try:
            run.setdefault(group, Group(machine)).results.extend(measure())
        except Exception:  # the other rows are still worth having
            traceback.print_exc()
            failed.append(name)
        gc.collect()  # models and CUDA graphs hold their memory in cycles
        if options.json:
            results.save(stored | run, options.json)
    print(report.markdown(run))
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
