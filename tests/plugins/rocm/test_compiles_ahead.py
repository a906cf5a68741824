"""The kernels through Triton's AMD back end, down to machine code, for waves of 64 and of 32."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opdock_cuda import triton_compat
from plugins.cuda.compile_ahead import FAMILIES
from plugins.cuda.test_compiles_ahead import TOKENS as CUDA_TOKENS
from plugins.cuda.test_compiles_ahead import is_row_op
from plugins.rocm.compile_ahead import MANIFEST

TOKENS = CUDA_TOKENS | {"attention": 3000}
REAL_CHIPS = [name for name in MANIFEST.chips if name != "simulated"]


def compile_for(chip, family):
    """It is a failure if Triton warns."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "0"}
    command = sys.executable, "-m", "plugins.rocm.compile_ahead", chip, f"{family}:{TOKENS[family]}"
    done = subprocess.run(command, env=environment, timeout=900, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def must_store_16_bytes(launch):
    """A product stores straight from its matrix cores' layout, and a node's row gives each of 64 lanes only 8 bytes."""
    kernel, case = launch["kernel"].rpartition(".")[2], launch["case"]
    return kernel in ("take", "combine") or (is_row_op(case) and "odd" not in case and kernel != "sum_rows")


@pytest.mark.skipif(triton_compat.RELEASE < (3, 5), reason="this Triton needs ROCm's linker to compile for AMD")
@pytest.mark.thorough(only=r"\[(?!mi300x-(llm|graph)\]|rdna3-graph\])")
@pytest.mark.parametrize("family", TOKENS)
@pytest.mark.parametrize("chip", REAL_CHIPS)
def test_kernels_fit_the_chip(chip, family):
    launches = compile_for(chip, family)
    assert launches
    for launch in launches:
        assert launch["shared_bytes"] <= MANIFEST.chips[chip]["shared_memory"], launch
        assert launch["wide_stores"] or not must_store_16_bytes(launch), launch
        if launch["triton"] in triton_compat.C_LAUNCHER_RELEASES:  # others allocate registers differently
            assert launch["spilled_bytes"] <= (0 if is_row_op(launch["case"]) else 64), launch


def test_only_what_is_compiled_here_says_so_and_nothing_claims_to_have_run():
    compiled = {op for family, tokens in TOKENS.items() for op, *_ in FAMILIES[family](tokens)}
    assert {entry.op for entry in MANIFEST.entries if entry.evidence != "simulated"} <= compiled
    assert "hardware" not in {entry.evidence for entry in MANIFEST.entries}
    assert {MANIFEST.chips[chip]["warp_size"] for chip in REAL_CHIPS} == {32, 64}
