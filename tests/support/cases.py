"""For tests that call an op in a way of their own: its samples by label, and a comparison with the oracle."""

import functools

import torch

import opdock
from opdock.runtime.samples import Placed, maker
from opdock.runtime.spec import CATALOGUE
from support.oracles import ORACLES, assert_within_tolerance, run_oracle

OPS = sorted(ORACLES)


def function_of(op):
    return functools.reduce(getattr, op.split("."), opdock.ops)


def samples(op, dtype, device):
    return {
        label: dict(zip(sample, Placed(list(sample.values()), torch.device(device)).values, strict=True))
        for label, sample in CATALOGUE[op].samples(maker(dtype))
    }


def with_grad(op, arguments, names=None):
    names = CATALOGUE[op].gradient_of if names is None else names
    return {name: value.detach().requires_grad_() if name in names else value for name, value in arguments.items()}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def check_call(op, arguments, make_grad=torch.randn_like, function=None):
    """Values, gradients and dtypes. Returns the outputs, then the gradients."""
    dtype = next(value.dtype for value in arguments.values() if torch.is_tensor(value))
    outputs = as_tuple((function or function_of(op))(**arguments))
    grads = [make_grad(output) for output in outputs]
    exact_outputs, exact_gradients = run_oracle(op, arguments, grads)
    for position, (output, exact) in enumerate(zip(outputs, exact_outputs, strict=True)):
        assert output.dtype == dtype
        assert_within_tolerance(op, output, exact, dtype, f"output {position}")
    gradients = ()
    if exact_gradients:
        gradients = torch.autograd.grad(outputs, [arguments[name] for name in exact_gradients], grads)
        for (name, exact), gradient in zip(exact_gradients.items(), gradients, strict=True):
            assert_within_tolerance(op, gradient, exact, dtype, f"the gradient of {name}")
    return (*outputs, *gradients)
