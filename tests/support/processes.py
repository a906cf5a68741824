"""Runs a test file's scenarios in processes of their own, which start once for all of them."""

import datetime
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
DEADLINE = 240  # seconds for a whole run, in which a GPU's kernels may have to compile


def run_ranks(script, ranks, folder, **environment):
    """Start `script`, which calls `serve`. Returns a function that asserts that a scenario passed on every rank."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    processes, end = [], time.monotonic() + DEADLINE
    try:
        for rank in range(ranks):
            with (folder / f"{rank}.log").open("w") as log:
                command = [sys.executable, script, str(rank), str(ranks), folder]
                processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        for process in processes:
            process.wait(max(end - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.wait()

    def assert_passed(name):
        for rank in range(ranks):
            file = folder / f"{rank}.json"
            outcomes = json.loads(file.read_text()) if file.exists() else {}
            assert name in outcomes, f"rank {rank} did not get here:\n{(folder / f'{rank}.log').read_text()}"
            assert not outcomes[name], f"on rank {rank}:\n{outcomes[name]}"

    return assert_passed


def serve(scenarios):
    """In one of those processes: join the others over gloo, and call each scenario."""
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(seconds=DEADLINE / 4)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    outcomes = {}
    for name, scenario in scenarios.items():
        torch.manual_seed(0)
        try:
            scenario()
            outcomes[name] = ""
        except BaseException:  # pytest's own failures are not Exceptions
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()
