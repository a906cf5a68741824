"""The conformance suite catches each planted fault, by the check that is meant for it."""

import pytest
import torch

from opdock import streams
from opdock.plugin import Refusal
from opdock.testing.conformance.cases import find_cases
from support import faults

pytestmark = pytest.mark.usefixtures("scratch_registry")

FAULTS = [
    (faults.wrong_value, "values:plain", "`out` is wrong in"),
    (faults.wrong_only_in_inference, "values:plain", "with no gradient needed, `out` is wrong"),
    (faults.wrong_on_odd_widths, "values:odd-width", "[0, 122] is 0;"),
    (faults.crashes_when_empty, "values:empty", "ZeroDivisionError"),
    (faults.wrong_gradient, "gradients:plain", "`grad_gate` is wrong"),
    (faults.needs_every_gradient, "frozen:all-but-up", "`grad_up` is wrong"),
    (faults.ignores_strides, "strides:transposed-inputs", "`out` is wrong"),
    (faults.ignores_stride_0, "strides:stride-0-gradients", "`grad_gate` is wrong"),
    (faults.assumes_alignment, "strides:misaligned", "`out` is wrong"),
    (faults.writes_to_an_input, "inputs:plain", "it wrote to or beside `gate`"),
    (faults.writes_to_an_input, "opcheck:*", "test_schema failed"),
    (faults.writes_to_the_incoming_gradient, "inputs:plain", "the gradient of `out`"),
    (faults.writes_to_a_residual, "inputs:plain", "`rstd`"),
    (faults.accumulates_in_half, "accumulation:most-rows", "`grad_weight` is wrong"),
    (faults.leaves_a_tail_unwritten, "written:odd-width", "5 of 861 elements of `out` were never written"),
    (faults.writes_past_the_end, "written:odd-width", "past the end of a torch.float16 [7, 123]"),
    (faults.reuses_its_output, "written:plain", "`out` in the same memory"),
    (faults.saves_another_residual, "residuals:plain", "`rstd` is wrong"),
    (faults.swallows_nan, "nonfinite:nan-in-gate", "is 0; expected nan"),
    (faults.falsely_deterministic, "determinism:plain", "deterministic = true"),
    (faults.sums_only_one_tile, "sizes:width-8192", "`y` is wrong"),
    (faults.ignores_eps, "values:rows-near-eps", "`y` is wrong"),
    (faults.keeps_the_last_residual, "state:*", "with another call in between, `grad_x` is wrong"),
    (faults.shares_a_workspace, "stream:two-streams", "the simulator logged a race"),
    (faults.miscompiled, "values:plain", "`out` is wrong"),
    (faults.refuses_everything, "claim:*", "none of the op's samples; the first was left to the reference: not today"),
    (faults.plan_raises, "values:plain", "the reference would run in its place: its plan raised KeyError"),
    (faults.does_not_compile, "values:plain", "CompileError: no such instruction"),
    (faults.does_not_compile, "compile:*", "another kernel ran in its place"),
    (faults.keeps_a_workspace_on_the_first_device, "device:*", "on the same device"),
    (faults.changes_the_current_device, "device:*", "it left device 1 current"),
    *faults.STREAM_FAULTS,
]


@pytest.mark.parametrize(("fault", "case", "message"), FAULTS, ids=[f"{f.__name__}-{case}" for f, case, _ in FAULTS])
def test_a_fault_is_caught(fault, case, message):
    (failure,) = faults.failures(fault(), "npu", case)
    assert message in failure.message


@pytest.mark.parametrize("right", [faults.gated, faults.norm])
def test_the_kernels_pass_without_a_fault(right):
    assert list(faults.failures(right(), "npu", "*")) == []


@pytest.mark.parametrize(
    ("limits", "failing"),
    [({"max_width": 4096}, []), ({"max_width": 5000}, ["at-max_width"]), ({"max_elements": 5000}, [])],
)
def test_a_limit_is_reached(limits, failing):
    found = faults.failures(faults.sums_only_one_tile(), "npu", "sizes:*", limits=limits)
    assert [result.id.rpartition(":")[2] for result in found] == failing


def resized_output():
    def forward(plan, gate, up):
        out = torch.empty(1, dtype=gate.dtype, device=gate.device).resize_(9, 9)
        return (out.zero_().resize_(gate.shape).copy_(faults.swiglu(plan, gate, up)[0]),)

    return faults.gated(forward)


def compiled_whole():
    compiled = torch.compile(faults.swiglu, fullgraph=True, backend="eager")
    return faults.gated(lambda plan, gate, up: compiled(None, gate, up))


def inference_only():
    return faults.gated(backward=None, plan=lambda call, chip: Refusal("no training") if call.needs_grad else None)


@pytest.mark.parametrize("right", [resized_output, compiled_whole, inference_only])
def test_unusual_kernels_pass(right):
    assert list(faults.failures(right(), "npu", "*:plain")) == []
    assert [case.result().outcome for case in find_cases("planted", case="*:values:plain")] == ["passed"]


def native_swiglu(simulator, handle_for):
    kernel = simulator.native(lambda gate, up, out: out.copy_(faults.swiglu(None, gate, up)[0]))

    def forward(plan, gate, up):
        out = gate.new_empty(gate.shape)
        kernel(handle_for(gate.device), gate, up, out)
        return (out,)

    return faults.gated(forward)


def kept_handle():
    kept = {}
    return lambda device: kept[device] if device in kept else kept.setdefault(device, streams.current(device).handle)


@pytest.mark.parametrize(
    ("handle_for", "case", "message"),
    [
        (lambda: lambda device: streams.current(device).handle, "*", None),
        (kept_handle, "stream:late-inputs", "the simulator logged a race"),
        (lambda: lambda device: 0, "values:plain", "the null stream of npu:0"),
        (lambda: lambda device: streams.current("npu:0").handle, "device:*", "of npu:0 with memory of npu:1"),
    ],
    ids=["right", "cached handle", "null stream", "wrong device"],
)
def test_a_native_kernels_handle(simulator, handle_for, case, message):
    simulator.configure(host_queue=True, default_stream_is_null=False)
    found = [failure.message for failure in faults.failures(native_swiglu(simulator, handle_for()), "npu", case)]
    assert len(found) == (message is not None), found
    assert all(message in text for text in found), found
    assert torch.npu.current_device() == 0
