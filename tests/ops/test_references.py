"""The references. In fp64 they are the conformance suite's oracle, so there they are held to formulas written apart."""

import pytest
import torch

from opdock.runtime.spec import CATALOGUE
from support.cases import OPS, as_tuple, check_call, function_of, samples, with_grad

CASES = [(op, label) for op in OPS for label in samples(op, torch.float32, "cpu")]


@pytest.mark.opdock("reference")
def test_conformance(opdock_case):
    opdock_case()


def test_every_built_in_op_has_an_oracle():
    assert sorted(name for name, spec in CATALOGUE.items() if spec.reference.__module__.startswith("opdock.")) == OPS


@pytest.mark.parametrize("gradients", ["the spec's backward", "autograd"])
@pytest.mark.parametrize(("op", "label"), CASES)
def test_fp64_matches_the_oracle(op, label, gradients):
    arguments = {
        k: v.double() if torch.is_tensor(v) else v for k, v in samples(op, torch.float64, "cpu")[label].items()
    }
    check_call(op, with_grad(op, arguments), function=CATALOGUE[op].reference if gradients == "autograd" else None)


@pytest.mark.parametrize(("op", "label"), CASES)
def test_outputs_are_fresh_and_dense(op, label):
    arguments = samples(op, torch.float32, "cpu")[label]
    inputs = {value.untyped_storage().data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    for output in as_tuple(function_of(op)(**arguments)):
        assert output.untyped_storage().nbytes() == output.nbytes
        assert output.numel() == 0 or output.untyped_storage().data_ptr() not in inputs
        assert op == "llm.rope" or output.is_contiguous()
