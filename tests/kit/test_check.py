"""`opdock check`, `opdock bench` and the pytest plugin, on throwaway plugins."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from opdock.cli import build_app
from support.pages import contract_block
from support.plugins import CODE, MANIFEST

WRONG_WHEN_ODD = CODE.replace("* up,", "* up + (gate.numel() % 2),")
ABSENT = CODE + "@hookimpl\ndef opdock_probe(): return 'no card'"
QUICK = "--case", "*:values:*"


@pytest.fixture
def opdock_command(site):
    def run(*args):
        site.discover()
        return CliRunner().invoke(build_app(), args)

    return run


@pytest.mark.thorough
def test_a_failure_is_shown_with_a_command_that_reruns_it(site, opdock_command):
    site.add("odd", code=WRONG_WHEN_ODD + "print('a banner')")
    result = opdock_command("check", "--plugin", "odd", *QUICK)
    rows = [[cell.strip() for cell in line.split("|")] for line in result.stdout.splitlines()]
    assert ["odd/fast", "llm.swiglu", "float32", "cpu", "8", "4", "0", "values"] in rows
    assert (result.exit_code, rows[-1]) == (1, ["8 passed, 4 failed, 0 skipped"])
    assert "[1/12] odd llm.swiglu float32" in result.stderr

    (rerun,) = (row[0] for row in rows if row[0].startswith("opdock check"))
    again = site.python("-m", *shlex.split(rerun), "--json")
    (case,) = json.loads(again.stdout)["cases"]
    assert (again.returncode, case["id"], case["rerun"]) == (1, "odd/fast:llm.swiglu:float32:values:odd-width", rerun)
    assert "`out` is wrong in 861 of 861 elements" in case["message"]


@pytest.mark.thorough
def test_what_the_reference_serves_is_skipped_and_an_absent_plugin_is_no_failure(site, opdock_command):
    site.add("narrow", MANIFEST + "limits = { max_width = 1000 }")
    result = opdock_command("check", "--plugin", "narrow", "--case", "*:[gv]*:*wide", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["passed"], report["skipped"]) == (1, False, 0, 2)
    assert report["cases"][0]["message"] == "left to the reference: 70001 is above its max_width of 1000"

    site.add("absent", code=ABSENT)
    result = opdock_command("check", *QUICK)
    assert result.exit_code == 0
    assert "not checked: absent: it is unavailable: no card" in result.stdout


def test_a_broken_plugin_fails_the_run_and_names_its_mistake(site, opdock_command):
    site.add("good")
    site.add("typo", MANIFEST.replace('"float32"', '"flaot32"'))
    result = opdock_command("check", *QUICK)
    assert result.exit_code == 1
    assert "opdock.toml, kernel 1: `dtypes` is ['flaot32']; expected a list of dtypes" in result.stdout
    assert "12 passed, 0 failed" in result.stdout


def test_a_kernel_lost_to_a_typo_fails_the_run(site, opdock_command):
    entry = MANIFEST[MANIFEST.index("[[kernels]]") :]
    typos = entry.replace("swiglu", "swiglo") + entry.replace("swiglu", "geglu") + "requires = { contigous = true }"
    site.add("lossy", "vendor = 'us'\n" + MANIFEST + typos)
    report = json.loads(opdock_command("check", "--json", "--case", "*:claim:*").stdout)
    assert (report["ok"], report["passed"], report["failed"]) == (False, 1, 1)
    assert all(f"did you mean {meant!r}" in report["cases"][0]["message"] for meant in ("llm.swiglu", "contiguous"))
    assert "unknown key 'vendor'" in report["notes"][0]


def test_a_plugin_that_loses_every_kernel_to_a_typo_fails_the_run(site, opdock_command):
    site.add("good")
    site.add("lossy", MANIFEST + "requires = { contigous = true }")
    result = opdock_command("check", "--case", "*:claim:*")
    assert result.exit_code == 1
    assert "did you mean 'contiguous'" in result.stdout


def test_a_crash_is_the_failure_of_its_case(site, opdock_command):
    site.add("dies", code="import os\n" + CODE.replace("* up,", "* up if gate.ndim else os.kill(os.getpid(), 9),"))
    report = json.loads(opdock_command("check", "--json", *QUICK).stdout)
    assert [case["outcome"] for case in report["cases"]] == ["passed"] * 3 + ["failed"] + ["skipped"] * 8
    assert report["cases"][3]["message"] == "the process died: Killed"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "no case ran"),
        (["--plugin", "refrence"], "did you mean 'reference'?"),
        (["--op", "llm.nothing"], "unknown op 'llm.nothing'"),
        (["--plugin", "reference", "--device", "nonesuch"], "there is no device 'nonesuch' here"),
    ],
)
def test_no_case_is_a_failure(opdock_command, args, message):
    result = opdock_command("check", *args)
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.thorough
def test_plugins_of_two_vendors_are_simulated_in_one_run(site, opdock_command):
    pytest.importorskip("triton")
    site.add("simt", contract_block("toml", "warp_size"), contract_block("python", "simt.kernels"))
    hook = "@hookimpl\ndef opdock_simulate(simulator): simulator.configure(missing_ops=['silu'])"
    site.add("lacking", MANIFEST.replace('"cpu"', '"musa"'), ABSENT + "\n" + hook)
    site.add("unwilling", MANIFEST.replace('"cpu"', '"xpu"'))
    report = json.loads(
        opdock_command("check", "--simulate", "--json", "--case", "*swiglu:float32:stream:late*").stdout
    )
    outcomes = [(case["plugin"], case["device"], case["outcome"]) for case in report["cases"]]
    assert outcomes == [("lacking", "musa:0", "failed"), ("simt", "acme:0", "passed")]
    assert "Could not run 'aten::silu'" in report["cases"][0]["message"]
    assert "it has no opdock_simulate hook" in report["unchecked"][0]["reason"]


def test_pytest_reports_each_case_and_fails_without_the_device(site):
    site.add("odd", MANIFEST + "requires = { non_empty = true }", WRONG_WHEN_ODD)
    site.add("absent", code=ABSENT)
    tests = "".join(
        f"@pytest.mark.opdock('{name}', case='*:values:*')\ndef test_{name}(opdock_case): opdock_case()\n"
        for name in ("odd", "absent")
    )
    (site.folder / "test_it.py").write_text("import pytest\n" + tests)
    output = site.python("-m", "pytest", "-p", "opdock.testing.pytest_plugin", site.folder / "test_it.py").stdout
    assert "5 failed, 7 passed, 1 skipped" in output
    assert "test_odd[odd/fast:llm.swiglu:float32:values:odd-width]" in output
    assert "the plugin cannot be checked: it is unavailable: no card" in output


def test_bench_times_a_right_kernel_and_refuses_a_wrong_one(site, opdock_command):
    site.add("right")
    site.add("wrong", code=CODE.replace("* up,", "+ up,"))
    result = opdock_command("bench", "--rows", "2", "--json")
    right, wrong = json.loads(result.stdout)["results"]
    assert (result.exit_code, right["kernel"], right["shape"]) == (1, "right/fast", [2, 4096])
    for times in (right["forward"], right["training"]):
        assert times["speedup"] == pytest.approx(times["reference_ms"] / times["ms"])
    assert wrong["forward"] is None and "not timed, as on a sample, `out` is wrong" in wrong["note"]


def test_bench_without_a_plugin_times_the_reference(opdock_command):
    result = opdock_command("bench", "--op", "llm.r*", "--rows", "2")
    assert result.exit_code == 0
    assert result.stdout.count("reference | llm.r") == 6
    assert "the reference is timed alone" in result.stdout
