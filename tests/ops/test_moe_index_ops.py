"""route, sort, histogram, the running sums, round_up, replicate and topology."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opdock
from opdock.ops import moe
from opdock.plugin import TensorMeta
from opdock.runtime.schema.results import as_tuple
from opdock.runtime.schema.samples import Placed, maker
from opdock.runtime.schema.spec import CATALOGUE
from opdock.simt.moe.route import TorchSort
from support.index_oracles import ORACLES

INTEGERS = [torch.int16, torch.int32, torch.int64]
SAMPLES = [(op, label) for op in ORACLES for label, _ in CATALOGUE[op].samples(maker(torch.int32))]
LENGTHS = st.sampled_from([1, 2, 31, 256, 257, 1024, 1025, 2049, 4100, 9000])  # about the kernels' tiles
DTYPES, SEEDS = st.sampled_from(INTEGERS), st.integers(0, 999)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def random_ints(seed, shape, low, high, dtype):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run(backend, name, *args):
    """The outputs on the CPU. Tensors go to the backend's device with their strides."""
    with opdock.use(ops={"moe.round_up": "reference"}):  # it has no kernel
        result = getattr(moe, name)(*Placed(args, torch.device(backend.device)).values)
    return tuple(output.cpu() for output in as_tuple(result))


def check(backend, name, *args):
    found = run(backend, name, *args)
    torch.testing.assert_close(found, ORACLES[f"moe.{name}"](*args), rtol=0, atol=0)
    return found


IDS, COUNTS, BINS = ints([2, 0, 0, 2, 3, 0]), ints([3, 0, 2, 1]), ints([3, 3, 5, 6])
EXAMPLES = [
    ("histogram", (IDS, 4), [[3, 0, 2, 1]]),
    ("inclusive_cumsum", (COUNTS, 0), [[3, 3, 5, 6]]),
    ("exclusive_cumsum", (COUNTS, 0), [[0, 3, 3, 5]]),
    ("sort", (IDS, 2), [[0, 0, 0, 2, 2, 3], [1, 2, 5, 0, 3, 4]]),
    ("sort", (ints([5, 2, 4, 1]), 2), [[4, 5, 1, 2], [2, 0, 3, 1]]),
    ("round_up", (COUNTS, 2), [[4, 0, 2, 2]]),
    ("replicate", (ints([[7, 8, 9, 5]]), BINS, 6), [[[7, 7, 7, 9, 9, 5]]]),
    ("topology", (ints([4, 4, 6, 8]), 2, 4, 2), [[0, 1, 0, 1, 4, 5, 6, 7]]),
    ("route", (IDS.view(3, 2), 4), [[1, 2, 5, 0, 3, 4], [0, 0, 0, 2, 2, 3], [3, 0, 2, 1], [3, 3, 5, 6]]),
    # A running sum of one element keeps its dimension.
    ("inclusive_cumsum", (ints([5]), 0), [[5]]),
    ("exclusive_cumsum", (ints([5]), 0), [[0]]),
    # Sums wrap, but round_up is right wherever its result fits.
    ("inclusive_cumsum", (ints([32767, 1, 1], torch.int16), 0), [[32767, -32768, -32767]]),
    ("exclusive_cumsum", (ints([2**31 - 1, 1, 1]), 0), [[0, 2**31 - 1, -(2**31)]]),
    ("round_up", (ints([2**31 - 2]), 3), [[2**31 - 2]]),
    # An int64 is not taken for its lower half.
    ("histogram", (ints([2**32 + 1, 1, -(2**32)], torch.int64), 2), [[0, 1]]),
    ("route", (ints([2**32 + 1, 1, -(2**32), 0], torch.int64), 2), [[3, 1, 0, 2], [0, 1, 2, 2], [1, 1], [1, 2]]),
    # No tokens.
    ("route", (torch.empty(0, 2, dtype=torch.int64), 2), [[], [], [0, 0], [0, 0]]),
    ("histogram", (ints([]), 2), [[0, 0]]),
    ("replicate", (ints([[7, 8]]), ints([0, 0]), 0), [[[]]]),
    ("topology", (ints([0, 0]), 128, 0, 2), [[]]),
]


@pytest.mark.parametrize(("name", "args", "expected"), EXAMPLES)
def test_worked_example(backend, name, args, expected):
    assert [output.tolist() for output in check(backend, name, *args)] == expected


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize(("op", "label"), SAMPLES)
def test_sample(backend, op, label, dtype):
    sample = dict(CATALOGUE[op].samples(maker(dtype)))[label]
    check(backend, op.removeprefix("moe."), *(sample[name] for name in CATALOGUE[op].names if name in sample))


@given(SEEDS, LENGTHS, st.sampled_from([1, 3]), st.sampled_from([1, 8, 60, 128, 1024]), DTYPES, st.booleans())
def test_route(backend, seed, tokens, top_k, experts, dtype, transposed):
    ids = random_ints(seed, (tokens, top_k), -1, experts + 2, dtype)
    check(backend, "route", ids.mT.contiguous().mT if transposed else ids, experts)


@pytest.mark.parametrize("experts", [1, 1024, 2048])
@pytest.mark.parametrize("tokens", [16, 5000])
def test_route_keeps_the_order_when_one_expert_takes_all(backend, tokens, experts):
    indices, _, counts, _ = check(backend, "route", ints([[experts - 1]]).expand(tokens, 2), experts)
    assert indices.tolist() == list(range(2 * tokens))
    assert counts[-1] == 2 * tokens


def test_route_of_many_assignments_to_many_experts_leaves_counting(triton_backend):
    with opdock.record() as calls:
        check(triton_backend, "route", random_ints(0, (300_000, 2), -1, 2050, torch.int64), 2048)
    assert calls[0].plan == TorchSort()


@pytest.mark.parametrize("tokens", [0, 20, 3000])
def test_the_router_gives_each_assignment_its_row(triton_backend, tokens):
    from opdock.simt.common.launch import Launch, Profile
    from opdock.simt.moe.route import plan_router

    ids = random_ints(0, (tokens, 2), -1, 7, torch.int64)
    warp_size = torch.cuda.get_device_properties().warp_size if triton_backend.device == "cuda" else 32
    router = plan_router(TensorMeta.of(ids), 5, Profile(warp_size, 2, 2**16, Launch), with_rows=True)
    indices, bin_ids, counts, bins, rows = router(ids.to(triton_backend.device))
    order, _, _, ends = ORACLES["moe.route"](ids, 5)
    assert (indices.tolist(), bin_ids, counts, bins.tolist()) == (order.tolist(), None, None, ends.tolist())
    assert rows.tolist() == torch.where((ids >= 0) & (ids < 5), order.argsort().view_as(ids), -1).flatten().tolist()


def test_too_many_experts_are_left_to_the_reference(triton_backend):
    with pytest.raises(opdock.FallbackError, match="2049 experts"):
        run(triton_backend, "route", IDS, 2049)


@given(SEEDS, LENGTHS, DTYPES, st.sampled_from([None, 0, 1, 7, 10, 11, 15, 16, 20, 21, 31, 63]))
def test_sort(backend, seed, length, dtype, end_bit):
    few = random_ints(seed, (40,), -(2**63), 2**63 - 1, dtype)  # so that keys repeat
    x = few[random_ints(seed, (2 * length,), 0, 40, torch.int64)][::2]
    check(backend, "sort", x, end_bit and min(end_bit, torch.iinfo(dtype).bits))


@pytest.mark.parametrize(
    ("length", "end_bit", "passes"), [(1024, 20, 1), (1024, 21, 0), (2**17, 20, 2), (2**20, 10, 2), (2**21, 9, 0)]
)
def test_longer_inputs_go_to_torchs_sort_at_narrower_keys(triton_backend, length, end_bit, passes):
    x = IDS[:1].to(triton_backend.device).expand(length)
    assert len(opdock.explain(moe.sort, x, end_bit).plan.passes) == passes


def test_sort_numbers_all_that_int16_can(backend):
    _, indices = run(backend, "sort", torch.ones(2**15, dtype=torch.int16), 1)
    assert indices.tolist() == list(range(2**15))


@given(SEEDS, st.sampled_from([1, 3]), LENGTHS, st.sampled_from([1, 64, 100, 1024, 1025, 40000]), DTYPES)
def test_histogram(backend, seed, rows, length, max_val, dtype):
    check(backend, "histogram", random_ints(seed, (length, rows), -2, max_val + 2, dtype).mT, max_val)


@given(SEEDS, st.sampled_from(["inclusive_cumsum", "exclusive_cumsum"]), st.sampled_from([1, 3]), LENGTHS, DTYPES)
def test_cumsum(backend, seed, name, rows, length, dtype):
    check(backend, name, random_ints(seed, (length, rows), -(2**63), 2**63 - 1, dtype).mT, 1)


@given(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=8), st.sampled_from([1, 3, 128, 2**31 - 1]))
def test_round_up(values, value):
    assert moe.round_up(ints(values), value).tolist() == ORACLES["moe.round_up"](ints(values), value)[0].tolist()


SIZES = st.lists(st.sampled_from([0, 1, 2, 5, 70]), min_size=1, max_size=9)


@given(SIZES, st.sampled_from([1, 3, 128]), st.sampled_from([0, 1, 6, 300]), DTYPES)
def test_topology(backend, sizes, block_size, columns, dtype):
    ends = ints(sizes).cumsum(0) * block_size
    dtype = dtype if ends[-1] <= torch.iinfo(dtype).max else torch.int32
    check(backend, "topology", ends.to(dtype), block_size, sum(sizes), columns)


@given(SEEDS, SIZES, st.sampled_from([1, 9]), st.sampled_from([0, 3]), st.sampled_from([torch.float16, torch.float32]))
def test_replicate_and_its_gradient(backend, seed, sizes, rows, surplus, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    bins, length = ints(sizes).cumsum(0).int(), sum(sizes) + surplus
    x, grad = (random_ints(seed, (rows, width), -9, 10, dtype) for width in (len(sizes), length))
    grad[:, sum(sizes) :] = torch.nan
    results = []
    for function, device in ((moe.replicate, backend.device), (ORACLES["moe.replicate"], "cpu")):
        leaf = x.to(device).detach().requires_grad_()
        (out,) = as_tuple(function(leaf, bins.to(device), length))
        results.append((out, *torch.autograd.grad(out, leaf, grad.to(device))))
    torch.testing.assert_close(*results, rtol=0, atol=0, check_device=False)


def test_worked_example_of_replicates_gradient(backend):
    x = torch.tensor([[7.0, 8, 9, 5]], device=backend.device, requires_grad=True)
    moe.replicate(x, BINS.to(x.device), 6).backward(torch.arange(1.0, 7, device=x.device)[None])
    assert x.grad.tolist() == [[6, 0, 9, 6]]


@pytest.mark.parametrize("create_graph", [False, True])
def test_replicate_sums_its_gradient_in_fp32(backend, create_graph):
    x = torch.ones(1, 1, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    out = moe.replicate(x, ints([4096]).to(x.device), 4096)
    assert torch.autograd.grad(out.sum(), x, create_graph=create_graph)[0].item() == 4096


def test_replicate_has_a_second_derivative():
    x = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: moe.replicate(x, BINS, 7).square(), x)


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("strides", [(2**30 + 16, 1), (1, 2**30 + 16)], ids=["rows", "columns"])
def test_offsets_do_not_overflow(triton_backend, strides):
    far = torch.empty(2**31 + 64, dtype=torch.int16, device=triton_backend.device).as_strided((3, 3), strides)
    near = ints([[2, 2, 4], [2, 1, 0], [4, 3, 1]], torch.int16)
    far.copy_(near)
    calls = {
        "route": lambda x: (x, 4),
        "sort": lambda x: (x.diagonal(), 3),
        "histogram": lambda x: (x, 4),
        "inclusive_cumsum": lambda x: (x, 1),
        "replicate": lambda x: (x, x[0] if strides[0] == 1 else x[:, 0], 5),
        "topology": lambda x: (x[0] if strides[0] == 1 else x[:, 0], 2, 2, 3),
    }
    for name, arguments in calls.items():
        found = as_tuple(getattr(moe, name)(*arguments(far)))
        torch.testing.assert_close(found, ORACLES[f"moe.{name}"](*arguments(near)), check_device=False)


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("route", (IDS.float(), 4), TypeError, "`expert_ids` has dtype torch.float32"),
        ("route", (IDS.view(1, 2, 3), 4), ValueError, "`expert_ids` has shape"),
        ("route", (IDS, 0), ValueError, "`num_experts` is 0"),
        ("histogram", (IDS.byte(), 4), TypeError, "`x` has dtype torch.uint8"),
        ("histogram", (IDS[0], 4), ValueError, "`x` has shape"),
        ("histogram", (IDS, 0), ValueError, "`max_val` is 0"),
        ("histogram", (IDS[:1].expand(2**31), 4), ValueError, "`x` has rows of 2147483648 elements"),
        ("inclusive_cumsum", (IDS.view(2, 3), 0), ValueError, "`dim` is 0; expected 1"),
        ("exclusive_cumsum", (IDS.view(2, 3), -1), ValueError, "`dim` is -1; expected 1"),
        ("sort", (IDS.view(2, 3),), ValueError, "`x` has shape"),
        ("sort", (IDS, 33), ValueError, "`end_bit` is 33"),
        ("sort", (IDS, -1), ValueError, "`end_bit` is -1"),
        ("sort", (torch.zeros(32769, dtype=torch.int16),), ValueError, "`x` has 32769 elements"),
        ("round_up", (COUNTS.long(), 2), TypeError, "`x` has dtype torch.int64"),
        ("round_up", (COUNTS, 0), ValueError, "`value` is 0"),
        ("round_up", (COUNTS, 2.0), TypeError, "`value` has type float"),
        ("replicate", (torch.ones(1, 4).bool(), BINS, 6), TypeError, "`x` has dtype torch.bool"),
        ("replicate", (torch.ones(1, 3), BINS, 6), ValueError, "`x` has shape"),
        ("replicate", (torch.ones(1, 0), BINS[:0], 0), ValueError, "`bins` is empty"),
        ("replicate", (torch.ones(1, 4), BINS, -1), ValueError, "`num_outputs` is -1"),
        ("topology", (BINS, 0, 6, 2), ValueError, "`block_size` is 0"),
        ("topology", (BINS, 1, -1, 2), ValueError, "`output_block_rows` is -1"),
        ("topology", (BINS, 1, 6, 8193), ValueError, "`output_block_columns` is 8193; expected at most 8192"),
    ],
)
def test_bad_argument(name, args, error, message):
    with pytest.raises(error, match=f"moe.{name}: {message}"):
        getattr(moe, name)(*args)


BAD_BINS = [[4, 2, 8], [-2, 4, 8], [2, 4, 10], [2, 2**32 + 4, 8], [2**63 - 2, -(2**63), 8]]
BAD_PADDED_BINS = [*BAD_BINS, [3, 4, 8], [2, 4, 6]]


@pytest.mark.parametrize("bins", BAD_BINS, ids=str)
def test_bad_bins_raise_on_the_cpu(bins):
    with pytest.raises(IndexError, match=r"moe\.replicate: `bins` holds"):
        moe.replicate(torch.ones(1, 3), ints(bins, torch.int64), 8)


@pytest.mark.parametrize("bins", BAD_PADDED_BINS, ids=str)
def test_bad_padded_bins_raise_on_the_cpu(bins):
    with pytest.raises(IndexError, match=r"moe\.topology: `padded_bins` (holds|ends at)"):
        moe.topology(ints(bins, torch.int64), 2, 4, 2)


@pytest.mark.parametrize("bins", BAD_BINS, ids=str)
def test_unchecked_bad_bins_spoil_the_whole_result(backend, unchecked_indices, bins):
    bins = ints(bins, torch.int64).to(backend.device)
    x = torch.ones(2, 3, device=backend.device, requires_grad=True)
    out = moe.replicate(x, bins, 8)
    assert out.isnan().all()
    assert torch.autograd.grad(out.sum(), x)[0].isnan().all()
    assert moe.replicate(x.int(), bins, 8).tolist() == [[-1] * 8] * 2


@pytest.mark.parametrize("bins", BAD_PADDED_BINS, ids=str)
def test_unchecked_bad_padded_bins_give_no_column(backend, unchecked_indices, bins):
    assert run(backend, "topology", ints(bins, torch.int64), 2, 4, 2)[0].tolist() == [-1] * 8


@pytest.mark.parametrize(
    ("count", "experts", "plan"), [(1000, 2048, "Router"), (700_000, 2048, "TorchSort"), (700_000, 2049, "NoneType")]
)
def test_the_plan_of_route_says_what_runs(count, experts, plan):
    ids = torch.empty(count, dtype=torch.int64, device="meta")
    decision = opdock.explain(opdock.Target("cuda", "h100"), moe.route, ids, experts)
    assert (type(decision.plan).__name__, decision.plugin) == (plan, "cuda" if experts <= 2048 else "reference")
