"""Ops that another package defines are found through its entry point."""

import itertools
import json
import sys

import pytest
import torch
from typer.testing import CliRunner

import opdock
from opdock.cli import build_app
from opdock.runtime.schema import libraries
from opdock.testing.conformance.cases import NothingToCheck, find_cases
from support.plugins import CODE, MANIFEST

_numbers = itertools.count()
LIBRARY = """
import torch, opdock

@opdock.define_op("FAMILY.gate", samples=lambda make: [("plain", {"gate": make(3, 5), "up": make(3, 5)})])
def gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate * gate.sigmoid() * up
"""
OWN_KERNEL = """
kernel = opdock.plugin.Kernel.from_function(lambda gate, up: torch.nn.functional.silu(gate) * up)
opdock.register_kernel(gate, kernel, name="own", device_type="cpu", dtypes=[torch.float32])
"""


@pytest.fixture
def add_library(site, monkeypatch):
    """Returns the family, which is also the module's name."""

    def add(code=LIBRARY):
        family = f"library{next(_numbers)}"
        (site.folder / f"{family}.py").write_text(code.replace("FAMILY", family))
        (info := site.folder / f"{family}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {family}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[opdock.ops]\n{family} = {family}\n")
        libraries.installed.cache_clear()
        return family

    monkeypatch.setattr(libraries, "failures", {})
    yield add
    libraries.installed.cache_clear()


def add_vendor(site, family):
    site.add("vendor", *(text.replace("llm.swiglu", f"{family}.gate") for text in (MANIFEST, CODE)))
    site.discover()


@pytest.mark.parametrize(
    "ask",
    [
        lambda op: opdock.capabilities(op)[0].plugin == "vendor",
        lambda op: opdock.supports(op, "cpu"),
        lambda op: opdock.explain(op, torch.ones(1), torch.ones(1)).plugin == "vendor",
        lambda op: opdock.use(ops={op: "vendor"}),
        lambda op: opdock.use(ops={op.replace("gate", "*"): "vendor"}),
        lambda op: opdock.plugins()[0].notes == (),
        lambda op: {case.result().outcome for case in find_cases("vendor", case="*:values:*")} == {"passed"},
        lambda op: {case.result().outcome for case in find_cases("reference", op, "*:values:*")} == {"passed"},
    ],
    ids=["capabilities", "supports", "explain", "use", "pattern", "plugins", "check", "check the reference"],
)
def test_a_question_imports_the_package_that_has_the_op_and_no_other(site, add_library, ask):
    family, other = add_library(), add_library()
    add_vendor(site, family)
    opdock.ops.llm.swiglu(torch.ones(1), torch.ones(1))
    assert opdock.capabilities("llm.swiglu") and family not in sys.modules
    assert ask(f"{family}.gate")
    assert other not in sys.modules


@pytest.mark.parametrize(
    ("code", "cause"), [("import no_such_thing", "No module named 'no_such_thing'"), ("exit(3)", "SystemExit: 3")]
)
def test_a_package_that_fails_is_named_and_hides_no_other(site, add_library, logged_warnings, code, cause):
    bad, good = add_library(code.replace("exit", "raise SystemExit")), add_library()
    add_vendor(site, bad)
    assert f"{good}.gate" in {capability.op for capability in opdock.capabilities()}
    (warning,) = logged_warnings()
    assert warning.startswith(f"{bad} defines") and cause in warning
    with pytest.raises(ValueError, match=cause):
        opdock.capabilities(f"{bad}.gate")
    with pytest.raises(NothingToCheck, match=cause) as caught:
        find_cases("vendor")
    assert caught.value.is_fault and cause in opdock.plugins()[0].notes[0]


def test_a_misspelt_op_of_a_package_gets_a_hint(add_library):
    family = add_library()
    with pytest.raises(ValueError, match=f"did you mean '{family}.gate'"):
        opdock.supports(f"{family}.gates", "cpu")


def test_info_lists_a_packages_ops_and_its_own_kernels(add_library):
    family = add_library(LIBRARY + OWN_KERNEL)
    text = CliRunner().invoke(build_app(), ["info", "--plugin", "own"]).stdout
    assert f"own/default (simulated; float32): 1 op\n    {family}: gate\n" in text


@pytest.mark.thorough
def test_a_new_process_checks_every_kernel_of_a_packages_op_and_imports_none_at_first(site, add_library):
    family = add_library(LIBRARY + OWN_KERNEL)
    add_vendor(site, family)
    assert site.python("-c", f"import sys, opdock; print({family!r} in sys.modules)").stdout.strip() == "False"
    done = site.python("-m", "opdock", "check", "--op", f"{family}.*", "--case", "*:values:*", "--json")
    assert {(c["plugin"], c["outcome"]) for c in json.loads(done.stdout)["cases"]} == {
        ("vendor", "passed"),
        ("own", "passed"),
    }
