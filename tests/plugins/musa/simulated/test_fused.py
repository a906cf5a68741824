"""torch_musa's fused functions are found by probing, and get only the calls that they can take."""

import pytest
import torch

import opdock
from opdock.ops import llm
from opdock.runtime.base import caches
from opdock.testing.conformance.cases import find_cases
from plugins.musa import helpers
from support import oracles


@pytest.fixture
def load(simulator, monkeypatch):
    yield lambda **release: helpers.pose_as_torch_musa(simulator, monkeypatch, **release)
    caches.invalidate()


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("musa", dtype)


def kernel_for(op, **arguments):
    """Runs the op, and compares its result and gradients with the oracle's."""
    leaves = [value.requires_grad_() for value in arguments.values() if torch.is_tensor(value)]
    with opdock.record() as calls:
        out = getattr(llm, op)(**arguments)
    grad = random(*out.shape, dtype=out.dtype)
    (exact,), gradients = oracles.run_oracle(f"llm.{op}", arguments, [grad])
    for found, expected in zip(
        (out, *torch.autograd.grad(out, leaves, grad)), (exact, *gradients.values()), strict=True
    ):
        oracles.assert_within_tolerance(f"llm.{op}", found, expected, out.dtype, "a result")
    return calls[0].kernel


@pytest.mark.parametrize("fused", [("rms_norm", "swish_glu"), ("rms_norm",), ("swish_glu",), ()])
def test_each_serves_only_where_this_torch_has_it(load, fused):
    calls = load(fused=fused)
    ran = kernel_for("rms_norm", x=random(3, 40), weight=random(40)), kernel_for("swiglu", gate=random(8), up=random(8))
    assert set(ran) - {"reference"} == set(fused) == {name for name, _ in calls}
    assert opdock.supports("llm.swiglu", "musa") == ("swish_glu" in fused)
    notes = opdock.plugins()[0].notes
    assert len(notes) == 3 - len(fused) and "has no MUSA back end" in notes[0]


@pytest.mark.parametrize(
    ("arch", "dtype", "weight_dtype", "offset", "expected"),
    [
        (21, torch.float16, torch.float16, 0.0, "rms_norm"),
        (21, torch.bfloat16, torch.bfloat16, 0.0, "reference"),
        (31, torch.float32, torch.float32, 0.0, "rms_norm"),
        (31, torch.bfloat16, torch.float32, 0.0, "reference"),
        (31, torch.float32, torch.float32, 1.0, "reference"),
    ],
)
def test_the_norms_limits(load, arch, dtype, weight_dtype, offset, expected):
    load(arch=arch)
    x, weight = random(2, 3, 24, dtype=dtype), random(24, dtype=weight_dtype)
    assert kernel_for("rms_norm", x=x, weight=weight, offset=offset, eps=0.1) == expected


def test_swish_glu_is_left_alone_before_architecture_22(load):
    load(arch=21)
    gate, up = random(2, 8, dtype=torch.float16)
    assert kernel_for("swiglu", gate=gate, up=up) == "reference"


def test_what_an_old_card_lacks_does_not_fail_its_owners_check(load):
    load(arch=21)
    outcomes = {case.id: case.result().outcome for case in find_cases("musa", "llm.[rs][mw]*", "*:claim:*")}
    assert set(outcomes.values()) == {"passed", "skipped"}
    passed = [name.removesuffix(":claim:serves-a-sample") for name, outcome in outcomes.items() if outcome == "passed"]
    assert passed == ["musa/rms_norm:llm.rms_norm:float32", "musa/rms_norm:llm.rms_norm:float16"]


@pytest.mark.parametrize(
    ("pick", "in_place"),
    [
        (lambda a, b: (a[..., :8], a[..., 8:]), True),
        (lambda a, b: (a[1:, :, :8], a[1:, :, 8:]), True),
        (lambda a, b: (a[..., 8:], a[..., :8]), False),
        (lambda a, b: (a[..., :8], b[..., 8:]), False),
        (lambda a, b: (a[..., :8], a[..., :8]), False),
        (lambda a, b: (a[..., :4], a[..., 4:8]), False),
        (lambda a, b: (a[:, :2, :8], a[:, :2, 8:]), False),
    ],
    ids=["halves", "at an offset", "swapped", "of two tensors", "the same half", "quarters", "with gaps"],
)
def test_only_the_halves_of_one_tensor_go_uncopied(load, pick, in_place):
    calls, a = load(), random(3, 5, 16)
    gate, up = pick(a, random(3, 5, 16))
    assert kernel_for("swiglu", gate=gate, up=up) == "swish_glu"
    assert (calls[-1][1].data_ptr() == gate.data_ptr()) == in_place
