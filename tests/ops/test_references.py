"""The references. In fp64 they are the conformance suite's oracle, so there they are held to formulas written apart."""

import pytest
import torch

import opdock
from opdock.runtime.schema.samples import in_order
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.verify.accuracy import exact_results
from support import graph_oracles, loss_oracles, moe_oracles
from support.cases import OPS, as_tuple, check_call, function_of, samples, with_grad
from support.oracles import ORACLES, floats_of, run_oracle, widened

ON_FLOATS = [
    *OPS,
    "llm.qk_norm_rope",
    "llm.gated_mlp",
    *loss_oracles.ORACLES,
    *moe_oracles.ORACLES,
    *graph_oracles.ON_FLOATS,
]  # the ops on integers have files of their own
CASES = [(op, label) for op in ON_FLOATS for label in samples(op, torch.float32, "cpu")]


@pytest.mark.thorough(only=r":float16:|:compile:|:float32:(sizes|opcheck):|_attention:\w+:(sizes|opcheck):|\d{5}-rows")
@pytest.mark.opdock("reference")
def test_conformance(opdock_case):
    opdock_case()


@pytest.mark.parametrize("op", ORACLES)
def test_the_samples_have_every_choice(op):
    """Without one, a kernel could not be checked for it before its first use, and so would not run."""
    spec = CATALOGUE[op]
    drawn = [in_order(spec, sample) for sample in samples(op, torch.float32, "cpu").values()]
    usable = [sample for sample in drawn if all(value.numel() for value in sample if torch.is_tensor(value))]
    for parameter, values in zip(spec.parameters, zip(*usable, strict=True), strict=True):
        assert not parameter.choices or set(values) == set(parameter.choices), parameter.name


def test_every_built_in_op_has_an_oracle():
    built_in = {name for name, spec in CATALOGUE.items() if spec.reference.__module__.startswith("opdock.")}
    assert built_in == set(ORACLES)


@pytest.mark.parametrize("family", ["llm", "moe"])
def test_a_family_exports_each_of_its_ops(family):
    names = {op.partition(".")[2] for op in ORACLES if op.startswith(f"{family}.")}
    assert names <= set(getattr(opdock.ops, family).__all__)


@pytest.mark.parametrize("gradients", ["the spec's backward", "autograd"])
@pytest.mark.parametrize(("op", "label"), CASES)
def test_fp64_matches_the_oracle(op, label, gradients):
    arguments = {name: widened(value) for name, value in samples(op, torch.float64, "cpu")[label].items()}
    check_call(op, with_grad(op, arguments), function=CATALOGUE[op].reference if gradients == "autograd" else None)


@pytest.mark.parametrize("op", ON_FLOATS)
def test_the_suite_expects_of_half_inputs_what_the_oracle_does(op):
    spec, arguments = CATALOGUE[op], next(iter(samples(op, torch.bfloat16, "cpu").values()))
    results = as_tuple(function_of(op)(**arguments))
    grads = [torch.randn_like(output) for output in floats_of(results)]
    given = frozenset(name for name in spec.gradient_of if arguments.get(name) is not None)
    absent = [None] * (len(spec.output_names) - len(grads))
    expected = exact_results(spec, in_order(spec, arguments), given, grads + absent)
    outputs, gradients = run_oracle(op, with_grad(op, arguments), grads)
    named = [*zip(filter(expected.__contains__, spec.output_names), outputs, strict=True)]
    named += [(spec.gradient_names[spec.gradient_of[name]], gradient) for name, gradient in gradients.items()]
    for name, tensor in named:
        torch.testing.assert_close(expected[name], tensor, rtol=1e-12, atol=1e-12)


@pytest.mark.thorough(only="interpreter.*(_attention-(?!edges)|hub|many|wide|tiles)")
@pytest.mark.parametrize(("op", "label"), CASES)
def test_outputs_are_fresh_and_dense(backend, op, label):
    arguments = samples(op, torch.float32, backend.device)[label]
    inputs = {value.untyped_storage().data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    for output in as_tuple(function_of(op)(**arguments)):
        assert output.untyped_storage().nbytes() == output.nbytes
        assert output.numel() == 0 or output.untyped_storage().data_ptr() not in inputs
        assert op.endswith("rope") or output.is_contiguous()
