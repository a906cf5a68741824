"""The kernels through the real compilers, which need no GPU. The interpreter accepts code that they do not."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import triton
from packaging.version import Version

SCRIPT = Path(__file__).parents[1] / "support/compile_ahead.py"
TUNED_TRITON = Version(triton.__version__).release[:2] == (3, 6)  # other releases allocate registers differently


def compile_for(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, SCRIPT, *map(str, arguments)], env=environment, timeout=600)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("target", "shared_memory"),
    [(("cuda", 90, 32), 232448), (("cuda", 86, 32), 101376), (("hip", "gfx942", 64), 65536)],
    ids=["sm_90", "sm_86", "gfx942"],
)
def test_kernels_fit_the_chip_and_move_16_bytes_at_a_time(target, shared_memory):
    if target[0] == "hip" and Version(triton.__version__) < Version("3.5"):
        pytest.skip("this Triton needs ROCm's linker to compile for AMD")
    launches = compile_for(*target, shared_memory, 64)
    assert len({launch["launch"].partition("(")[0] for launch in launches}) == 7
    for launch in launches:
        assert launch["arguments_in_order"], launch  # the cached launcher passes constants by position
        assert launch["shared_bytes"] <= shared_memory, launch
        assert launch["spilled_bytes"] == 0 or not TUNED_TRITON, launch
        assert launch["wide_stores"] or "odd" in launch["case"] or "sum_rows" in launch["launch"], launch


def test_new_token_counts_compile_few_variants():
    variants = defaultdict(set)
    for launch in compile_for("cuda", 90, 32, 232448, 2, 3, 16, 17, 64, 100, 255):
        variants[launch["case"], launch["launch"].partition("(")[0]].add(launch["hash"])
    assert max(map(len, variants.values())) == 2, {key: len(hashes) for key, hashes in variants.items()}
