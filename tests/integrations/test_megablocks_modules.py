"""`install`, and the modules that it supplies, without MegaBlocks. The routing is of 3 tokens, top 2 of 4 experts."""

import importlib.util
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opdock
from opdock.integrations.megablocks import install
from opdock.runtime.execution import reference
from support.megablocks import own_imports

ALL = ("megablocks_ops", "megablocks.backend.kernels", "stk", "grouped_gemm")
REAL = {
    "megablocks_ops": ["megablocks_ops.py"],
    "stk": [f"stk/{name}.py" for name in ("__init__", "ops", "backend/autocast", "backend/triton_kernels")],
    "grouped_gemm": [f"grouped_gemm/{name}.py" for name in ("__init__", "ops", "backend")],
}
load = importlib.import_module
needs_none_installed = pytest.mark.skipif(
    any(map(importlib.util.find_spec, REAL)), reason="a real megablocks_ops, stk or grouped_gemm is installed"
)


@pytest.fixture(autouse=True)
def write(tmp_path):
    """Writes modules that can be imported. An empty `megablocks` is there from the start."""

    def write(*names, text="real = True"):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    with own_imports():
        sys.path.insert(0, str(tmp_path))
        write("megablocks/__init__.py", "megablocks/backend/__init__.py", "megablocks/backend/kernels.py")
        yield write


def is_real(name):
    return hasattr(load(name), "real")


@needs_none_installed
def test_it_supplies_what_is_missing_once():
    installation = install()
    finders, stk = sys.meta_path[:], load("stk")
    assert (installation.supplied, installation.kept) == (ALL, ())
    assert not any(map(is_real, ALL))
    assert load("megablocks").backend.kernels.scatter is opdock.ops.moe.scatter
    assert install() == install(force=True) == installation
    assert (sys.meta_path, load("stk")) == (finders, stk)
    assert all(name in str(installation) for name in ALL)


@pytest.mark.parametrize("cuda", [True, False])
def test_real_modules_are_kept_where_they_can_serve_unless_forced(write, monkeypatch, cuda):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    write(*(file for files in REAL.values() for file in files))
    kept = ALL if cuda else ALL[:3]
    assert install().kept == kept
    assert tuple(name for name in (ALL[0], *ALL[2:]) if is_real(name)) == (kept[0], *kept[2:])
    assert install(force=True).supplied == ALL
    assert not any(map(is_real, ALL))


@needs_none_installed
def test_a_real_extension_keeps_its_kernels_and_gets_the_rest(write):
    write(*REAL["megablocks_ops"])
    assert install().supplied == ("stk", "grouped_gemm")
    assert [is_real(name) for name in ALL] == [True, True, False, False]
    with pytest.raises(RuntimeError, match="already imported"):
        install(force=True)


def test_a_broken_extension_is_replaced_only_when_asked(write):
    write(*REAL["megablocks_ops"], text="raise ImportError('no libcuda')")
    with pytest.raises(RuntimeError, match=r"no libcuda.*force=True"):
        install()
    assert install(force=True).supplied == ALL


def test_an_stk_that_needs_triton_is_replaced_whole(write):
    write(*REAL["stk"])
    write("stk/backend/triton_kernels.py", text="import a_missing_triton")
    assert "stk" in install().supplied
    assert not is_real("stk.ops")


def test_importing_megablocks_first_is_an_error():
    load("megablocks")
    with pytest.raises(RuntimeError, match="before `import megablocks`"):
        install()


@needs_none_installed
def test_it_works_after_an_import_that_failed(write):
    write("megablocks/__init__.py", text="from megablocks.backend import kernels\nimport megablocks_ops")
    with pytest.raises(ModuleNotFoundError):
        load("megablocks")
    install()
    assert not hasattr(load("megablocks").kernels, "real")


def test_force_must_be_a_bool():
    with pytest.raises(TypeError, match="`force` is 'no'"):
        install(force="no")


def test_the_sparse_path_says_what_to_do():
    install(force=True)
    stk = load("stk")
    for function in (stk.Matrix, stk.ops.sdd, stk.ops.row_indices, stk.backend.triton_kernels.dsd):
        with pytest.raises(NotImplementedError, match="mlp_impl='grouped'"):
            function(None)


def test_the_decorators_follow_the_autocast_of_the_arguments_device():
    install(force=True)
    decorators = load("stk.backend.autocast")

    def seen(*args, **kwargs):
        return [getattr(v, "dtype", v) for v in (*args, *kwargs.values())], torch.is_autocast_enabled("cpu")

    given = "ctx", torch.ones(1), torch.ones(1).double(), torch.ones(1).int()
    plain = seen(*given, key=torch.ones(1))
    assert decorators.custom_fwd(seen)(*given, key=torch.ones(1)) == plain
    with torch.autocast("cpu", torch.bfloat16):
        cast = decorators.custom_fwd(seen)(*given, key=torch.ones(1))
        assert decorators.custom_bwd(seen)(*given, key=torch.ones(1)) == plain
    assert cast == (["ctx", torch.bfloat16, torch.float64, torch.int32, torch.bfloat16], False)


class Example:
    def __init__(self, device):
        install(force=True)
        self.device, self.kernels = device, load("megablocks.backend.kernels")
        self.ids, self.counts = self.ints([2, 0, 0, 2, 3, 0]), self.ints([[3, 0, 2, 1]])
        self.indices, self.bin_ids = self.ints([1, 2, 5, 0, 3, 4]), self.ints([0, 0, 0, 2, 2, 3])
        self.bins, self.padded_bins = self.ints([3, 3, 5, 6]), self.ints([4, 4, 6, 8])
        self.weights = self.column(0.5, 0.25, 1, 2, 3, 4)[:, 0]

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def column(self, *values):
        return torch.tensor(values, dtype=torch.float32, device=self.device)[:, None]


def flat(tensor):
    return tensor.flatten().tolist()


def test_the_extension(backend):
    e = Example(backend.device)
    ops = load("megablocks_ops")

    def filled(function, *args, like):
        out = torch.full_like(like, -9)
        assert function(*args, out) is None
        return flat(out)

    values = torch.empty_like(e.ids)
    assert filled(ops.sort, e.ids, 2, values, like=e.ids) == flat(e.indices)
    assert flat(values) == flat(e.bin_ids)
    assert flat(ops.histogram(e.ids, 4)) == [3, 0, 2, 1]
    assert filled(ops.inclusive_cumsum, e.counts, 1, like=e.counts) == [3, 3, 5, 6]
    assert filled(ops.exclusive_cumsum, e.counts, 1, like=e.counts) == [0, 3, 3, 5]
    assert filled(ops.indices, e.padded_bins, 2, 4, 2, like=e.ints([0] * 8).short()) == [0, 1, 0, 1, 4, 5, 6, 7]
    assert filled(ops.replicate_forward, e.ints([[7, 8, 9, 5]]), e.bins, like=e.ids[None]) == [7, 7, 7, 9, 9, 5]
    assert filled(ops.replicate_backward, e.column(*range(1, 7)).T, e.bins, like=e.counts.float()) == [6, 0, 9, 6]
    with pytest.raises(ValueError, match=r"output is torch.int32 \[2, 4\]; expected torch.int32 \[1, 4\]"):
        ops.inclusive_cumsum(e.counts, 1, e.counts.repeat(2, 1))


EXPECTED = {  # gather, weighted gather, scatter, unweighted scatter, wgrad
    "": ([1, 2, 3, 1, 2, 3], [0.25, 2, 12, 0.5, 4, 9], [2.25, 12, 30], [5, 7, 9], [4, 1, 4, 10, 18, 9]),
    "padded_": (
        [1, 2, 3, 0, 1, 2, 3, 0],
        [0.25, 2, 12, 0, 0.5, 4, 9, 0],
        [2.75, 14, 33],
        [6, 8, 10],
        [5, 1, 4, 12, 21, 9],
    ),
    "binned_": (
        [1, 2, 0, 0, 1, 2, 3, 0],
        [0.25, 2, 0, 0, 0.5, 4, 9, 0],
        [2.75, 14, 21],
        [6, 8, 7],
        [5, 1, 4, 12, 21, 0],
    ),
}


@pytest.mark.parametrize("family", EXPECTED)
def test_the_kernels(backend, family):
    e = Example(backend.device)
    gather, scatter, wgrad = (getattr(e.kernels, family + name) for name in ("gather", "scatter", "scatter_wgrad"))
    order = (e.indices,) if family == "binned_" else (e.indices, e.bin_ids)
    bins = (e.bins, e.padded_bins) if family == "padded_" else (e.bins,)
    capacity = (2,) if family == "binned_" else ()
    tokens = e.column(1, 2, 3)
    buffer = gather(tokens, *order, None, *bins, *capacity, 2)
    y = e.column(*range(1, buffer.numel() + 1)).view_as(buffer)
    with opdock.record() as calls:
        found = (
            buffer,
            gather(tokens, *order, e.weights, *bins, *capacity, 2),
            scatter(y, *order, e.weights, *bins, 2),
            scatter(y, *order, None, *bins, 2),
            wgrad(y, tokens, *order, *bins, 2),
        )
    assert tuple(map(flat, found)) == EXPECTED[family]
    assert found[1].shape == buffer.shape
    assert [call.plugin for call in calls] == [backend.plugin] * 4


def test_gmm(backend):
    e = Example(backend.device)
    gemm, sizes = load("grouped_gemm"), torch.tensor([2, 0, 1])
    a, b = e.column(1, 2, 3).requires_grad_(), e.column(10, 20, 30)[..., None].requires_grad_()
    out = gemm.ops.gmm(a, b, sizes)
    out.sum().backward()
    assert (flat(out), flat(a.grad), flat(b.grad)) == ([10, 20, 90], [10, 10, 30], [3, 0, 3])

    wide, c = b.detach() * e.column(1, -1), torch.full((3, 2), torch.nan, device=e.device)
    assert gemm.backend.gmm(a, wide, sizes, trans_b=True, c=c) is c
    assert flat(c) == flat(gemm.ops.gmm(a, wide, sizes, trans_b=True)) == [10, -10, 20, -20, 90, -90]
    assert gemm.backend.gmm(a, c, sizes, trans_a=True).tolist() == [[[50, -50]], [[0, 0]], [[270, -270]]]


def test_gradients_run_no_forward(monkeypatch):
    e, gemm = Example("cpu"), load("grouped_gemm")
    monkeypatch.setattr(reference, "forward", lambda *args: pytest.fail("a forward ran"))
    opdock.runtime.base.caches.invalidate()
    tokens, sizes = e.column(1, 2, 3), torch.tensor([2, 0, 1])
    try:
        buffer = e.kernels.gather(tokens, e.indices, e.bin_ids, e.weights, e.bins, 2)
        assert flat(e.kernels.scatter_wgrad(buffer, tokens, e.indices, e.bin_ids, e.bins, 2))[0] == 0.5
        assert flat(gemm.backend.gmm(tokens, tokens, sizes, trans_a=True)) == [5, 0, 9]
    finally:
        opdock.runtime.base.caches.invalidate()


def test_gradients_can_be_differentiated_and_traced():
    e = Example("cpu")
    tokens = e.column(1, 2, 3).requires_grad_()
    e.kernels.gather(tokens, e.indices, e.bin_ids, e.weights, e.bins, 2).sum().backward()
    assert flat(tokens.grad) == [0.75, 3, 7]
    with FlopCounterMode(display=False), torch.no_grad():
        assert flat(e.kernels.gather(tokens, e.indices, e.bin_ids, e.weights, e.bins, 2)) == EXPECTED[""][1]


def test_bad_arguments_are_errors():
    e = Example("cpu")
    gmm, a, b = load("grouped_gemm.backend").gmm, torch.ones(3, 1), torch.ones(2, 1, 1)
    for sizes in ([1, 1], [4, -1]):
        with pytest.raises(ValueError, match="add up to the 3 rows"):
            gmm(a, b, torch.tensor(sizes))
    with pytest.raises(TypeError, match="1-D tensor of integers"):
        gmm(a, b, [2, 1])
    with pytest.raises(ValueError, match="both set"):
        gmm(a, a, torch.tensor([2, 1]), trans_a=True, trans_b=True)
    with pytest.raises(ValueError, match=r"got torch.float32 \[2, 1\].*expected torch.float32 \[3, 1\]"):
        gmm(a, a[1:], torch.tensor([2, 1]), trans_a=True)
    with pytest.raises(IndexError, match="`indices` holds 6"):
        e.kernels.gather(a, e.indices + 1, e.bin_ids, e.weights, e.bins, 2)
