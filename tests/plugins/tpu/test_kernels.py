"""Each strategy's values and gradients, in Pallas' TPU interpreter with its checks of bounds and races on.

Compiling a program takes about a second, so each input has all that could go wrong at once: a ragged last chunk, band
and block, duplicates, rows that nothing names, and values that are not finite.
"""

import math
from dataclasses import replace

import pytest
import torch

import opdock
from opdock.ops import graph, llm, moe
from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.schema.samples import same_bits
from opdock_tpu import steps
from plugins.tpu import helpers
from support import oracles

pytestmark = [helpers.needs_jax, pytest.mark.usefixtures("on_cpu")]
thorough = pytest.mark.thorough
F32, BF16 = torch.float32, torch.bfloat16
GATHERS = [("one_hot", F32), ("one_hot", BF16), ("row_dma", F32), ("slab_dma", BF16)]


def slow(*values):
    return pytest.param(*values, marks=thorough)


@pytest.fixture
def on_cpu(scratch_registry):
    helpers.install(one_hot_rows=140)  # two bands of rows


def leaf(*shape, dtype):
    return torch.randn(*shape).to(dtype).requires_grad_()


def spoilt(tensor, *rows):
    """With an inf, a -inf and a NaN in those rows, the first two in one column."""
    flat = tensor.detach().view(len(tensor), -1)
    for row, column, value in zip(rows, (0, 0, -1), (math.inf, -math.inf, math.nan), strict=False):
        flat[row, column] = value
    return tensor


def check(kernel, op, spoil=(), /, **arguments):
    """Against the fp64 oracle. The result's gradient is spoilt in the rows `spoil`."""
    leaves = {name: value for name, value in arguments.items() if torch.is_tensor(value) and value.requires_grad}
    with opdock.use(f"pallas/{kernel}", strict=True):
        out = FUNCTIONS[op](**arguments)
    grad = spoilt(torch.randn(out.shape).to(out.dtype), *spoil)
    (exact,), gradients = oracles.run_oracle(op, arguments, [grad])
    oracles.assert_within_tolerance(op, out, exact, out.dtype, "the result")
    for name, found in zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True):
        oracles.assert_within_tolerance(op, found, gradients[name], out.dtype, f"the gradient of {name}")


def plant(monkeypatch, owner, name, fault):
    """No compiled program is used or kept while the fault is there."""
    from opdock_tpu.pallas import over_dlpack

    monkeypatch.setattr(owner, name, fault)
    monkeypatch.setattr(over_dlpack, "_jitted", over_dlpack._jitted.__wrapped__)


def routing(tokens, top_k=2, experts=3):
    """A quarter of the assignments are for another rank."""
    indices, bin_ids, _, bins = moe.route(torch.randint(experts + 1, (tokens, top_k)), experts)
    return {"indices": indices, "bin_ids": bin_ids, "bins": bins, "top_k": top_k}


def tensors_of(src, dst, nodes):
    names = "by_dst", "dst_offsets", "by_src", "src_offsets"
    edges = torch.stack([src, dst]).int()
    both = *graph.csr.group(edges, 1, nodes[1]), *graph.csr.group(edges, 0, nodes[0])
    return dict(zip(names, both, strict=True), num_src=nodes[0])


@pytest.mark.parametrize(("kernel", "dtype"), GATHERS)
def test_a_gather_keeps_every_bit_and_an_unselected_inf_or_nan_stays_out(kernel, dtype):
    rows, width = 139, 1280  # the last slab is short, and there are two blocks
    table = torch.randint(256, (rows, width * dtype.itemsize), dtype=torch.uint8).view(dtype)
    table[table.isnan() | (table.abs() < torch.finfo(dtype).smallest_normal)] = -0.0
    table[1], table[2], table[3], table[-1, :2] = math.inf, math.nan, -math.inf, math.inf
    ids = torch.tensor([0, rows - 1, 3, 0, *range(4, 16 if "dma" in kernel else rows)])
    with opdock.use(f"pallas/{kernel}", strict=True):
        assert same_bits(llm.embedding(ids, table), table[ids])


@pytest.mark.parametrize(("kernel", "dtype"), [GATHERS[0], slow(*GATHERS[1]), slow(*GATHERS[2]), GATHERS[3]])
def test_embedding(kernel, dtype):
    ids = torch.randint(100, (145,))
    ids[:5], ids[-9:] = torch.tensor([7, 7, 138, 5, 5]), 131
    weight = spoilt(leaf(139, 20, dtype=dtype), 120, 138, 7)
    check(kernel, "llm.embedding", (0, 1, 3), indices=ids, weight=weight, padding_idx=5)


@pytest.mark.parametrize(("kernel", "dtype"), [slow(*GATHERS[1]), GATHERS[2], slow(*GATHERS[3])])
def test_moe_gather(kernel, dtype):
    check(kernel, "moe.gather", (0, 1, -1), x=spoilt(leaf(11, 130, dtype=dtype), 2, 3, 4), **routing(11))


@pytest.mark.parametrize(
    ("kernel", "dtype", "tokens"),
    [("one_hot", BF16, 133), slow("one_hot", F32, 133), ("segments", F32, 9), slow("segments", BF16, 150)],
)
def test_moe_scatter(kernel, dtype, tokens):
    route, x, weights = routing(tokens), spoilt(leaf(2 * tokens, 20, dtype=dtype), 0, 1, 2), leaf(2 * tokens, dtype=F32)
    remote = route["bin_ids"] == 3  # what these hold is never read
    x.detach()[remote], weights.detach()[route["indices"][remote].long()] = math.nan, math.inf
    check(kernel, "moe.scatter", x=x, weights=weights, **route)


# An empty first row; a run over three chunks; one that ends with a chunk; an empty band; and a ragged last band.
LENGTHS = torch.tensor([0, 3, 300, 81, 1, *[0] * 260, *[2, 0, 1] * 45, 0])


@pytest.mark.parametrize(
    ("reduce", "ties", "dtype", "segments"),
    [
        ("sum", "first", F32, None),
        slow("sum", "first", BF16, None),
        slow("mean", "first", BF16, None),
        ("max", "first", BF16, 7),
        slow("max", "first", BF16, None),
        slow("min", "first", F32, None),
        slow("min", "split", BF16, None),
        slow("max", "split", F32, None),
    ],
)
def test_segment_reduce(reduce, ties, dtype, segments):
    lengths = LENGTHS[:segments]
    values = leaf(int(lengths.sum()), 3, dtype=dtype)
    if reduce in ("max", "min"):
        values.detach().round_()
    spoilt(values, 4, 290, *[310] * (ties == "first"))  # torch's amax, in the oracle, gives a NaN no gradient of 1
    check("segments", "graph.segment_reduce", lengths=lengths, values=values, reduce=reduce, ties=ties)


@pytest.mark.parametrize(
    ("op", "reduce", "x", "w", "dtype", "nodes"),
    [
        ("mul", "mean", (2, 70), (2, 1), F32, (135, 131)),
        ("copy_rhs", "sum", None, (5,), BF16, (9, 131)),
        slow("copy_rhs", "mean", None, (), F32, (9, 150)),
        slow("copy_lhs", "sum", (1280,), None, BF16, (150, 9)),
        slow("mul", "sum", (4, 320), (4, 1), F32, (150, 160)),
        slow("mul", "sum", (9,), (), BF16, (150, 160)),
    ],
)
def test_spmm(op, reduce, x, w, dtype, nodes):
    count = 133 if x else 21
    src, dst = (torch.randint(size - 1, (count,)) for size in nodes)
    dst[: count // 2] = 2
    x = None if x is None else spoilt(leaf(nodes[0], *x, dtype=dtype), int(src[-1]), nodes[0] - 1)
    w = None if w is None else leaf(count, *w, dtype=dtype)
    check("segments", "graph.spmm", x=x, w=w, **tensors_of(src, dst, nodes), op=op, reduce=reduce)


@pytest.mark.parametrize("dtype", [BF16, slow(F32)])
def test_rms_norm_and_swiglu_over_ragged_blocks(dtype):
    x, up, weight = leaf(19, 8200, dtype=dtype), leaf(19, 8200, dtype=dtype), leaf(8200, dtype=F32)
    check("blocks", "llm.rms_norm", x=x, weight=weight, eps=1e-2, offset=1.0)
    x.detach()[3, 5] = math.nan
    check("blocks", "llm.swiglu", gate=x, up=up)


@pytest.mark.parametrize("kernel", ["segments", slow("one_hot")])
def test_a_long_sum_keeps_terms_that_each_chunk_would_round_away(kernel):
    values = torch.zeros(40 * 128, 1)
    values[::128], values[0] = 0.5, 2.0**24
    ids = torch.arange(len(values))
    with opdock.use(f"pallas/{kernel}", strict=True):
        if kernel == "segments":
            total = graph.segment_reduce(torch.tensor([len(values)]), values)
        else:
            total = moe.scatter(values, ids, 0 * ids, None, torch.tensor([len(ids)]), len(ids))
    assert total.item() == 2**24 + 20  # 19.5, rounded once


@pytest.mark.parametrize("reduce", ["max", slow("min")])
def test_an_extreme_is_one_of_its_values_bit_for_bit(reduce):
    values = torch.tensor([[-0.0, math.inf, -math.inf]] * 2)
    with opdock.use("pallas", strict=True):
        assert same_bits(graph.segment_reduce(torch.tensor([2]), values, reduce), values[:1])


def test_the_user_s_jax_settings_change_nothing():
    import jax

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        check("row_dma", "llm.embedding", (0, 1, 2), indices=torch.tensor([2, 0, 2]), weight=leaf(3, 2, dtype=F32))


def test_empty_inputs_are_no_fallback():
    table, none = torch.ones(3, 4, requires_grad=True), torch.zeros(0, dtype=torch.int64)
    with opdock.use("pallas", strict=True):
        llm.embedding(none, table).sum().backward()
        sums = graph.spmm(graph.Graph(none, none, 3), "copy_lhs", "sum", table)
    assert table.grad.tolist() == sums.tolist() == [[0.0] * 4] * 3


@pytest.mark.usefixtures("unchecked_indices")
class TestBadIndices:
    """As on a TPU, nothing checks them first. The interpreter raises if a kernel leaves its tensors."""

    @pytest.mark.parametrize(("kernel", "dtype"), [slow(*GATHERS[0]), GATHERS[2], slow(*GATHERS[3])])
    def test_an_id_beyond_int32_does_not_wrap(self, kernel, dtype):
        table = leaf(5, 4, dtype=dtype)
        with opdock.use(f"pallas/{kernel}", strict=True):
            out = llm.embedding(torch.tensor([3, 2**32 + 3, -1, 5, -(2**32) + 3]), table)
        assert torch.equal(out[0], table[3]) and out[1:].isnan().all()
        assert torch.autograd.grad(out.sum(), table)[0].isnan().all()

    @pytest.mark.parametrize("kernel", ["one_hot", slow("segments")])
    def test_a_token_that_loses_an_assignment_is_nan(self, kernel):
        indices, bin_ids = torch.tensor([0, 1, 99, 3, 4, 5]), torch.tensor([0, 0, 0, 0, 0, 2**32])
        with opdock.use(f"pallas/{kernel}", strict=True):
            out = moe.scatter(torch.ones(6, 1), indices, bin_ids, None, torch.tensor([5]), 2)
        assert out.nan_to_num(-1).tolist() == [[2], [-1], [1]]

    def test_bad_lengths_make_all_nan(self):
        for lengths in ([2, 2, 2], [1, 1, 1], [5, -1, 0], [2**31 - 1, 2**31 - 1, 6], [2**32 + 4, 0, 0]):
            with opdock.use("pallas", strict=True):
                assert graph.segment_reduce(torch.tensor(lengths), torch.ones(4, 1)).isnan().all(), lengths

    def test_a_bad_source_spoils_its_destination_and_a_bad_destination_all(self):
        def sums(src, dst):
            tensors = tensors_of(torch.tensor(src), torch.tensor(dst), (3, 3))
            with opdock.use("pallas", strict=True):
                out = FUNCTIONS["graph.spmm"](torch.ones(3), None, **tensors, op="copy_lhs", reduce="sum")
            return out.nan_to_num(-1).tolist()

        assert sums([0, -1, 2], [0, 1, 0]) == sums([0, 3, 2], [0, 1, 0]) == [2, -1, 0]
        assert sums([0, 1, 2], [0, 300, 0]) == sums([0, 1, 2], [0, -1, 0]) == [-1, -1, -1]

    @pytest.mark.parametrize("op", ["copy_rhs", slow("mul")])
    def test_a_bad_destination_spoils_the_gradient_of_every_weight(self, op):
        x, w = torch.ones(3) if op == "mul" else None, leaf(3, dtype=F32)
        tensors = tensors_of(torch.tensor([0, 1, 2]), torch.tensor([0, 3, 0]), (3, 3))
        with opdock.use("pallas", strict=True):
            out = FUNCTIONS["graph.spmm"](x, w, **tensors, op=op, reduce="sum")
        assert torch.autograd.grad(out, w, torch.ones(3))[0].isnan().all()


def test_a_planted_missing_range_check_is_a_read_out_of_bounds(unchecked_indices, monkeypatch):
    from opdock_tpu.pallas import embedding

    plant(monkeypatch, embedding, "checked", lambda ids, limit: ids)
    with opdock.use("pallas/row_dma", strict=True), pytest.raises(Exception, match="Out-of-bounds read"):
        llm.embedding(torch.tensor([0, 6]), torch.ones(6, 3))


class TestTwoCores:
    """A v5p's two cores share out a grid's parallel axes. Here blocks are narrow, so that small inputs have several."""

    @pytest.fixture(autouse=True)
    def cores(self, monkeypatch):
        """The cores that worked on each kernel."""
        from opdock_tpu.pallas import over_dlpack

        def record(token, point, core):
            seen.setdefault(id(over_dlpack.interpreter.races), (over_dlpack.interpreter.races, set()))[1].add(int(core))
            return checks.grid_point_recorder(token, point, core)

        seen, checks = {}, over_dlpack.CHECKS
        monkeypatch.setattr(over_dlpack, "CHECKS", replace(checks, num_cores_or_threads=2, grid_point_recorder=record))
        monkeypatch.setattr(steps, "_WIDEST", 128)
        return lambda: [len(cores) for _, cores in seen.values()]

    @pytest.mark.parametrize(("kernel", "dtype"), [GATHERS[0], *(slow(*gather) for gather in GATHERS[1:])])
    def test_embedding(self, cores, kernel, dtype):
        check(kernel, "llm.embedding", indices=torch.randint(131, (19,)), weight=leaf(131, 130, dtype=dtype))
        assert cores() == [2, 2]

    @thorough
    @pytest.mark.parametrize(("kernel", "dtype"), [("one_hot", BF16), ("segments", F32), ("segments", BF16)])
    def test_moe_scatter(self, cores, kernel, dtype):
        check(kernel, "moe.scatter", x=leaf(142, 130, dtype=dtype), weights=leaf(142, dtype=F32), **routing(71))
        assert cores() == [2, 2, 2]

    @thorough
    def test_graphs(self, cores):
        check("segments", "graph.segment_reduce", lengths=torch.tensor([130, 0, 2]), values=leaf(132, 130, dtype=F32))
        edges = tensors_of(torch.randint(141, (130,)), torch.randint(9, (130,)), (141, 9))
        x, w = leaf(141, 130, dtype=F32), leaf(130, dtype=F32)
        check("segments", "graph.spmm", x=x, w=w, **edges, op="mul", reduce="sum")
        assert cores() == [2] * 5

    @thorough
    def test_rms_norm_and_swiglu(self, cores):
        x, up = leaf(19, 8200, dtype=BF16), leaf(19, 8200, dtype=BF16)
        check("blocks", "llm.rms_norm", x=x, weight=leaf(8200, dtype=F32))
        check("blocks", "llm.rms_norm", x=x)
        check("blocks", "llm.swiglu", gate=x, up=up)
        assert cores() == [2, 1, 2, 2, 2, 2]  # one core sums the weight's gradient

    def test_a_sum_that_is_planted_on_both_cores_is_a_race(self, monkeypatch):
        from opdock_tpu.pallas import scatters

        real, ids = scatters.pltpu.CompilerParams, torch.arange(130)
        plant(monkeypatch, scatters.pltpu, "CompilerParams", lambda **_: real(dimension_semantics=("parallel",) * 3))
        with opdock.use("pallas/one_hot", strict=True), pytest.raises(RuntimeError, match="found a race"):
            moe.scatter(torch.ones(130, 1), ids, 0 * ids, None, torch.tensor([130]), 130)
