import re
import subprocess
import sys
from pathlib import Path

from support.backends import HAS_GPU


def test_the_demo_learns_and_says_which_kernels_ran():
    script = Path(__file__).parents[1] / "examples/train_tiny_llama.py"
    output = subprocess.check_output([sys.executable, script, "--steps", "20"], text=True)
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.6 * first
    plugin = "cuda" if HAS_GPU else "reference"
    ran = re.findall(rf"^llm\.(\w+) +\| {plugin} ", output, re.MULTILINE)
    assert ran == ["fused_add_rms_norm", "rms_norm", "rope", "swiglu"]
