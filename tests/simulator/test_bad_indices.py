"""On a device without assertions, a bad index raises at the next opportunity, and the host never waits for it."""

import subprocess
import sys

import pytest
import torch

import opdock
from opdock import streams
from opdock.ops import graph, llm, moe
from opdock.runtime.plugins import registry
from support.bad_indices import CASES


def another_op():
    ones = torch.ones(1, 8, device="npu")
    return llm.swiglu(ones, ones)


@pytest.mark.parametrize("kernels", [None, "ascend/triton", "reference"], ids=["default", "triton", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_the_next_op_raises_once(name, kernels):
    case = CASES[name]
    with opdock.use(*filter(None, [kernels])):
        case.call(*case.arguments("npu", bad=False)).cpu()
        another_op()
        with pytest.raises(IndexError, match=case.names):
            case.call(*case.arguments("npu", bad=True)).cpu()
            another_op()
        assert another_op().cpu().isfinite().all()


def test_the_host_does_not_wait_and_a_synchronize_raises():
    case = CASES["id too large"]
    good, bad = case.arguments("npu", bad=False), case.arguments("npu", bad=True)
    case.call(*good).cpu()
    torch.ones(1, device="npu")
    before = streams.current("npu").record_event()
    case.call(*bad)
    assert not before.query()
    with pytest.raises(
        IndexError, match=r"llm.embedding: `indices` holds a bad value; expected ids from 0 to 2\. That"
    ):
        streams.current("npu").synchronize()


def test_backward_raises_before_any_gradient_is_written():
    weight = torch.ones(3, 2, device="npu", requires_grad=True)
    loss = llm.embedding(torch.tensor([0, 3]).to("npu"), weight)[0].sum()  # the bad id is masked out
    assert loss.item() == 2
    with pytest.raises(IndexError, match="`indices`"):
        loss.backward()
    assert weight.grad is None


def test_compiled_code_raises(fresh_compiler):
    case = CASES["source"]
    compiled = torch.compile(case.call, fullgraph=True, backend="aot_eager")
    compiled(*case.arguments("npu", bad=False))
    with pytest.raises(IndexError, match="`src` or `dst` names a node that does not exist"):
        compiled(*case.arguments("npu", bad=True))
        streams.current("npu").synchronize()


def test_a_bad_row_of_a_matrix_raises():
    ids = torch.tensor([0, 1]).to("npu")
    graph.coo_row_nnz(graph.Coo(ids, ids, 2, 2), [2])
    with pytest.raises(IndexError, match="coo_row_nnz: `rows`"):
        streams.current("npu").synchronize()


def test_experts_on_other_ranks_are_no_fault():
    x, routing = torch.ones(3, 2, device="npu"), moe.route(torch.tensor([[0], [7], [-1]]).to("npu"), 2)
    rows = moe.gather(x, routing.indices, routing.bin_ids, routing.bins, 1)
    out = moe.scatter(rows, routing.indices, routing.bin_ids, None, routing.bins, 1)
    streams.current("npu").synchronize()
    assert out.tolist() == [[1, 1], [0, 0], [0, 0]]


def test_in_a_capture_aten_gets_a_bad_index(monkeypatch):
    case = CASES["id too large"]
    case.call(*case.arguments("npu", bad=False)).cpu()
    monkeypatch.setattr(registry.streams_for("npu"), "is_capturing", lambda device: True)
    case.call(*case.arguments("npu", bad=False)).cpu()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        case.call(*case.arguments("npu", bad=True)).cpu()


def test_a_program_that_ends_first_reports_it():
    program = """
import torch, opdock
opdock.testing.simulate("npu")
with opdock.use("reference"):
    opdock.ops.llm.embedding(torch.tensor([3]).to("npu"), torch.ones(3, 2, device="npu"))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "IndexError: llm.embedding: `indices` holds a bad value" in done.stderr
