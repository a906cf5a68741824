"""The plugin as a user meets it, in new processes. `check` runs the conformance suite on the simulated tpu."""

import json
import subprocess
import sys

import pytest

from plugins.tpu import helpers

PLANS_WITHOUT_JAX = """
import sys, torch, opdock

(plugin,) = (plugin for plugin in opdock.plugins() if plugin.name == "tpu")
x = torch.empty(4, 8, device="meta")
assert opdock.explain(opdock.Target("tpu", "v6e"), "llm.swiglu", x, x).kernel == "blocks"
print(plugin.notes, sorted({name.partition(".")[0] for name in sys.modules} & {"jax", "jaxlib", "libtpu"}))
"""


def passed(op, case):
    """The kernels that pass a case. None may fail."""
    options = "--plugin", "tpu", "--simulate", "--json", "--op", op, "--case", case
    done = subprocess.run([sys.executable, "-m", "opdock", "check", *options], capture_output=True, text=True)
    cases = json.loads(done.stdout)["cases"]
    assert [(case["id"], case["message"]) for case in cases if case["outcome"] == "failed"] == []
    assert done.returncode == 0, done.stderr
    for case in cases:
        if case["kernel"] == "sparse_core":
            assert case["outcome"] == "skipped"
    return {case["kernel"] for case in cases if case["outcome"] == "passed"}


def test_importing_probing_and_planning_do_not_import_jax():
    done = subprocess.run([sys.executable, "-c", PLANS_WITHOUT_JAX], capture_output=True, text=True)
    assert done.stdout == "() []\n", done.stderr


@helpers.needs_jax
@pytest.mark.thorough
def test_one_conformance_case():
    assert passed("llm.embedding", "tpu/[rs]*:float32:gradients:padding") == {"row_dma"}


@helpers.needs_jax
@pytest.mark.thorough
@pytest.mark.parametrize("op", sorted({entry.op for entry in helpers.MANIFEST.entries}))
def test_conformance(op):
    assert passed(op, "*") == {entry.name for entry in helpers.MANIFEST.entries if entry.op == op} - {"sparse_core"}
