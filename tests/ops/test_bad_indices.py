"""A bad index is never passed over: not by a kernel's own assertion, and not under any of torch's transforms."""

import pytest
import torch

import opdock
from opdock.runtime.execution import index_checks
from support import backends
from support.bad_indices import CASES, OPS


@pytest.mark.skipif(backends.HAS_GPU, reason="a failed assertion would end this process's use of the GPU")
@pytest.mark.parametrize("name", OPS)
def test_a_kernel_asserts_what_core_would_check(triton_backend, monkeypatch, name):
    monkeypatch.setattr(index_checks, "for_call", lambda *args: None)
    case = OPS[name]
    opdock.runtime.base.caches.invalidate()
    assert case.call(*case.arguments("cpu", bad=False)).isfinite().all()
    with pytest.raises(Exception, match=f"AssertionError.*{case.names}"):
        case.call(*case.arguments("cpu", bad=True))
    opdock.runtime.base.caches.invalidate()


def gradient(case):
    return torch.func.grad(lambda x, ids: case.call(x, ids).square().sum())


@pytest.mark.parametrize("name", CASES)
def test_it_raises_under_torch_func(name):
    case = CASES[name]
    assert gradient(case)(*case.arguments("cpu", bad=False)).isfinite().all()
    with pytest.raises(IndexError, match=case.names):
        gradient(case)(*case.arguments("cpu", bad=True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["id too large", "negative target"])
def test_one_bad_sample_of_a_vmap_raises(fresh_compiler, name, compiled):
    case = CASES[name]
    each = torch.vmap(gradient(case), (None, 0))
    each = torch.compile(each, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else each
    (x, good), (_, bad) = case.arguments("cpu", bad=False), case.arguments("cpu", bad=True)
    torch.testing.assert_close(each(x, torch.stack([good, good]))[1], gradient(case)(x, good))
    with pytest.raises(IndexError, match=case.names):
        each(x, torch.stack([good, bad]))


def degrees(dst):
    return opdock.ops.graph.Graph(torch.zeros_like(dst), dst, 3).in_degrees()


class Degrees(torch.nn.Module):
    forward = staticmethod(degrees)


@pytest.mark.parametrize(
    "trace",
    [
        lambda good: torch.compile(degrees, fullgraph=True),
        lambda good: torch.export.export(Degrees(), (good,)).module(),
    ],
    ids=["compiled", "exported"],
)
def test_a_graph_made_in_traced_code_checks_its_ids_on_every_run(fresh_compiler, trace):
    traced = trace(good := torch.tensor([2, 0, 2]))
    assert traced(good).tolist() == [1, 0, 2]
    with pytest.raises(IndexError, match="Graph: `src` or `dst` names a node that does not exist"):
        traced(torch.tensor([2, 0, 3]))
