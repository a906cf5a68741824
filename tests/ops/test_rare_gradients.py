"""An input that the kernels treat as a constant still gets its gradient, or raises where torch does."""

import pytest
import torch

import opdock
from opdock.ops import llm
from support.cases import CallsByName, as_tuple, function_of, samples

RARE = [
    ("llm.tvd", "q"),
    ("llm.fused_linear_distillation", "teacher_weight"),
    ("llm.rope", "cos"),
    ("llm.rope", "sin"),
    ("llm.llama4_rope", "freqs_cis"),
    ("llm.qwen2vl_mrope", "cos"),
]


def in_mode(mode, op, arguments):
    """A function of the op's tensors. The program is exported while nothing requires a gradient."""
    module = CallsByName(op, arguments)
    if mode == "exported":
        tensors = {name: value.detach() for name, value in arguments.items() if torch.is_tensor(value)}
        return torch.export.export(module, (tensors,), strict=False).module()
    return torch.compile(module, fullgraph=True, backend="aot_eager") if mode == "compiled" else module


@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
@pytest.mark.parametrize(("op", "name"), RARE)
def test_the_gradient_matches_finite_differences_of_the_op(fresh_compiler, op, name, mode):
    arguments = next(iter(samples(op, torch.float64, "cpu").values()))
    value = arguments[name] = arguments[name].to(torch.cdouble if name == "freqs_cis" else torch.double).clone()
    function, step = in_mode(mode, op, arguments), 1e-7 * torch.randn_like(value)
    tensors = {key: each for key, each in arguments.items() if torch.is_tensor(each)}

    def loss(function, value):
        return sum(output.sin().sum() for output in as_tuple(function(tensors | {name: value})))

    eager = CallsByName(op, arguments)
    change = (loss(eager, value + step) - loss(eager, value - step)) / 2
    (gradient,) = torch.autograd.grad(loss(function, leaf := value.clone().requires_grad_()), leaf)
    torch.testing.assert_close((gradient.conj() * step).sum().real, change, rtol=1e-5, atol=0)


def test_a_kernel_gives_way_for_that_call_alone(triton_backend):
    p, q = (torch.tensor(rows, device=triton_backend.device) for rows in ([[0.9, 0.1]], [[0.5, 0.5]]))
    q.requires_grad_()
    with pytest.raises(opdock.FallbackError, match="`q` requires a gradient, which only the reference gives"):
        llm.tvd(p, q)
    assert opdock.explain(llm.tvd, p, q).plugin == "reference"
    with opdock.use(strict=False), opdock.record() as calls:
        for _ in range(2):
            llm.tvd(p, q.detach())
            assert torch.autograd.grad(llm.tvd(p, q), q)[0].tolist() == [[-0.5, 0.5]]
    assert [call.plugin for call in calls] == [triton_backend.plugin, "reference"] * 2


def test_torch_func_differentiates_the_tables_too():
    q, angles = torch.tensor([[[[1.0, 0.0]]]]), torch.tensor([[0.3]])
    turned = torch.func.grad(lambda a: llm.rope(q, q, a.cos(), a.sin(), rotary_dim=2)[0][..., 1].sum())
    torch.testing.assert_close(turned(angles), angles.cos())


def test_a_program_decomposed_without_the_gradient_says_so():
    arguments = {"p": torch.rand(2, 3), "q": torch.rand(2, 3)}
    program = torch.export.export(CallsByName("llm.tvd", arguments), (arguments,), strict=False).run_decompositions()
    with pytest.raises(RuntimeError, match="`q` needs a gradient, but this graph was decomposed"):
        program.module()(arguments | {"q": arguments["q"].clone().requires_grad_()}).backward()


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("op", ["llm.cross_entropy", "llm.fused_linear_cross_entropy"])
def test_a_class_weight_that_requires_a_gradient_is_an_error(fresh_compiler, op, mode):
    inputs = (
        {"logits": torch.randn(2, 3)} if op == "llm.cross_entropy" else {"x": torch.eye(2), "weight": torch.rand(3, 2)}
    )
    arguments = inputs | {"target": torch.tensor([0, 2]), "class_weight": torch.ones(3, requires_grad=True)}
    with pytest.raises(RuntimeError, match="not differentiable with respect to `class_weight`"):
        in_mode(mode, op, arguments)(arguments)
    with torch.no_grad():
        assert function_of(op)(**arguments) > 0
