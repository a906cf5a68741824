"""The fused heads leave ignored rows out of their matmuls. Here a head of any size is worth a sync."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opdock
from opdock.ops import llm
from opdock.plugin import ChunkedHead, KeptRows
from opdock.runtime import kept_rows
from opdock.runtime.base import caches
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE
from opdock.simt.llm import fused_linear_cross_entropy as simt_loss
from support.cases import as_tuple, check_call, function_of, with_grad
from support.oracles import floats_of

LOSS, LOG_PROBS, DISTILLATION = OPS = [
    f"llm.fused_linear_{name}" for name in ("cross_entropy", "log_probs", "distillation")
]
HIDDEN, TEACHER_HIDDEN, CLASSES = 8, 5, 21
SOME = [1, 2, 4, 7, 8, 10]  # of 12 rows. With the ignored one that stays, they are a whole chunk and a short one
LEAST_WORK = kept_rows.LEAST_WORK
each_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(kept_rows, "LEAST_WORK", 0)
    caches.invalidate()
    yield
    caches.invalidate()


@pytest.fixture
def flops(monkeypatch):
    """Those of each pass over the chunks."""
    counts, run = [], ChunkedHead.run
    in_place = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * math.prod(a) * b[1]}

    def counted(*args, **kwargs):
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            gradients = run(*args, **kwargs)
        counts.append(counter.get_total_flops())
        return gradients

    monkeypatch.setattr(ChunkedHead, "run", counted)
    return counts


def head(op, device, kept=SOME, rows=12, dtype=torch.float32, trained=None, **options):
    floats = {"x": torch.randn(rows, HIDDEN), "weight": torch.randn(CLASSES, HIDDEN) / 8, "bias": torch.rand(CLASSES)}
    if op == DISTILLATION:
        floats |= {
            "teacher_x": torch.randn(rows, TEACHER_HIDDEN),
            "teacher_weight": torch.randn(CLASSES, TEACHER_HIDDEN),
        }
    target = torch.full((rows,), options.get("ignore_index", -100))
    target[kept] = torch.randint(1, CLASSES, (len(kept),))
    arguments = {name: tensor.to(device, dtype) for name, tensor in floats.items()}
    return with_grad(
        op, arguments | {"labels" if op == DISTILLATION else "target": target.to(device)} | options, trained
    )


def results(op, arguments, function=None):
    outputs = floats_of(as_tuple((function or function_of(op))(**arguments)))
    return *outputs, *torch.autograd.grad(sum(out.sum() for out in outputs), [arguments["x"], arguments["weight"]])


def flops_of(op, rows, gradients=2):
    forward, backward = HIDDEN + TEACHER_HIDDEN * (op == DISTILLATION), gradients * HIDDEN
    depths = [forward, forward + backward] if op == LOG_PROBS else [forward + backward]
    return [2 * rows * CLASSES * depth for depth in depths]


def drops(backend):
    return backend.plugin != "reference" or backend.device == "cpu"


@pytest.mark.parametrize("kept", [SOME, []], ids=["some", "none"])
@each_op
def test_only_the_kept_rows_and_one_more_are_multiplied(backend, flops, op, kept):
    arguments = head(op, backend.device, kept)
    function_of(op)(**arguments)  # a self-test would be counted
    flops.clear()
    check_call(op, arguments)
    assert flops == flops_of(op, len(kept) + 1 if drops(backend) else 12)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (LOSS, {"label_smoothing": 0.1, "z_loss": 0.01, "dtype": torch.float16}),
        (LOSS, {"reduction": "none", "ignore_index": 0}),
        (LOSS, {"reduction": "sum", "trained": ["weight"]}),
        (LOG_PROBS, {"dtype": torch.float16, "ignore_index": 0, "trained": ["x"]}),
        (LOG_PROBS, {"trained": []}),
        (DISTILLATION, {"reduction": "none", "ignore_index": 0}),
        (DISTILLATION, {"dtype": torch.float16, "trained": ["x"]}),
    ],
    ids=str,
)
def test_the_options(backend, op, options):
    weights = {"class_weight": torch.rand(CLASSES).to(backend.device)} if op == LOSS else {}
    check_call(op, head(op, backend.device, **options, **weights))


def test_a_short_chunk_of_several_tiles_across(triton_backend):
    arguments = head(LOG_PROBS, triton_backend.device, [0], rows=6) | {"bias": None}
    arguments["weight"] = torch.randn(4200, HIDDEN, device=triton_backend.device) / 8
    check_call(LOG_PROBS, with_grad(LOG_PROBS, arguments))


@pytest.mark.parametrize(("name", "row"), [("x", 5), ("weight", 3)])
@each_op
def test_nan_spreads_as_if_every_row_were_multiplied(backend, op, name, row):
    arguments = head(op, backend.device)
    arguments[name].data[row, 3] = math.nan
    found = results(op, arguments)
    with pytest.MonkeyPatch.context() as patch, opdock.use("reference"):
        patch.setattr(kept_rows, "_FEW", 0)
        expected = results(op, arguments)
    assert expected[-1].isnan().any()
    assert all(torch.equal(ours.isnan(), theirs.isnan()) for ours, theirs in zip(found, expected, strict=True))


@pytest.mark.parametrize(("op", "options"), [(LOSS, {"reduction": "none"}), (LOG_PROBS, {})], ids=str)
def test_an_unchecked_bad_target_is_kept(backend, unchecked_indices, op, options):
    arguments = head(op, backend.device, **options)
    arguments["target"][5] = CLASSES
    assert as_tuple(function_of(op)(**arguments))[0].isnan().tolist() == [row == 5 for row in range(12)]


@each_op
def test_a_capture_multiplies_every_row(triton_backend, flops, monkeypatch, op):
    arguments = head(op, triton_backend.device, [1], rows=4)
    function_of(op)(**arguments)
    flops.clear()
    monkeypatch.setattr(registry, "is_capturing", lambda device: True)
    check_call(op, arguments)
    assert flops == flops_of(op, 4)


def test_a_checkpoint_gives_the_same_bits(backend):
    arguments = head(LOG_PROBS, backend.device)
    again = results(
        LOG_PROBS, arguments, lambda **given: checkpoint(llm.fused_linear_log_probs, use_reentrant=False, **given)
    )
    assert all(map(torch.equal, again, results(LOG_PROBS, arguments)))


def test_batched_and_traced_gradients():
    arguments = head(LOSS, "cpu", dtype=torch.float64, reduction="none")
    losses, x, grads = llm.fused_linear_cross_entropy(**arguments), arguments["x"], torch.randn(2, 12).double()

    def backward(grad, batched=False):
        return torch.autograd.grad(losses, x, grad, retain_graph=True, is_grads_batched=batched)[0]

    expected, traced = torch.stack([backward(grad) for grad in grads]), make_fx(backward)(grads[0], False)
    with torch.no_grad():
        torch.testing.assert_close([backward(grads, True), traced(grads[1], False)], [expected, expected[1]])
    assert "nonzero" not in traced.code


@pytest.mark.parametrize(("ignored", "kept"), [(0, 64), (3, 64), (4, 61)])
def test_a_few_ignored_rows_are_not_worth_a_copy(ignored, kept):
    x, target = torch.randn(64, 2), torch.arange(64).clamp(min=ignored - 1) - ignored
    (gathered,) = KeptRows(x, target, -1).gather(x)
    assert len(gathered) == kept and (gathered is x) == (kept == 64)


@pytest.mark.parametrize(
    ("rows", "trained", "expected"),
    [(2048, ["x", "weight"], False), (4096, ["x", "weight"], True), (4096, [], False), (8192, [], True)],
)
def test_only_a_large_head_is_worth_a_sync(monkeypatch, rows, trained, expected):
    monkeypatch.setattr(kept_rows, "LEAST_WORK", LEAST_WORK)
    x, weight = (torch.empty(count, 1024, device="meta") for count in (rows, 151936))
    args = CATALOGUE[LOSS].clean((x, weight, torch.empty(rows, dtype=torch.int64, device="meta")))
    assert KeptRows.worth_a_sync(CATALOGUE[LOSS].call(args, frozenset(trained))) is expected


def test_a_template_knows_where_a_sync_begins_to_pay(triton_backend, flops, monkeypatch):
    monkeypatch.setattr(kept_rows, "LEAST_WORK", 13 * CLASSES * HIDDEN)
    planned, plan_rows = [], simt_loss.plan_rows
    monkeypatch.setattr(simt_loss, "plan_rows", lambda *args, **flags: planned.append(1) or plan_rows(*args, **flags))
    for rows in (9, 10, 11, 12, 13, 14, 15):
        planned.clear()
        check_call(LOSS, head(LOSS, triton_backend.device, [1, 2], rows, trained=[]))
        assert flops[-1:] == flops_of(LOSS, rows if rows < 13 else 3, 0)
    assert planned == []
