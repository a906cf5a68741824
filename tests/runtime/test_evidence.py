"""Evidence, fitness and notes that depend on the chip."""

import dataclasses
import json

import pytest
import torch
from typer.testing import CliRunner

import opdock
from opdock.cli import build_app
from opdock.ops import llm
from opdock.runtime.schema.spec import find_spec
from opdock.runtime.selection.fallbacks import announce
from opdock.runtime.selection.policy import AUTO, Policy
from opdock.runtime.selection.selector import select
from support.plugins import CODE, MANIFEST, served_by

RAN_ON = 'ran_on = { model = ["a", "b"], compiler = ["1.0"] }\n'
WRONG = CODE.replace("* up,", "+ up,")
X = torch.ones(2, 4)


def install(site, chip, keys=RAN_ON, code=CODE):
    site.add("p", f"{MANIFEST}{keys}[chips.default]\n{chip}\n", code)
    site.discover()


def command(*arguments):
    return CliRunner().invoke(build_app(), arguments, env={"COLUMNS": "300"})


def test_on_a_chip_that_it_ran_on_a_kernel_is_trusted(site):
    install(site, 'model = "b"\ncompiler = "1.0"', code=WRONG)
    decision = opdock.explain(llm.swiglu, X, X)
    assert (decision.evidence, decision.notes) == ("hardware", ())
    assert opdock.capabilities(plugin="p", device="cpu")[0].evidence == "hardware"
    assert llm.swiglu(X * 0, X).tolist() == X.tolist()


@pytest.mark.parametrize(
    ("chip", "why"),
    [
        ('model = "c"\ncompiler = "1.0"', "model is c, not a or b"),
        ('model = "a"\ncompiler = "1.1"', "compiler is 1.1, not 1.0"),
        ('model = "a"', "compiler is unknown, not 1.0"),
    ],
)
@pytest.mark.parametrize(("code", "server"), [(CODE, "p"), (WRONG, "reference")], ids=["right", "wrong"])
def test_on_any_other_it_is_checked_first_and_every_answer_says_so(site, chip, why, code, server):
    install(site, chip, code=code)
    note = f"fast is untried here, so it is checked against fp64 before its first use: {why}"
    decision = opdock.explain(llm.swiglu, X, X)
    assert decision.evidence == "untried" and str(decision).endswith(f"  note: {note}")
    (here,), (declared,) = opdock.capabilities(plugin="p", device="cpu"), opdock.capabilities(plugin="p")
    assert (here.evidence, declared.evidence) == ("untried", "hardware")
    assert declared.ran_on == {"model": ("a", "b"), "compiler": ("1.0",)}
    report = json.loads(command("info", "--json").stdout)
    assert [c["evidence"] for c in report["capabilities"] if c["plugin"] == "p"] == ["untried"]
    assert f"  p/{note}" in command("info").stdout
    assert served_by() == server


def test_a_kernel_for_other_chips_is_passed_over_and_fails_no_check(site):
    install(site, 'model = "c"', 'requires = { chip = { model = ["a"] } }\n')
    (rejection,) = opdock.explain(llm.swiglu, X, X).rejected
    assert rejection.reason == "cannot run on this machine: model is c, not a"
    assert not opdock.supports(llm.swiglu, "cpu")
    assert "  p/fast cannot run on this chip: model is c, not a" in command("info").stdout
    with pytest.raises(AssertionError, match="no case ran"):
        opdock.testing.check_op(llm.swiglu, plugin="p")


def test_a_kernel_for_this_chip_runs(site):
    install(site, 'model = "a"', 'requires = { chip = { model = ["a"] } }\n')
    assert opdock.supports(llm.swiglu, "cpu") and served_by() == "p"


@pytest.mark.parametrize(("sample", "server"), [("first", "p"), ("largest", "reference")])
def test_the_largest_sample_catches_what_only_many_tiles_get_wrong(site, sample, server):
    code = CODE.replace("* up,", "* up * (gate.numel() < 50_000),")
    install(site, "", f'{RAN_ON}first_use_sample = "{sample}"\n', code)
    assert served_by() == server


@pytest.mark.parametrize(("answer", "status"), [("['the turbo is off']", "ready"), ("'a string'", "broken")])
def test_a_plugins_notes_reach_info_and_explain(site, answer, status):
    install(site, "", "", f"{CODE}\n@hookimpl\ndef opdock_notes():\n    return {answer}")
    plugin, notes = opdock.plugins()[0], ("the turbo is off",) * (status == "ready")
    assert (plugin.status, plugin.notes, opdock.explain(llm.swiglu, X, X).notes) == (status, notes, notes)


def test_a_plugin_that_cannot_run_costs_one_warning_for_all_its_ops(site, logged_warnings):
    manifest = MANIFEST.replace('"llm.swiglu"', '["llm.swiglu", "llm.geglu"]')
    site.add(
        "p", manifest.replace('"cpu"', '"xpu"'), f"{CODE}\n@hookimpl\ndef opdock_probe():\n    return 'no compiler'"
    )
    site.add("elsewhere", manifest.replace('"cpu"', '"npu"') + "priority = -1")
    site.discover()
    for op in (llm.swiglu, llm.geglu):  # as on an accelerator: a fallback on a plain CPU is silent
        call = dataclasses.replace(find_spec(op).call((X, X), frozenset()), device=torch.device("xpu"))
        announce(find_spec(op), select(find_spec(op), call, Policy(AUTO))[0], call, Policy(AUTO))
    (warning,) = logged_warnings()
    assert warning.startswith("ops on xpu fall back to the reference: p: the plugin is unavailable: no compiler; ")
