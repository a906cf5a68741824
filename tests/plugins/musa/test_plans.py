"""The plans for each MUSA architecture, whose warps have 128 or 32 threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opdock
from opdock import simt
from opdock.ops import llm
from opdock.plugin import Refusal
from opdock.runtime.schema import samples
from opdock.runtime.schema.spec import CATALOGUE
from opdock_musa import profile
from plugins.cuda import compile_ahead
from plugins.musa import helpers

MOST_THREADS = 1024
REAL_CHIPS = ["mp_21", "mp_22", "mp_31"]
EVERY_FAMILY = (
    "llm:64 losses:64 moe:2048 moe:64 moe:4 other-moe:2048 graph:3000 other-graph:3000 remaining:2048 extremes:2048"
)


def entries(plugin):
    return {c.op for c in opdock.capabilities(plugin=plugin) if c.kernel == "triton"}


def test_it_claims_all_of_simt_and_never_to_have_run():
    assert entries("musa") == simt.kernels().keys()
    assert {entry.evidence for entry in opdock.capabilities(plugin="musa")} == {"simulated"}


def test_the_kernels_are_simts_own():
    ours, portable = profile.kernels(), simt.kernels()
    assert {op: (k.forward, k.backward) for op, k in ours.items()} == {
        op: (k.forward, k.backward) for op, k in portable.items()
    }


@pytest.mark.parametrize(("chip", "plugin"), [("mp_21", "reference"), ("mp_22", "musa"), ("mp_31", "musa")])
@pytest.mark.parametrize("data", [torch.bfloat16, torch.float32])
def test_bf16_in_any_argument_needs_a_chip_that_has_it(chip, plugin, data):
    x, weight = torch.empty(4, 8, dtype=data), torch.empty(8, dtype=torch.bfloat16)
    decision = opdock.explain(opdock.Target("musa", chip), llm.rms_norm, x, weight)
    assert decision.plugin == plugin
    assert ("21, which has no native bfloat16" in str(decision)) == (chip == "mp_21")


def launches_of(cases, chip):
    """Each launch, forward and backward, with nothing run."""
    launches = []

    class Noted(simt.Launch):
        def __call__(self, *tensors):
            launches.append(self)

    compile_ahead.launch_all(cases, profile.kernels(Noted), chip | {"native_bf16": True})
    return launches


def served_samples(op, dtype, chip):
    spec, kernel = CATALOGUE[op], profile.kernels()[op]
    for label, sample in samples.draw(spec, samples.maker(dtype)):
        if min(samples.elements(spec, sample)) and not isinstance(
            kernel.plan(spec.call(sample, frozenset()), chip), Refusal
        ):
            yield op, label, sample


@pytest.mark.parametrize("op", sorted(entries("musa")))
def test_every_launch_fits_a_block_and_keeps_its_threads_at_either_warp_size(op):
    cases = list(served_samples(op, torch.float16, helpers.CHIPS["mp_31"]))
    wide, narrow = (launches_of(cases, helpers.CHIPS["mp_31"] | {"warp_size": size}) for size in (128, 32))
    assert wide
    for at_128, at_32 in zip(wide, narrow, strict=True):
        assert at_128.warps.bit_count() == at_32.warps.bit_count() == 1, (at_128, at_32)
        assert 128 * at_128.warps == max(32 * at_32.warps, 128) <= MOST_THREADS, (at_128, at_32)


def test_an_outer_products_fp32_parts_fit_the_least_shared_memory():
    chip = helpers.CHIPS["mp_21"] | {"cores": 1024}  # so many that each group is cut into parts
    launches = launches_of(compile_ahead.other_moe_cases(2048), chip)
    tiles = [item.constants for item in launches if repr(item).startswith("outer_product") and item.grid[1] > 1]
    assert tiles and all(4 * tile["ROWS"] * tile["BLOCK"] <= chip["shared_memory"] for tile in tiles)


@pytest.mark.parametrize(
    ("chip", "families"),
    [
        ("mp_21", "moe:2048"),
        *(pytest.param(chip, EVERY_FAMILY, marks=pytest.mark.thorough, id=f"{chip}-all") for chip in REAL_CHIPS),
    ],
)
def test_tritons_own_layouts_fit_the_chip(chip, families):
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "0"}
    command = sys.executable, "-m", "plugins.musa.layouts", chip, *families.split()
    launches = list(map(json.loads, subprocess.check_output(command, env=environment, timeout=900).splitlines()))
    facts = helpers.CHIPS[chip]
    assert {"place_keys", "row_product", "outer_product"} <= {item["launch"].partition("(")[0] for item in launches}
    for launch in launches:
        assert launch["lanes"] == facts["warp_size"] and launch["lanes"] * launch["warps"] <= MOST_THREADS, launch
        assert launch["shared_bytes"] <= facts["shared_memory"], launch
    # tl.histogram holds a warp's votes in 64 bits.
    assert any(launch["votes"] for launch in launches) == (facts["warp_size"] == 32)
