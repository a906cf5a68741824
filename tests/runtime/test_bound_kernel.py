"""What core does around a kernel: preparing inputs, checking results and recovering from failures."""

import pytest
import torch

import opdock
from opdock.ops import llm
from opdock.plugin import CompileError, Kernel, PluginError, Streams
from opdock.runtime.base import environment
from opdock.runtime.dispatch.cache import CACHES
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.selection import policy
from support.cases import check_call, with_grad
from support.plugins import served_by


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def trainable(*shape):
    return with_grad("llm.swiglu", {"gate": torch.randn(shape), "up": torch.randn(shape)})


def test_the_reference_backward_follows_a_forward_alone(add_swiglu):
    add_swiglu("forward_only")
    with opdock.use(strict=True):
        check_call("llm.swiglu", trainable(3, 4))


@pytest.mark.parametrize(
    "requires", [{"contiguous": True}, {"alignment": 32}, {"contiguous": True, "alignment": 32}], ids=str
)
def test_core_gives_a_kernel_the_inputs_it_requires(add_swiglu, requires):
    seen = []

    def forward(planned_strides, gate, up):
        assert gate.stride() == planned_strides
        seen.extend([gate, up])
        return (swiglu(gate, up),)

    def backward(plan, grad_out, gate, up):
        seen.extend([grad_out, gate, up])
        return torch.ops.aten.silu_backward(grad_out * up, gate), swiglu(gate, grad_out)

    add_swiglu("fussy", forward, backward, lambda call, chip: call["gate"].strides, requires=requires)
    arguments = {"gate": torch.randn(4, 4)[1:, 1:].t(), "up": torch.randn(10)[1:].view(3, 3)}
    check_call("llm.swiglu", with_grad("llm.swiglu", arguments), lambda out: torch.randn(2)[1].expand(3, 3))
    assert len(seen) == 5
    assert all(tensor.is_contiguous() for tensor in seen) == ("contiguous" in requires)
    assert all(tensor.data_ptr() % 32 == 0 for tensor in seen) == ("alignment" in requires)


def test_empty_inputs_are_no_fallback(add_swiglu, logged_warnings):
    add_swiglu("p", requires={"non_empty": True})
    with opdock.use("p", strict=True):
        assert served_by(x=torch.ones(0, 4)) == "reference"
    assert logged_warnings() == []


@pytest.mark.parametrize(
    "forward",
    [
        lambda plan, gate, up: swiglu(gate, up),
        lambda plan, gate, up: [swiglu(gate, up)],
        lambda plan, gate, up: (swiglu(gate, up).t().contiguous().t(),),
        lambda plan, gate, up: (swiglu(gate, up).flatten().view(gate.shape),),
        lambda plan, gate, up: (up,),
    ],
    ids=["bare tensor", "list", "transposed", "view", "an input"],
)
def test_results_are_mended_on_every_call(add_swiglu, forward):
    add_swiglu("loose", forward)
    gate, up = torch.ones(2, 3, requires_grad=True), torch.zeros(2, 3)
    for _ in range(2):
        out = llm.swiglu(gate, up).add_(1)
        assert (out.tolist(), out.stride(), up.any()) == ([[1] * 3] * 2, (3, 1), False)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: (x[:1],), r"returned float32 \[1\] on cpu for `out`; expected float32 \[2\] on cpu"),
        (lambda x: (x.half(),), "returned float16"),
        (lambda x: (x.to("meta"),), r"\[2\] on meta"),
        (lambda x: None, "returned None"),
        (lambda x: (x, x), r"returned 2 values; expected \(out\)"),
    ],
)
def test_a_wrong_result_is_an_error_that_names_the_kernel(add_swiglu, result, message):
    add_swiglu("bad/k", lambda plan, gate, up: result(gate))
    for _ in range(2):
        with pytest.raises(PluginError, match=rf"llm\.swiglu: the forward of bad/k .*{message}"):
            llm.swiglu(torch.ones(2), torch.ones(2))


def test_a_missing_gradient_or_residual_is_an_error(add_swiglu):
    add_swiglu("p", backward=lambda plan, grad_out, gate, up: (grad_out, None))
    with pytest.raises(PluginError, match="returned None for `grad_up`"):
        llm.swiglu(**trainable(2)).sum().backward()
    kernel = Kernel(lambda call, chip: None, lambda plan, x: (x + 0,))
    opdock.register_kernel(
        llm.rms_norm, kernel, name="p", device_type="cpu", dtypes=[torch.float32], evidence="hardware"
    )
    with pytest.raises(PluginError, match="returned None for `rstd`"):
        llm.rms_norm(torch.ones(2, requires_grad=True))


def test_backward_gets_the_saved_tensors_that_it_names(add_swiglu):
    add_swiglu("both", backward=lambda plan, g, up, gate: (g * gate, g * up))
    add_swiglu("one", backward=lambda plan, g, up: (g * up, g + 0))
    for name, expected in (("both", [2, 3]), ("one", [3, 1])):
        leaves = [torch.tensor(value, requires_grad=True) for value in (2.0, 3.0)]
        with opdock.use(name):
            assert [grad.item() for grad in torch.autograd.grad(llm.swiglu(*leaves), leaves)] == expected


def test_a_plan_that_read_backwards_strides_is_made_again_for_others(scratch_registry):
    def plan(call, chip):
        plans.append(call.backward_strides["grad_out"])
        return plans[-1]

    def backward(strides, grad_out):
        assert grad_out.stride() == strides
        return grad_out.clone(), grad_out.clone()

    plans, kernel = [], Kernel(plan, lambda plan, gate, up: (gate + up,), backward)
    opdock.register_kernel(llm.swiglu, kernel, name="p", device_type="cpu", dtypes=[torch.float32], evidence="hardware")
    for grad in [torch.ones(2, 3), torch.ones(3, 2).T, torch.ones(()).expand(2, 3)] * 2:
        llm.swiglu(**trainable(2, 3)).backward(grad)
    assert plans[:2] == [(3, 1), (1, 2)] and len(plans) == 4  # the last two are (0, 0), and its trace


def test_debug_mode_checks_every_call(add_swiglu, monkeypatch):
    monkeypatch.setattr(environment, "DEBUG", True)
    sizes = iter([2, 1])
    add_swiglu("p", lambda plan, gate, up: (torch.ones(next(sizes)),))
    llm.swiglu(torch.ones(2), torch.ones(2))
    with pytest.raises(PluginError):
        llm.swiglu(torch.ones(2), torch.ones(2))


@pytest.mark.parametrize("when", ["first forward", "later forward", "backward"])
def test_a_kernel_that_fails_to_compile_is_disabled_with_one_warning(add_swiglu, logged_warnings, when):
    successes = iter(range(when != "first forward"))

    def forward(plan, gate, up):
        if next(successes, None) is None:
            raise CompileError("ptxas died")
        return (swiglu(gate, up),)

    def backward(plan, grad_out, gate, up):
        raise CompileError("ptxas died")

    add_swiglu("p", forward, backward)
    for size in (2, 2, 3):
        arguments = trainable(size)
        check_call("llm.swiglu", arguments if when == "backward" else {k: v.detach() for k, v in arguments.items()})
    training = when == "backward"
    why = f"disabled: it failed to compile in float32{' training' * training}: ptxas died"
    assert logged_warnings() == [f"llm.swiglu on cpu falls back to reference: p/default: {why}"]
    assert opdock.plugins()[0].notes == (f"default for llm.swiglu is {why}",)
    assert opdock.supports(llm.swiglu, "cpu") == training
    with opdock.use(strict=True), pytest.raises(opdock.FallbackError, match="ptxas died"):
        llm.swiglu(**trainable(2))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), RuntimeError("illegal memory access")])
def test_device_faults_propagate(add_swiglu, error):
    def forward(plan, gate, up):
        raise error

    add_swiglu("p", forward)
    with pytest.raises(type(error), match=str(error)):
        served_by()
    assert opdock.supports(llm.swiglu, "cpu")


def test_a_kernel_runs_with_its_tensors_device_current(add_swiglu, monkeypatch):
    class TwoDevices(Streams):
        index = 0

        def device_count(self):
            return 2

        def current_device(self):
            return self.index

        def set_device(self, index):
            self.index = index

    def forward(plan, gate, up):
        raise LookupError(f"ran on device {streams.index}")

    streams, spec, x = TwoDevices(), CATALOGUE["llm.swiglu"], torch.ones(2)
    monkeypatch.setattr(registry, "streams_for", lambda device_type: streams)
    add_swiglu("p", forward, device_type="xpu")
    metas = list(spec.call((x, x), frozenset()).args.values())
    with pytest.raises(LookupError, match="ran on device 1"):
        CACHES[spec.name].find_for(policy.current(), metas, torch.device("xpu", 1), frozenset()).forward(x, x)
    assert streams.index == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "reference"}, "the plugin name is 'reference'"),
        ({"name": "q", "dtypes": []}, "`dtypes` is"),
        ({"name": "q", "requires": {"tiled": True}}, "unknown key in `requires`"),
        (
            {"name": "q", "forward": lambda plan, gate: None},
            r"forward takes \(plan, gate\); expected \(plan, gate, up\)",
        ),
        ({"name": "q", "forward": lambda plan, *args: None}, "expected named, positional parameters"),
        ({"name": "q", "backward": lambda plan: None}, r"expected \(plan, grad_out, gate, up\)"),
        ({"name": "q", "backward": lambda plan, g, gate, other: None}, "the saved tensors that it needs under these"),
    ],
)
def test_a_bad_registration_is_an_error_and_leaves_nothing(add_swiglu, change, message):
    add_swiglu("p")
    with pytest.raises(ValueError, match=message):
        add_swiglu(**change)
    assert [plugin.name for plugin in opdock.plugins()] == ["p", "reference"]
