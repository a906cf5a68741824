"""The simulator as an Ascend NPU, with a watch on what the plugin asks of torch_npu."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import opdock
import opdock_ascend
from opdock.runtime.plugins import registry
from plugins.ascend import torch_npu_wheel
from support import oracles

SOURCES = [path.read_text("utf-8") for path in Path(opdock_ascend.__file__).parent.rglob("*.py")]
FORMAT_OPS = {"get_npu_format", "npu_format_cast"}
FUSED_OPS = sorted({name for source in SOURCES for name in re.findall(r"torch\.ops\.npu\.(\w+)", source)} - FORMAT_OPS)


def become_ascend(simulator):
    next(plugin for plugin in registry.installed if plugin.name == "ascend").move_to(simulator)
    assert opdock.supports("llm.rms_norm", "npu")
    opdock_ascend.opdock_simulate(simulator)


def _layouts(results):
    return tree_map_only(torch.Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype), results)


@contextlib.contextmanager
def fused_calls():
    """Yields the names of the `torch.ops.npu` calls. Each must fit the real wheel's schema and meta function."""
    names = []

    def checked(name, stand_in):
        def call(*args, **kwargs):
            expected, found = torch_npu_wheel.on_meta(name, *args, **kwargs), stand_in(*args, **kwargs)
            assert _layouts(found) == _layouts(expected), f"{name}: {_layouts(found)}; expected {_layouts(expected)}"
            names.append(name)
            return found

        return call

    torch_npu_wheel.wheel()
    with contextlib.ExitStack() as stack:
        for name in FUSED_OPS:
            packet = getattr(torch.ops.npu, name)
            stack.enter_context(mock.patch.object(packet, "_op", checked(name, packet._op)))
        yield names


@contextlib.contextmanager
def only_what_ascend_runs_well(simulator):
    """Fails for an aten op that torch_npu would copy to the CPU, an integer sort, a search, fp64 or a device sync."""
    aten, faults, known, syncs = simulator._aten, set(), torch_npu_wheel.aten_ops(), simulator.device_syncs
    device_of = aten._device_of  # every op that computes asks it

    def watch(op, tensors, asked):
        name, dtypes = op.name().removeprefix("aten::"), {t.dtype for t in tensors if t.device.type == "npu"}
        # The simulator sees some ops only in their `out` form, where torch_npu serves the plain one directly.
        is_out = any(argument.is_out for argument in op._schema.arguments)
        if name not in known and not (is_out and {op._opname, f"{op._opname}.Tensor"} & known):
            faults.add(f"torch_npu has no {name}")
        if name.startswith("sort") and not tensors[0].is_floating_point():
            faults.add("a sort of integers")
        if name.startswith("searchsorted"):
            faults.add("searchsorted, which runs on the scalar CPU")
        if name.startswith("repeat_interleave"):
            faults.add("repeat_interleave, whose output is limited")
        if torch.float64 in dtypes:
            faults.add(f"{name} in fp64")
        return device_of(op, tensors, asked)

    with mock.patch.object(aten, "_device_of", watch):
        yield
    assert not faults, sorted(faults)
    assert simulator.device_syncs == syncs, "the host waited for a whole device"


def run_and_compare(op, **arguments):
    """Runs `op` on the NPU, forward and backward, against its oracle. Returns the Decision."""
    floats = [name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]
    given = {name: value.to("npu") if torch.is_tensor(value) else value for name, value in arguments.items()}
    leaves = {name: given[name].requires_grad_() for name in floats if name not in ("cos", "sin")}
    family, name = op.split(".")
    with opdock.record() as calls:
        outputs = getattr(getattr(opdock.ops, family), name)(**given)
    outputs = (outputs,) if torch.is_tensor(outputs) else outputs
    grads = [torch.randn(output.shape).to(output.dtype) for output in outputs] if leaves else []
    exact, exact_gradients = oracles.run_oracle(op, given, grads)
    gradients = torch.autograd.grad(outputs, [*leaves.values()], [grad.to("npu") for grad in grads]) if leaves else ()
    dtype = arguments[floats[0]].dtype if floats else outputs[0].dtype
    names = [*(f"output {number}" for number in range(len(outputs))), *(f"the gradient of {name}" for name in leaves)]
    for what, found, expected in zip(names, (*outputs, *gradients), (*exact, *exact_gradients.values()), strict=True):
        oracles.assert_within_tolerance(op, found, expected, dtype, what)
    (decision,) = calls
    return decision
