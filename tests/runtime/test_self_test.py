"""The self-test of kernels without hardware evidence."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.ops import llm
from opdock.plugin import CompileError, HostStreams, Kernel, Refusal
from support import faults
from support.cases import check_call, with_grad
from support.plugins import CODE, MANIFEST, served_by

SELF_TEST = "opdock-self-test"


@pytest.fixture
def runs(add_swiglu):
    """Registers a right kernel that needs a self-test, and lists the thread of each of its runs."""
    threads = []

    def forward(plan, gate, up):
        threads.append(threading.current_thread().name)
        return faults.swiglu(plan, gate, up)

    add_swiglu("p", forward, faults.swiglu_backward, evidence="compiled", dtypes=[torch.float32, torch.float16])
    return threads


def test_it_runs_once_for_each_dtype_and_once_for_training(runs, logged_warnings):
    x = torch.ones(3)
    assert opdock.explain(llm.swiglu, x, x).plugin == "p" and opdock.supports(llm.swiglu, "cpu") and runs == []
    for rows in (1, 2):
        assert served_by(x=torch.ones(rows, 4)) == "p"
    assert runs == [SELF_TEST, "MainThread", "MainThread"]
    for tensor in [x.half(), x.clone().requires_grad_()] * 2:
        llm.swiglu(tensor, tensor)
    assert (runs.count(SELF_TEST), logged_warnings()) == (3, [])


def test_hardware_evidence_needs_none(add_swiglu):
    add_swiglu("p", lambda plan, gate, up: (gate + 41,), evidence="hardware")
    assert llm.swiglu(torch.ones(()), torch.ones(())) == 42


def test_a_registered_kernels_evidence_is_simulated_by_default(scratch_registry):
    opdock.register_kernel(*faults.gated(), name="p", device_type="cpu", dtypes=[torch.float32])
    assert [capability.evidence for capability in opdock.capabilities(plugin="p")] == ["simulated"]


def raises(plan, gate, up):
    raise LookupError("no such symbol")


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (lambda plan, gate, up: (gate * up,), "`out` is wrong in"),
        (lambda plan, gate, up: (gate[0],), "PluginError: its forward returned"),
        (raises, "LookupError: no such symbol"),
    ],
)
def test_a_wrong_kernel_is_disabled_with_one_warning(add_swiglu, logged_warnings, forward, why):
    add_swiglu("bad", forward, evidence="simulated", priority=1)
    add_swiglu("good")
    assert [served_by(x=torch.randn(rows, 4)) for rows in (1, 2)] == ["good"] * 2
    (warning,) = logged_warnings()
    assert f"bad/default: disabled: it failed its self-test in float32: {why}" in warning
    assert why in opdock.plugins()[0].notes[0]
    with opdock.use("bad", strict=True), pytest.raises(opdock.FallbackError, match="self-test"):
        served_by()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_wrong_backward_never_trains(add_swiglu, fresh_compiler, compiled):
    add_swiglu("p", backward=faults.wrong_gradient()[1].backward, evidence="simulated")
    function = torch.compile(llm.swiglu, fullgraph=True, backend="aot_eager") if compiled else llm.swiglu
    assert served_by() == "p"
    check_call("llm.swiglu", with_grad("llm.swiglu", {"gate": torch.randn(5), "up": torch.randn(5)}), function=function)
    assert "`grad_gate` is wrong" in opdock.plugins()[0].notes[0]


def register(fault, **entries):
    opdock.register_kernel(*fault(), name="p", device_type="cpu", dtypes=[torch.float32], **entries)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (faults.writes_to_an_input, "its forward wrote to `gate`"),
        (faults.writes_before_an_input, "it wrote beside `gate`"),
        (faults.writes_to_its_saved_inputs, "its backward wrote to `gate`, `up`"),
        (faults.writes_to_the_incoming_gradient, "its backward wrote to `grad_out`"),
        (faults.writes_to_a_residual, "its backward wrote to `rstd`"),
    ],
)
def test_a_kernel_that_writes_to_what_it_is_given_never_runs(scratch_registry, logged_warnings, fault, why):
    register(fault)
    tensors = [torch.randn(8, requires_grad=True) for _ in range(3)]
    before = [tensor.clone() for tensor in tensors]
    with opdock.record() as calls:
        (llm.rms_norm if "rstd" in why else llm.swiglu)(*tensors[:2]).backward(tensors[2])
    assert [call.plugin for call in calls] == ["reference"]
    assert all(map(torch.equal, tensors, before))
    (warning,) = logged_warnings()
    assert why in warning


def test_a_copy_made_for_the_kernel_hides_no_write(scratch_registry):
    @opdock.define_op("selftest.negate")
    def negate(x: torch.Tensor) -> torch.Tensor:
        return -x

    kernel = Kernel(lambda call, chip: None, lambda plan, x: (x.neg_(),))
    entries = {"device_type": "cpu", "dtypes": [torch.float32], "requires": {"contiguous": True}}
    opdock.register_kernel(negate, kernel, name="p", **entries)
    x = torch.ones(2, 3)
    assert (negate(x.t()).sum(), negate(x).sum(), x.sum()) == (-6, -6, 6)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        (faults.returns_no_residual, "simulated"),
        (faults.saves_another_residual, "simulated"),
        (faults.backward_does_not_compile, "simulated"),
        (faults.backward_does_not_compile, "hardware"),
    ],
)
def test_a_kernel_that_fails_in_training_still_runs_inference(
    scratch_registry, logged_warnings, fault, evidence, reentrant
):
    def twice(x, weight):
        return llm.rms_norm(llm.rms_norm(x, weight), weight)

    register(fault, evidence=evidence)
    x, weight, grad = torch.randn(3, 8), torch.randn(8), torch.randn(3, 8)
    wide = [tensor.double().requires_grad_() for tensor in (x, weight)]
    exact = F.rms_norm(F.rms_norm(wide[0], [8], wide[1], 1e-6), [8], wide[1], 1e-6)
    expected = [tensor.float() for tensor in (exact, *torch.autograd.grad(exact, wide, grad.double()))]
    for _ in range(2):
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight)]
        out = twice(*leaves) if reentrant is None else checkpoint(twice, *leaves, use_reentrant=reentrant)
        out.backward(grad)
        torch.testing.assert_close([out, *(leaf.grad for leaf in leaves)], expected)
        with opdock.use("p", strict=True):
            torch.testing.assert_close(twice(x, weight), expected[0])
    assert opdock.supports(llm.rms_norm, "cpu") and opdock.explain(llm.rms_norm, *leaves).plugin == "reference"
    (warning,) = logged_warnings()
    assert "in float32 training" in warning


@pytest.mark.parametrize("evidence", ["simulated", "hardware"])
def test_a_kernel_that_fails_in_one_dtype_runs_the_others(add_swiglu, logged_warnings, evidence):
    def forward(plan, gate, up):
        if gate.dtype == torch.bfloat16:
            raise CompileError("no bf16 here")
        return faults.swiglu(plan, gate, up)

    add_swiglu("p", forward, evidence=evidence, dtypes=[torch.float32, torch.bfloat16])
    half = torch.zeros(4, dtype=torch.bfloat16)
    served = [served_by(x=x) for x in (half, half.float(), half.clone().requires_grad_())]
    assert (served, len(logged_warnings())) == (["reference", "p", "reference"], 1)
    assert [opdock.supports(llm.swiglu, "cpu", dtype) for dtype in (None, torch.float32, half.dtype)] == [
        True,
        True,
        False,
    ]


def test_running_out_of_memory_is_no_verdict(add_swiglu):
    errors = [torch.OutOfMemoryError("full")]

    def forward(plan, gate, up):
        if errors:
            raise errors.pop()
        return faults.swiglu(plan, gate, up)

    add_swiglu("p", forward, evidence="simulated")
    with pytest.raises(torch.OutOfMemoryError):
        served_by()
    assert served_by() == "p"


def test_dropout_and_checkpointing_do_not_notice(runs):
    def gradient(wrap):
        torch.manual_seed(0)
        x = torch.randn(50, requires_grad=True)
        wrap(lambda x: F.dropout(llm.swiglu(F.dropout(x), x)), x).sum().backward()
        return x.grad, torch.get_rng_state()

    with torch.autocast("cpu"):
        first = gradient(lambda function, x: checkpoint(function, x, use_reentrant=False))
    assert SELF_TEST in runs
    assert all(map(torch.equal, first, gradient(lambda function, x: function(x))))


def test_it_waits_while_tracing(runs, logged_warnings):
    x = torch.ones(3)
    with opdock.use(strict=True):
        graph = make_fx(lambda x: llm.swiglu(x, x))(x)
    assert runs == logged_warnings() == []
    graph(x)
    assert runs == [SELF_TEST, "MainThread"]


def test_it_waits_while_capturing(runs, logged_warnings, monkeypatch):
    with monkeypatch.context() as patch, opdock.use("p"):
        patch.setattr(HostStreams, "is_capturing", lambda self, device: True)
        assert (served_by(), runs) == ("reference", [])
    assert "call the op once before the capture" in logged_warnings()[0]
    with opdock.use("p"):
        assert served_by() == "p"


def test_threads_share_one_self_test(runs):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda rows: served_by(x=torch.ones(rows, 4)), range(1, 9))) == {"p"}
    assert runs.count(SELF_TEST) == 1


def test_a_kernel_may_call_its_own_op(add_swiglu):
    def forward(plan, gate, up):
        return (llm.swiglu(gate.flatten(), up.flatten()).view(gate.shape),) if gate.ndim > 1 else (gate * up,)

    add_swiglu("p", forward, evidence="simulated")
    assert served_by() == "reference"


def test_a_hook_may_call_an_op_that_an_untested_kernel_runs(site):
    site.add("a", MANIFEST.replace("hardware", "simulated") + "priority = 1")
    probe = "@hookimpl\ndef opdock_probe():\n    import opdock\n    opdock.ops.llm.swiglu(torch.ones(1), torch.ones(1))"
    site.add("b", code=CODE + probe)
    site.discover()
    assert [plugin.status for plugin in opdock.plugins()] == ["ready"] * 3
    assert served_by() == "a"


def test_a_kernel_that_takes_no_sample_is_tested_in_the_calls_shape(add_swiglu):
    def plan(call, chip):
        return None if call["gate"].shape == (2, 4) else Refusal("only 2 x 4")

    add_swiglu("p", lambda plan, gate, up: (gate * up,), plan=plan, evidence="simulated")
    assert served_by() == "reference"


def on_cpu(op, forward, dtype=torch.float32):
    opdock.register_kernel(op, Kernel(lambda call, chip: None, forward), name="p", device_type="cpu", dtypes=[dtype])


def test_a_kernel_that_cannot_be_tested_does_not_run(scratch_registry, logged_warnings):
    @opdock.define_op("selftest.double")
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    on_cpu(double, lambda plan, x: (3 * x,), torch.int64)
    assert [double(torch.arange(size)).sum() for size in (2, 3)] == [2, 6]
    (warning,) = logged_warnings()
    assert "p/default: disabled for this call: the op has no small sample" in warning and "`samples=`" in warning
    with opdock.use("p", strict=True), pytest.raises(opdock.FallbackError, match="`samples=`"):
        double(torch.arange(2))


def test_indices_are_never_made_up(scratch_registry):
    @opdock.define_op("selftest.take")
    def take(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return x[ids]

    on_cpu(take, lambda plan, x, ids: (x[ids] + 1,))
    assert take(torch.zeros(3), torch.tensor([1])) == 0


def test_a_huge_call_waits_for_a_small_one_to_test_the_kernel(scratch_registry):
    @opdock.define_op("selftest.halve")
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    on_cpu(halve, lambda plan, x: (x * 0.5,))
    with opdock.record() as calls:
        for size in (2**22 + 1, 3, 2**22 + 1):
            halve(torch.ones(size))
    assert [call.plugin for call in calls] == ["reference", "p", "p"]


def norm(plan, x, weight, eps, offset, casting):
    rstd = (x.square().mean(-1) + eps).rsqrt()
    return x * rstd[..., None] * (1 if weight is None else weight + offset), rstd


@pytest.mark.parametrize(
    ("forward", "options", "named"),
    [
        (lambda plan, x, weight, eps, offset: norm(plan, x, weight, eps, 0, ""), {"offset": 1.0}, "`offset`"),
        (lambda plan, x, weight, eps: norm(plan, x, weight, 1e-6, 0, ""), {"eps": 1.1e-6}, "`eps`"),
        (lambda plan, x, weight: norm(plan, x, 2 if weight is None else weight, 1e-6, 0, ""), {"weight": None}, ""),
    ],
    ids=["offset", "an eps near the default", "no weight"],
)
def test_a_kernel_that_ignores_an_option_never_runs_with_it(scratch_registry, logged_warnings, forward, options, named):
    on_cpu(llm.rms_norm, forward)
    x, weight = torch.randn(3, 8) / 1000, torch.randn(8)
    with opdock.record() as calls:
        llm.rms_norm(x, weight)
        check_call("llm.rms_norm", {"x": x, "weight": weight} | options)
    assert [call.plugin for call in calls[:2]] == ["p", "reference"]
    (warning,) = logged_warnings()
    assert named in warning


def scaled_samples(make):
    yield "plain", {"x": make(4, 3)}


def test_an_option_that_no_sample_has_takes_the_calls_value(scratch_registry):
    @opdock.define_op("selftest.scale", samples=scaled_samples)
    def scale(x: torch.Tensor, by: float = 1.0) -> torch.Tensor:
        return x * by

    on_cpu(scale, lambda plan, x, by: (x.clone(),))
    assert [scale(torch.ones(2**22 + 1), by)[0] for by in (1.0, 3.0)] == [1, 3]


def test_a_tensor_that_no_sample_has_is_tested_too(scratch_registry):
    @opdock.define_op("selftest.shift", samples=scaled_samples)
    def shift(x: torch.Tensor, by: torch.Tensor | None = None) -> torch.Tensor:
        return x + (0 if by is None else by)

    on_cpu(shift, lambda plan, x, by: (x.clone(),))
    x = torch.ones(())
    assert [shift(x, by) for by in (None, x.long(), x)] == [1, 2, 2]


def test_new_numbers_and_sizes_need_no_new_test_and_new_settings_wait_for_a_capture(scratch_registry, monkeypatch):
    threads = []

    def forward(plan, x, weight, eps, offset, casting):
        threads.append(threading.current_thread().name)
        return norm(plan, x, weight, eps, offset, casting)

    on_cpu(llm.rms_norm, forward)
    for size in range(1, 6):
        llm.rms_norm(torch.ones(size), torch.ones(size), eps=size / 10, offset=size)
    assert (threads.count(SELF_TEST), len(threads)) == (1, 6)
    with monkeypatch.context() as patch:
        patch.setattr(HostStreams, "is_capturing", lambda self, device: True)
        llm.rms_norm(torch.ones(2))
    assert len(threads) == 6
    llm.rms_norm(torch.ones(2))
    assert threads[6:] == [SELF_TEST, "MainThread"]


def test_a_call_with_nothing_to_test_on_passes_no_self_test(scratch_registry):
    @opdock.define_op("selftest.twice")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    kernel = Kernel(lambda call, chip: None, lambda plan, x: (3 * x,))
    opdock.register_kernel(twice, kernel, name="p", device_type="cpu", dtypes=[torch.float32])
    assert [twice(torch.ones(size)).tolist() for size in (0, 1)] == [[], [2]]


LIBRARY = """
import os, threading, torch, opdock
from opdock.ops import llm

def forward(plan, gate, up):
    from library import started, release, parent
    if os.getpid() == parent:
        started.set()
        release.wait()
    return (torch.nn.functional.silu(gate) * up,)

started, release, parent, x = threading.Event(), threading.Event(), os.getpid(), torch.ones(1)
kernel = opdock.plugin.Kernel(lambda call, chip: None, forward)
opdock.register_kernel(llm.swiglu, kernel, name="p", device_type="cpu", dtypes=[torch.float32])
llm.swiglu(x, x)
"""
FORK = """
import faulthandler, signal
faulthandler.dump_traceback_later(100, exit=True)
from library import *
torch.set_num_threads(1)
threading.Thread(target=llm.swiglu, args=(x, x)).start()
started.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    with opdock.use("p", strict=True):
        llm.swiglu(x, x)
    os._exit(0)
release.set()
assert os.waitpid(child, 0)[1] == 0
"""


def test_neither_a_call_at_import_nor_a_fork_during_a_self_test_hangs(site):
    (site.folder / "library.py").write_text(LIBRARY)
    result = site.python("-c", FORK)
    assert result.returncode == 0, result.stderr
