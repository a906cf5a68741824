"""The conformance suite on the simulator, which needs a process of its own, for the plugins that are only `simt`."""

import json
import subprocess
import sys

import pytest

from opdock.runtime.plugins.simt_ops import simt_ops

PLUGINS = "rocm", "xpu"
SCRIPT = """
import json, sys
from opdock.testing.conformance.cases import find_cases
found = [case for request in json.loads(sys.argv[1]) for case in find_cases(*request, simulate=True)]
print(json.dumps([vars(case.result()) for case in found]))
"""
# One for each way in which a plan reads the chip: by its threads, its warp size and its shared memory.
FEW_OPS = "llm.rms_norm", "moe.experts", "graph.spmm"


def passed(requests):
    results = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, json.dumps(requests)]))
    assert [(result["id"], result["message"]) for result in results if result["outcome"] == "failed"] == []
    return {(result["plugin"], result["op"]) for result in results if result["outcome"] == "passed"}


def test_values_and_gradients_behind_late_inputs_on_a_side_stream():
    kernels = [(plugin, op) for plugin in PLUGINS for op in FEW_OPS]
    assert passed([(*kernel, "*:bfloat16:stream:late*") for kernel in kernels]) == set(kernels)


@pytest.mark.thorough
@pytest.mark.parametrize("op", simt_ops())
@pytest.mark.parametrize("plugin", PLUGINS)
def test_every_case(plugin, op):
    assert passed([(plugin, op)]) == {(plugin, op)}
