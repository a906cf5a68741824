"""gather_mm and segment_mm, against a product for each row in fp64. These tests need no DGL."""

from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import opdock
from opdock.integrations.dgl import ops
from support.graphs import check

TYPES = torch.tensor([3, 0, 3, 3, 1, 0, 3])  # none has type 2 or 4
LENGTHS = torch.tensor([2, 1, 0, 4, 0])


def row_by_row(types, a, b):
    return (a[:, :, None] * b[types]).sum(1)


def calls(ids=torch.int64, device="cpu"):
    """Each function of `a` and `b`, and the type that it gives each row."""
    return {
        "gather_mm": (partial(ops.gather_mm, idx_b=TYPES.to(device, ids)), TYPES),
        "segment_mm": (partial(ops.segment_mm, seglen_a=LENGTHS.to(ids)), TYPES.sort().values),
    }


@pytest.mark.parametrize(("dtype", "ids"), [(torch.float32, torch.int64), (torch.bfloat16, torch.int32)], ids=str)
@pytest.mark.parametrize("name", calls())
def test_values_and_gradients(backend, name, dtype, ids):
    function, types = calls(ids, backend.device)[name]
    a, b = (torch.randn(shape).to(backend.device, dtype) for shape in ((9, 7), (5, 6, 9)))
    check("moe.grouped_mm", function, partial(row_by_row, types), a.T, b.mT)


@pytest.mark.parametrize("name", calls())
def test_second_derivatives_and_autocast(name):
    (function, types), (a, b) = calls()[name], (torch.randn(shape).requires_grad_() for shape in ((7, 2), (5, 2, 2)))
    assert torch.autograd.gradgradcheck(function, (a.double(), b.double()), fast_mode=True)
    with torch.autocast("cpu"):
        out = function(a.bfloat16(), b)
    expected = row_by_row(types, a.bfloat16().double(), b.bfloat16().double()).bfloat16()
    torch.testing.assert_close(out, expected)


def test_no_rows():
    a, b, none = torch.ones(0, 2), torch.ones(3, 2, 4, requires_grad=True), torch.zeros(3, dtype=torch.int64)
    for out in (ops.gather_mm(a, b, idx_b=none[:0]), ops.segment_mm(a, b, none)):
        assert out.shape == (0, 4) and not torch.autograd.grad(out.sum(), b)[0].any()


def test_no_matrix_is_held_for_each_row():
    rows, width = 500, 64
    a, b = torch.randn(rows, width, requires_grad=True), torch.randn(3, width, width, requires_grad=True)
    with opdock.use("reference"), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        ops.gather_mm(a, b, idx_b=torch.randint(3, (rows,))).sum().backward()
    assert a.nbytes <= max(event.self_cpu_memory_usage for event in run.events()) <= 4 * a.nbytes


@pytest.mark.thorough
def test_compiled_whole(fresh_compiler):
    def both(a, b, types, lengths):
        return ops.gather_mm(a, b, idx_b=types) + ops.segment_mm(a, b, lengths)

    compiled, a, b = torch.compile(both, fullgraph=True, backend="aot_eager"), torch.randn(7, 3), torch.randn(5, 3, 2)
    oracle = lambda a, b: row_by_row(TYPES, a, b) + row_by_row(TYPES.sort().values, a, b)  # noqa: E731
    check("moe.grouped_mm", lambda a, b: compiled(a, b, TYPES, LENGTHS), oracle, a, b)
    with pytest.raises(IndexError, match="`idx_b`"):
        compiled(a, b, TYPES + 2, LENGTHS)
    with pytest.raises(IndexError, match="`seglen_a`"):
        compiled(a, b, TYPES, LENGTHS // 2)


A, B = torch.ones(7, 3), torch.ones(5, 3, 2)
BAD = [
    (IndexError, "`idx_b` holds 5 at position 0", lambda: ops.gather_mm(A, B, idx_b=TYPES + 2)),
    (IndexError, "`idx_b` holds -1 at position 1", lambda: ops.gather_mm(A, B, idx_b=TYPES - 1)),
    (ValueError, r"`idx_b` has shape \[6\]; expected \[7\]", lambda: ops.gather_mm(A, B, idx_b=TYPES[1:])),
    (TypeError, "`idx_b` has dtype torch.float32", lambda: ops.gather_mm(A, B, idx_b=TYPES.float())),
    (ValueError, "`idx_b` is on meta", lambda: ops.gather_mm(A, B, idx_b=TYPES.to("meta"))),
    (ValueError, r"`a` has shape \[7\]", lambda: ops.gather_mm(A[:, 0], B, idx_b=TYPES)),
    (TypeError, "`a` has dtype torch.int64", lambda: ops.gather_mm(A.long(), B, idx_b=TYPES)),
    (ValueError, r"`b` has shape \[5, 2, 3\]", lambda: ops.segment_mm(A, B.mT, LENGTHS)),
    (TypeError, "`b` has dtype torch.float64", lambda: ops.segment_mm(A, B.double(), LENGTHS)),
    (IndexError, "`seglen_a` adds up to 3", lambda: ops.segment_mm(A, B, LENGTHS // 2)),
    (IndexError, "`seglen_a` holds -1", lambda: ops.segment_mm(A, B, torch.tensor([4, -1, 4, 0, 0]))),
    (ValueError, r"`seglen_a` has shape \[4\]; expected \[5\]", lambda: ops.segment_mm(A, B, LENGTHS[:4])),
    (TypeError, "`seglen_a` has type list", lambda: ops.segment_mm(A, B, LENGTHS.tolist())),
]


@pytest.mark.parametrize(("kind", "text", "call"), BAD, ids=[text for _, text, _ in BAD])
def test_bad_input(kind, text, call):
    with pytest.raises(kind, match=text):
        call()
