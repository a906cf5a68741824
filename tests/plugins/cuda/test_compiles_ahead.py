"""The kernels through the real compilers, which need no GPU. The interpreter accepts code that they do not."""

import ast
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from opdock_cuda import triton_compat
from support.pages import ROOT

SCRIPT = Path(__file__).with_name("compile_ahead.py")
CHIPS = {"sm_90": ("cuda", 90, 32, 232448), "sm_86": ("cuda", 86, 32, 101376)}
ENDS = {"oldest": triton_compat.C_LAUNCHER_RELEASES[0], "newest": triton_compat.C_LAUNCHER_RELEASES[-1]}
FOLDERS = "head", "hopper"
TOKENS = {"llm": 64, "losses": 64, "moe": 2048, "other-moe": 2048, "rare-moe": 2048, "graph": 3000, "other-graph": 3000}
TOKENS |= {"head": 2048, "layer": 2048, "remaining": 2048}


def compile_for(*arguments, **variables):
    """It is a failure if Triton warns, or reports a leak at exit."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    done = subprocess.run(command, env=environment, timeout=900, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def with_triton(end):
    folder = Path(sys.prefix, f"triton-{end}")
    if not folder.exists():
        pytest.skip(f"needs Triton {ENDS[end]} in {folder}, where `make test` puts it")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def must_store_16_bytes(launch):
    kernel, case = launch["kernel"].rpartition(".")[2], launch["case"]
    if case.startswith("moe."):
        return kernel in ("take", "combine") or kernel.endswith("_product")
    if case.startswith("graph."):
        return "plain" in case
    if case.startswith("llm.tvd"):
        return kernel == "tvd_gradient"
    return is_row_op(case) and "odd" not in case and kernel != "sum_rows"


def is_row_op(case):
    norms = "llm.rms_norm", "llm.fused_add_rms_norm", "llm.gated_rms_norm"
    return case.partition(",")[0] in (*norms, "llm.swiglu", "llm.geglu", "llm.rope", "llm.qk_norm_rope")


def assert_fit(launches, chip):
    assert launches
    for launch in launches:
        assert launch["arguments_in_order"], launch  # the cached launcher passes constants by position
        assert launch["shared_bytes"] <= chip[-1], launch
        assert launch["wide_stores"] or not must_store_16_bytes(launch), launch
        if launch["triton"] in triton_compat.C_LAUNCHER_RELEASES:  # others allocate registers differently
            # At most a few values, outside the inner loops.
            assert launch["spilled_bytes"] <= (0 if is_row_op(launch["case"]) else 64), launch


def kernels_in_the_source():
    """The jit functions that no other jit function names."""
    defined, named = set(), set()
    for source, folder in (("core/src", "opdock/simt"), *(("plugins/cuda/src", f"opdock_cuda/{f}") for f in FOLDERS)):
        for path in (ROOT / source / folder).rglob("*.py"):
            module = ".".join(path.relative_to(ROOT / source).with_suffix("").parts)
            for node in ast.parse(path.read_text()).body:
                if any(".jit" in ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ())):
                    defined.add((module, node.name))
                    inner = list(ast.walk(node))
                    local = {getattr(n, "arg", None) for n in inner}
                    local |= {n.id for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
                    named |= {getattr(n, "id", None) or getattr(n, "attr", None) for n in inner} - local
    return {f"{module}.{name}" for module, name in defined if name not in named}


@pytest.mark.thorough(only="oldest-all")
@pytest.mark.parametrize(("end", "variants"), [("newest", "all"), ("oldest", "few"), ("oldest", "all")])
def test_every_kernel_compiles_for_hopper(end, variants):
    launches = compile_for(",".join(TOKENS), *CHIPS["sm_90"], 2048, VARIANTS=variants, **with_triton(end))
    assert {launch["triton"] for launch in launches} == {ENDS[end]}
    assert {launch["kernel"] for launch in launches} == kernels_in_the_source()
    assert_fit(launches, CHIPS["sm_90"])


@pytest.mark.thorough(only="sm_90|rare|remaining|sm_86-(other|losses|moe|head|layer)")
@pytest.mark.parametrize("family", TOKENS)
@pytest.mark.parametrize("chip", CHIPS)
def test_kernels_fit_the_chip_with_this_triton(chip, family):
    assert_fit(compile_for(family, *CHIPS[chip], TOKENS[family]), CHIPS[chip])


@pytest.mark.thorough
@pytest.mark.skipif(not triton_compat.HAS_GLUON, reason="needs Gluon")
def test_hoppers_head_compiles_with_every_option_and_for_no_new_token_count():
    first, others = (compile_for("other-head", *CHIPS["sm_90"], *tokens) for tokens in ([2048], [1, 17, 3000]))
    assert_fit(first, CHIPS["sm_90"])
    assert {launch["hash"] for launch in others} == {launch["hash"] for launch in first}


def test_new_graph_sizes_compile_no_new_kernels():
    launches = compile_for("graph", *CHIPS["sm_90"], 3000, 3001, 4096, 50001)
    assert len(launches) == 24 and len({launch["hash"] for launch in launches}) == 5


@pytest.mark.thorough
def test_new_token_counts_compile_no_new_products():
    launches = compile_for("moe", *CHIPS["sm_90"], 2048, 2049, 3000, 5001)
    first = launches[: len(launches) // 4]
    new = {launch["hash"]: launch["launch"] for launch in launches}
    for launch in first:
        new.pop(launch["hash"], None)
    # The portable products add up a tall group's parts, for each of two weights, with a second tile.
    assert len(new) <= 2 and all(launch.startswith("sum_rows") for launch in new.values()), new


def test_new_token_counts_compile_few_variants():
    variants = defaultdict(set)
    for launch in compile_for("llm", "cuda", 90, 32, 232448, 2, 3, 16, 17, 64, 100, 255):
        variants[launch["case"], launch["launch"].partition("(")[0]].add(launch["hash"])
    assert max(map(len, variants.values())) == 2, {key: len(hashes) for key, hashes in variants.items()}
