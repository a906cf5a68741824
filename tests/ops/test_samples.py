"""Every op's samples, on the reference and on the Triton kernels, against fp64."""

import pytest
import torch

import opdock
from opdock.runtime.spec import CATALOGUE
from support.cases import OPS, as_tuple, check_call, function_of, samples, with_grad

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
CASES = [(op, label) for op in OPS for label in samples(op, torch.float32, "cpu")]


def first_sample(op, device, dtype=torch.float32):
    return next(iter(samples(op, dtype, device).values()))


def test_every_built_in_op_has_an_oracle():
    assert sorted(name for name, spec in CATALOGUE.items() if spec.reference.__module__.startswith("opdock.")) == OPS


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("op", "label"), CASES)
def test_values_and_gradients(backend, op, label, dtype):
    arguments = with_grad(op, samples(op, dtype, backend.device)[label])
    with opdock.record() as calls:
        torch.manual_seed(1)
        first = check_call(op, arguments)
    is_empty = any(torch.is_tensor(value) and value.numel() == 0 for value in arguments.values())
    assert [call.plugin for call in calls] == ["reference" if is_empty else backend.plugin]

    torch.manual_seed(1)
    again = check_call(op, arguments)  # now from the caches, with no check of the results by core
    assert all(torch.equal(a, b) for a, b in zip(first, again, strict=True))


@pytest.mark.parametrize(("op", "label"), CASES)
def test_reference_keeps_fp64(op, label):
    arguments = samples(op, torch.float64, "cpu")[label]
    check_call(op, with_grad(op, {k: v.double() if torch.is_tensor(v) else v for k, v in arguments.items()}))


@pytest.mark.parametrize(("op", "label"), CASES)
def test_outputs_are_fresh_and_dense(backend, op, label):
    arguments = samples(op, torch.float32, backend.device)[label]
    inputs = {value.untyped_storage().data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    for output in as_tuple(function_of(op)(**arguments)):
        assert output.untyped_storage().nbytes() == output.nbytes
        assert output.numel() == 0 or output.untyped_storage().data_ptr() not in inputs
        assert op == "llm.rope" or output.is_contiguous()


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in OPS for name in CATALOGUE[op].gradient_of])
def test_each_input_gets_its_gradient_when_the_others_are_frozen(backend, op, name):
    check_call(op, with_grad(op, first_sample(op, backend.device), [name]))


@pytest.mark.parametrize("name", ["x", "weight"])
def test_wide_norm_with_one_input_frozen(backend, name):
    check_call(
        "llm.rms_norm",
        with_grad("llm.rms_norm", samples("llm.rms_norm", torch.float32, backend.device)["wide"], [name]),
    )


@pytest.mark.parametrize("op", OPS)
def test_one_plan_serves_gradients_of_any_layout(backend, op):
    arguments = with_grad(op, first_sample(op, backend.device))
    for make_grad in (
        torch.randn_like,
        lambda out: out.new_full((), 0.5).expand(out.shape),
        lambda out: torch.randn(out.shape[::-1], device=out.device).permute(*reversed(range(out.ndim))),
        lambda out: torch.randn(out.numel() + 1, device=out.device)[1:].view(out.shape),
    ):
        check_call(op, arguments, make_grad)


@pytest.mark.parametrize("op", OPS)
def test_one_plan_serves_aligned_and_misaligned_inputs(backend, op):
    def shifted(tensor):
        moved = tensor.new_empty(tensor.numel() + 1)[1:].as_strided(tensor.shape, tensor.stride())
        return moved.copy_(tensor)

    aligned = first_sample(op, backend.device, torch.bfloat16)
    for arguments in (aligned, {name: shifted(value) for name, value in aligned.items()}, aligned):
        check_call(op, with_grad(op, arguments))


@pytest.mark.parametrize("op", OPS)
def test_saved_tensors_may_come_back_in_another_layout(backend, op):
    def reversed_layout(tensor):
        order = list(reversed(range(tensor.ndim)))
        return tensor.detach().permute(order).contiguous().permute(order)

    def function(**arguments):
        with torch.autograd.graph.saved_tensors_hooks(reversed_layout, lambda tensor: tensor):
            return function_of(op)(**arguments)

    check_call(op, with_grad(op, first_sample(op, backend.device)), function=function)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("op", OPS)
def test_non_finite_values_reach_what_depends_on_them_and_no_more(backend, op, value):
    arguments = first_sample(op, backend.device)
    poisoned = next(iter(arguments.values()))
    poisoned[(0,) * poisoned.ndim] = value
    check_call(op, arguments if value == torch.inf else with_grad(op, arguments))


@pytest.mark.parametrize("op", OPS)
def test_outputs_may_be_changed_in_place(backend, op):
    arguments = with_grad(op, first_sample(op, backend.device))
    output = as_tuple(function_of(op)(**arguments))[0]
    leaf = next(iter(arguments.values()))
    (plain,) = torch.autograd.grad(output.sum(), leaf, retain_graph=True)
    (doubled,) = torch.autograd.grad(output.mul_(2).sum(), leaf)
    torch.testing.assert_close(doubled, 2 * plain)
