"""The attention kernels' variants through the real compilers. Every run compiles one of each in test_compiles_ahead."""

import pytest

from plugins.cuda.test_compiles_ahead import CHIPS, ENDS, compile_for, with_triton

pytestmark = pytest.mark.thorough
TARGETS = {"sm_90": CHIPS["sm_90"], "gfx942": ("hip", "gfx942", 64, 65536)}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize("family", ["attention", "other-attention"])
def test_the_kernels_fit_the_chip(family, chip, end):
    launches = compile_for(family, *TARGETS[chip], 3000, **with_triton(end))
    assert launches
    for launch in launches:
        assert launch["arguments_in_order"] and launch["spilled_bytes"] <= 64, launch
        assert launch["shared_bytes"] <= TARGETS[chip][-1], launch
        if family == "attention" and chip == "sm_90":  # or threads would trade whole rows through shared memory
            assert launch["shared_bytes"] <= 128, launch


def test_new_graph_sizes_compile_no_new_kernels():
    launches = compile_for("attention", *CHIPS["sm_90"], 3000, 3001, 50001)
    hashes = [launch["hash"] for launch in launches]
    assert set(hashes) == set(hashes[: len(hashes) // 3])
