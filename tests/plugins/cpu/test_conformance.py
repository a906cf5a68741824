"""Conformance of the C++ kernels: with each instruction set that this machine has, and under AddressSanitizer."""

import json
import os
import subprocess
import sys

import pytest
import torch

from support.installing import run
from support.pages import ROOT

CAPABILITIES = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}  # the values of ATEN_CPU_CAPABILITY
BEST = torch.backends.cpu.get_cpu_capability().lower()
AVAILABLE = list(CAPABILITIES)[: list(CAPABILITIES).index(BEST) + 1] if BEST in CAPABILITIES else ["baseline"]
# Prints the instruction set and each case's result. `case` patterns follow as arguments.
CHECK = """
import json, sys, torch
from opdock.testing.conformance.cases import find_cases
from opdock_cpu import library
cases = [case for case in find_cases("cpu") if not sys.argv[1:] or case.check in sys.argv[1:]]
results = [case.result() for case in cases]
failed = {result.id: result.message for result in results if result.outcome == "failed"}
print(json.dumps([library.load()._name, sum(result.outcome == "passed" for result in results), failed]))
"""
SMALL_CHECKS = "values", "residuals", "gradients", "strides", "nonfinite"


def check(*checks, **variables):
    output = run(sys.executable, "-c", CHECK, *checks, env=os.environ | {"OMP_NUM_THREADS": "1"} | variables)
    library, passed, failed = json.loads(output)
    assert failed == {}
    assert passed > 300
    return library


@pytest.mark.thorough(
    only=":(opcheck|compile|inputs|determinism|sizes:65537-rows)|bfloat16:(nonfinite|strides|frozen|sizes)"
)
@pytest.mark.opdock("cpu")
def test_it_passes(opdock_case):
    opdock_case()


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["samples", "whole"])
@pytest.mark.parametrize("name", CAPABILITIES)
def test_each_instruction_set(name, whole):
    if name not in AVAILABLE:
        pytest.skip(f"this CPU has no {name}")
    if name == AVAILABLE[-1] and not whole:
        pytest.skip("the other tests run on this one")
    checks = () if whole else ("values", "gradients")
    assert check(*checks, ATEN_CPU_CAPABILITY=CAPABILITIES[name]).endswith(f"kernels_{name}.so")


def build(folder, *flags):
    """A copy of the package, in which a library built with these flags is the baseline."""
    package, sources = folder / "opdock_cpu", ROOT / "plugins/cpu/csrc"
    run("cp", "-r", ROOT / "plugins/cpu/src/opdock_cpu", package)
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sorted(sources.rglob("*.cpp"))))
    command = "c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", f"-I{sources}", *flags
    run(*command, folder / "all.cpp", "-o", package / "kernels_baseline.so", "-ldl")
    # An editable install would find its own package first.
    start = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'opdock_cpu' not in type(f).__module__]"
    (folder / "sitecustomize.py").write_text(start)
    return {"PYTHONPATH": str(folder), "ATEN_CPU_CAPABILITY": "default"}


@pytest.mark.thorough
def test_vectors_of_16_lanes_on_any_machine(tmp_path):
    """All of the avx512 library's code but its few intrinsics."""
    assert check(**build(tmp_path, "-DOPDOCK_LANES=16", "-Wno-psabi")).startswith(str(tmp_path))


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer as Linux does")
def test_under_address_sanitizer(tmp_path):
    """The baseline's partial loads are plain code, which the sanitizer sees into. Bad ids run under it too."""
    runtimes = [run("c++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    variables = build(tmp_path, "-DOPDOCK_LANES=4", "-fsanitize=address")
    variables |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "OMP_NUM_THREADS": "2"}
    assert check(*SMALL_CHECKS, **variables).startswith(str(tmp_path))
    tests = [ROOT / "tests/plugins/cpu" / name for name in ("test_bad_indices.py", "test_graph.py")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-s", *tests], env=os.environ | variables, check=True)
