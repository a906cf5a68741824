"""The Triton-Ascend kernels' values and gradients on the simulated `npu`.

They run in Triton's interpreter. With LLVM_BIN naming the programs of MLIR and LLVM 19, they run as Triton-Ascend
lowers them, and then every conformance case runs.
"""

import itertools
import os
import re
from functools import partial
from unittest import SkipTest

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import opdock
from opdock.ops import graph, llm, moe
from opdock.testing.conformance.cases import find_cases
from opdock_ascend.kernels import kernels
from plugins.ascend import engines, helpers
from support import bad_graphs, graph_oracles, hard_logits
from support.cases import check_call, function_of, with_grad
from support.graphs import build, check

LOWERED = "LLVM_BIN" in os.environ
# Control flow is the same for every dtype, so fp32 takes most checks. bf16 adds rounding, and fp16 its small range.
IN_CI = re.compile(
    r":float32:(claim|values|residuals|gradients|inputs|written|determinism|nonfinite:nan|stream:(late|busy|no-host))"
    r"|:float32:(strides:transposed|frozen:all-but-\w+$|sizes:width-1000$)"
    r"|:bfloat16:(values|residuals|gradients):"
    r"|:float16:(values|gradients):(squares-beyond-fp16|saturated|mean-with)"
)
# Slow in the interpreter, and they repeat what another op of the same kernel, or fp32, shows.
NOT_IN_CI = re.compile(
    r"(fused_add_rms_norm|geglu|rope):.*:(wide|many-rows|one-token)$"
    r"|(geglu|padded_\w+|binned_\w+|mrope|segment_softmax):(\w*16|float32:(strides|frozen|sizes))"
    r"|:bfloat16:.*(wide|many|hub|ties|long|transposed$|shuffled|broadcast$)"
)
# In every run these have only the values and gradients of a few samples.
BRIEFLY = re.compile(r"gated_rms_norm|distillation|_attention")
BRIEF = re.compile(r":float32:(values|gradients):(?!.*(many|hub|wide))|:bfloat16:stream:late")
# The CPU's code sums these 8192 terms one by one, where the chip and the interpreter sum them in a tree.
SEQUENTIAL = "ascend/triton:llm.rms_norm:float32:sizes:width-8192"
CASES = find_cases("ascend", case="ascend/triton:*", simulate=True)
if LOWERED:
    CASES = [case for case in CASES if case.id != SEQUENTIAL]
else:
    CASES = [case for case in CASES if (BRIEF if BRIEFLY.search(case.id) else IN_CI).search(case.id)]
    CASES = [case for case in CASES if not NOT_IN_CI.search(case.id)]
WIDTHS = st.sampled_from([1, 3, 16, 17, 96, 123, 192])
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
searches = settings(max_examples=400 if LOWERED else 20)


@pytest.fixture(scope="module", autouse=True)
def _engine(tmp_path_factory):
    simulator = opdock.testing.simulate("npu")
    with engines.lowered(simulator, tmp_path_factory.mktemp("built")) if LOWERED else engines.interpreted():
        yield


@pytest.fixture(autouse=True)
def _as_ascend(simulator):
    helpers.become_ascend(simulator)


@pytest.fixture
def triton():
    """Strict, so that no other kernel can earn a pass."""
    opdock.set_default("ascend/triton", strict=True)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).to("npu")


def call(op, **arguments):
    return check_call(op, with_grad(op, arguments), lambda out: randn(*out.shape, dtype=out.dtype))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_conformance(case):
    try:
        case.run()
    except SkipTest as reason:
        pytest.skip(str(reason))


@pytest.mark.skipif(LOWERED, reason="a guard page ends the process")
def test_a_gather_past_the_end_of_its_table_is_caught(triton, monkeypatch):
    from opdock_ascend.kernels import layouts

    ids, table = torch.tensor([2], device="npu"), randn(3, 5)
    llm.embedding(ids, table).cpu()
    monkeypatch.setattr(layouts, "with_room", lambda tensor, width, block: tensor)
    with pytest.raises(Exception, match="outside its tensors"):
        llm.embedding(ids, table).cpu()


@pytest.mark.parametrize(("heads", "head_dim"), [(64, 192), (3, 96)])
def test_rope_keeps_the_norm_of_a_head_that_is_no_power_of_two(triton, heads, head_dim):
    """vllm-ascend's issues 12733 and 12723: the first shape overflowed UB, and sin was read at a padded offset."""
    angles = torch.randn(1, head_dim // 2).repeat(1, 2)
    q, k = randn(2, 1, heads, 1, head_dim)
    q_out, *_ = call("llm.rope", q=q, k=k, cos=angles.cos().to("npu"), sin=angles.sin().to("npu"))
    torch.testing.assert_close(*(t.detach().cpu().float().norm(dim=-1) for t in (q_out, q)), rtol=2**-8, atol=0)


@pytest.mark.parametrize("op", ["llm.rms_norm", "llm.embedding"])
def test_more_rows_than_a_grid_may_have(triton, op):
    """vllm-ascend's pull request 10138 and triton-ascend's issue 16."""
    ids = torch.randint(50, (65536,)).to("npu")
    arguments = {"x": randn(65536, 8)} if op == "llm.rms_norm" else {"indices": ids, "weight": randn(50, 8)}
    check_call(op, arguments)
    assert opdock.explain(op, **arguments).plan.forward.programs == 2


@pytest.mark.parametrize("conjugated", [False, True])
def test_llama4_rope_computes_nothing_on_a_complex_tensor(triton, conjugated):
    """vllm-omni's issue 4911: torch_npu cannot index complex64."""
    table = torch.randn(4, 2, dtype=torch.complex64)
    q, k = randn(2, 1, 4, 3, 4)
    on_npu, dtypes = table.to("npu"), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            dtypes.update(value.dtype for value in tree_leaves(args) if torch.is_tensor(value) and not op.is_view)
            return op(*args, **kwargs or {})

    freqs = on_npu.conj() if conjugated else on_npu
    kernel, plan = kernels()["llm.llama4_rope"], opdock.explain(llm.llama4_rope, q, k, freqs).plan
    with Watch():  # under a mode, core would make the op opaque
        found, _ = kernel.forward(plan, q, k, freqs)
        kernel.backward(plan, q, k, freqs)
    assert torch.float32 in dtypes and torch.complex64 not in dtypes
    pairs = torch.view_as_complex(q.detach().cpu().double().view(1, 4, 3, 2, 2))
    exact = torch.view_as_real(pairs * (table.conj() if conjugated else table)[:, None]).flatten(-2)
    torch.testing.assert_close(found.detach().cpu().double(), exact, rtol=2**-8, atol=1e-6)


def test_a_tensor_in_a_private_format_is_converted_before_a_kernel_reads_it(triton, monkeypatch):
    """Its memory is in another order than its strides say, and only torch_npu's own ops know that."""
    gate, up = randn(2, 16, 16)
    private, fractal_nz = up.mT.contiguous(), 29
    monkeypatch.setattr(torch.ops.npu.get_npu_format, "_op", lambda x: fractal_nz if is_private(x) else 2)
    monkeypatch.setattr(torch.ops.npu.npu_format_cast, "_op", lambda x, wanted: x.mT.contiguous())

    def is_private(tensor):
        return tensor.data_ptr() == private.data_ptr()

    gate.requires_grad_()
    found, expected = (
        (out, *torch.autograd.grad(out, gate, up)) for out in map(partial(llm.swiglu, gate), (private, up))
    )
    torch.testing.assert_close([each.cpu() for each in found], [each.cpu() for each in expected], rtol=0, atol=0)


def test_fused_add_rms_norm_tiles_a_wide_row(triton):
    """Liger-Kernel's pull request 1070."""
    call("llm.fused_add_rms_norm", x=randn(2, 32768), residual=randn(2, 32768), weight=randn(32768))


def test_zero_tokens_launch_nothing(triton, monkeypatch):
    """afd-plugin's issue 210: a rank with no tokens crashed a native op."""
    from opdock_ascend.kernels.launch import Launch

    monkeypatch.setattr(Launch, "__call__", lambda *args: pytest.fail("a kernel was launched"))
    x, ids = randn(0, 64).requires_grad_(), torch.zeros(0, dtype=torch.int32, device="npu")
    bins, table = torch.zeros(4, dtype=torch.int32, device="npu"), randn(9, 64)
    for out in (
        llm.rms_norm(x, table[0]),
        llm.swiglu(x, x),
        llm.embedding(ids, table) + x,
        moe.scatter(moe.gather(x, ids, ids, bins, 2), ids, ids, None, bins, 2),
    ):
        assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == (0, 64)


@pytest.mark.parametrize("case", bad_graphs.CASES)
def test_unchecked_graph_ids_are_nan(unchecked_indices, case):
    with opdock.use("ascend/triton"), opdock.record() as calls:
        case("npu")
    assert {call.kernel for call in calls if call.op.startswith("graph.")} == {"triton"}


def test_unchecked_ids_and_targets_are_nan(triton, unchecked_indices):
    ids, table = torch.tensor([-1, 1, 3, 2**32 + 1]).to("npu"), randn(3, 20)
    assert llm.embedding(ids, table).cpu().isnan().all(1).tolist() == [True, False, True, True]
    assert llm.cross_entropy(randn(4, 3), ids, reduction="none").cpu().isnan().tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("op", "changes", "spoilt"),
    [
        ("moe.gather", {"indices": [1, 2, 2**30, 0, 3, -1]}, [2, 5]),
        ("moe.scatter", {"indices": [1, 1, 5, 0, 3, 4]}, [1]),
        ("moe.padded_gather", {"padded_bins": [2, 2, 4, 8]}, [*range(8)]),
        ("moe.padded_gather", {"bins": [3, 0, 2, 1]}, [*range(8)]),
        ("moe.padded_scatter", {"padded_bins": [4, 4, 2**30, 2**30 + 2]}, [0, 1, 2]),
        ("moe.padded_scatter", {"bin_ids": [0, 0, 0, 0, 2, 3]}, [0]),
        ("moe.binned_gather", {"bins": [-1, 3, 5, 6]}, [*range(8)]),
        ("moe.binned_scatter", {"bins": [3, 3, 5, 7]}, [0, 1, 2]),
        ("moe.binned_scatter", {"indices": [1, 2, 5, 0, -3, 4]}, [1]),
    ],
)
def test_unchecked_routings_are_nan(triton, unchecked_indices, op, changes, spoilt):
    lists = {"indices": [1, 2, 5, 0, 3, 4], "bins": [3, 3, 5, 6]}
    lists |= {} if "binned" in op else {"bin_ids": [0, 0, 0, 2, 2, 3]}
    lists |= {"padded_bins": [4, 4, 6, 8]} if "padded" in op else {}
    tensors = {name: torch.tensor(values).to("npu") for name, values in (lists | changes).items()}
    rows = {"moe.scatter": (6,), "moe.padded_scatter": (8,), "moe.binned_scatter": (4, 2)}.get(op, (3,))
    options = {"weights": randn(6)} if "scatter" in op else {"bin_size": 2} if "binned" in op else {}
    out = function_of(op)(randn(*rows, 1), top_k=2, **tensors, **options)
    assert out.cpu().flatten().isnan().nonzero().flatten().tolist() == spoilt


def _edges(count=45):
    return torch.randint(5, (count,)).tolist(), torch.randint(6, (count,)).tolist()


def _operands(op, rows, features, dtypes):
    """Whole numbers, so that maxima tie, and divisors that are powers of two, so that they tie in any precision."""
    lhs, rhs = ((2 * torch.randn(count, *shape)).round() for count, shape in zip(rows, features, strict=True))
    rhs = 2 ** rhs.clamp(-2, 2) if op == "div" else rhs
    lhs, rhs = (values.to(dtype).to("npu") for values, dtype in zip((lhs, rhs), dtypes, strict=True))
    return None if op == "copy_rhs" else lhs, None if op == "copy_lhs" else rhs


def _check_spmm(op, reduce, ties, features, dtypes, count=45):
    src, dst = _edges(count)
    ours = partial(graph.spmm, build(src, dst, (6, 7), "npu"), op, reduce, ties=ties)
    oracle = partial(graph_oracles.spmm, src, dst, 7, op, reduce, ties=ties)
    check("graph.spmm", ours, oracle, *_operands(op, (6, count), features, dtypes))


def _check_sddmm(op, targets, features, dtypes, count=45):
    (src, dst), at = _edges(count), dict(zip(("lhs_target", "rhs_target"), targets, strict=True))
    ours, oracle = (
        partial(graph.sddmm, build(src, dst, (6, 7), "npu"), op, **at),
        partial(graph_oracles.sddmm, src, dst, op, **at),
    )
    rows = [{"u": 6, "v": 7, "e": count}[target] for target in targets]
    check("graph.sddmm", ours, oracle, *_operands(op, rows, features, dtypes))


BINARY = ["add", "sub", "mul", "div", "copy_lhs", "copy_rhs"]
REDUCTIONS = [("sum", "first"), ("mean", "first"), *itertools.product(("max", "min"), ("first", "split"))]


@pytest.mark.parametrize(("reduce", "ties"), REDUCTIONS)
@pytest.mark.parametrize("op", BINARY)
def test_spmm_with_every_op_and_reduction(triton, op, reduce, ties):
    _check_spmm(op, reduce, ties, [(5,), (5,)], [torch.float32] * 2)


@pytest.mark.parametrize("targets", ["uv", "ve", "eu"])
@pytest.mark.parametrize("op", [*BINARY, "dot"])
def test_sddmm_with_every_op(triton, op, targets):
    _check_sddmm(op, targets, [(5,), (5,)], [torch.float32] * 2)


@st.composite
def _operand_kinds(draw, same_width=False):
    heads, width, dtype = draw(st.sampled_from([1, 2])), draw(WIDTHS), draw(DTYPES)
    shapes = [(heads, width), (width,), *([] if same_width else [(heads, 1), ()])]
    dtypes = st.sampled_from([dtype, dtype, torch.float32])
    return [draw(st.sampled_from(shapes)) for _ in range(2)], [dtype, draw(dtypes)]


@searches
@given(st.sampled_from(BINARY), st.sampled_from(REDUCTIONS), _operand_kinds(), st.integers(1, 150))
def test_spmm_with_any_broadcast(op, reduction, kinds, count):
    torch.manual_seed(count)
    with opdock.use("ascend/triton", strict=True):
        _check_spmm(op, *reduction, *kinds, count)


@searches
@given(st.data(), st.sampled_from([*BINARY, "dot"]), st.text("uve", min_size=2, max_size=2), st.integers(1, 150))
def test_sddmm_with_any_broadcast(data, op, targets, count):
    torch.manual_seed(count)
    with opdock.use("ascend/triton", strict=True):
        _check_sddmm(op, targets, *data.draw(_operand_kinds(op == "dot")), count)


def test_cross_entropy_survives_a_tile_of_masked_classes(triton):
    logits, target = torch.randn(3, 4500), torch.tensor([4300, -100, 4499])
    logits[:, :4200] = -torch.inf
    ours, oracle = partial(llm.cross_entropy, target=target.to("npu")), partial(F.cross_entropy, target=target)
    check("llm.cross_entropy", ours, oracle, logits.to("npu"))


def test_a_long_sum_gathers_no_rounding_errors_and_keeps_its_infinities(triton):
    values = torch.full((1200, 512), 0.1)
    values[5, 0], values[700, 1], values[:, 2] = torch.inf, -torch.inf, 1e36
    found = graph.segment_reduce(torch.tensor([1200]).to("npu"), values.to("npu")).cpu()[0]
    assert found[:3].tolist() == [torch.inf, -torch.inf, torch.inf]
    torch.testing.assert_close(found[3:].double(), values[:, 3:].double().sum(0), rtol=2**-22, atol=0)


@pytest.mark.parametrize("check", hard_logits.CHECKS, ids=lambda check: check.__name__)
def test_log_probs_of_hard_logits(triton, check):
    check("npu")
