"""Every op under the rest of PyTorch: compilers, tracers, autocast, checkpointing and higher derivatives."""

import io
import pickle
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import opdock
from opdock.ops import llm
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.selection import policy
from support.cases import OPS, as_tuple, check_call, function_of, samples, with_grad
from support.tracers import TRACERS

pytestmark = pytest.mark.usefixtures("fresh_compiler")
every_op = pytest.mark.parametrize("op", OPS)


def sample(op, device="cpu", dtype=torch.float32):
    return with_grad(op, next(iter(samples(op, dtype, device).values())))


def small_fp64(op):
    shapes = {"weight": (4,), "cos": (2, 4), "sin": (2, 4)}
    return with_grad(
        op, {name: torch.randn(shapes.get(name, (1, 2, 2, 4)), dtype=torch.float64) for name in sample(op)}
    )


class Calls(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = function_of(op)

    def forward(self, *tensors):
        return self.op(*tensors)


def by_position(function):
    return lambda **arguments: function(*arguments.values())


@every_op
@pytest.mark.thorough(only=r"rope|gated|geglu")
def test_opcheck_on_other_layouts(backend, op):
    forward = getattr(torch.ops.opdock, op.replace(".", "__") + "__forward").default
    spec = CATALOGUE[op]
    for label, arguments in samples(op, torch.float32, backend.device).items():
        if label in ("plain", "transposed heads", "halves of a tensor", "odd width", "no weight"):
            arguments = with_grad(op, arguments)
            args = [arguments.get(parameter.name, parameter.default) for parameter in spec.parameters]
            needs = sum(1 << i for i, name in enumerate(spec.names) if name in spec.gradient_of and name in arguments)
            results = torch.library.opcheck(forward, (policy.current(), needs, *args))
            assert set(results.values()) == {"SUCCESS"}


@every_op
def test_compiles_for_inference(backend, op):
    compiled = torch.compile(function_of(op), fullgraph=True, backend="aot_eager")
    with opdock.record() as calls, torch.no_grad():
        check_call(op, {name: t.detach() for name, t in sample(op, backend.device).items()}, function=compiled)
    assert [call.plugin for call in calls] == [backend.plugin]


@every_op
def test_outputs_may_be_changed_in_place(backend, op):
    arguments = sample(op, backend.device)
    output = as_tuple(function_of(op)(**arguments))[0]
    leaf = next(iter(arguments.values()))
    (plain,) = torch.autograd.grad(output.sum(), leaf, retain_graph=True)
    (doubled,) = torch.autograd.grad(output.mul_(2).sum(), leaf)
    torch.testing.assert_close(doubled, 2 * plain)


def block(x, weight, cos, sin):
    normed, total = llm.fused_add_rms_norm(x, x.cos(), weight, offset=1.0)
    q, k = llm.rms_norm(normed, weight).unflatten(-1, (4, 8)).transpose(1, 2).split([3, 1], dim=1)
    q, k = llm.rope(q, k, cos, sin)
    gate, up = (q * k).transpose(1, 2).reshape(*x.shape[:2], -1).chunk(2, dim=-1)
    return (llm.swiglu(gate, up) + llm.geglu(up, gate)).sum(-1) + total.mean(-1)


def block_inputs(device, tokens=5):
    x, weight = torch.randn(2, tokens, 32, device=device), torch.randn(32, device=device)
    return x.requires_grad_(), weight.requires_grad_(), *torch.randn(2, tokens, 8, device=device)


def assert_block_agrees(function, inputs):
    found = function(*inputs)
    gradients = torch.autograd.grad(found.sum(), inputs[:2])
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    with opdock.use("reference"):
        exact = block(*wide)
    for ours, theirs in zip((found, *gradients), (exact, *torch.autograd.grad(exact.sum(), wide[:2])), strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this Inductor mishandles a saved view with gaps")
def test_inductor_with_changing_token_counts_compiles_once(triton_backend):
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    assert_block_agrees(compiled, block_inputs(triton_backend.device, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (7, 19):
            assert_block_agrees(compiled, block_inputs(triton_backend.device, tokens))


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective", "inside compile", "around compile"])
def test_checkpointing(triton_backend, kind):
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = partial(
            create_selective_checkpoint_contexts, [torch.ops.opdock.llm__rope__forward.default]
        )
    inner = compiled(block) if kind == "around compile" else block

    def function(*inputs):
        return checkpoint(inner, *inputs, **options)

    inputs = block_inputs(triton_backend.device)
    with opdock.use("reference"):  # the recomputation falls outside this block, and runs the Triton kernels
        out = (compiled(function) if kind == "inside compile" else function)(*inputs)
    out.sum().backward()
    expected = torch.autograd.grad(block(*inputs).sum(), inputs[:2])
    torch.testing.assert_close((inputs[0].grad, inputs[1].grad), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
@every_op
def test_a_program_exported_for_inference_is_stored_and_then_trained(triton_backend, op, strict):
    arguments = sample(op, triton_backend.device)
    program = torch.export.export(Calls(op), tuple(t.detach() for t in arguments.values()), strict=strict)
    targets = [str(node.target) for node in program.graph.nodes if "opdock" in str(node.target)]
    assert targets == [f"opdock.{op.replace('.', '__')}.default"]
    stored = io.BytesIO()
    torch.export.save(program, stored)
    stored.seek(0)
    with opdock.use("reference"), opdock.record() as calls:
        check_call(op, arguments, function=by_position(torch.export.load(stored).module()))
    assert [call.plugin for call in calls] == [triton_backend.plugin]  # the policy of the export holds


def test_a_graph_decomposed_without_gradients_refuses_to_train():
    x, weight = torch.randn(2, 4), torch.randn(4)
    module = torch.export.export(Calls("llm.rms_norm"), (x, weight)).run_decompositions().module()
    torch.testing.assert_close(module(x, weight), llm.rms_norm(x, weight))
    with pytest.raises(RuntimeError, match="`x` needs a gradient, but this graph was decomposed"):
        module(x.requires_grad_(), weight).sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@every_op
def test_tracers_see_the_op_and_not_an_empty_tensor(triton_backend, op, tracer):
    arguments = {name: tensor.detach() for name, tensor in sample(op, triton_backend.device).items()}
    example = tuple(torch.zeros_like(tensor) for tensor in arguments.values())
    function_of(op)(*example)
    check_call(op, arguments, function=by_position(tracer(Calls(op), example)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_see_an_op_that_has_met_several_sizes(backend, tracer):
    def gated(x):
        return llm.swiglu(x, x)

    for rows in (3, 5, 6):
        gated(torch.zeros(rows, 8, device=backend.device))
    x = torch.randn(7, 8, device=backend.device)
    torch.testing.assert_close(tracer(gated, (torch.zeros_like(x),))(x), x * x * x.sigmoid())


@every_op
def test_meta_and_fake_tensors_get_real_layouts(op):
    def layouts(arguments):
        outputs = as_tuple(function_of(op)(**arguments))
        leaves = [tensor for tensor in arguments.values() if tensor.requires_grad]
        gradients = torch.autograd.grad([output.sum() for output in outputs], leaves)
        return [(t.shape, t.stride(), t.dtype) for t in (*outputs, *gradients)]

    real = sample(op, dtype=torch.bfloat16)
    expected = layouts(real)
    with opdock.record() as calls:
        assert layouts(sample(op, "meta", torch.bfloat16)) == expected
        with FakeTensorMode() as mode:
            assert layouts({name: mode.from_tensor(tensor) for name, tensor in real.items()}) == expected
    assert calls == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@every_op
def test_autocast_changes_nothing(backend, op, dtype):
    with torch.autocast(backend.device, torch.bfloat16):
        check_call(op, sample(op, backend.device, dtype))


@every_op
def test_inference_mode_then_training(backend, op):
    with torch.inference_mode():
        check_call(op, {name: tensor.detach().clone() for name, tensor in sample(op, backend.device).items()})
        assert not as_tuple(function_of(op)(**sample(op, backend.device)))[0].requires_grad
    check_call(op, sample(op, backend.device))


@pytest.mark.parametrize("lane", ["eager", "traced"])
@every_op
def test_second_derivatives(op, lane):
    traced = partial(getattr(torch.ops.opdock, op.replace(".", "__")), policy.current())
    assert torch.autograd.gradgradcheck(function_of(op) if lane == "eager" else traced, tuple(small_fp64(op).values()))


@every_op
def test_second_derivatives_through_a_kernel(triton_backend, op):
    def penalty_gradients(arguments):
        leaves = [tensor for tensor in arguments.values() if tensor.requires_grad]
        loss = sum(output.sin().sum() for output in as_tuple(function_of(op)(**arguments)))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    wide = small_fp64(op)
    found = penalty_gradients(
        with_grad(op, {name: t.detach().to(triton_backend.device, torch.float32) for name, t in wide.items()})
    )
    with opdock.use("reference"):
        for ours, exact in zip(found, penalty_gradients(wide), strict=True):
            assert (ours.cpu() - exact).norm() < 1e-5 * exact.norm()


@every_op
def test_batched_gradients_and_forward_mode(op):
    inputs = tuple(small_fp64(op).values())
    assert torch.autograd.gradcheck(function_of(op), inputs, check_batched_grad=True, check_forward_ad=True)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_torch_func_and_dual_tensors_keep_their_derivatives(triton_backend, compiled):
    opdock.set_default(triton_backend.plugin)
    x, tangent = torch.tensor([[[3.0, 4.0]], [[1.0, 0.0]]], device=triton_backend.device)
    norm = partial(llm.rms_norm, eps=0.0)
    norm(x)  # the cached kernel would drop the tangent

    def derivatives(x, tangent):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(norm(forward_ad.make_dual(x, tangent))).tangent
        batched = torch.func.vmap(torch.func.grad(lambda row: norm(row)[0]))(x)
        return dual, torch.func.jvp(norm, (x,), (tangent,))[1], batched

    for found in (torch.compile(derivatives, fullgraph=True, backend="aot_eager") if compiled else derivatives)(
        x, tangent
    ):
        assert found.tolist() == [pytest.approx([0.1810, -0.1358], abs=1e-4)]


def test_a_tensor_subclass_is_kept(backend):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(2, 8, device=backend.device)
    y = llm.rms_norm(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert torch.equal(y, llm.rms_norm(x))


@every_op
def test_an_op_pickles_by_name(op):
    assert pickle.loads(pickle.dumps(function_of(op))) is function_of(op)
