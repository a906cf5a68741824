"""Every sample of every cuda kernel, forward and backward, under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.pages import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.thorough,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitize(tool, *arguments):
    command = "compute-sanitizer", f"--tool={tool}", "--print-limit=0"
    return subprocess.run(
        [*command, sys.executable, "-m", "plugins.cuda.sanitized", *arguments],
        cwd=ROOT / "tests",
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )


def findings(output):
    """Each report's first line. A read on a Hopper kernel's `def` line is none: there Triton tells each warp its task
    through shared memory, between two barriers that racecheck does not see."""
    excused = tuple(
        f" in {path.name}:{number}"
        for path in (ROOT / "plugins/cuda/src/opdock_cuda/hopper").glob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if line.startswith(f"def {path.stem}(")
    )
    reports = re.findall(r"^========= (?!COMPUTE-SANITIZER|\w+ SUMMARY)(\S.*)", output, re.MULTILINE)
    return [line for line in reports if not ("between Read access" in line and line.endswith(excused))]


@pytest.mark.parametrize("family", ["moe", "llm", "graph"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, dtype, family):
    done = sanitize(tool, family, dtype)
    assert done.returncode == 0 and " SUMMARY: " in done.stdout, done.stdout + done.stderr
    assert findings(done.stdout) == [], done.stdout


def test_it_finds_a_read_of_one_element_too_many():
    assert findings(sanitize("memcheck", "planted").stdout)[0].startswith("Invalid __global__ read")
