"""`check_op` on a library's own ops."""

import pytest
import torch
from torch import Tensor

import opdock
from opdock.plugin import Kernel
from opdock.testing import check_op

pytestmark = pytest.mark.usefixtures("scratch_registry")


def samples(make):
    yield "a lookup; $(odd) label", {"ids": make(7, dtype=torch.int64, high=5), "table": make(5, 3)}


def define(name, **options):
    @opdock.define_op(f"library.{name}", differentiable=["table"], **options)
    def lookup(ids: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return table.index_select(0, ids), ids + 1

    return lookup


def register(op, forward):
    kernel = Kernel(lambda call, chip: None, forward)
    opdock.register_kernel(op, kernel, name="mine", device_type="cpu", dtypes=[torch.float32])


def test_it_checks_the_reference_until_there_is_a_kernel():
    op = define("right", samples=samples)
    assert {result.plugin for result in check_op(op, device="cpu")} == {"reference"}
    register(op, lambda plan, ids, table: (table[ids], ids + 1))
    outcomes = {result.id: result.outcome for result in check_op(op)}
    assert outcomes["mine/default:library.right:float32:values:a-lookup-odd-label"] == "passed"
    assert outcomes["mine/default:library.right:float32:gradients:a-lookup-odd-label"] == "skipped"  # it has none
    with pytest.raises(AssertionError, match=r"no case ran .*\n.*has no kernel for .* on cuda"):
        check_op(op, device="cuda")


def test_a_wrong_kernel_fails_and_is_still_unproven_afterwards():
    op = define("wrong", samples=samples)
    register(op, lambda plan, ids, table: (table[ids], ids + 2))
    with pytest.raises(AssertionError, match=r"(?s)cases failed.*values:a-lookup-odd-label: `output1` is wrong"):
        check_op(op)
    assert op(torch.tensor([0]), torch.ones(1, 1))[1] == 1


def test_a_wrong_backward_in_the_spec_fails():
    op = define("bad_spec", samples=samples, backward=lambda call, grad, ids, table: (torch.zeros_like(table),))
    with pytest.raises(AssertionError, match="`grad_table` is wrong"):
        check_op(op, device="cpu")


def test_samples_are_needed_and_must_fit():
    op = define("bare")
    with pytest.raises(ValueError, match="has no samples"):
        check_op(op)
    with pytest.raises(TypeError, match="a sample has an unknown argument 'id'"):
        check_op(op, samples=lambda make: [("typo", {"id": make(1)})])
    assert any(result.outcome == "passed" for result in check_op(op, device="cpu", samples=samples))


def test_an_op_on_integers_alone():
    @opdock.define_op("library.running", samples=lambda make: [("ids", {"ids": make(9, dtype=torch.int32, high=7)})])
    def running(ids: Tensor) -> Tensor:
        return ids.cumsum(0)

    assert {result.dtype for result in check_op(running, device="cpu") if result.outcome == "passed"} == {"int32"}
