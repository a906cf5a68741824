"""Several plugins for one device: whose kernel runs, whose streams serve, and what each knows of the chip."""

import pytest
import torch

import opdock
from opdock.ops import llm
from opdock.runtime.plugins import registry
from support.plugins import CODE, MANIFEST, served_by

X = torch.ones(2)
STREAMS = """
@hookimpl
def opdock_streams():
    streams = Streams()
    streams.owner = __name__
    return streams
"""
BOTH_OPS = CODE.replace('"llm.swiglu": ', '"llm.geglu": Kernel(lambda call, chip: 0, forward), "llm.swiglu": ')
SIMULATED = MANIFEST.replace("hardware", "simulated")
BROAD = MANIFEST.replace('"llm.swiglu"', '["llm.swiglu", "llm.geglu"]')
either_name = pytest.mark.parametrize("other", ["a", "z"])


@either_name
@pytest.mark.parametrize(
    ("main", "lesser"),
    [
        (MANIFEST, SIMULATED),
        (MANIFEST, BROAD.replace("hardware", "compiled")),
        (BROAD, MANIFEST),
        (SIMULATED + "[chips.one]\n[chips.two]", SIMULATED + "[chips.default]"),
    ],
    ids=["evidence", "evidence before breadth", "breadth", "chips"],
)
def test_a_name_decides_neither_the_kernel_nor_the_streams(site, logged_warnings, other, main, lesser):
    package = site.add("main", main, BOTH_OPS + STREAMS)
    site.add(other, lesser, BOTH_OPS + STREAMS)
    site.discover()
    assert (served_by(), registry.streams_for("cpu").owner, logged_warnings()) == ("main", package, [])


@either_name
def test_a_priority_takes_the_op_but_not_the_streams(site, other):
    package = site.add("main", BROAD, BOTH_OPS + STREAMS)
    site.add(other, SIMULATED + "priority = 1", CODE + STREAMS)
    site.discover()
    assert (served_by(), registry.streams_for("cpu").owner) == (other, package)


def test_evidence_for_the_op_itself_comes_first_and_a_manifest_keeps_its_order(site):
    kernel = MANIFEST[MANIFEST.index("[[") :]
    code = BOTH_OPS.replace("return {", "kernels = {") + "    return kernels | {'second': kernels['fast']}"
    site.add("broad", SIMULATED + kernel.replace("swiglu", "geglu"), code)
    site.add("narrow", SIMULATED + kernel.replace("fast", "second"), code)
    site.discover()
    order = [(capability.plugin, capability.kernel) for capability in opdock.capabilities(llm.swiglu)]
    assert order[:3] == [("narrow", "fast"), ("narrow", "second"), ("broad", "fast")]


def test_a_kernel_that_the_program_registers_wins_a_tie(site, add_swiglu):
    site.add("main")
    site.discover()
    add_swiglu("program", evidence="simulated")
    assert served_by() == "program"


@pytest.mark.parametrize("probe", ["None", "'no card'"])
def test_a_tie_in_everything_is_reported_if_both_could_run(site, logged_warnings, probe):
    site.add("a")
    site.add("z", code=f"{CODE}\n@hookimpl\ndef opdock_probe():\n    return {probe}")
    site.discover()
    assert {served_by(x=torch.ones(size)) for size in (1, 2)} == {"a"}
    assert ["a and z rank alike for llm.swiglu" in warning for warning in logged_warnings()] == [True] * (
        probe == "None"
    )


@either_name
def test_a_second_plugin_gets_the_main_ones_properties_under_its_own(site, other):
    chip = "\n@hookimpl\ndef opdock_chip(device):\n    return {'model': 'x1', 'block': 1}"
    site.add("main", BROAD, BOTH_OPS + chip)
    site.add(
        "absent", BROAD + "[chips.default]\nmodel = 'x9'", CODE + "@hookimpl\ndef opdock_probe():\n    return 'no'"
    )
    site.add(other, MANIFEST + "requires = { chip = { model = ['x1'] } }\n[chips.default]\nblock = 64")
    site.discover()
    plans = {}
    for name in ("main", other):
        with opdock.use(name):
            plans[name] = opdock.explain(llm.swiglu, X, X).plan
    assert plans == {"main": {"model": "x1", "block": 1}, other: {"model": "x1", "block": 64}}


def test_so_does_a_registered_kernel(site, add_swiglu):
    site.add("main", MANIFEST + "[chips.default]\ncores = 4")
    site.discover()
    add_swiglu("program", plan=lambda call, chip: chip["cores"])
    assert opdock.explain(llm.swiglu, X, X).plan == 4
