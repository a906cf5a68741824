"""Reading opdock.toml."""

import re

import pytest
import torch

import opdock
from opdock.plugin import PluginError
from opdock.runtime.plugins.manifest import ManifestEntry, read_manifest
from opdock.runtime.plugins.simt_ops import simt_ops
from support.plugins import CODE, MANIFEST, served_by

# Version 1 of the format with every key. Every later release must read this text in the same way.
VERSION_1 = """
api_version = 1
device_type = "npu"

[chips.default]
cores = 20

[[kernels]]
op = ["llm.swiglu", "llm.geglu"]
name = "vendor"
dtypes = ["float16", "bfloat16"]
evidence = "compiled"
priority = 7
deterministic = false
capturable = false
requires = { contiguous = true, alignment = 32, non_empty = true }
limits = { max_width = 8192, max_elements = 2147483647 }
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "opdock.toml").write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / "opdock.toml")

    return read


def test_version_1_opens_whole(read):
    manifest = read(VERSION_1)
    requires, limits = (
        {"contiguous": True, "alignment": 32, "non_empty": True},
        {"max_width": 8192, "max_elements": 2**31 - 1},
    )
    rest = "vendor", "npu", (torch.float16, torch.bfloat16), "compiled", 7, False, False, requires, limits
    assert manifest.entries == (ManifestEntry("llm.swiglu", *rest), ManifestEntry("llm.geglu", *rest))
    assert (manifest.chips, manifest.notes) == ({"default": {"cores": 20}}, ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_saved_on_windows(read, encoding):
    assert read(VERSION_1.replace("\n", "\r\n"), encoding) == read(VERSION_1)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_another_encoding_is_an_error_that_names_utf_8(read, encoding):
    with pytest.raises(PluginError, match=r"opdock\.toml is .* UTF-8"):
        read("# Société\n" * (encoding == "cp1252") + VERSION_1, encoding)


def test_text_about_the_plugin_costs_no_kernel(read):
    manifest = read("vendor = 'us'\nname = 'acme'\ndescription = 'fast'\nversion = '1'\n" + MANIFEST)
    assert manifest.entries == read(MANIFEST).entries
    assert "unknown key 'vendor'" in manifest.notes[0]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("", "require = { contiguous = true }", "key 'require' (did you mean 'requires'?)"),
        ("", "limit = { max_width = 2 }", "key 'limit' (did you mean 'limits'?)"),
        ("", "determinstic = false", "key 'determinstic' (did you mean 'deterministic'?)"),
        ("", "ran_no = { cores = [2] }", "key 'ran_no' (did you mean 'ran_on'?)"),
        ("", "priorty = -1\nlayout = 'dense'", "key 'layout'"),
        ("", "contiguous = true", "key 'contiguous', which belongs in a kernel's `requires`"),
        ("", "requires = { contigous = true }", "key in `requires` 'contigous'"),
        ("", "[requires]\ncontiguous = true", "top-level key 'requires', which belongs in a [[kernels]] table"),
        ("", "[kernel.requires]\ncontiguous = true", "top-level key 'kernel' (did you mean 'kernels'?)"),
        ("deterministic = false", "", "top-level key 'deterministic'"),
        ("Require = 'contiguous'", "", "top-level key 'Require'"),
    ],
)
def test_a_kernel_never_runs_without_a_misspelt_condition(site, logged_warnings, before, after, message):
    site.add("p", before + MANIFEST + after, CODE.replace("silu(gate)", "silu(gate.as_strided(gate.shape, (2, 1)))"))
    site.discover()
    assert served_by(x=torch.randn(2, 4).t()) == "reference"
    (warning,), (note,) = logged_warnings(), opdock.plugins()[0].notes
    assert message in note and note in warning
    assert not opdock.supports("llm.swiglu", "cpu")
    with opdock.use("p/fast", strict=True), pytest.raises(opdock.FallbackError, match=re.escape(message)):
        served_by()


def test_a_misspelt_key_costs_only_its_own_kernel(site, logged_warnings):
    second = MANIFEST[MANIFEST.index("[[") :].replace("swiglu", "geglu")
    site.add("p", MANIFEST + second + "limit = { max_width = 2 }")
    site.discover()
    assert (served_by(), logged_warnings()) == ("p", [])


def test_a_misspelt_kernels_table_is_named(read):
    (note,) = read(MANIFEST.replace("[[kernels]]", "[[kernel]]")).notes
    assert "'kernel' (did you mean 'kernels'?)" in note


@pytest.mark.parametrize("section", ["requires", "limits"])
def test_a_kernel_with_a_condition_that_core_cannot_meet_is_skipped(read, section):
    manifest = read(f"{MANIFEST}{section} = {{ tiled = 8 }}")
    assert manifest.entries == ()
    assert f"the kernel is skipped for an unknown key in `{section}` 'tiled'" in manifest.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("api_version = 1", "", "`api_version` is missing; expected 1"),
        ("api_version = 1", "api_version = true", "`api_version` is True"),
        ("device_type", "device", "`device_type` is missing (unknown keys here: device); expected a torch device type"),
        ('"npu"', '"npu."', "`device_type` is 'npu.'; expected a torch device type"),
        ("[[kernels]]", "[kernels]", "expected [[kernels]] tables"),
        ("[chips.default]", "[chips]", "`chips` is {'cores': 20}; expected one [chips.NAME] table"),
        ('"vendor"', '"My Kernel"', "kernel 1: `name` is 'My Kernel'; expected a name in lower-case"),
        ('["float16", "bfloat16"]', '"float16"', "`dtypes` is 'float16'; expected a list"),
        ('["float16", "bfloat16"]', '["nn"]', "`dtypes` is ['nn']"),
        ('"compiled"', '"tested"', "`evidence` is 'tested'; expected one of 'hardware', 'compiled', 'simulated'"),
        ("deterministic = false", 'deterministic = "false"', "`deterministic` is 'false'; expected true or false"),
        (
            "priority = 7",
            "ran_on = { cores = 20 }",
            "`ran_on` is {'cores': 20}; expected a table of chip facts and lists",
        ),
        ("alignment = 32", "chip = { cores = [] }", "`requires`: `chip` is {'cores': []}; expected a table of chip"),
        ("priority = 7", "first_use_sample = 'big'", "`first_use_sample` is 'big'; expected 'first' or 'largest'"),
        ("= 32", "= 0", "`requires`: `alignment` is 0; expected a positive integer"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_was_expected(read, old, new, message):
    with pytest.raises(PluginError, match=r"opdock\.toml.*" + re.escape(message)):
        read(VERSION_1.replace(old, new))


SIMT = """
api_version = 1
device_type = "npu"

[[kernels]]
op = "simt"
name = "triton"
evidence = "simulated"
requires = { non_empty = true }
"""
NAMED = '[[kernels]]\nop = "llm.rope"\nname = "triton"\n'
FLOATS, INTEGERS = (torch.float32, torch.float16, torch.bfloat16), (torch.int32, torch.int64, torch.int16)


@pytest.mark.parametrize(("line", "floats"), [("", FLOATS), ('dtypes = ["float32", "float16"]', FLOATS[:2])])
def test_simt_declares_each_op_in_the_dtypes_of_its_spec(read, line, floats):
    found = {entry.op: entry.dtypes for entry in read(SIMT + line).entries}
    assert list(found) == list(simt_ops())
    assert (found["llm.rope"], found["moe.sort"], found["moe.replicate"]) == (floats, INTEGERS, floats + INTEGERS)


def test_a_later_table_changes_only_the_ops_and_keys_that_it_names(read):
    entries = read(f'{SIMT}{NAMED}evidence = "hardware"\nrequires = {{ alignment = 16 }}').entries
    (rope,) = (entry for entry in entries if entry.evidence != "simulated")
    assert (rope.op, rope.dtypes, rope.requires) == ("llm.rope", FLOATS, {"non_empty": True, "alignment": 16})
    assert len(entries) == len(simt_ops())


def test_a_misspelt_key_in_that_table_does_not_leave_the_op_to_simts(read):
    manifest = read(SIMT + NAMED + "limit = { max_width = 2 }")
    assert set(simt_ops()) - {entry.op for entry in manifest.entries} == {"llm.rope"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SIMT.replace("simulated", "hardware"), "`evidence` is 'hardware'; expected 'simulated', as a later opdock"),
        (SIMT.replace("simulated", "compiled"), "`evidence` is 'compiled'; expected 'simulated'"),
        (SIMT + 'dtypes = ["float64"]', "`dtypes` is ['float64']; expected a list of some of float32"),
        (SIMT + NAMED + NAMED, "kernel 3: llm.rope already has a kernel named 'triton'"),
        (SIMT + SIMT[SIMT.index("[[") :], "already has a kernel named 'triton'"),
    ],
    ids=["hardware", "compiled", "fp64", "an op twice", "simt twice"],
)
def test_a_mistake_in_claiming_simt(read, text, message):
    with pytest.raises(PluginError, match=re.escape(message)):
        read(text)
