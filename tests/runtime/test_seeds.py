"""Random ops: the seed that core draws, and `uniform`."""

import io
import os
import subprocess
import sys
import uuid

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.plugin import Kernel, like, uniform

pytestmark = pytest.mark.usefixtures("scratch_registry", "fresh_compiler")
_names = (f"seeded.op{uuid.uuid4().hex}" for _ in range(1000))  # the compiler's cache on disk goes by an op's name
SEEDS, POSITIONS = [0, 1, 2**32 + 5, 2**62 - 1, -7], [0, 1, 2, 77, 2**31 - 1, 2**32, 2**40 + 3, 2**63 - 1]


def philox(seed, position):
    """The first word of Philox4x32-10, in Python's integers."""
    word = 2**32
    counter, key = [position % word, position // word, 0, 0], [seed % word, seed // word % word]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * counter[0], word), divmod(0xCD9E8D57 * counter[2], word)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % word, (key[1] + 0xBB67AE85) % word]
    return counter[0]


def expected_uniform(seed, positions):
    words = [philox(seed, position) for position in positions]
    return torch.tensor([word if word < 2**31 else 2**32 - 1 - word for word in words]).float() * 4.6566127342e-10


def test_uniform_is_philox():
    assert philox(0, 0) == 0x6627E8D5  # Random123's known answer
    for seed in SEEDS:
        assert torch.equal(uniform(torch.tensor(seed), torch.tensor(POSITIONS)), expected_uniform(seed, POSITIONS))
    numbers = uniform(torch.tensor(3), torch.arange(100_000, dtype=torch.int32).view(100, -1))
    assert (numbers.shape, numbers.dtype) == ((100, 1000), torch.float32)
    assert 0 <= numbers.min() < numbers.max() < 1
    assert (numbers.histc(10, 0, 1) - 10_000).abs().max() < 400
    with pytest.raises(TypeError, match="`seed` is None; expected an int64 tensor"):
        uniform(None, torch.arange(3))
    with pytest.raises(TypeError, match=r"`positions` is torch.float32 \[3\]"):
        uniform(torch.tensor(3), torch.ones(3))


_TRITON = f"""
import sys, torch, triton, triton.language as tl
from opdock.plugin import uniform

@triton.jit
def rand(seed, positions, out):
    lanes = tl.arange(0, 1024)
    tl.store(out + lanes, tl.rand(tl.load(seed), tl.load(positions + lanes)))

device = sys.argv[1]
for seed in {SEEDS}:
    for positions in (torch.arange(1024, dtype=torch.int32), torch.tensor({POSITIONS} * 128)):
        on_host = uniform(torch.tensor(seed), positions)
        given = torch.tensor(seed, device=device), positions.to(device)
        rand[(1,)](*given, out := torch.empty(1024, device=device))
        assert torch.equal(out.cpu(), on_host) and torch.equal(uniform(*given).cpu(), on_host)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_uniform_has_the_bits_of_tritons_rand(device, tmp_path):
    pytest.importorskip("triton", minversion="3.6")  # an older tl.rand treats int64 positions otherwise
    (script := tmp_path / "bits.py").write_text(_TRITON)
    variables = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    subprocess.run([sys.executable, script, device], env=variables, check=True)


def scale_of(x, p, seed):
    return (uniform(seed, torch.arange(x.numel(), device=x.device).view(x.shape)) >= p).to(x.dtype) / (1 - p)


def samples(make):
    yield "empty", {"x": make(0, 3), "p": 0.5}
    yield "plain", {"x": make(4, 33), "p": 0.5}
    yield "off", {"x": make(5), "p": 0.0}


def define(way="reference", device="cpu", wrong=False):
    declared = {"backward": lambda call, grad, seed: (grad * scale_of(grad, call["p"], seed),), "saves": ["seed"]}

    @opdock.define_op(
        next(_names),
        seed="seed",
        random_if=lambda args: args["p"] > 0,
        samples=samples,
        **(declared | {"outputs": {"y": like("x")}} if way == "backward" else {}),
    )
    def dropout(x: Tensor, p: float = 0.5, seed: Tensor | None = None) -> Tensor:
        return x * scale_of(x, p, seed) if p else x.clone()

    def forward(plan, x, p, seed):
        return (x * scale_of(x, p, seed % 2**32 if wrong else seed) if p else x.clone(),)

    def backward(p, grad, seed):
        return (grad * scale_of(grad, p, seed) if p else grad.clone(),)

    if way == "kernel":
        kernel = Kernel(lambda call, chip: call["p"], forward, backward)
        opdock.register_kernel(dropout, kernel, name="mylib", device_type=device, dtypes=[torch.float32])
    return dropout


RUNNERS = {
    "eager": lambda f: f,
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "reentrant": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
    "aot_eager": lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
    "compiled-checkpoint": lambda f: RUNNERS["aot_eager"](RUNNERS["checkpoint"](f)),
    "inductor": lambda f: torch.compile(f, fullgraph=True, dynamic=True),
}


@pytest.mark.thorough(only="aot_eager|compiled-checkpoint")
@pytest.mark.parametrize(
    ("way", "runner"),
    [
        *(("kernel", name) for name in RUNNERS),
        *((w, r) for w in ("reference", "backward") for r in ("eager", "checkpoint", "aot_eager")),
    ],
)
def test_each_call_draws_anew_and_backward_gets_its_seed(way, runner):
    dropout = define(way)
    twice = RUNNERS[runner](lambda x: dropout(x) + 2 * dropout(x))
    found = []
    for seed, size in ((1, 200), (None, 200), (1, 200), (1, 300)):
        if seed:
            torch.manual_seed(seed)
        x = torch.ones(size, requires_grad=True)
        (y := twice(x)).sum().backward()
        assert set(y.tolist()) == {0, 2, 4, 6}  # two calls that were merged would give only 0 and 6
        assert torch.equal(x.grad, y)
        found.append(y)
    assert torch.equal(found[0], found[2])
    assert not torch.equal(found[0], found[1])


def test_a_given_seed_decides_and_nothing_else_moves_the_generator():
    dropout, x, state = define("kernel"), torch.ones(8), torch.get_rng_state()
    assert torch.equal(dropout(x, seed=torch.tensor(9)), (expected_uniform(9, range(8)) >= 0.5) * 2.0)
    assert torch.equal(dropout(x, 0.0), x)
    assert opdock.explain(dropout, x).plugin == "mylib"
    assert torch.equal(torch.get_rng_state(), state)


def test_an_exported_program_draws_for_each_run():
    dropout = define()

    class Model(torch.nn.Module):
        def forward(self, x):
            return dropout(x)

    torch.export.save(torch.export.export(Model(), (x := torch.ones(99),)), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.manual_seed(0)
    first, second = loaded(x), loaded(x)
    torch.manual_seed(0)
    assert torch.equal(first, dropout(x))
    assert not torch.equal(first, second)


def test_torch_func_treats_it_as_dropout():
    dropout, x = define(), torch.ones(2, 99)
    grad, y = torch.func.grad(lambda x: ((y := dropout(x)).sum(), y), has_aux=True)(x)
    assert torch.equal(grad, y)
    assert torch.equal(*torch.vmap(dropout, randomness="same")(x))
    assert not torch.equal(*torch.vmap(dropout, randomness="different")(x))


def test_the_checks_tell_a_right_kernel_from_one_that_cuts_the_seed(logged_warnings):
    opdock.testing.check_op(define("kernel"))
    wrong = define("kernel", wrong=True)
    wrong(torch.ones(9))
    assert "failed its self-test" in logged_warnings()[0]


def test_a_seed_excuses_no_other_draw():
    @opdock.define_op(next(_names), seed="seed")
    def noisy(x: Tensor, seed: Tensor | None = None) -> Tensor:
        return x + torch.rand_like(x)

    with pytest.raises(RuntimeError, match=r"is random .* declare a `seed`"):
        noisy(torch.ones(3))


@pytest.mark.parametrize(
    ("seed", "kind", "message"),
    [
        (3, TypeError, "`seed` has type int; expected a tensor or None"),
        (torch.tensor(3.0), TypeError, "`seed` has dtype torch.float32; expected int64"),
        (torch.tensor([3]), ValueError, r"`seed` has shape \[1\]; expected no dimensions"),
    ],
)
def test_a_bad_seed(seed, kind, message):
    with pytest.raises(kind, match=message):
        define()(torch.ones(3), seed=seed)


@pytest.mark.gpu
def test_the_host_never_waits_and_each_replay_of_a_cuda_graph_differs():
    dropout, x = define("kernel", "cuda"), torch.ones(999, device="cuda")
    dropout(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        dropout(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dropout(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert set(y.tolist()) == {0, 2}
    assert not torch.equal(first, y)
