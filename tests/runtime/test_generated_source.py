"""Source that core generates is seen by no linter, and runs on older Pythons than the one under test."""

import subprocess
import sys

import pytest

from opdock.runtime.dispatch import function
from opdock.runtime.schema.spec import CATALOGUE


def test_every_ops_function_is_valid_in_python_3_10():
    pytest.importorskip("ruff")
    source = "\n".join(map(function._source, CATALOGUE.values()))
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--target-version=py310", "--select=E9", "-"]
    subprocess.run(command, input=source, text=True, check=True)
