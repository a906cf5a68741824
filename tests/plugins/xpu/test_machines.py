"""What the xpu plugin makes of Intel's GPUs, none of which is here."""

import sys
from types import SimpleNamespace

import pytest
import torch
from triton.backends import backends

import opdock
import opdock_xpu
from opdock import simt
from opdock.ops import moe
from opdock.runtime.plugins import registry
from plugins.cuda import compile_ahead

MANIFEST = next(plugin for plugin in registry.installed if plugin.name == "xpu").manifest


def chip_of(monkeypatch, cores=64, sizes=(16, 32), sub_groups=64, work_group=1024, **more):
    properties = SimpleNamespace(name="", gpu_subslice_count=cores, sub_group_sizes=list(sizes), **more)
    properties.max_num_sub_groups, properties.max_work_group_size = sub_groups, work_group
    properties.has_subgroup_matrix_multiply_accumulate = True
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    return opdock_xpu.opdock_chip(torch.device("xpu", 0))


@pytest.mark.parametrize(
    ("chip", "properties", "products_run_on"),
    [
        ("max1550", {"local_mem_size": 131072}, "xpu"),
        ("arc_a770", {"cores": 32, "sizes": (8, 16, 32), "sub_groups": 128}, "reference"),  # with no `local_mem_size`
        ("arc_b580", {"cores": 20, "local_mem_size": 131072}, "xpu"),
    ],
)
def test_a_device_reports_what_its_table_says(monkeypatch, chip, properties, products_run_on):
    assert chip_of(monkeypatch, **properties) == {"name": "", **MANIFEST.chips[chip]}
    x, weight, bins = torch.ones(64, 32), torch.ones(2, 32, 32), torch.tensor([9, 64], dtype=torch.int32)
    assert opdock.explain(opdock.Target("xpu", chip), moe.grouped_mm, x, weight, bins).plugin == products_run_on
    assert opdock.explain(opdock.Target("xpu", chip), "llm.swiglu", x, x).evidence == "simulated"


@pytest.mark.parametrize(("sub_groups", "work_group", "most"), [(64, 256, 8), (7, 1024, 4)])
def test_no_launch_has_more_warps_than_the_device_allows(monkeypatch, sub_groups, work_group, most):
    warps = set()

    class Noted(simt.Launch):
        def __call__(self, *tensors):
            warps.add(self.warps)

    chip = chip_of(monkeypatch, sub_groups=sub_groups, work_group=work_group)
    for cases in compile_ahead.FAMILIES.values():
        compile_ahead.launch_all(cases(64), simt.kernels(Noted), chip)
    assert max(warps) == most and all(count.bit_count() == 1 for count in warps)


def test_a_streams_handle_is_its_sycl_queue():
    assert opdock_xpu.opdock_streams().handle(SimpleNamespace(sycl_queue=77)) == 77


class LazyDriver:
    """As Intel's, it builds nothing until `utils` is read."""

    @property
    def utils(self):
        raise AssertionError("sycl headers not found")


def test_the_probe_names_each_lack(monkeypatch):
    for name in ("TRITON_INTERPRET", *opdock_xpu._HIDING):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "xpu", "20250300")
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    monkeypatch.setitem(backends, "intel", SimpleNamespace(driver=SimpleNamespace))
    assert opdock_xpu.opdock_probe() is None
    monkeypatch.setitem(backends, "intel", SimpleNamespace(driver=LazyDriver))
    assert opdock_xpu.opdock_probe().endswith("Level Zero: AssertionError: sycl headers not found")
    monkeypatch.delitem(backends, "intel")
    assert "has no intel back end" in opdock_xpu.opdock_probe()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert opdock_xpu.opdock_probe().startswith("Intel's Triton is not installed")
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 0)
    assert "Level Zero driver" in opdock_xpu.opdock_probe()
    monkeypatch.setenv("ZE_AFFINITY_MASK", "9")
    assert opdock_xpu.opdock_probe() == "no Intel GPU is visible; ZE_AFFINITY_MASK is '9'"
    monkeypatch.setattr(torch.version, "xpu", None)
    assert opdock_xpu.opdock_probe().endswith("is built without XPU support")
