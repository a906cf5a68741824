import os
import re
import subprocess
import sys
from pathlib import Path

from support.backends import HAS_GPU
from support.pages import ROOT


def test_the_demo_learns_and_says_which_kernels_ran():
    script = Path(__file__).parents[1] / "examples/train_tiny_llama.py"
    output = subprocess.check_output([sys.executable, script, "--steps", "20"], text=True)
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.6 * first
    plugin = "cuda" if HAS_GPU else "cpu"
    ran = re.findall(rf"^llm\.(\w+) +\| {plugin} ", output, re.MULTILINE)
    assert ran == ["fused_add_rms_norm", "rms_norm", "rope", "swiglu"]


def test_without_a_compiler_the_demo_says_so_and_runs(tmp_path):
    (tmp_path / ".installed").touch()
    command = "make", "-C", ROOT, "demo", f"VENV={tmp_path}", f"BIN={tmp_path}"
    (tmp_path / "python").write_text('#!/bin/sh\necho "ran $@"\n')
    (tmp_path / "python").chmod(0o755)
    output = subprocess.check_output(command, text=True, env=os.environ | {"CXX": "no-such-compiler", "MAKEFLAGS": ""})
    assert re.search(r"needs a working C\+\+ compiler.*ran examples/train_tiny_llama.py", output, re.DOTALL)
    assert "pip" not in output
