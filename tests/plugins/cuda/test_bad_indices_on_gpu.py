"""A bad index stops a process that uses the GPU, and the host never waits to find that out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.bad_indices import CASES

pytestmark = pytest.mark.gpu
SOME = ["id too large", "target of the fused loss", "source"]
RUNS = [
    *(("cuda", "eager", name) for name in CASES),
    *(("reference", "eager", name) for name in ("id too large", "negative target", "repeated scatter index")),
    *(("cuda", mode, name) for mode in ("compiled", "captured") for name in SOME),
]


@pytest.mark.parametrize(("plugin", "mode", "name"), RUNS)
def test_a_bad_index_stops_the_process(plugin, mode, name):
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "support.bad_indices", plugin, mode, name]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=False)
    assert done.stdout.splitlines()[:2] == ["good indices passed", "the host did not wait"], done.stderr
    assert done.returncode != 0 and "device-side assert" in done.stderr
    assert any(CASES[name].names in line for line in done.stderr.splitlines() if "Assertion" in line), done.stderr
