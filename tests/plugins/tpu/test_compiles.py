"""Every accepted plan lowers for its chip and fits its memories. With libtpu, it also compiles.

`jax.export` runs Pallas' lowering to Mosaic, which checks block shapes. It does not run Google's compiler.
"""

import json
import math
import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from unittest import mock

import pytest
import torch

from opdock_tpu import plans, steps
from plugins.tpu import compiler, helpers, sweep

pytestmark = helpers.needs_jax
F32, BF16 = torch.float32, torch.bfloat16
HUGE = sweep.ROWS[-1]
TENSOR_CORE = {"one_hot", "one_hot_gather", "row_dma", "slab_dma", "segments", "blocks"}
KERNELS = {"v5e": TENSOR_CORE, "v6e": TENSOR_CORE | {"sparse_core"}}
SPACES = {"default": "vmem", "vmem": "vmem", "smem": "smem", "any": None, "semaphore_mem": None}
LIBTPU = Path(sys.prefix, "libtpu")  # outside site-packages, so that no other process can load it


def case_of(name, rows, width, dtype):
    found = [*sweep.indexed_cases(rows, width, 4096, dtype), *sweep.dense_cases(rows, width, dtype)]
    return next(case for case in found if case.name == name)


def held_bytes(call, space):
    """Of a pallas_call: its prefetched scalars, two of each block, and its scratch."""
    grid, total = call.params["grid_mapping"], 0
    copies = [1] * grid.num_index_operands + [2] * len(grid.block_mappings) + [1] * grid.num_scratch_operands
    for count, ref in zip(copies, (variable.aval for variable in call.params["jaxpr"].invars), strict=True):
        if SPACES[str(ref.memory_space)] == space:
            *outer, rows, columns = 1, 1, *ref.shape
            if space == "vmem":  # it comes in registers of 128 lanes, by 8 rows of 32 bits
                rows, columns = steps.round_up(rows, 32 // ref.dtype.itemsize), steps.round_up(columns, 128)
            total += count * math.prod(outer) * rows * columns * ref.dtype.itemsize
    return total


def faults(chip, launch):
    from opdock_tpu.pallas.over_torch_tpu import lower

    try:
        if "tpu_custom_call" not in lower(launch.program, launch.tensors).mlir_module():
            yield f"{launch}: it has no Mosaic kernel"
    except Exception as error:
        yield f"{launch}: it does not lower: {error}"
    for equation in launch.jaxpr.eqns:
        for space in ("vmem", "smem") if equation.primitive.name == "pallas_call" else ():
            if (size := held_bytes(equation, space)) > helpers.MANIFEST.chips[chip][f"{space}_bytes"]:
                yield f"{launch}: {size} bytes of {space}"
        for value in equation.outvars:
            size = value.aval.size * value.aval.dtype.itemsize
            if value not in launch.jaxpr.outvars and size > launch.allowed_temporary:
                yield f"{launch}: a temporary of {size} bytes"


@pytest.mark.parametrize(
    ("chip", "kernel", "case"),
    [
        ("v5e", "one_hot", ("moe.scatter", 200, 4096, F32)),
        ("v5e", "slab_dma", ("embedding", HUGE, 4096, BF16)),
        ("v5e", "blocks", ("rms_norm", 4099, 16384, BF16)),
        ("v5p", "blocks", ("swiglu", 4099, 100, F32)),
        ("v6e", "segments", ("spmm mul", HUGE, 384, F32)),
        ("7x", "sparse_core", ("moe.gather", HUGE, 384, F32)),
    ],
)
def test_each_kernel_lowers_and_fits(chip, kernel, case):
    launches = list(sweep.launches(chip, case_of(*case), [kernel]))
    assert len(launches) >= 2 and [fault for launch in launches for fault in faults(chip, launch)] == []


@pytest.mark.thorough
@pytest.mark.parametrize("chip", KERNELS)
def test_every_accepted_plan_lowers_and_fits(chip, record_property):
    kernels, found = [], []
    for case in sweep.cases():
        for launch in sweep.launches(chip, case):
            kernels.append(launch.kernel)
            found += faults(chip, launch)
    record_property("programs", len(kernels))
    assert found == [] and set(kernels) == KERNELS[chip]


@pytest.mark.parametrize(
    ("name", "replacement", "case", "fault"),
    [
        ("_block", lambda *_: 100, ("embedding", 200, 384, F32), "it does not lower"),
        ("_block", lambda *_: 16384, ("embedding", 200, 16384, F32), "bytes of vmem"),
        ("require_small", lambda *_: None, ("embedding", HUGE, 200, F32), "a temporary of"),
    ],
)
def test_a_planted_bad_plan_is_found(monkeypatch, name, replacement, case, fault):
    monkeypatch.setattr(steps, name, replacement)
    case = case_of(*case)
    (launch,) = sweep.launches("v5e", case._replace(args=(case.args[0], case.args[1].detach(), 0)), ["row_dma"])
    assert any(fault in found for found in faults("v5e", launch))


@pytest.mark.xdist_group("libtpu")  # a second process that loads it aborts on its lock file
@pytest.mark.parametrize("chip", KERNELS)
def test_every_accepted_plan_compiles_with_no_table_sized_temporary(request, chip):
    if not PathFinder.find_spec("libtpu", [str(LIBTPU), *sys.path]):
        pytest.skip("libtpu is not installed, so Google's compiler has not seen the kernels; see docs/vendors/tpu.md")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("libtpu is loaded only in an empty network namespace, and `unshare -n` does not work here")
    if not request.config.getoption("--thorough"):  # not the marker, which would hide the two reasons above
        pytest.skip("too slow for every run; --thorough runs it")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [LIBTPU, Path(__file__).parents[2]]))}
    command = ["unshare", "-n", sys.executable, "-m", compiler.__name__, chip]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["failures"] == [] and set(report["compiled"]) == KERNELS[chip]


def test_libtpu_is_not_loaded_beside_a_network(monkeypatch):
    experimental = mock.Mock()
    monkeypatch.setitem(sys.modules, "jax.experimental", experimental)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(compiler.socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(SystemExit, match="only in an empty network namespace"):
        compiler.absent_device("v5e")
    assert experimental.mock_calls == []
    monkeypatch.setattr(compiler.socket, "if_nameindex", lambda: [(1, "lo")])
    experimental.topologies.get_topology_desc = lambda *_: mock.Mock(devices=[dict(os.environ)])
    assert compiler.absent_device("v5e")["TPU_SKIP_MDS_QUERY"] == "1"


def test_the_compiler_s_report_names_a_copy_of_the_table_and_a_failure():
    """With XLA's CPU compiler in libtpu's place."""
    import jax

    def in_place(plan, table):
        return (table[:8],)

    def copies(plan, table):
        return (jax.numpy.sort(table, axis=0)[:8],)

    def fails(plan, table):
        raise ValueError("no such copy")

    case = case_of("embedding", HUGE, 384, F32)
    programs = [plans.Program(f, plans.Planned(""), (True,), (True,)) for f in (in_place, copies, fails)]
    launches = [sweep.Launch(case, "planted", program, [case.args[1]], None) for program in programs]
    report = compiler.compile_all(jax.devices("cpu")[0], launches)
    copy, failure = report["failures"]
    assert "copies: " in copy and copy.endswith("bytes of temporaries") and failure.endswith("fails: no such copy")
    assert report["compiled"] == {"planted": 2}
