"""The gathers and scatters: worked examples, dropped and padded rows, and bad indices."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opdock
from opdock.ops import moe
from opdock.runtime.base import environment
from support.cases import check_call, function_of, with_grad
from support.views import views

GATHERS = ("moe.gather", "moe.padded_gather", "moe.binned_gather")
SCATTERS = ("moe.scatter", "moe.padded_scatter", "moe.binned_scatter")


def example(op, device, **changes):
    """Three tokens choose experts 2, 0; 0, 2 and 3, 0 of four. Bins are padded to 2, and the capacity is 2."""
    lists = {"indices": [1, 2, 5, 0, 3, 4], "bins": [3, 3, 5, 6]}
    lists |= {} if "binned" in op else {"bin_ids": [0, 0, 0, 2, 2, 3]}
    lists |= {"padded_bins": [4, 4, 6, 8]} if "padded" in op else {}
    found = {name: torch.tensor(changes.pop(name, values), dtype=torch.int32) for name, values in lists.items()}
    if op in GATHERS:
        found["x"] = torch.tensor([[10.0], [20], [30]])
    else:
        shape = {"moe.scatter": (6, 1), "moe.padded_scatter": (8, 1), "moe.binned_scatter": (4, 2, 1)}[op]
        found["x"] = torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)
        found["weights"] = torch.tensor([0.5, 0.25, 1, 2, 3, 4])
    options = {"top_k": 2} | ({"bin_size": 2} if op == "moe.binned_gather" else {})
    return with_grad(op, {name: tensor.to(device) for name, tensor in found.items()} | options | changes)


@pytest.mark.parametrize(
    ("op", "buffer", "grad_x"),
    [
        ("moe.gather", [10, 20, 30, 10, 20, 30], [2, 2, 2]),
        ("moe.padded_gather", [10, 20, 30, 0, 10, 20, 30, 0], [2, 2, 2]),
        ("moe.binned_gather", [10, 20, 0, 0, 10, 20, 30, 0], [2, 2, 1]),
    ],
)
def test_worked_gathers(backend, op, buffer, grad_x):
    arguments = example(op, backend.device)
    out = function_of(op)(**arguments)
    assert out.shape == ((4, 2, 1) if "binned" in op else (len(buffer), 1))
    assert out.flatten().tolist() == buffer
    assert torch.autograd.grad(out.sum(), arguments["x"])[0].flatten().tolist() == grad_x


@pytest.mark.parametrize(
    ("op", "weighted", "plain", "grad_x", "grad_weights"),
    [
        ("moe.scatter", [2.25, 12, 30], [5, 7, 9], [0.25, 2, 12, 0.5, 4, 9], [4, 1, 4, 10, 18, 9]),
        ("moe.padded_scatter", [2.75, 14, 33], [6, 8, 10], [0.25, 2, 12, 0, 0.5, 4, 9, 0], [5, 1, 4, 12, 21, 9]),
        ("moe.binned_scatter", [2.75, 14, 21], [6, 8, 7], [0.25, 2, 0, 0, 0.5, 4, 9, 0], [5, 1, 4, 12, 21, 0]),
    ],
)
def test_worked_scatters(backend, op, weighted, plain, grad_x, grad_weights):
    arguments = example(op, backend.device)
    out = function_of(op)(**arguments)
    assert out.flatten().tolist() == weighted
    assert function_of(op)(**arguments | {"weights": None}).flatten().tolist() == plain
    grad = torch.tensor([[1.0], [2], [3]], device=backend.device)
    found = torch.autograd.grad(out, [arguments["x"], arguments["weights"]], grad)
    assert [gradient.flatten().tolist() for gradient in found] == [grad_x, grad_weights]


@pytest.mark.parametrize(("op", "unused"), [("moe.padded_scatter", [3, 7]), ("moe.binned_scatter", [2, 3, 7])])
def test_nan_in_unused_rows_and_dropped_weights_does_not_leak(backend, op, unused):
    def results(arguments):
        out = function_of(op)(**arguments)
        return [t.tolist() for t in (out, *torch.autograd.grad(out.sum(), [arguments["x"], arguments["weights"]]))]

    spoilt = example(op, backend.device)
    spoilt["x"].data.view(-1)[unused] = torch.nan
    if "binned" in op:
        spoilt["weights"].data[5] = torch.nan
    assert results(spoilt) == results(example(op, backend.device))


def test_capacity_keeps_each_experts_earliest_tokens(backend):
    ids = torch.tensor([1, 0, 1, 1, 0, 1, 0], device=backend.device)
    x = torch.arange(1.0, 8, device=backend.device)[:, None]
    indices, _, _, bins = moe.route(ids, 2)
    for capacity, survivors in ((0, []), (1, [1, 2]), (2, [1, 2, 3, 5]), (3, [1, 2, 3, 4, 5, 7]), (9, range(8))):
        back = moe.binned_scatter(moe.binned_gather(x, indices, bins, capacity, 1), indices, None, bins, 1)
        assert back.flatten().tolist() == [token * (token in survivors) for token in range(1, 8)]


def test_an_identity_gather_of_a_transposed_view(backend):
    x = torch.tensor([[1.0, 2], [3, 4]], device=backend.device).T
    indices, bin_ids, _, bins = moe.route(torch.zeros(2, dtype=torch.int64, device=backend.device), 1)
    assert moe.gather(x, indices, bin_ids, bins, 1).tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_token_with_many_choices_is_summed_in_fp32(backend, dtype):
    indices, bin_ids, _, bins = moe.route(torch.zeros(33, dtype=torch.int64, device=backend.device), 1)
    y = torch.tensor([[2048]] + [[1]] * 32, dtype=dtype, device=backend.device)
    assert moe.scatter(y, indices, bin_ids, None, bins, 33).item() == 2080


def test_padded_gather_reads_its_size_unless_it_is_given(backend):
    arguments = example("moe.padded_gather", backend.device)
    assert opdock.explain(moe.padded_gather, **arguments).plugin == backend.plugin
    assert moe.padded_gather(**arguments, rows=10).flatten().tolist() == [10, 20, 30, 0, 10, 20, 30, 0, 0, 0]
    arguments["padded_bins"] *= 2  # the same shapes, and so the same cached call, but for the size
    assert moe.padded_gather(**arguments).flatten().tolist() == [10, 20, 30] + [0] * 5 + [10, 20, 0, 0, 30, 0, 0, 0]
    on_meta = example("moe.padded_gather", "meta")
    assert moe.padded_gather(**on_meta, rows=8).shape == (8, 1)
    with pytest.raises(ValueError, match="`rows` is None; expected the buffer's rows"):
        moe.padded_gather(**on_meta)


def test_padded_gather_compiles_with_a_size_that_it_reads(backend, fresh_compiler):
    def round_trip(x, indices, bin_ids, bins, padded_bins, top_k):
        buffer = moe.padded_gather(x, indices, bin_ids, bins, padded_bins, top_k)
        buffer = moe.grouped_mm(buffer, x.new_ones(4, 1, 1), padded_bins)
        return moe.padded_scatter(buffer + 1, indices, bin_ids, None, bins, padded_bins, top_k)

    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    for padded_bins in ([4, 4, 6, 8], [8, 8, 16, 24]):
        arguments = example("moe.padded_gather", backend.device, padded_bins=padded_bins)
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            out = compiled(**arguments)
        assert out.flatten().tolist() == [22, 42, 62]
        assert torch.autograd.grad(out.sum(), arguments["x"])[0].flatten().tolist() == [2, 2, 2]


@given(data=st.data())
@pytest.mark.parametrize("op", GATHERS + SCATTERS)
def test_any_routing_and_layout(backend, op, data):
    tokens, experts = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 5))
    top_k, width = data.draw(st.sampled_from([(1, 8), (3, 5)]))
    ids = data.draw(st.lists(st.integers(-1, experts), min_size=tokens * top_k, max_size=tokens * top_k))
    with opdock.use("reference"):
        indices, bin_ids, counts, bins = moe.route(torch.tensor(ids, device=backend.device), experts)
    arguments = {"indices": indices, "bins": bins, "top_k": top_k} | ({} if "binned" in op else {"bin_ids": bin_ids})
    rows = [experts, data.draw(st.integers(0, 4))] if "binned" in op else [tokens * top_k]
    if "padded" in op:
        arguments["padded_bins"] = moe.round_up(counts, 3).cumsum(0).int()
        rows = [int(arguments["padded_bins"][-1])]
    if op in SCATTERS:
        arguments["weights"] = data.draw(views([tokens * top_k], backend.device, whole=True))
    elif "binned" in op:
        arguments["bin_size"] = rows[1]
    x = data.draw(views([*(rows if op in SCATTERS else [tokens]), width], backend.device, whole=True))
    check_call(op, with_grad(op, {"x": x} | arguments), lambda out: torch.randint_like(out, -9, 9))


BAD_INDICES = [
    (
        "moe.gather",
        {"indices": [1, 2, 6, 0, 3, 4]},
        "`indices` holds 6 at position 2; expected a permutation of 0 to 5",
    ),
    ("moe.binned_gather", {"indices": [-1, 2, 5, 0, 3, 4]}, "`indices` holds -1 at position 0"),
    ("moe.scatter", {"indices": [1, 1, 5, 0, 3, 4]}, "`indices` holds 1 at position"),
    ("moe.binned_scatter", {"bins": [3, 2, 5, 6]}, "`bins` holds 2 at position 1; expected end offsets"),
    ("moe.binned_gather", {"bins": [3, 3, 5, 7]}, "`bins` holds 7 at position 3"),
    ("moe.padded_scatter", {"padded_bins": [4, 4, 6, 10]}, "`padded_bins` holds 10 at position 3"),
    ("moe.padded_gather", {"rows": 7}, "`padded_bins` holds 8 at position 3"),
    ("moe.padded_gather", {"padded_bins": [2, 2, 4, 6]}, "`padded_bins` holds 2 at position 0; expected room"),
    ("moe.padded_scatter", {"bin_ids": [0, 0, 2, 2, 2, 3]}, "`bin_ids` holds 2 at position 2"),
]


@pytest.mark.parametrize(("op", "changes", "message"), BAD_INDICES)
def test_a_bad_index_is_an_error_on_the_cpu_or_when_debugging(backend, monkeypatch, op, changes, message):
    monkeypatch.setattr(environment, "DEBUG", backend.device != "cpu")
    opdock.runtime.base.caches.invalidate()
    function_of(op)(**example(op, backend.device))  # a cached good call must not let the bad one through
    with pytest.raises(IndexError, match=re.escape(f"{op}: {message}")):
        function_of(op)(**example(op, backend.device, **changes))
    opdock.runtime.base.caches.invalidate()


@pytest.mark.parametrize(
    ("op", "changes", "spoilt"),
    [
        ("moe.gather", {"indices": [1, 2, 2**30, 0, 3, -7]}, [2, 5]),
        ("moe.padded_gather", {"indices": [1, 2, 5, 6, 3, 4]}, [4]),
        ("moe.binned_gather", {"indices": [-(2**30), 2, 5, 0, 3, 4]}, [0]),
        ("moe.scatter", {"indices": [1, 2, 2**30, 0, 3, 4]}, [2]),
        ("moe.scatter", {"indices": [1, 1, 5, 0, 3, 4]}, [1]),
        ("moe.padded_scatter", {"padded_bins": [4, 4, 2**30, 2**30 + 2]}, [0, 1, 2]),
        ("moe.padded_scatter", {"padded_bins": [2, 2, 4, 6]}, [0, 1, 2]),
        ("moe.padded_gather", {"padded_bins": [2, 2, 4, 6]}, [*range(6)]),
        ("moe.padded_gather", {"rows": 5}, [*range(5)]),
        ("moe.padded_gather", {"bins": [3, 0, 2, 1]}, [*range(8)]),
        ("moe.binned_gather", {"bins": [3, 0, 2, 1]}, [*range(8)]),
        ("moe.binned_gather", {"bins": [-1, 3, 5, 6]}, [*range(8)]),
        ("moe.binned_scatter", {"bins": [3, 2, 5, 6]}, [0, 1, 2]),
        ("moe.binned_scatter", {"bins": [3, 3, 5, 7]}, [0, 1, 2]),
        ("moe.padded_scatter", {"bin_ids": [0, 0, 0, 0, 2, 3]}, [0]),
        ("moe.binned_scatter", {"indices": [1, 2, 5, 0, -3, 4]}, [1]),
    ],
)
def test_unchecked_bad_indices_make_their_rows_nan(backend, unchecked_indices, op, changes, spoilt):
    out = function_of(op)(**example(op, backend.device, **changes))
    assert out.flatten().isnan().nonzero().flatten().tolist() == spoilt
