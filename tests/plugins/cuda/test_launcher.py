"""The cached launchers, and the compilation of a step's kernels side by side."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
import torch
import triton

from opdock import simt
from opdock.ops import llm
from opdock.plugin import CompileError, Kernel
from opdock_cuda import checked_launcher, kernels, launcher, precompile, triton_compat
from opdock_cuda.checked_launcher import CheckedLaunch

known_triton = pytest.mark.skipif(
    triton_compat.VERSION not in triton_compat.C_LAUNCHER_RELEASES, reason="the C launcher is not for this Triton"
)


@known_triton
@pytest.mark.parametrize(
    ("version", "expected"),
    [
        *[(version, launcher.CachedLaunch) for version in ("3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0")],
        *[(version, CheckedLaunch) for version in ("3.3.0", "3.9.1", "3.10.0", "a fork")],
    ],
)
def test_only_a_tried_triton_gets_the_c_launcher(monkeypatch, version, expected):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(triton_compat, "VERSION", version)
    assert kernels.launch_type() is expected
    assert len(kernels.notes()) == (expected is not launcher.CachedLaunch)


def fake_driver(monkeypatch, stream=lambda device: 101, **more):
    driver = SimpleNamespace(get_current_stream=stream, **more)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))


def fake_runner(calls):
    """Triton's own Python launcher, around a C launcher that only notes its arguments."""
    from triton.backends.nvidia.driver import CudaLauncher

    runner = CudaLauncher.__new__(CudaLauncher)
    runner.launch, runner.launch_cooperative_grid, runner.launch_pdl = lambda *args: calls.append(args), "grid", "pdl"
    runner.global_scratch_size = runner.profile_scratch_size = 0
    runner.global_scratch_align = runner.profile_scratch_align = 1
    if triton_compat.RELEASE >= (3, 7):
        runner.arg_annotations, runner.kernel_signature, runner.gsan_enabled = "annotations", "signature", False
    return runner


@known_triton
def test_the_c_launcher_gets_what_triton_would_pass(monkeypatch):
    fake_driver(monkeypatch)
    runner = fake_runner(calls := [])
    runner(5, 6, 7, 101, 77, (4, 1, 0), None, None, None, 1024, 0, 9, 0.5)
    compiled = SimpleNamespace(run=runner, function=77, packed_metadata=(4, 1, 0))
    triton_compat.c_launcher(compiled, (0.5,), 0)((5, 6, 7), [9])([1024, 0])
    theirs, ours = calls
    assert ours == theirs


@known_triton
@pytest.mark.parametrize("need", ["global_scratch_size", "profile_scratch_size", "gsan_enabled"])
def test_a_kernel_that_needs_more_than_its_arguments_is_left_to_triton(need):
    setattr(runner := fake_runner([]), need, 1)
    assert triton_compat.c_launcher(SimpleNamespace(run=runner), (), 0) is None


class FakeKernel:
    """It lists the launches through Triton, and the grid, stream and arguments of each that went to the C launcher."""

    arg_names, do_not_specialize = ("X", "Y", "size", "scale", "BLOCK"), ()

    def __init__(self, launch_error=None, compile_error=None):
        self.public, self.keywords, self._direct, self.errors = [], [], [], (launch_error, compile_error)

    @property
    def direct(self):
        return [(*args[:4], *(args[-1] if triton_compat.RELEASE >= (3, 7) else args[13:])) for args in self._direct]

    def __getitem__(self, grid):
        def launch(*args, **options):
            if self.errors[0]:
                raise self.errors[0]
            self.public.append(args)
            self.keywords.append(options)
            return SimpleNamespace(run=fake_runner(self._direct), function=77, packed_metadata=(4, 1, 0))

        return launch

    def run(self, *args, **options):
        if self.errors[1]:
            raise self.errors[1]
        return SimpleNamespace(src="built", metadata=None)


@known_triton
def test_only_aligned_unhooked_launches_go_direct_and_each_reads_the_stream(monkeypatch):
    streams = iter([101, 102])
    fake_driver(monkeypatch, lambda device: next(streams))
    kernel, x = FakeKernel(), torch.zeros(16)
    launch = launcher.CachedLaunch(kernel, (5, 1, 1), (9, 0.5), {"BLOCK": 8}, 4)
    for tensor in (x[1:], x, x[4:], x[1:], x):
        launch(tensor, None)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None)
    launch(x, None)
    assert [args[0].storage_offset() for args in kernel.public] == [1, 0, 1, 0]
    assert kernel.direct == [(5, 1, 1, 101, x[4:].data_ptr(), 0, 9, 0.5, 8), (5, 1, 1, 102, x.data_ptr(), 0, 9, 0.5, 8)]
    assert kernel.keywords[0] == {"BLOCK": 8, "num_warps": 4, "enable_fp_fusion": True}


@known_triton
@pytest.mark.parametrize(
    ("change", "shares"),
    [
        ({"grid": (7, 1, 1), "scalars": (11, 0.25)}, True),
        *[({"scalars": (size, 0.5)}, False) for size in (1, 32, 2**31 + 1, -(2**31) - 1, 9.0)],
        ({"constants": {"BLOCK": True}}, False),
        ({"warps": 8}, False),
        ({"options": {"num_stages": 2}}, False),
        ({"tensors": (torch.zeros(4, dtype=torch.int32), None)}, False),
        ({"tensors": (torch.zeros(4), torch.zeros(4))}, False),
    ],
)
def test_a_new_launch_takes_an_earlier_ones_code_only_if_triton_would(monkeypatch, change, shares):
    fake_driver(monkeypatch)
    kernel = FakeKernel()
    usual = {"grid": (5, 1, 1), "scalars": (9, 0.5), "constants": {"BLOCK": 1}, "warps": 4}
    for fields in (dict(usual), usual | change):
        tensors = fields.pop("tensors", (torch.zeros(4), None))
        launcher.CachedLaunch(kernel, **fields)(*tensors)
    assert len(kernel.public) == 2 - shares
    assert [(args[:3], args[-3:]) for args in kernel.direct] == [((7, 1, 1), (11, 0.25, 1))] * shares


@known_triton
def test_a_size_that_triton_does_not_specialise_shares_its_code_with_any(monkeypatch):
    fake_driver(monkeypatch)
    kernel = FakeKernel()
    kernel.do_not_specialize = ["size"]
    for size in (9, 1, 32, 2**31):
        launcher.CachedLaunch(kernel, (1, 1, 1), (size, 0.5), {"BLOCK": 1}, 4)(torch.zeros(4), None)
    assert [args[2] for args in kernel.public] == [9, 2**31]


@pytest.mark.parametrize(
    ("launch_error", "compile_error", "expected"),
    [
        (triton.runtime.errors.OutOfResources(2, 1, "shared memory"), None, CompileError),
        (RuntimeError("PassManager::run failed"), RuntimeError("PassManager::run failed"), CompileError),
        (RuntimeError("an illegal memory access was encountered"), None, RuntimeError),
    ],
)
def test_compiler_failures_are_told_from_device_faults(monkeypatch, launch_error, compile_error, expected):
    fake_driver(monkeypatch, launcher_cls=lambda source, metadata: None)
    with pytest.raises(RuntimeError) as caught:
        simt.Launch(FakeKernel(launch_error, compile_error), (1, 1, 1), (), {}, 4)(torch.zeros(1))
    assert caught.type is expected


def test_so_is_a_launcher_that_cannot_be_built(monkeypatch):
    """Triton 3.6 compiles one in C for each signature, at its first launch."""

    def build(source, metadata):
        raise RuntimeError("Failed to find C compiler")

    fake_driver(monkeypatch, launcher_cls=build)
    with pytest.raises(CompileError, match="C compiler"):
        simt.Launch(FakeKernel(RuntimeError("Failed to find C compiler")), (1, 1, 1), (), {}, 4)(torch.zeros(1))


@pytest.mark.gpu
def test_repeated_calls_skip_tritons_python(triton_backend, monkeypatch):
    x = torch.randn(8, 4096, device="cuda")
    first = llm.rms_norm(x)
    monkeypatch.setattr(simt.Launch, "through_triton", None)
    assert torch.equal(llm.rms_norm(x), first)


@known_triton
def test_a_steps_first_call_builds_every_kernel_before_it_launches_any(monkeypatch):
    events = []
    fake_driver(monkeypatch, launcher_cls=lambda source, _: events.append(source))
    fakes = FakeKernel(), FakeKernel(compile_error=RuntimeError("left to the launch")), FakeKernel()
    launches = [launcher.CachedLaunch(kernel, (1, 1, 1), (), {}, 4) for kernel in fakes]
    x = torch.zeros(4)
    launches[2](x)  # it would go direct from now on

    def step(plan, x):
        for launch in plan:
            launch(x)
        events.append([len(kernel.public) + len(kernel.direct) for kernel in fakes])

    run = precompile.precompiled(Kernel(None, step)).forward
    run(launches, x)
    run(launches, x)
    assert events == [[0, 0, 1], "built", "built", [1, 1, 2], [2, 2, 3]]


@known_triton
def test_one_threads_rehearsal_holds_back_no_other_threads_launch():
    launch = launcher.CachedLaunch(kernel := FakeKernel(), (1, 1, 1), (), {}, 4)
    with launcher.held_back() as builds, ThreadPoolExecutor() as pool:
        pool.submit(launch, torch.zeros(4)).result()
    assert (len(kernel.public), builds) == (1, [])


@known_triton
@pytest.mark.parametrize("offset", [0, 1])
def test_triton_specialises_an_address_as_it_does_the_tensor(offset):
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime.jit import native_specialize_impl as specialise

    x = torch.zeros(8, dtype=torch.bfloat16)[offset:]
    address = launcher.Address(x.data_ptr(), x.dtype)
    of_address, of_tensor = (specialise(CUDABackend, v, False, True, True) for v in (address, x))
    assert of_address == of_tensor == ("*bf16", "" if offset else "D")


class LaterTriton:
    """Stands for a jit function of a later release, and for what it compiles to. `shortcut` is `compiled[grid]`."""

    def __init__(self, shortcut):
        self.launches, self.shortcut = [], shortcut

    def __getitem__(self, grid):
        def launch(*args, **options):
            self.launches.append("triton" if options else "cached")
            return self if options else self.shortcut(*args)

        return launch


def scale_and_add(x, unused, out, count, one, scale, block):
    source, target = (numpy.ctypeslib.as_array((ctypes.c_float * count).from_address(p)) for p in (x, out))
    target[:] = source * scale + one


def aligned(offset=0):
    memory = torch.zeros(256)
    return memory[-memory.data_ptr() % 256 // 4 + offset :]


@pytest.mark.parametrize(
    ("shortcut", "fault"),
    [
        (scale_and_add, None),
        (lambda *args: None, "it gave wrong values"),
        (lambda x, out, count, scale: None, "it raised TypeError"),
    ],
)
def test_an_untried_triton_gets_cached_launches_only_if_they_pass_a_check(monkeypatch, caplog, shortcut, fault):
    monkeypatch.setattr(CheckedLaunch, "fault", None)
    monkeypatch.setattr(checked_launcher, "_scale_and_add", LaterTriton(shortcut))
    launch = CheckedLaunch(kernel := LaterTriton(lambda *args: None), (1, 1, 1), (9,), {}, 4)
    for x in (aligned(), aligned(), aligned(8), aligned()):
        launch(x)
    assert kernel.launches == (["triton"] * 4 if fault else ["triton", "cached", "triton", "cached"])
    assert caplog.messages == [checked_launcher.note()] * bool(fault)
    assert (fault or "the direct C launcher is off") in checked_launcher.note()


@known_triton
@pytest.mark.parametrize("specialised", [True, False])
def test_launches_that_share_code_are_those_that_triton_does_not_tell_apart(specialised):
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime.jit import native_specialize_impl as specialise

    sizes = [sign * (2**power + step) for power in range(63) for step in (-1, 0, 1) for sign in (1, -1)]
    seen = {}
    for scalar in (*sizes, 2**63, 0.5, 1.0, 16.0, True, False):
        theirs = specialise(CUDABackend, scalar, False, specialised, True)
        assert seen.setdefault(launcher._kind_of(scalar, specialised), theirs) == theirs, scalar
    addresses = [launcher.Address(2**power, torch.float32) for power in range(4, 48)]
    assert len({specialise(CUDABackend, address, False, True, True) for address in addresses}) == 1
