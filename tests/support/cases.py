"""For tests that call an op in a way of their own: its samples by label, and a comparison with the oracle."""

import functools

import torch

import opdock
from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.schema.samples import Placed, maker
from opdock.runtime.schema.spec import CATALOGUE
from support.oracles import LLM, assert_within_tolerance, floats_of, run_oracle

OPS = sorted(LLM)  # those whose arguments are all floating-point tensors
LOSSES = [op for op, spec in CATALOGUE.items() if spec.output_names[0] in ("loss", "log_probs")]  # in fp32 at least


def function_of(op):
    """The public function, but for graph ops the registered one, which takes what their samples hold."""
    return FUNCTIONS[op] if op.startswith("graph.") else functools.reduce(getattr, op.split("."), opdock.ops)


def samples(op, dtype, device, seed=0):
    return {
        label: dict(zip(sample, Placed(list(sample.values()), torch.device(device)).values, strict=True))
        for label, sample in CATALOGUE[op].samples(maker(dtype, seed))
    }


def with_grad(op, arguments, names=None):
    names = CATALOGUE[op].gradient_of if names is None else names
    floats = [name for name in names if torch.is_tensor(arguments.get(name)) and arguments[name].is_floating_point()]
    return arguments | {name: arguments[name].detach().requires_grad_() for name in floats}


def layer(device, dtype, tokens, hidden, inner, experts, top_k, biases=False):
    """Random arguments for `moe.experts`, which all need gradients."""
    floats = {
        "x": torch.randn(tokens, hidden).tanh(),
        "gate_up": torch.randn(experts, 2 * inner, hidden) / hidden**0.5,
        "down": torch.randn(experts, hidden, inner) / inner**0.5,
        "weights": torch.rand(tokens, top_k) / 2 + 0.5,
    }
    if biases:
        floats |= {"gate_up_bias": torch.randn(experts, 2 * inner) / 2, "down_bias": torch.randn(experts, hidden)}
    arguments = {name: tensor.to(device, dtype).requires_grad_() for name, tensor in floats.items()}
    return arguments | {"expert_ids": torch.randint(experts, (tokens, top_k)).to(device)}


def as_tuple(result):
    """The outputs that are there."""
    return tuple(output for output in result if output is not None) if isinstance(result, tuple) else (result,)


def poison_free_memory(tensors):
    """Leave NaN where the allocator will put the results, so that an unwritten element shows."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    blocks = [torch.full(t.shape, torch.nan, dtype=t.dtype, device=t.device) for t in floats for _ in range(3)]
    del blocks


def check_call(op, arguments, make_grad=torch.randn_like, function=None):
    """Values, gradients, dtypes and untouched inputs. Returns the outputs, then the gradients."""
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    dtype = next(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    before = [tensor.detach().clone() for tensor in tensors.values()]
    poison_free_memory(before)
    outputs = as_tuple((function or function_of(op))(**arguments))
    grads = [make_grad(output) for output in floats_of(outputs)]
    before += [grad.clone() for grad in grads]
    exact_outputs, exact_gradients = run_oracle(op, arguments, grads)
    for position, (output, exact) in enumerate(zip(outputs, exact_outputs, strict=True)):
        if not exact.is_floating_point():
            assert output.dtype == exact.dtype and torch.equal(output.cpu(), exact), f"output {position}"
            continue
        assert output.dtype == (
            torch.promote_types(dtype, torch.float32) if op in (*LOSSES, "moe.topk_softmax") else dtype
        )
        assert_within_tolerance(op, output, exact, dtype, f"output {position}")
    gradients = ()
    if exact_gradients:
        poison_free_memory(before)
        gradients = torch.autograd.grad(floats_of(outputs), [arguments[name] for name in exact_gradients], grads)
        for (name, exact), gradient in zip(exact_gradients.items(), gradients, strict=True):
            assert_within_tolerance(op, gradient, exact, dtype, f"the gradient of {name}")
    for tensor, copy in zip([*tensors.values(), *grads], before, strict=True):
        torch.testing.assert_close(tensor.detach(), copy, rtol=0, atol=0, equal_nan=True)
    return (*outputs, *gradients)


class CallsByName(torch.nn.Module):
    """Takes the op's tensors by name, and keeps its other arguments."""

    def __init__(self, op, arguments):
        super().__init__()
        self.op, self.options = function_of(op), {k: v for k, v in arguments.items() if not torch.is_tensor(v)}

    def forward(self, tensors):
        return self.op(**tensors, **self.options)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}
