"""The MoE ops under the rest of PyTorch: compilers, export, autocast, checkpointing and higher derivatives."""

import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.ops import moe
from opdock.runtime.schema.samples import maker
from opdock.runtime.schema.spec import CATALOGUE
from support import index_oracles, moe_oracles
from support.cases import CallsByName, as_tuple, check_call, function_of, layer, samples, tensors_of, with_grad

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ON_FLOATS, ALL = sorted(moe_oracles.ORACLES), sorted(moe_oracles.ORACLES | index_oracles.ORACLES)


def sample(op, device="cpu", dtype=torch.float32):
    return next(iter(samples(op, dtype, device).values()))


@pytest.mark.parametrize("op", ALL)
def test_an_exported_program_is_stored_and_runs(triton_backend, op):
    arguments, stored = sample(op, triton_backend.device), io.BytesIO()
    program = torch.export.export(CallsByName(op, arguments), (tensors_of(arguments),))
    targets = [str(node.target) for node in program.graph.nodes if "opdock" in str(node.target)]
    assert targets == [f"opdock.{op.replace('.', '__')}.default"]
    torch.export.save(program, stored)
    stored.seek(0)
    found = torch.export.load(stored).module()(tensors_of(arguments))
    torch.testing.assert_close(as_tuple(found), as_tuple(function_of(op)(**arguments)), rtol=0, atol=0)


@pytest.mark.parametrize("op", ALL)
def test_meta_tensors_get_real_layouts(op):
    def layouts(device):
        return [(t.shape, t.stride(), t.dtype) for t in as_tuple(function_of(op)(**sample(op, device)))]

    assert layouts("meta") == layouts("cpu")
    assert pickle.loads(pickle.dumps(function_of(op))) is function_of(op)


@pytest.mark.parametrize("op", ON_FLOATS)
def test_autocast_casts_only_the_operands_of_products(backend, op):
    arguments, cast = with_grad(op, sample(op, backend.device)), CATALOGUE[op].autocast
    assert bool(cast) == (op in ("moe.grouped_mm", "moe.experts"))
    leaves = [tensor for tensor in tensors_of(arguments).values() if tensor.requires_grad]
    with torch.autocast(backend.device, torch.bfloat16):
        out = as_tuple(function_of(op)(**arguments))[0]
    by_hand = as_tuple(function_of(op)(**arguments | {name: arguments[name].bfloat16() for name in cast}))[0]
    found, expected = ((t, *torch.autograd.grad(t.sum(), leaves)) for t in (out, by_hand))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def tiny_fp64(op):
    if op == "moe.experts":
        return layer("cpu", torch.float64, 3, 2, 2, experts=3, top_k=2, biases=True)
    return with_grad(op, CATALOGUE[op].workload(maker(torch.float64), 3, width=2))


@pytest.mark.parametrize("op", ON_FLOATS)
def test_second_derivatives_batched_gradients_and_forward_mode(op):
    arguments = tiny_fp64(op)
    leaves = {name: tensor.nan_to_num() for name, tensor in tensors_of(arguments).items() if tensor.requires_grad}

    def function(*values):
        return as_tuple(function_of(op)(**arguments | dict(zip(leaves, values, strict=True))))

    inputs = tuple(tensor.detach().requires_grad_() for tensor in leaves.values())
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_torch_func_differentiates_experts_and_batches_its_tokens():
    arguments = tiny_fp64("moe.experts")
    x = arguments.pop("x")
    (expected,) = torch.autograd.grad(moe.experts(x, **arguments).sum(), x)
    gradient = torch.func.grad(lambda x: moe.experts(x, **arguments).sum())
    torch.testing.assert_close(torch.func.vmap(gradient)(x.expand(2, -1, -1)), expected.expand(2, -1, -1))


def test_inductor_compiles_experts_once_for_changing_token_counts(triton_backend):
    def block(x, gate_up, down, expert_ids, weights):
        return moe.experts(x.clone(), gate_up, down, expert_ids + 0, weights)

    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile"), (19, "fail_on_recompile")):
        with torch.compiler.set_stance(stance), opdock.record() as calls:
            check_call(
                "moe.experts", layer(triton_backend.device, torch.float32, tokens, 16, 4, 3, 2), function=compiled
            )
        assert [call.plugin for call in calls] == [triton_backend.plugin]


def test_the_parts_compile_once_for_changing_token_counts(triton_backend):
    def parts(x, gate_up, down, expert_ids, weights):
        indices, bin_ids, _, bins = moe.route(expert_ids, down.shape[0])
        rows = moe.gather(x, indices, bin_ids, bins, expert_ids.shape[1])
        y = moe.grouped_mm(opdock.ops.llm.swiglu(*moe.grouped_mm(rows, gate_up.mT, bins).chunk(2, -1)), down.mT, bins)
        return moe.scatter(y, indices, bin_ids, weights.flatten(), bins, expert_ids.shape[1])

    compiled = torch.compile(parts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (19, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check_call(
                "moe.experts", layer(triton_backend.device, torch.float32, tokens, 16, 4, 3, 2), function=compiled
            )


@pytest.mark.parametrize("forward_on_reference", [False, True])
def test_checkpointing_may_recompute_on_another_kernel(triton_backend, forward_on_reference):
    """Residuals belong to the op, so each kernel's backward must understand the other's."""
    first, later = ("reference", triton_backend.plugin)[:: 1 if forward_on_reference else -1]
    opdock.set_default(later, strict=True)

    def function(**arguments):
        with opdock.use(first):
            return checkpoint(moe.experts, use_reentrant=False, **arguments)

    arguments = layer(triton_backend.device, torch.float32, 9, 16, 8, experts=3, top_k=2, biases=True)
    arguments["expert_ids"][::2, 1] = -1
    check_call("moe.experts", arguments | {"interleaved": True}, function=function)


def test_the_references_capabilities_say_what_they_take_and_which_read_to_the_host():
    found = {c.op: c for c in opdock.capabilities(plugin="reference")}
    assert found["moe.route"].dtypes == (torch.int16, torch.int32, torch.int64)
    assert found["moe.experts"].dtypes == found["llm.rope"].dtypes
    assert found["llm.rope"].dtypes == (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    assert [op for op in ALL if not found[op].capturable] == ["moe.experts", "moe.grouped_mm"]


def test_round_up_rests_on_its_reference_without_a_warning(triton_backend, logged_warnings):
    counts = torch.tensor([3, 0], dtype=torch.int32, device=triton_backend.device)
    assert moe.round_up(counts, 2).tolist() == [4, 0]
    assert logged_warnings() == []
