"""Ops under many threads while the plugins change, and in a DataLoader's workers."""

import multiprocessing
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opdock
from opdock.ops import graph, llm, moe
from opdock.runtime.dispatch import cache
from support.plugins import CODE, MANIFEST

THREADS, CALLS = 8, 150
SLOW_TO_LOAD = f"import time; time.sleep(0.02)\n{CODE}"


@pytest.fixture
def eager_switching(monkeypatch):
    """Threads take turns every few instructions, and the bound kernels' caches overflow all the time."""
    for bound in ("_LAYOUTS", "_SIZES", "_SIZES_WITH_TEMPLATES", "_TEMPLATES"):
        monkeypatch.setattr(cache, bound, 2)
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def check_some_ops(dice):
    generator = torch.Generator().manual_seed(dice.getrandbits(32))
    x = torch.randn(dice.randint(1, 20), 4, generator=generator).requires_grad_()
    wide = x.detach().double().requires_grad_()
    out, exact = llm.swiglu(x, x), wide * wide * wide.sigmoid()
    torch.testing.assert_close(out, exact.float())
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], torch.autograd.grad(exact.sum(), wide)[0].float())
    ids = torch.randint(len(x), (2, 9), generator=generator)
    assert moe.histogram(ids[0], len(x)).tolist() == [ids[0].tolist().count(n) for n in range(len(x))]
    sums = graph.spmm(graph.Graph.from_edge_index(ids, len(x)), "copy_lhs", "sum", x)
    torch.testing.assert_close(sums, torch.zeros_like(wide).index_add(0, ids[1], wide[ids[0]]).float())


def test_eight_threads_call_ops_while_plugins_load_and_choices_change(site, add_swiglu, eager_switching):
    names = [f"slow{number}" for number in range(4)]
    for name in names:
        site.add(name, MANIFEST.replace("hardware", "simulated"), SLOW_TO_LOAD)  # so each is self-tested, too
    site.add("faulty", MANIFEST + "priority = 9", "import time; time.sleep(0.02); raise OSError('no driver')")
    site.discover()
    start, served = threading.Barrier(THREADS + 1), set()

    def work(seed):
        dice = random.Random(seed)
        start.wait()
        for _ in range(CALLS):
            asked = dice.choice([*names, "reference", None])
            with opdock.use(asked), opdock.record() as calls:
                check_some_ops(dice)
            assert [call.op for call in calls] == ["llm.swiglu", "moe.histogram", "graph.spmm"]
            assert asked in (calls[0].plugin, None)
            served.add(calls[0].plugin)

    with ThreadPoolExecutor(THREADS) as pool:
        workers, added = [pool.submit(work, seed) for seed in range(THREADS)], 0
        start.wait()
        while added < 40 and not all(worker.done() for worker in workers):
            add_swiglu(f"late{added}", priority=added + 1)
            opdock.set_default(["auto", "reference", names[0]][added % 3])
            threading.Event().wait(0.01)
            added += 1
        for worker in workers:
            worker.result()
    assert served >= {*names, "reference"} and "faulty" not in served
    opdock.set_default()
    assert opdock.explain(llm.swiglu, torch.ones(1, 4), torch.ones(1, 4)).plugin == f"late{added - 1}"
    with opdock.record() as calls:
        check_some_ops(random.Random(0))
    assert calls[0].plugin == f"late{added - 1}"  # no thread left an older choice in a cache


LOADER = """
import sys, torch, opdock
from opdock.ops import graph, llm


class Graphs(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        nodes = index + 2
        ring = graph.Graph(torch.arange(nodes), torch.arange(nodes).roll(-1), nodes).prepare()
        x = torch.arange(float(nodes))[:, None]
        with opdock.record() as calls:
            gated = llm.swiglu(x, x)
        return ring, x, gated, graph.spmm(ring, "copy_lhs", "sum", x), calls[0].plugin


if __name__ == "__main__":
    Graphs()[0]  # the parent has loaded the plugin, and filled its caches
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": sys.argv[1], "timeout": 200}
    for ring, x, gated, moved, plugin in torch.utils.data.DataLoader(Graphs(), **options):
        torch.testing.assert_close(gated, x * x * x.sigmoid())
        assert torch.equal(moved, x.roll(1, 0)) and torch.equal(graph.spmm(ring, "copy_lhs", "sum", x), moved)
        print(plugin)
"""


def starts_by(method):
    return pytest.mark.skipif(method not in multiprocessing.get_all_start_methods(), reason=f"needs {method}")


@pytest.mark.parametrize("method", [pytest.param(method, marks=starts_by(method)) for method in ("fork", "spawn")])
@pytest.mark.thorough(only=r"spawn")
def test_a_data_loaders_workers_call_ops_and_send_graphs(site, method):
    site.add("quick")
    (site.folder / "train.py").write_text(LOADER)
    result = site.python(site.folder / "train.py", method, OPDOCK_DISABLE="cpu")
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["quick"] * 6


HELD_UP = f"import __main__; __main__.loading.set(); __main__.release.wait()\n{CODE}"
FORK_AMID = """
import os, signal, threading, time, torch, opdock

def call():
    with opdock.record() as calls:
        opdock.ops.llm.swiglu(torch.ones(1), torch.ones(1))
    return calls[0].plugin

loading, release = threading.Event(), threading.Event()
threading.Thread(target=call).start()
loading.wait()
if (child := os.fork()) == 0:
    signal.alarm(30)
    print(call(), *(plugin.reason for plugin in opdock.plugins() if plugin.name == "held"), flush=True)
    os._exit(0)
release.set()
os.waitpid(child, 0)
print(call())
"""


@starts_by("fork")
def test_a_child_waits_for_no_thread_of_its_parent(site):
    site.add("held", code=HELD_UP)
    result = site.python("-c", FORK_AMID, OPDOCK_DISABLE="cpu")
    in_the_child = "reference another thread was loading it when this process was forked"
    assert result.stdout.splitlines() == [in_the_child, "held"], result.stderr
