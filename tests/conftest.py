"""Without a GPU the suite runs the cuda plugin's kernels in Triton's interpreter, as the plugin `interpreter`.

The simulator changes a process for good, so `pytest --simulator NAME` runs that device's folders and nothing else.
"""

import gc
import logging
import os
import re
import sys
from collections import Counter
from pathlib import Path

for variable in [name for name in os.environ if name.startswith("OPDOCK_")]:
    del os.environ[variable]
os.environ.setdefault("DGLBACKEND", "pytorch")  # or DGL's first import writes a file in the home folder

import pytest
import torch
from hypothesis import HealthCheck, settings

import opdock
from opdock.runtime.base import caches, environment
from opdock.runtime.execution import assertions
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE
from support import backends
from support.plugins import Site

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if not hasattr(torch.jit, "script"):  # PyG 2.8 cannot be imported without it, so its tests skip as if it were absent
    sys.modules["torch_geometric"] = None
pytest_plugins = ["opdock.testing.pytest_plugin"]
gc.set_threshold(100_000)  # the usual 700 walks torch, transformers and every collected test again and again
if "TORCH_TRACE" not in os.environ:
    # pytest gives a handler to each logger that does not propagate. If this one has any, compiles dump their graphs.
    logging.getLogger("torch.__trace").handlers.clear()
    logging.getLogger("torch.__trace").propagate = True
TESTS = Path(__file__).parent
SIMULATED = {"npu": ("simulator", "plugins/ascend/simulated"), "musa": ("plugins/musa/simulated",)}


def simulator_of(path):
    found = (name for name, folders in SIMULATED.items() for folder in folders if path.is_relative_to(TESTS / folder))
    return next(found, None)


def pytest_addoption(parser):
    parser.addoption("--simulator", choices=list(SIMULATED), help="run the tests of this simulated device")
    parser.addoption("--thorough", action="store_true", help="also run the tests that are too slow for every run")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if name := config.getoption("--simulator"):
        config.option.opdock_simulate = True
        opdock.testing.simulate(name)
    elif not backends.HAS_GPU:
        backends.install_interpreter()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_ignore_collect(collection_path, config):
    elsewhere = simulator_of(collection_path) != config.getoption("--simulator")
    return (elsewhere and collection_path.match("test_*.py")) or None


def pytest_collection_modifyitems(config, items):
    def is_slow(item):  # they are left out, as reporting thousands of skips is slow
        return any(re.search(mark.kwargs.get("only", ""), item.name) for mark in item.iter_markers("thorough"))

    def is_native(item):
        return hasattr(item, "callspec") and item.callspec.params.get("backend") is backends.NATIVE

    def suits_native(item):  # those kernels raise for a bad index, whatever core checks
        return item.path.is_relative_to(TESTS / "ops") and "unchecked_indices" not in item.fixturenames

    items[:] = [item for item in items if not is_native(item) or suits_native(item)]
    if not config.getoption("--thorough"):
        items[:] = [item for item in items if not is_slow(item)]
    if config.getoption("loadgroup", False):
        batch_large_sweeps(items)


def batch_large_sweeps(items):
    """After each test, xdist walks all the groups that it has handed out, and a test with no group counts as one."""
    sizes = Counter(item.function for item in items)
    for position, item in enumerate(items):
        if sizes[item.function] > 200 and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"batch {position // 100}"))


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--thorough"):
        terminalreporter.line("the tests that are too slow for every run were left out; --thorough runs them")
    if not config.getoption("--simulator"):
        terminalreporter.line(f"each simulated device needs a process of its own: --simulator {'|'.join(SIMULATED)}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not backends.HAS_GPU:
        pytest.skip("needs a CUDA device")
    if (name := simulator_of(item.path)) != item.config.getoption("--simulator"):
        pytest.skip(f"needs a process {f'with --simulator {name}' if name else 'without --simulator'}")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Trainer calls `gc.collect`, which would take seconds to walk all that the earlier files have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _same_start(simulator):
    # torch.manual_seed formats the stack for each kind of device that has not started.
    (torch if simulator or backends.HAS_GPU else torch.default_generator).manual_seed(0)
    yield
    opdock.set_default()


@pytest.fixture(autouse=True)
def simulator(pytestconfig):
    """Under --simulator, each test starts on the plain one, and must have taken the races that it caused."""
    simulator = (name := pytestconfig.getoption("--simulator")) and opdock.testing.simulate(name)
    if simulator:
        simulator.configure()
    yield simulator
    assert not simulator or simulator.take_races() == []
    for device in list(assertions._awaited):  # or the next test would get this one's error
        assertions.raise_if_failed(device, wait=True)


@pytest.fixture(params=[backends.REFERENCE, backends.TRITON, backends.NATIVE], ids=lambda backend: backend.plugin)
def backend(request):
    """Runs the test on the reference and on the Triton kernels. Strict, so that a fallback cannot pass.

    The ops' own tests also run on the C++ kernels, which leave fp16 and some ops to the reference.
    """
    if request.param is backends.NATIVE:
        pytest.importorskip("opdock_cpu")
    opdock.set_default(request.param.plugin, strict=request.param is not backends.NATIVE)
    return request.param


@pytest.fixture
def triton_backend():
    opdock.set_default(backends.TRITON.plugin, strict=True)
    return backends.TRITON


@pytest.fixture
def scratch_registry(monkeypatch):
    """The test starts with no plugins, and the plugins and ops that it adds are gone after it."""
    monkeypatch.setattr(registry, "installed", [])
    monkeypatch.setattr(registry, "_registered", {})
    ops = set(CATALOGUE)
    caches.invalidate()
    yield
    caches.invalidate()
    for name in set(CATALOGUE) - ops:
        del CATALOGUE[name]


@pytest.fixture
def site(tmp_path, monkeypatch, scratch_registry):
    monkeypatch.syspath_prepend(tmp_path)
    return Site(tmp_path)


@pytest.fixture
def logged_warnings(caplog, monkeypatch):
    monkeypatch.setattr(environment, "_warned", set())
    caches.invalidate()
    return lambda: [r.getMessage() for r in caplog.records if r.name == "opdock" and r.levelno == logging.WARNING]


@pytest.fixture
def unchecked_indices(monkeypatch):
    """Nothing stops a bad index, so that a test can see what a kernel does until the error arrives."""
    from opdock.simt.common.launch import Profile

    monkeypatch.setattr(Profile, "asserting", {})
    monkeypatch.setattr(assertions, "assert_all", lambda condition, message: None)
    for spec in CATALOGUE.values():
        monkeypatch.setitem(vars(spec), "index_rules", None)
        monkeypatch.setitem(vars(spec), "check_indices", None)
    caches.invalidate()
    yield
    caches.invalidate()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
