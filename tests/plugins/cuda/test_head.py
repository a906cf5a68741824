"""Hopper's head. Without that GPU its Triton kernels are interpreted, around products in plain torch.

The last tests are of the portable head on any GPU, at a size where it counts its ignored rows on the host.
"""

import math

import pytest
import torch

import opdock
from opdock import simt
from opdock.ops import llm
from opdock.runtime.base import caches
from opdock.runtime.schema.spec import CATALOGUE
from opdock_cuda.head import cross_entropy, log_probs, rows
from support.backends import HAS_GPU, runs_gluon
from support.cases import as_tuple, check_call, function_of, with_grad
from support.head_products import PlainProducts
from support.oracles import floats_of, run_oracle

LOSS, LOG_PROBS = OPS = "llm.fused_linear_cross_entropy", "llm.fused_linear_log_probs"
DISTILLATION = "llm.fused_linear_distillation"
LARGE = 12288, 4096, 8001  # rows, hidden and classes
CHIP = {"warp_size": 32, "cores": 3, "shared_memory": 232448}
DEVICE = "cuda" if HAS_GPU else "cpu"
each_op = pytest.mark.parametrize("op", OPS)


def kernels():
    portable = simt.kernels()[LOSS]
    return cross_entropy.kernel(simt.Launch, PlainProducts(), portable), log_probs.kernel(simt.Launch, PlainProducts())


@pytest.fixture(autouse=True)
def _on_the_head(monkeypatch, request):
    if "triton_backend" in request.fixturenames:
        yield
        return
    if HAS_GPU and not runs_gluon():
        pytest.skip("needs an H100 or H200 and Triton 3.6 or later, or no GPU")
    if not HAS_GPU:
        request.getfixturevalue("scratch_registry")
        for name in ("_GATHERED", "_SCATTERED"):  # few programs, for the interpreter
            monkeypatch.setattr(rows, name, 128)
        for op, kernel in zip(OPS, kernels(), strict=True):
            on_chip = opdock.plugin.Kernel(
                lambda call, _, k=kernel: k.plan(call, CHIP), kernel.forward, kernel.backward
            )
            opdock.register_kernel(
                op, on_chip, name="head/gluon", device_type="cpu", dtypes=["bfloat16"], evidence="hardware"
            )
    opdock.set_default("cuda/gluon" if HAS_GPU else "head/gluon", strict=True)
    caches.invalidate()
    yield
    caches.invalidate()


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 128 rows, or of as many classes as the gradients leave room for."""
    for module, name in ((cross_entropy, "CHUNK_BYTES"), (log_probs, "CHUNK_BYTES"), (rows, "PARTS_BYTES")):
        monkeypatch.setattr(module, name, 1)


def on_device(op, x, weight, target, trained=None, **options):
    tensors = {"x": x.to(DEVICE, torch.bfloat16), "weight": weight.to(DEVICE, torch.bfloat16)}
    return with_grad(op, tensors | {"target": torch.as_tensor(target).to(DEVICE)} | options, trained)


def head(op, count, hidden, classes, ignored=0.0, **options):
    """The first or last class leads clearly, so that rounding cannot change `is_top1`. Few rows share a target: their
    terms of the weight's gradient would cancel, and leave only their roundings."""
    x, weight = torch.randn(count, hidden) / 4, torch.randn(classes, hidden).tanh() / hidden
    x[0::2], x[1::2], weight[0], weight[-1] = x[0::2] + 1, x[1::2] - 1, 1.25 / hidden, -1.25 / hidden
    target = torch.randperm(max(count, classes - 1))[:count] % (classes - 1)
    target[1] = classes - 1
    return on_device(op, x, weight, target.where(torch.rand(count) >= ignored, -100), **options)


def with_logits(op, logits, target, **options):
    """x is the identity, so the weight's gradient is that of the logits."""
    weight = torch.zeros(logits.shape[1], 8)
    weight[:, : len(logits)] = logits.T
    return on_device(op, torch.eye(8)[: len(logits)], weight, target, ["weight"], **options)


@pytest.mark.thorough(only=r"-0\.0\]")
@pytest.mark.parametrize("ignored", [0.0, 0.7, 1.0])
@each_op
def test_several_chunks_of_ragged_tiles(small_chunks, op, ignored):
    arguments = head(op, 270, 264, 700, ignored)
    plan = opdock.explain(op, **arguments).plan
    assert (plan.forward if op == LOSS else plan.backward).rows.chunks.steps > 1
    check_call(op, arguments)


@each_op
def test_split_sums(op):
    check_call(op, head(op, 130, 264, 4200, 0.01))


@pytest.mark.parametrize("trained", [[], ["x"], ["weight"]], ids=str)
@each_op
def test_frozen_inputs(op, trained):
    check_call(op, head(op, 9, 16, 300, 0.3, trained=trained))


@pytest.mark.thorough(only="sum|none-None")
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_losss_options(reduction, softcap):
    weights = torch.rand(300, device=DEVICE).index_fill(0, torch.tensor([299], device=DEVICE), 0)
    options = {"reduction": reduction, "softcap": softcap, "z_loss": 0.01, "class_weight": weights, "logit_scale": 0.6}
    check_call(LOSS, head(LOSS, 9, 16, 300, 0.3, **options))


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_log_probabilities_options(softcap):
    arguments = head(LOG_PROBS, 9, 16, 300, softcap=softcap, temperature=0.7, logit_scale=0.6, ignore_index=299)
    check_call(LOG_PROBS, arguments | {"target": arguments["target"].short()})


@pytest.mark.thorough(only=r"-3000|10000")
@pytest.mark.parametrize("offset", [0, -3000, 2**17])
@pytest.mark.parametrize("loss", [60, 70, 1e4, 1e30])
def test_a_loss_beyond_the_range_of_the_powers(loss, offset):
    logits = torch.randn(4, 600) + offset
    logits[1, 5], logits[2, 590] = offset - loss, offset + loss
    check_call(LOSS, with_logits(LOSS, logits, [3, 5, 300, -100], reduction="none"))


def test_a_z_loss_that_cancels_the_targets_factor():
    check_call(LOSS, with_logits(LOSS, torch.tensor([[-4.0, -1e4]]), [0], z_loss=0.125))


def test_nearly_certain_rows_keep_their_relative_precision():
    logits, tops = torch.randn(4, 700), [0, 300, 699, 7]
    logits[range(4), tops] = 20
    arguments = with_logits(LOG_PROBS, logits, [*tops[:3], 410], temperature=0.7)
    outputs, grads = llm.fused_linear_log_probs(**arguments)[:2], torch.tensor([[1.0, 0, 1, 0], [0, 1, -1, 1]])
    (gradient,) = torch.autograd.grad(outputs, arguments["weight"], list(grads.to(DEVICE)))
    exact, gradients = run_oracle(LOG_PROBS, arguments, grads)
    torch.testing.assert_close([out.cpu().double() for out in outputs], list(exact[:2]), rtol=3e-2, atol=1e-30)
    torch.testing.assert_close(gradient.cpu().double(), gradients["weight"], rtol=3e-2, atol=1e-30)


def test_the_first_of_equal_logits_is_the_argmax():
    logits = torch.randn(1, 700).clamp(max=2).repeat(5, 1)
    logits[:, [300, 301, 400, 699]] = 3
    found = check_call(LOG_PROBS, with_logits(LOG_PROBS, logits, [300, 301, 400, 699, 0]))
    assert found[2].tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("planted", ["weight", "an ignored row", "a kept row"])
@each_op
def test_nan_spreads_as_in_the_reference(op, planted):
    arguments = head(op, 200, 8, 40)
    arguments["target"][2:] = -100
    arguments["weight" if planted == "weight" else "x"].data[150 if "ignored" in planted else 1, 3] = math.nan

    def pattern():
        outputs = floats_of(as_tuple(function_of(op)(**arguments)))
        gradients = torch.autograd.grad(sum(out.sum() for out in outputs), [arguments["x"], arguments["weight"]])
        return [tensor.isnan() for tensor in (*outputs, *gradients)]

    with opdock.use("reference"):
        expected = pattern()
    assert expected[-1].any() and all(map(torch.equal, pattern(), expected))


@pytest.mark.skipif(HAS_GPU, reason="the plain products count the work")
@each_op
def test_ignored_rows_are_not_multiplied(op, monkeypatch):
    monkeypatch.setattr(PlainProducts, "multiplied", 0)
    function_of(op)(**head(op, 500, 8, 40, 0.8))
    assert PlainProducts.multiplied == 128 * 40


@pytest.mark.parametrize(("hidden", "classes", "chunk"), [(4096, 128256, 16896), (1024, 151936, 16896)])
def test_a_chunk_of_classes_fits_in_256_mib_and_the_room_of_the_gradients(hidden, classes, chunk):
    x, weight = (torch.empty(count, hidden, dtype=torch.bfloat16, device="meta") for count in (16384, classes))
    args = CATALOGUE[LOG_PROBS].clean((x, weight, torch.empty(16384, dtype=torch.int64, device="meta")))
    plan = kernels()[1].plan(CATALOGUE[LOG_PROBS].call(args, frozenset(["x", "weight"])), CHIP | {"cores": 132})
    chunks = plan.backward.rows.chunks
    assert 2 * chunks.height * chunks.width <= 2**28 + x.nbytes + weight.nbytes
    assert chunks.width // 128 * (hidden // 256) % 132 in (0, *range(100, 132))  # whole waves, or nearly


@each_op
def test_a_new_token_count_is_not_planned_again(op, monkeypatch):
    planned, plan = [], rows.Rows.plan
    monkeypatch.setattr(rows.Rows, "plan", lambda *args: planned.append(args[1].rows) or plan(*args))
    for count in (9, 10, 11):
        planned.clear()
        check_call(op, head(op, count, 16, 40))
    assert planned == []


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(5000, 520, 9001, 0.0), (9000, 1024, 32000, 0.6), (3, 4096, 50000, 0.0)], ids=str)
@each_op
def test_more_tiles_than_cores_give_the_same_bits_in_a_graph_with_other_targets(op, sizes):
    arguments, stream, graph = head(op, *sizes), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    grads = [torch.randn_like(out) for out in floats_of(as_tuple(function_of(op)(**arguments)))]

    def step(given):
        outputs = floats_of(as_tuple(function_of(op)(**given)))
        gradients = torch.autograd.grad(outputs, [given["x"], given["weight"]], [g.to(outputs[0].dtype) for g in grads])
        return [tensor.detach() for tensor in (*outputs, *gradients)]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(arguments := with_grad(op, arguments))
    with torch.cuda.graph(graph, stream=stream):
        captured = step(arguments)
    for _ in range(3):
        graph.replay()
        found = step(with_grad(op, arguments))
        assert all(map(torch.equal, captured, found))
        with opdock.use("reference"):
            exact = step(with_grad(op, arguments | {name: arguments[name].double() for name in ("x", "weight")}))
        for ours, right in zip(found, exact, strict=True):
            assert (ours - right).norm() <= 2**-7 * right.norm()
        arguments["target"][torch.rand(sizes[0]) < 0.4] = -100


def large_portable_head(op):
    """Its arguments with 70% of the targets ignored, the targets' name, and a function for its results."""
    count, hidden, classes = LARGE
    arguments, name = head(LOSS, count, hidden, classes, 0.7), "labels" if op == DISTILLATION else "target"
    arguments[name] = arguments.pop("target")
    if op == DISTILLATION:
        arguments["teacher_x"] = torch.randn(count, 256, dtype=torch.bfloat16, device=DEVICE)
        arguments["teacher_weight"] = torch.randn(classes, 256, dtype=torch.bfloat16, device=DEVICE) / 16
    else:
        arguments |= {key: arguments[key].detach().half() for key in ("x", "weight")}
    # A mean's gradients would underflow fp16.
    grads = torch.randn(2, count, device=DEVICE) if op == LOG_PROBS else torch.full((1,), float(count), device=DEVICE)

    def step(given):
        outputs = floats_of(as_tuple(function_of(op)(**given)))
        gradients = torch.autograd.grad(outputs, [given["x"], given["weight"]], list(grads.to(outputs[0].dtype)))
        return [tensor.detach() for tensor in (*outputs, *gradients)]

    opdock.set_default("cuda/triton", strict=True)
    return with_grad(op, arguments), name, step


def assert_near_fp64(op, found, arguments, step):
    wide = {name: value.detach().double() for name, value in arguments.items() if value.is_floating_point()}
    with opdock.use("reference"):
        exact = step(with_grad(op, arguments | wide))
    for ours, right in zip(found, exact, strict=True):
        assert (ours - right).norm() <= 2**-7 * right.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("op", [*OPS, DISTILLATION])
def test_a_large_portable_head_leaves_ignored_rows_out(triton_backend, monkeypatch, op):
    arguments, name, step = large_portable_head(op)
    assert opdock.explain(op, **arguments).plan.drops_ignored
    first, heights, start = step(arguments), [], opdock.plugin.ChunkedHead.__init__

    def counted(self, x, *args, **options):
        heights.append(len(x))
        start(self, x, *args, **options)

    monkeypatch.setattr(opdock.plugin.ChunkedHead, "__init__", counted)
    assert all(map(torch.equal, step(arguments), first))
    ignored = arguments[name] == -100
    assert set(heights) == {int((~ignored).sum()) + 1} and not first[-2][ignored].any()
    assert_near_fp64(op, first, arguments, step)
    arguments[name].fill_(-100)
    assert not any(tensor.any() for tensor in step(arguments)) and heights[-1] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("op", [*OPS, DISTILLATION])
def test_a_large_portable_head_is_captured_and_replayed_with_other_targets(triton_backend, op):
    (arguments, name, step), stream, graph = large_portable_head(op), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(arguments)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(arguments)
    for ignored in (0.0, 0.4):
        others = torch.randperm(LARGE[0]) % LARGE[2]
        arguments[name].copy_(others.where(torch.rand(LARGE[0]) >= ignored, -100))
        graph.replay()
        assert_near_fp64(op, captured, arguments, step)
        assert_near_fp64(op, step(with_grad(op, arguments)), arguments, step)
