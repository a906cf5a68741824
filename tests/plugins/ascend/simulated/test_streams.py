"""opdock.streams through the Ascend plugin's wrapper, with torch_npu's host queue."""

import pytest
import torch

from opdock import streams
from opdock.plugin import DeviceModuleStreams
from opdock.runtime.plugins import registry
from plugins.ascend import helpers
from support.native import add_one, between_two_ops


@pytest.fixture(autouse=True)
def _as_ascend(simulator):
    helpers.become_ascend(simulator)
    assert isinstance(registry.streams_for("npu"), DeviceModuleStreams)


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
@pytest.mark.parametrize("stream", [streams.current, streams.new])
def test_a_native_launch_keeps_its_place_and_waits_for_nothing(simulator, stream, device):
    before = simulator.device_syncs
    with stream(device) as queue:
        out, _ = between_two_ops(simulator.native(add_one), device)
    assert not queue.query()
    streams.current(device).wait_stream(queue)
    assert (out.item(), simulator.device_syncs) == (30, before)


@pytest.mark.parametrize("mistake", ["null stream", "kept handle"])
def test_any_other_handle_loses_the_race(simulator, monkeypatch, mistake):
    handle = 0 if mistake == "null stream" else streams.current("npu").handle
    monkeypatch.setattr(DeviceModuleStreams, "handle", lambda self, stream: handle)
    assert between_two_ops(simulator.native(add_one), "npu")[0].item() != 30
    assert simulator.take_races()


def test_streams_and_events_are_torch_npus_own():
    stream, start, end = streams.new("npu:1"), streams.Event(enable_timing=True), streams.Event(enable_timing=True)
    with stream:
        assert (torch.npu.current_device(), torch.npu.current_stream()) == (1, stream.native)
        start.record()
        torch.ones(1, device="npu")
        end.record()
    assert (type(stream.native), type(end.native)) == (torch.npu.Stream, torch.npu.Event)
    assert start.elapsed_time(end) > 0 == torch.npu.current_device()
