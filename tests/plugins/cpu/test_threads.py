"""The kernels use as many threads as torch, give the same bits on any number, and work after a fork."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opdock
from opdock.ops import graph, llm
from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.schema.samples import in_order, maker
from opdock.runtime.schema.spec import CATALOGUE
from support.installing import run

# torch's own matmuls, which the fused loss calls, may round differently on other numbers of threads.
OPS = sorted({capability.op for capability in opdock.capabilities(plugin="cpu")} - {"llm.fused_linear_cross_entropy"})


@pytest.fixture
def on_threads():
    def each(step, counts=(1, 3)):
        found = []
        for count in counts:
            torch.set_num_threads(count)
            found.append(step())
        return found

    before = torch.get_num_threads()
    yield each
    torch.set_num_threads(before)


def with_gradients(function, *arguments):
    arguments = [t.detach().requires_grad_() if torch.is_tensor(t) and t.is_floating_point() else t for t in arguments]
    outputs = function(*arguments)
    outputs = [t for t in (outputs if isinstance(outputs, tuple) else [outputs]) if t is not None]
    leaves = [t for t in arguments if torch.is_tensor(t) and t.requires_grad]
    return [*outputs, *(torch.autograd.grad(outputs, leaves, outputs) if leaves else ())]


@pytest.mark.parametrize("op", OPS)
def test_the_same_bits_on_any_number(op, on_threads):
    spec = CATALOGUE[op]
    is_integer = not spec.gradient_of
    make = maker(torch.int32 if is_integer else torch.float32)
    sample = in_order(spec, spec.workload(make, 70001 if is_integer else 3001, width=50))
    trained = [name for name in spec.gradient_of if sample[spec.names.index(name)] is not None]

    def function(*leaves):
        given = dict(zip(spec.names, sample, strict=True)) | dict(zip(trained, leaves, strict=True))
        return FUNCTIONS[op](**given)

    one, many = on_threads(lambda: with_gradients(function, *(sample[spec.names.index(name)] for name in trained)))
    torch.testing.assert_close(one, many, rtol=0, atol=0)


def test_a_hub_that_threads_share(on_threads):
    src, dst = torch.randint(50, (2, 60_000)) * (torch.rand(2, 60_000) < 0.3)
    g, x = graph.Graph(src, dst, 50), torch.randn(50, 2, 9)

    def layers(x):
        return graph.spmm(g, "copy_lhs", "mean", graph.gatv2_attention(g, x, x, x[0]))

    torch.testing.assert_close(*on_threads(lambda: with_gradients(layers, x)), rtol=0, atol=0)


def test_calls_from_several_threads_at_once():
    inputs = torch.randn(6, 400, 500)
    expected = [with_gradients(llm.rms_norm, x, x[0]) for x in inputs]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: with_gradients(llm.rms_norm, x, x[0]), inputs))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


FORK = """
import os, signal, torch, opdock
from opdock.ops import llm
opdock.set_default("cpu", strict=True)
torch.set_num_threads(1)
x = torch.randn(512, 1024)
count = lambda: len(os.listdir("/proc/self/task"))
before = count()
expected = llm.swiglu(x, x).numpy().tobytes()
print(count() - before)
torch.set_num_threads(3)
before = count()
llm.swiglu(x, x)
print(count() - before, flush=True)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(llm.swiglu(x, x).numpy().tobytes() != expected)
print(os.waitpid(child, 0)[1], int(llm.swiglu(x, x).numpy().tobytes() != expected))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_starts_the_threads_that_torch_allows_and_survives_a_fork():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert run(sys.executable, "-c", FORK, env=environment).split() == ["0", "2", "0", "0"]


FORK_BEFORE_LOADING = """
import os, signal, torch, opdock
torch.set_num_threads(3)
x = torch.randn(512, 1024)
expected = torch.nn.functional.silu(x).mul(x).numpy()
if (child := os.fork()) == 0:
    signal.alarm(60)
    with opdock.use("cpu", strict=True):
        os._exit(int(abs(opdock.ops.llm.swiglu(x, x).numpy() - expected).max() > 1e-5))
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there does it use torch's threads")
def test_it_survives_a_fork_from_before_it_was_loaded():
    assert run(sys.executable, "-c", FORK_BEFORE_LOADING).split() == ["0"]
