"""opdock.streams through the MUSA plugin's wrapper."""

import pytest
import torch

from opdock import streams
from opdock.plugin import DeviceModuleStreams
from opdock.runtime.plugins import registry
from plugins.musa import helpers
from support.native import add_one, between_two_ops


@pytest.fixture(autouse=True)
def _as_musa(simulator):
    helpers.become_musa(simulator)
    assert isinstance(registry.streams_for("musa"), DeviceModuleStreams)


@pytest.mark.parametrize("device", ["musa:0", "musa:1"])
def test_a_native_launch_keeps_its_place_on_a_side_stream(simulator, device):
    syncs, side = simulator.device_syncs, streams.new(device)
    with side:
        out, _ = between_two_ops(simulator.native(add_one), device)
        assert side.handle == torch.musa.current_stream().musa_stream != 0
    assert (side.query(), torch.musa.current_device()) == (False, 0)
    streams.current(device).wait_stream(side)
    assert (out.item(), simulator.device_syncs) == (30, syncs)


def test_the_null_stream_would_lose_that_race(simulator, monkeypatch):
    monkeypatch.setattr(DeviceModuleStreams, "handle", lambda self, stream: 0)
    with streams.new("musa"):
        assert between_two_ops(simulator.native(add_one), "musa")[0].item() != 30
    assert simulator.take_races()


@pytest.mark.parametrize("waits", [True, False])
def test_an_event_orders_two_streams(simulator, waits):
    side, written = streams.new("musa"), streams.Event()
    x = torch.full((1,), 2.0, device="musa")
    written.record()
    assert (type(side.native), type(written.native)) == (torch.musa.Stream, torch.musa.Event)
    if waits:
        side.wait_event(written)
    with side:
        assert ((x * 3).item() == 6) == waits
    assert bool(simulator.take_races()) != waits


def test_events_can_be_timed():
    start, end = streams.Event(enable_timing=True), streams.Event(enable_timing=True)
    with streams.new("musa:1"):
        start.record()
        torch.zeros(1, device="musa")
        end.record()
    assert start.elapsed_time(end) > 0
