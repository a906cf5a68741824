"""A native kernel inside autograd, on a runtime like torch_npu: the race of DGL's Ascend port, and `streams.launch`."""

import ctypes

import pytest
import torch

from opdock import streams
from support.pages import check_cpp_example


def sum_neighbours(x, out, count):
    """Message passing on a ring, over raw pointers. The ring is symmetric, so this is its own backward."""
    x, out = ((ctypes.c_float * count).from_address(address) for address in (x, out))
    for node in range(count):
        out[node] = x[node - 1] + x[(node + 1) % count]


@pytest.fixture
def kernel(simulator):
    simulator.configure(host_queue=True, default_stream_is_null=False)
    return simulator.native(sum_neighbours)


def train_step(launch, device="npu"):
    def spmm(ctx, x):
        out = torch.empty_like(x)
        launch(x, out, len(x))
        return out

    function = type("Spmm", (torch.autograd.Function,), {"forward": staticmethod(spmm), "backward": staticmethod(spmm)})
    x = torch.tensor([1.0, 2, 3, 5], device=device, requires_grad=True)
    y = function.apply(2 * x)
    (y * y).sum().backward()
    return y.tolist(), x.grad.tolist()


RIGHT = [14, 8, 14, 8], [64, 112, 64, 112]


def with_handle(kernel, handle, around=lambda: None):
    def launch(x, out, count):
        around()
        kernel(handle, x.data_ptr(), out.data_ptr(), count)
        around()

    return launch


@pytest.mark.parametrize("attempt", ["null stream", "driver syncs", "cached handle"])
def test_the_race_is_lost_on_every_run(simulator, kernel, attempt):
    launch, race = {
        "null stream": (with_handle(kernel, 0), "the null stream"),
        "driver syncs": (with_handle(kernel, 0, simulator.native_synchronize), "still in the host queue"),
        "cached handle": (with_handle(kernel, streams.current("npu").handle), "still in the host queue"),
    }[attempt]
    for _ in range(10):
        y, grad = train_step(launch)
        assert y != RIGHT[0] and grad != RIGHT[1]
        assert any("sum_neighbours" in logged and race in logged for logged in simulator.take_races())


def test_device_wide_syncs_hide_it_at_a_price(simulator, kernel):
    before = simulator.device_syncs
    assert train_step(with_handle(kernel, 0, torch.npu.synchronize)) == RIGHT
    assert simulator.device_syncs - before == 4


@pytest.mark.parametrize("where", ["default stream", "side stream", "other device"])
def test_launch_cures_it_with_no_wait(simulator, kernel, where):
    before, busy = simulator.device_syncs, []

    def launch(*args):
        streams.launch(kernel, *args)
        busy.append(not streams.current(args[0].device).query())

    with streams.new("npu") if where == "side stream" else streams.current("npu"):
        assert train_step(launch, "npu:1" if where == "other device" else "npu") == RIGHT
    assert (busy, simulator.device_syncs) == ([True, True], before)


def test_launch_makes_the_tensors_device_current():
    x = torch.ones(1, device="npu:1")
    assert streams.launch(lambda *args: (torch.npu.current_device(), *args), x, None, 7) == (
        1,
        0,
        x.data_ptr(),
        None,
        7,
    )
    assert torch.npu.current_device() == 0
    with pytest.raises(ValueError, match="tensors on npu:0 and npu:1; expected tensors on one device"):
        streams.launch(print, x, x.to("npu:0"))


def test_the_contracts_cpp_example(simulator, kernel, scratch_registry, tmp_path):
    assert {"values", "device", "stream"} <= check_cpp_example(["c++", "-fPIC", "-xc++"], tmp_path, "npu", simulator)
