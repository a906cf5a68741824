"""opdock.streams on the CPU, and over a plugin's wrapper. tests/plugins/cuda has the tests on real streams."""

import ctypes
import sys

import pytest
import torch

import opdock
from opdock import streams
from support.plugins import CODE, MANIFEST, served_by

VENDOR = """
log = []

class Native:
    def __init__(self, name): self.name = name
    def record(self, stream): log.append(f"record on {stream.name}")
    def wait_event(self, event): log.append(f"{self.name} waits")

class VendorStreams(Streams):
    device, streams = 0, {0: Native("default0"), 1: Native("default1")}
    def device_count(self): return 2
    def current_device(self): return self.device
    def set_device(self, index): self.device = index
    def new_stream(self, device): return Native(f"side{device.index}")
    def current_stream(self, device): return self.streams[device.index]
    def set_stream(self, stream): self.streams[int(stream.name[-1])] = stream
    def new_event(self, device, timing): return Native("event")
    def handle(self, stream): log.append("handle"); return len(log)

@hookimpl
def opdock_streams():
    return VendorStreams()
"""


def test_a_program_with_streams_runs_on_the_cpu():
    main, side = streams.current("cpu"), streams.new("cpu")
    start = main.record_event(streams.Event(enable_timing=True))
    side.wait_stream(main)
    with side:
        assert streams.current("cpu") == side != main
        with main, side:
            streams.record_stream(torch.ones(1), side)
        assert streams.current("cpu") == side
    end = side.record_event(streams.Event(enable_timing=True))
    end.wait()
    side.synchronize()
    assert (streams.current("cpu"), side.query(), end.query(), side.handle) == (main, True, True, 0)
    assert start.elapsed_time(end) > 0


def test_a_plugins_wrapper_is_used_for_its_device_type(site):
    package = site.add("vendor", MANIFEST.replace('"cpu"', '"xpu"'), CODE + VENDOR)
    site.discover()
    side = streams.new("xpu:1")
    with pytest.raises(KeyError), side:
        assert streams.current("xpu") == side
        raise KeyError
    assert (streams.current("xpu").native.name, streams.current("xpu:1").native.name) == ("default0", "default1")
    streams.current("xpu").wait_stream(side)
    assert side.handle != side.handle  # read each time
    assert sys.modules[package].log == ["record on side1", "default0 waits", "handle", "handle"]
    with pytest.raises(ValueError, match="the argument is on xpu:1; expected a cpu device"):
        streams.current("cpu").wait_stream(side)
    with pytest.raises(ValueError, match="this machine has 2 xpu devices"):
        streams.new("xpu:2")


def test_a_bad_stream_hook_breaks_only_its_plugin(site):
    site.add("bad", code=CODE + "@hookimpl\ndef opdock_streams(): return 7")
    site.discover()
    assert served_by() == "bad"
    assert streams.new("cpu").query()
    assert "opdock_streams returned 7" in opdock.plugins()[0].reason
    assert served_by() == "reference"


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda: streams.new("meta"), ValueError, "has 0 meta devices"),
        (lambda: streams.new("cpu").wait_stream(None), TypeError, "wait_stream: got None; expected .*Stream"),
        (lambda: streams.launch(print, 3), ValueError, "the arguments have no tensor"),
        (lambda: streams.launch(print, torch.ones(1, device="meta")), TypeError, "an argument is a meta"),
        (lambda: streams.launch(ctypes.CDLL(None).getpid, torch.ones(1)), TypeError, "no `argtypes`"),
        (lambda: streams.Event().elapsed_time(streams.Event()), ValueError, "enable_timing=True"),
    ],
)
def test_misuse_is_an_error(misuse, kind, message):
    with pytest.raises(kind, match=message):
        misuse()
