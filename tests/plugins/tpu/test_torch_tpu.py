"""The probe, the streams and the launch, on stand-ins for torch-tpu and on the Python of its real wheel."""

import importlib.metadata
import sys
import types
from unittest import mock

import pytest
import torch

import opdock
import opdock_tpu
from opdock import streams
from opdock.ops import llm
from opdock.plugin import CompileError
from opdock.runtime.plugins import registry
from opdock_tpu import bridge, probe
from plugins.tpu import helpers, torch_tpu_wheel

pytestmark = pytest.mark.skipif(hasattr(torch, "tpu"), reason="the real torch-tpu is loaded")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up what the probe reads. By default it is a v6e that lacks nothing."""

    def set_up(python=(3, 11), installed=True, loaded=True, chip="TPU v6e", jax="0.10.2"):
        def version(name):
            if jax is None:
                raise importlib.metadata.PackageNotFoundError(name)
            return jax

        monkeypatch.setattr(probe, "sys", types.SimpleNamespace(version_info=python, modules={}))
        monkeypatch.setattr(importlib.metadata, "version", version)
        if installed:
            (tmp_path / "torch_tpu.py").write_text("raise SystemExit('the probe imported it')")
            monkeypatch.syspath_prepend(tmp_path)
        if installed and loaded:  # it adds torch.tpu on any machine, but takes the slot only if there is a TPU
            probe.sys.modules["torch_tpu"] = sys
            monkeypatch.setattr(torch, "tpu", types.SimpleNamespace(get_device_name=lambda: chip or "TPU"), False)
            monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "tpu" if chip else "privateuseone")

    return set_up


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"python": (3, 10), "installed": False}, "torch-tpu and JAX need Python 3.11, and this is 3.10"),
        ({"installed": False}, "torch-tpu is not installed"),
        ({"loaded": False}, "torch-tpu is installed, but torch has not loaded it"),
        ({"chip": None}, "torch-tpu found no TPU"),
        ({"chip": "TPU v4"}, "the chip is 'TPU v4'; expected one of TPU v5e"),
        ({"jax": None}, "JAX is not installed"),
        ({"jax": "0.9.2"}, "JAX is 0.9.2; expected 0.10.2 or later"),
    ],
)
def test_each_lack_has_its_own_reason(machine, state, reason):
    machine(**state)
    assert opdock_tpu.opdock_probe().startswith(reason)


@pytest.mark.parametrize(
    ("state", "reason"),
    [({}, "None"), ({"jax": None}, "JAX is not installed"), ({"jax": None, "python": (3, 10)}, "need Python 3.11")],
)
def test_simulating_needs_only_jax(machine, monkeypatch, state, reason):
    monkeypatch.setattr(bridge, "interpreted", {"cpu"})
    machine(installed=False, **state)
    assert reason in str(opdock_tpu.opdock_simulate(types.SimpleNamespace(name="tpu")))


@pytest.mark.parametrize(("name", "chip"), [("v5e", "v5e"), ("v5p", "v5p"), ("v6e", "v6e"), ("v7", "7x")])
def test_each_chip_is_ready_and_has_facts(machine, name, chip):
    machine(chip=f"TPU {name}")
    assert opdock_tpu.opdock_probe() is None and opdock_tpu.opdock_chip() == chip and chip in helpers.MANIFEST.chips


@pytest.fixture
def runtime(monkeypatch):
    """`opdock.streams` has the plugin's wrapper for `meta`. The mock sees all that reaches torch-tpu."""
    runtime, wrapper = mock.Mock(), opdock_tpu.opdock_streams()
    runtime.Event.side_effect = lambda **options: runtime.event
    monkeypatch.setattr(torch, "tpu", runtime, raising=False)
    monkeypatch.setattr(torch.accelerator, "synchronize", runtime.synchronize)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(registry, "streams_for", lambda kind: wrapper)
    return runtime


def test_streams_are_only_names_and_ordering_them_waits_for_nothing(runtime):
    main, side = streams.current("meta"), streams.new("meta")
    with side:
        assert streams.current("meta") == side != main
    assert streams.current("meta") == main
    main.wait_stream(side)
    streams.record_stream(torch.empty(1, device="meta"), side)
    assert [call[0] for call in runtime.mock_calls] == ["Event", "event.record"]


def test_the_host_asks_and_waits_through_torch_tpu(runtime):
    stream, start, end = streams.new("meta"), streams.Event(enable_timing=True), streams.Event(enable_timing=True)
    runtime.event.query.return_value, runtime.event.elapsed_time.return_value = False, 2.5
    assert not stream.query() and not runtime.synchronize.called
    stream.synchronize()
    runtime.synchronize.assert_called_once_with()
    start.record(stream)
    end.record(stream)
    assert not end.query() and start.elapsed_time(end) == 2.5
    runtime.Event.assert_called_with(enable_timing=True)


def test_there_is_no_handle_for_a_native_kernel(runtime):
    with pytest.raises(NotImplementedError, match="ordered by data flow"):
        streams.new("meta").handle  # noqa: B018


@pytest.fixture
def launch_by(monkeypatch):
    """CPU tensors take the bridge to torch-tpu, which has this `jax_op`."""
    from opdock_tpu.pallas import over_torch_tpu

    def install(jax_op):
        monkeypatch.setattr(torch, "tpu", types.SimpleNamespace(pallas=types.SimpleNamespace(jax_op=jax_op)), False)

    monkeypatch.setattr(bridge, "interpreted", set())
    over_torch_tpu._op.cache_clear()
    yield install
    over_torch_tpu._op.cache_clear()


@pytest.fixture
def jax_op(launch_by):
    """A stand-in that lowers a call as torch-tpu does, and then interprets it."""
    import jax
    from jax.experimental.pallas import tpu as pltpu

    def stand_in(name, function):
        def op(number, tensors):
            arrays, jitted = list(map(jax.dlpack.from_dlpack, tensors)), jax.jit(function, static_argnums=0)
            modules.append(jax.export.export(jitted, platforms=["tpu"])(number, arrays).mlir_module())
            with pltpu.force_tpu_interpret_mode():
                return [torch.from_dlpack(result).clone() for result in jitted(number, arrays)]

        return op

    modules = []
    launch_by(stand_in)
    return modules


@helpers.needs_jax
def test_torch_tpu_gets_each_program_as_a_mosaic_kernel(scratch_registry, jax_op):
    helpers.install("v6e")
    table, ids = torch.randn(4, 5).T, torch.tensor([4, 0, 4])
    with opdock.use("pallas", strict=True):
        assert torch.equal(llm.embedding(ids, table), table[ids])
        torch.testing.assert_close(llm.swiglu(table, table), table * table * table.sigmoid())
    for module, name in zip(jax_op, ("gather_by_one_hot", "swiglu"), strict=True):
        assert "tpu_custom_call" in module and f'kernel_name = "{name}"' in module


@helpers.needs_jax
def test_only_a_program_that_does_not_lower_is_a_compile_error(jax_op):
    from opdock_tpu.pallas import glu, over_torch_tpu
    from opdock_tpu.plans import GluPlan

    x = torch.ones(32, 256)
    with pytest.raises(CompileError, match="divisible by 8 and 128"):
        bridge.run(glu.forward, GluPlan("TPU v6 lite", (5, 100)), x, x)
    faulty = mock.Mock(side_effect=RuntimeError("the device has halted"))
    with mock.patch.object(over_torch_tpu, "_op", lambda: faulty), pytest.raises(RuntimeError, match="halted") as fault:
        bridge.run(glu.forward, GluPlan("TPU v6 lite", (16, 128)), x, x)
    assert not isinstance(fault.value, CompileError)


@helpers.needs_jax
def test_the_real_jax_op_takes_and_lowers_each_program_once(scratch_registry, launch_by):
    def run(name, fingerprint, inputs, output_shapes, **options):
        given.append([(tuple(tensor.shape), tensor.dtype) for tensor in inputs])
        return [torch.zeros_like(result, device="cpu") for result in output_shapes]

    given, native = [], mock.Mock(call_custom_kernel=run)
    launch_by(torch_tpu_wheel.pallas(native).jax_op)
    helpers.install("v6e")
    ids, table = torch.tensor([[4, 0, 4]]), torch.ones(600, 128, dtype=torch.bfloat16, requires_grad=True)
    with opdock.use("pallas", strict=True):
        for _ in range(2):
            llm.rms_norm(llm.embedding(ids, table)).sum().backward()
    assert len(given) == 8 and given[0] == [((1, 3), torch.int32), ((600, 128), torch.bfloat16)]
    modules = [call.kwargs["serialized_mlir_module"] for call in native.register_custom_kernel.mock_calls]
    for module, name in zip(modules, ("gather_by_slab_dma", "rms_norm", "rms_norm_backward", "segments"), strict=True):
        assert b"tpu_custom_call" in module and name.encode() in module


def test_the_real_wheel_has_the_names_that_the_plugin_uses():
    assert set(probe.CHIPS) <= torch_tpu_wheel.strings("utils/hardware.py")
    assert {"Event", "get_device_name", "torch.tpu.pallas", "jax_op"} <= torch_tpu_wheel.strings("public_api.py")
    event = torch_tpu_wheel.methods("stream/streams.py", "TpuEvent")
    assert {"record", "query", "synchronize", "elapsed_time"} <= event.keys()
    assert "enable_timing" in torch_tpu_wheel.methods("device/_device_module.py", "_DeviceModule")["Event"]
