"""Huawei's compiler takes every variant of the Ascend kernels that a plan can choose, and fits it into a 910B's UB."""

import ast
import importlib
import pkgutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import opdock_ascend.kernels
from opdock.plugin import CompileError, Refusal
from opdock_ascend.kernels import kernels
from plugins.ascend import sweep as ascend_sweep
from plugins.ascend.sweep import DTYPES, Variant, chips, described, empty, faults, launches, sweep

needs_compiler = pytest.mark.skipif(
    not ascend_sweep.COMPILER.exists(), reason="needs Huawei's compiler, which `make test` installs"
)
SHARDS = 6
SOURCES = sorted(Path(opdock_ascend.kernels.__file__).parent.rglob("*.py"))


def variants(chip="910b"):
    return list(dict.fromkeys(variant for _, _, variant in sweep(chip)))


def is_spare(variant):
    """It differs only in its dtype from one that every run compiles."""
    return variant.name.startswith("gated_norm") and variant.dtype != "bf16"


def faults_on_910b(chosen):
    return faults(chosen, chips()["910b"]["soc"])


def tilings():
    from opdock_ascend.kernels.launch import Tiling

    found = pkgutil.walk_packages(opdock_ascend.kernels.__path__, "opdock_ascend.kernels.")
    values = [value for module in found for value in vars(importlib.import_module(module.name)).values()]
    return [value for value in values if isinstance(value, Tiling)]


@needs_compiler
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.thorough(only=r"\[[345]\]")
def test_every_variant_compiles_and_fits_with_no_retry(shard):
    assert faults_on_910b([variant for variant in variants() if not is_spare(variant)][shard::SHARDS]) == {}


@needs_compiler
@pytest.mark.thorough
def test_so_do_the_spare_variants_and_the_probes_kernel():
    probe = Variant("opdock_ascend.kernels.device.toolchain", "store_ones", ("*fp32",), ())
    assert faults_on_910b([probe, *filter(is_spare, variants())]) == {}


def test_the_sweep_reaches_every_op_and_every_tile_in_every_dtype():
    assert {op for op, _, _ in sweep("910b")} == set(kernels())
    reached = {(v.name, v.constants, v.multibuffer, v.dtype) for v in variants()}
    possible = set()
    for tiling in tilings():
        name = tiling.kernel.fn.__name__
        is_wide = name in ("map_positions", "softmax_totals", "divergence") or tiling.flags.get("THIRD")
        dtypes = ["fp32"] if is_wide else ["fp32", "fp16", "bf16"]
        for block, rows in tiling.tiles(chips()["910b"]).items():
            constants = (*tiling.flags.items(), ("ROWS", rows), ("BLOCK", block))
            possible |= {(name, constants, tiling.multibuffer, dtype) for dtype in dtypes}
    assert reached == possible
    assert len(variants()) == len(possible)  # no other argument's type makes a variant


def test_every_kernel_has_a_tiling():
    trees = [ast.parse(path.read_text()) for path in SOURCES]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    entries = {node.name for node in functions if "entry" in map(ast.unparse, node.decorator_list)}
    assert entries == {tiling.kernel.fn.__name__ for tiling in tilings()}


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
def test_the_options_of_the_ops_samples_make_no_other_variant(dtype):
    found = {variant for op, args in ascend_sweep.samples(dtype) for _, variant in launches(op, args, chips()["910b"])}
    assert found and found <= set(variants())


def test_the_other_chips_get_the_tiles_that_were_compiled():
    for chip in chips().values():
        assert [tiling.tiles(chip) for tiling in tilings()] == [tiling.tiles(chips()["910b"]) for tiling in tilings()]


def test_tiles_follow_the_buffer_the_alignment_and_the_accesses():
    def tile(rows, **facts):
        call, _ = described("llm.embedding", (empty(4096, dtype=torch.int64), empty(rows, 96, dtype=torch.float16)))
        launch = kernels()["llm.embedding"].plan(call, chips()["910b"] | facts).forward
        return launch.rows, launch.block

    assert tile(100) == (32, 128)
    assert tile(100, ub_bytes=98304) == (16, 128)
    assert tile(100, alignment=512) == (16, 256)
    assert tile(10**6) == (128, 16)  # a wider tile would need a copy of the table


def test_no_grid_is_larger_than_the_vector_cores():
    """vllm-ascend's pull request 10138: a grid of 65536 or more crashes. The sweep has more rows than that."""
    programs = {launch.programs for _, launch, _ in sweep("910b")}
    assert (min(programs), max(programs)) == (1, chips()["910b"]["vector_cores"])


@needs_compiler
def test_the_check_fails_for_planted_faults():
    def with_tile(variant, rows, block):
        return variant._replace(constants=tuple((dict(variant.constants) | {"ROWS": rows, "BLOCK": block}).items()))

    names = "glu_forward", "norm_backward", "entropy_rows"
    glu, norm, entropy = (next(v for v in variants() if v.name == name) for name in names)
    planted = {
        with_tile(glu, 1, 65536): "overflow",
        with_tile(norm, 1, 4096): "retry",
        with_tile(glu, 8, 123): "alignment",
        with_tile(entropy, 1, 2048): "one row",
    }
    for name in ("masked_gather", "load_masked_by_data", "store_masked_by_data"):
        planted[Variant("plugins.ascend.faults", name, ("*fp32", "*i32", "*fp32", "i32"), (("BLOCK", 64),))] = "mask"
    found = faults_on_910b(list(planted))
    assert {name: stage for name, (stage, _) in found.items()} == {str(v): stage for v, stage in planted.items()}


@needs_compiler
def test_shapes_that_overflowed_in_other_libraries_fit():
    """vllm-ascend's issue 12733, rope with 64 heads of 192, and Liger-Kernel's pull request 1070, rows of 32768."""
    heads, table, rows = (empty(*shape, dtype=torch.bfloat16) for shape in ((1, 64, 1, 192), (1, 192), (2, 32768)))
    calls = ("llm.rope", (heads, heads, table, table)), ("llm.fused_add_rms_norm", (rows, rows, rows[0]))
    used = {variant for call in calls for _, variant in launches(*call, chips()["a3"])}
    assert len(used) == 4 and faults(list(used), chips()["a3"]["soc"]) == {}


class _Recorder:
    def __init__(self, error=None):
        self.fn, self.error, self.started = _Recorder, error, []

    def run(self, *args, warmup, **options):
        return SimpleNamespace(src=None, metadata=None)

    def __getitem__(self, grid):
        def start(*args, **options):
            self.started.append((grid, options))
            if self.error:
                raise self.error

        return start


def test_the_only_launch_options_are_block_sizes_and_multibuffer(monkeypatch):
    """`num_warps` and `num_stages` mean nothing on Ascend, but each value of them compiles the kernel again."""
    from opdock_ascend.kernels import launch

    monkeypatch.setattr(launch.triton, "JITFunction", _Recorder)
    for tiling in tilings():
        kernel, chip = _Recorder(), chips()["910b"]
        launch.Tiling(**vars(tiling) | {"kernel": kernel}).by_tiles(chip, 10**6, 4096)()
        ((grid, options),) = kernel.started
        assert grid == (chip["vector_cores"],)
        assert options.keys() - tiling.kernel.fn.__annotations__.keys() == {"multibuffer"}
    for path in SOURCES:
        assert not [word for word in ("num_warps", "num_stages", "autotune") if word in path.read_text()], path


def test_a_compiler_failure_sets_the_kernel_aside_and_a_device_fault_does_not(monkeypatch):
    import triton
    from triton.errors import TritonError

    from opdock_ascend.kernels.launch import Launch

    driver, failure = SimpleNamespace(launcher_cls=mock.Mock()), RuntimeError("Failed to compile launcher.cxx")
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    with pytest.raises(CompileError, match=r"tile=8x64.*ub overflow"):
        Launch(_Recorder(TritonError("ub overflow")), 1, 8, 64, True, {})()
    with pytest.raises(RuntimeError, match="507035") as caught:
        Launch(_Recorder(RuntimeError("507035")), 1, 8, 64, True, {})()
    assert not isinstance(caught.value, CompileError)
    driver.launcher_cls.side_effect = failure
    with pytest.raises(CompileError, match="Failed to compile launcher"):
        Launch(_Recorder(failure), 1, 8, 64, True, {})()


@needs_compiler
@pytest.mark.thorough
def test_every_variant_compiles_for_the_950_with_single_buffers():
    assert faults([variant for variant in variants("950") if variant.dtype != "fp16"], chips()["950"]["soc"]) == {}


def test_the_950_gets_single_buffers():
    for chip, expected in (("910b", {False, True}), ("950", {False})):
        assert {tiling.by_tiles(chips()[chip], 64, 64).multibuffer for tiling in tilings()} == expected


def test_plans_refuse_with_a_reason():
    def reason(op, *args, **facts):
        plan = kernels()[op].plan(described(op, args)[0], chips()["910b"] | facts)
        return plan.reason if isinstance(plan, Refusal) else None

    def half(*shape):
        return empty(*shape, dtype=torch.float16)

    assert "int32" in reason("llm.rms_norm", half(2**31, 2))
    assert reason("llm.swiglu", half(2**20, 2**12), half(2**20, 2**12)) is None
    assert "at most 1024" in reason("llm.gated_rms_norm", half(2, 1025), half(2, 1025), half(1025))
    assert "on-chip buffer" in reason("llm.rms_norm", half(4, 8), ub_bytes=4096)
    assert "copy this large table" in reason("llm.embedding", empty(8, dtype=torch.int64), half(10**7, 4))
    groupings = [empty(*shape, dtype=torch.int32) for shape in ((3, 9), (6,))] * 2
    assert "two runs" in reason("graph.spmm", half(5, 2, 1, 3), half(9, 1, 4, 1), *groupings, 5, "mul", "sum")
