"""`Kernel.from_function`: an existing autograd.Function or torch.ops op as a kernel, with its own backward."""

import gc
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.ops import llm
from opdock.plugin import Kernel, PluginError, Refusal
from opdock.runtime.base import torch_private
from opdock.runtime.schema.spec import CATALOGUE
from support import oracles

pytestmark = pytest.mark.usefixtures("scratch_registry", "fresh_compiler")
ran = Counter()
SEES_HOOKS = not torch_private.may_hook_saved_tensors()


class Norm(torch.autograd.Function):
    """It saves other tensors than the op does, and in another order."""

    @staticmethod
    def forward(ctx, hidden, scale, eps):
        ran["forward"] += 1
        inverse = (hidden.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(inverse, scale, normed := hidden * inverse)
        return normed * scale

    @staticmethod
    def backward(ctx, grad):
        ran["backward"] += 1
        inverse, scale, normed = ctx.saved_tensors
        scaled = grad * scale
        grad_hidden = inverse * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_hidden, (grad * normed).sum_to_size(scale.shape), None


def needs_weight(call, chip):
    return Refusal("it needs a weight") if call["weight"] is None else None


def add(op, function, evidence="hardware", **options):
    kernel = Kernel.from_function(function, **options)
    opdock.register_kernel(op, kernel, name="mine", device_type="cpu", dtypes=[torch.float32], evidence=evidence)
    ran.clear()


def inputs(rows=5):
    return torch.randn(rows, 8, requires_grad=True), torch.randn(8, requires_grad=True)


def exact_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


def norm(x, weight):
    return llm.rms_norm(x, weight, 1e-6)


def assert_gradients(out, args, exact=exact_norm, **options):
    wide, grad = [arg.detach().double().requires_grad_() for arg in args], torch.randn(out.shape)
    expected = exact(*wide)
    found = out, *torch.autograd.grad(out, args, grad, **options)
    for ours, theirs in zip(found, (expected, *torch.autograd.grad(expected, wide, grad.double())), strict=True):
        torch.testing.assert_close(ours, theirs.float())


@pytest.mark.parametrize("function", [Norm, Norm.apply, lambda x, weight, eps: Norm.apply(x, weight, eps)])
def test_eager_training_runs_each_of_its_steps_once(function):
    add(llm.rms_norm, function)
    for rows in range(2, 7):  # the later sizes come from a template
        args = inputs(rows)
        assert_gradients(norm(*args), args)
    assert ran == {"forward": 5 if SEES_HOOKS else 10, "backward": 5}
    assert opdock.capabilities(plugin="mine")[0].has_backward


@pytest.mark.parametrize(
    "around",
    [
        lambda f: partial(checkpoint, f, use_reentrant=False),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
        lambda f: torch.compile(lambda *a: checkpoint(f, *a, use_reentrant=False), fullgraph=True, backend="aot_eager"),
    ],
    ids=["checkpoint", "compile", "both"],
)
def test_its_own_backward_runs_under(around):
    add(llm.rms_norm, Norm)
    args = inputs()
    assert_gradients(around(norm)(*args), args)
    assert ran["backward"] == 1


@pytest.mark.parametrize(("first", "again"), [("reference", "mine"), ("mine", "reference")])
def test_a_checkpoint_may_recompute_with_another_kernel(first, again):
    add(llm.rms_norm, Norm)
    args = inputs()
    with opdock.use(first):
        out = checkpoint(norm, *args, use_reentrant=False)
    with opdock.use(again):
        assert_gradients(out, args)
    assert ran["backward"] == (first == "mine")


def test_a_second_backward_a_batched_one_and_second_derivatives_are_right():
    add(llm.rms_norm, Norm)
    args = inputs()
    out = norm(*args)
    assert_gradients(out, args, retain_graph=True)
    assert_gradients(out, args)
    assert ran["backward"] == 2

    def derivatives(function, x, weight):
        out, grads = function(x, weight), torch.linspace(-1, 1, 120).view(3, 5, 8).to(x.dtype)
        batched = torch.autograd.grad(out, x, grads, is_grads_batched=True)[0]
        first = torch.autograd.grad(function(x, weight), x, grads[0], create_graph=True)[0]
        return batched, *torch.autograd.grad(first.square().sum(), (x, weight))

    wide = [arg.detach().double().requires_grad_() for arg in args]
    torch.testing.assert_close(derivatives(norm, *args), [t.float() for t in derivatives(exact_norm, *wide)])


def test_the_caller_may_change_an_output_that_the_function_saved():
    @opdock.define_op("wrapped.exp")
    def exp(x: torch.Tensor) -> torch.Tensor:
        return x.exp()

    add(exp, lambda x: x.exp())
    x = torch.randn(4, requires_grad=True)
    assert_gradients(exp(x).mul_(3), [x], lambda x: 3 * x.exp())


def test_backward_frees_what_the_function_saved():
    saved = []
    add(llm.swiglu, lambda gate, up: (saved.append(weakref.ref(t := gate.sigmoid())), t * gate * up)[1])
    x = torch.ones(3, requires_grad=True)
    gc.disable()
    try:
        out = llm.swiglu(x, x)
        out.sum().backward()
        assert not any(ref() is not None for ref in saved)
    finally:
        gc.enable()


def test_it_passes_the_conformance_suite():
    add(llm.rms_norm, Norm, "simulated", plan=needs_weight)
    results = opdock.testing.check_op(llm.rms_norm, samples=lambda make: [("a", {"x": make(3, 9), "weight": make(9)})])
    assert {"gradients", "residuals", "compile", "opcheck"} <= {r.check for r in results if r.outcome == "passed"}


def test_a_wrong_backward_fails_the_self_test_and_still_serves_inference(logged_warnings):
    class Wrong(Norm):
        backward = staticmethod(lambda ctx, grad: (grad, grad.sum_to_size(grad.shape[-1:]), None))

    add(llm.rms_norm, Wrong, "simulated", plan=needs_weight)
    args = inputs()
    with opdock.record() as calls:
        assert_gradients(norm(*args), args)
        norm(*map(torch.Tensor.detach, args))
    assert [call.plugin for call in calls] == ["reference", "mine"]
    assert "grad_x" in logged_warnings()[0]


@pytest.fixture(scope="module")
def extension():
    library = torch.library.Library("opdock_test_extension", "DEF")
    for name in ("bare", "trains"):
        library.define(f"{name}(Tensor a, Tensor b) -> Tensor")
        library.impl(name, lambda a, b: a.detach() * a.detach().sigmoid() * b.detach(), "CPU")

    def backward(ctx, grad):
        ran["backward"] += 1
        a, b = ctx.saved_tensors
        return grad * b * a.sigmoid() * (1 + a * (-a).sigmoid()), grad * a * a.sigmoid()

    torch.library.register_autograd(
        "opdock_test_extension::trains",
        backward,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        lib=library,
    )
    yield torch.ops.opdock_test_extension


@pytest.mark.parametrize(("name", "backward"), [("trains", True), ("bare", False)])
def test_an_extensions_op_compiles_without_a_fake_kernel(extension, name, backward):
    add(llm.swiglu, getattr(extension, name), backward=backward)
    args = [torch.randn(6, requires_grad=True) for _ in range(2)]
    with opdock.use("mine", strict=True):
        for function in (llm.swiglu, torch.compile(llm.swiglu, fullgraph=True, backend="aot_eager")):
            assert_gradients(function(*args), args, lambda a, b: a * b / (1 + (-a).exp()))
    assert (ran["backward"], opdock.capabilities(plugin="mine")[0].has_backward) == (2 * backward, backward)


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
def test_an_op_without_a_backward_never_gives_zeros_for_gradients(extension):
    add(llm.swiglu, extension.bare)
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(PluginError, match=r"no gradient for `gate`, `up`.*backward=False"):
        llm.swiglu(x, x).sum().backward()


def test_zeros_stand_for_inputs_that_a_linear_op_does_not_save():
    def rotate(q, k, cos, sin):
        return tuple(x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin for x in (q, k))

    add(llm.rope, rotate)
    args, (cos, sin) = (
        [torch.randn(1, 2, 3, 4, requires_grad=True) for _ in range(2)],
        torch.randn(2, 1, 3, 2).repeat(1, 1, 1, 2),
    )
    with opdock.use("mine", strict=True):
        out = torch.cat(checkpoint(llm.rope, *args, cos, sin, use_reentrant=False))
        assert_gradients(out, args, lambda q, k: torch.cat(oracles.rope(q, k, cos.double(), sin.double())))


def test_it_is_refused_for_training_where_it_could_not_run_again():
    def unused(*args):
        raise AssertionError("ran")

    add(llm.fused_add_rms_norm, unused)
    x = torch.ones(2, 4, requires_grad=True)
    (rejection,) = opdock.explain(llm.fused_add_rms_norm, x, x, x[0]).rejected
    assert "llm.fused_add_rms_norm does not save `x`" in rejection.reason
    assert opdock.explain(llm.fused_add_rms_norm, *[x.detach()] * 2, x[0].detach()).plugin == "mine"


def reference_of(spec):
    return lambda *args: spec.reference(**dict(zip(spec.names, args, strict=True)))


@pytest.mark.thorough
@pytest.mark.parametrize("op", [name for name, spec in CATALOGUE.items() if spec.is_built_in and spec.differentiable])
def test_any_ops_reference_is_right_as_a_wrapped_kernel_or_is_refused(op):
    from opdock.testing.conformance.cases import find_cases

    add(op, reference_of(CATALOGUE[op]))
    cases = [case for case in find_cases("mine", op) if case.check in ("gradients", "residuals", "state", "frozen")]
    results = [case.result() for case in cases]
    assert results and [result for result in results if result.outcome == "failed"] == []


def test_a_parameter_with_a_default_and_another_name_gets_none_of_the_ops_arguments():
    add(llm.rms_norm, lambda x, weight, eps, in_place=True: x * 0 + in_place)
    x = torch.ones(2)
    assert llm.rms_norm(x, x).tolist() == [1, 1]
    assert opdock.explain(llm.rms_norm, x, x, offset=1.0).rejected[0].reason == "does not take `offset`"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda up, gate: up, r"takes \(up, gate\); expected \(gate, up\), in this order"),
        (lambda gate: gate, r"takes \(gate\); expected \(gate, up\)"),
        (Norm, r"takes \(hidden, scale, eps\); expected \(gate, up\)"),
        (torch.ops.aten.mul, "has several overloads or writes to an argument"),
        (torch.ops.aten.mul_.Tensor, "has several overloads or writes to an argument"),
        (torch.mul, "has no signature"),
        ("swiglu", "expected one that can be called"),
    ],
)
def test_a_function_that_does_not_fit_is_an_error(function, message):
    with pytest.raises(ValueError, match=message):
        add(llm.swiglu, function)


@pytest.mark.parametrize("kernel", [Norm, Kernel(needs_weight, Norm.apply), Kernel(needs_weight, torch.ops.aten.mul)])
def test_an_existing_function_in_place_of_a_kernel_is_told_the_way(kernel):
    with pytest.raises(ValueError, match=r"Kernel\.from_function"):
        opdock.register_kernel(llm.swiglu, kernel, name="mine", device_type="cpu", dtypes=[torch.float32])
