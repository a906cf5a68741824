"""python -m benchmarks [PATTERN ...] [--json FILE]: opdock against its peers. Most rows need a GPU."""

import argparse
import fnmatch
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch

import opdock
from benchmarks import gnn, graph, harness, host, llm, llm_vocabulary, models, moe, moe_index, timing
from opdock.runtime.tables import render_table

FAMILIES = (llm, llm_vocabulary, moe)  # each has workloads()
ON_A_GPU = {**moe_index.ROWS, **models.ROWS, **host.ON_A_GPU, **graph.ON_A_GPU, **gnn.ON_A_GPU}
ON_ANY_MACHINE = {**host.ON_ANY_MACHINE, **graph.ON_ANY_MACHINE, **gnn.ON_ANY_MACHINE}


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="how rows' names start, such as 'rope' or 'import'")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()

    def wanted(name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, f"{pattern}*") for pattern in options.patterns)

    has_gpu = torch.cuda.is_available()
    machine: dict[str, Any] = {"device": torch.cuda.get_device_name() if has_gpu else "cpu"}
    machine |= {name: _version(name) for name in ("torch", "triton", "liger-kernel", "torch_geometric")}
    machine["python"] = platform.python_version()
    results = []
    if has_gpu:
        opdock.set_default(strict=True)  # the reference must not be timed in a kernel's name
        bytes_per_ms = timing.copy_bytes_per_ms()
        machine["copy_tb_per_s"] = round(bytes_per_ms / 1e9, 3)
        flops_per_ms = timing.product_flops_per_ms()
        machine["bf16_tflop_per_s"] = round(flops_per_ms / 1e9)
        workloads = [workload for family in FAMILIES for workload in family.workloads() if wanted(workload.name)]
        results = [harness.measure(workload, bytes_per_ms, flops_per_ms) for workload in workloads]
    rows: list[harness.Row] = []
    for name, measure in ON_A_GPU.items() if has_gpu else ():
        rows += measure() if wanted(name) else []
    opdock.set_default()  # the CPU's rows are the reference's
    for name, measure in ON_ANY_MACHINE.items():
        rows += measure() if wanted(name) else []
    if not results and not rows:
        parser.error("no row that can run on this machine matches")

    if options.json:
        options.json.write_text(
            json.dumps({"machine": machine, "workloads": results, "rows": list(map(vars, rows))}, indent=1) + "\n"
        )
    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n")
    if results:
        print(harness.tables(results), end="\n\n")
    if rows:
        cells = [(row.name, f"{row.value:.2f} {row.unit}", row.beside, row.target) for row in rows]
        print(render_table(("row", "opdock", "beside", "target"), cells))


if __name__ == "__main__":
    main()
