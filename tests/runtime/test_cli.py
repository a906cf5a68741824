"""The `opdock` command."""

import json
import re
import sys

import pytest
import torch
from typer.testing import CliRunner

from opdock.cli import build_app, waiting
from support.plugins import CODE, MANIFEST

COMMANDS = """
def greet(name: str):
    print("hello", name)

def odd(value: int | str): ...

@hookimpl
def opdock_probe():
    return "no [bold]card[/bold] :smile:"

@hookimpl
def opdock_commands():
    return {"greet": greet, "info": greet, "odd": odd}
"""


def invoke(*args, columns=200):
    return CliRunner().invoke(build_app(), args, env={"COLUMNS": str(columns)})


def run(*args, **options):
    result = invoke(*args, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def machine(site):
    backward = CODE.replace("dict(chip), forward)", "0, forward, lambda plan, grad_out: None)")
    site.add("absent", MANIFEST.replace('"cpu"', '"npu"').replace("float32", "float16"), backward + COMMANDS)
    site.add("present", "extra = 'text'\n" + MANIFEST + "limits = { max_width = 64 }\n[chips.default]\ncores = 4")
    site.discover()


def test_info_leads_with_the_devices_and_what_runs_on_them(machine):
    _, device, legend, plugins, _ = (section.splitlines() for section in run("info").split("\n\n"))
    assert device[:2] == ["cpu", "  cores=4"] and "the cpu plugin is not installed" in device[2]
    assert device[4:6] == ["  present/fast (hardware; float32): 1 op", "    llm: swiglu*"]
    assert device[6].startswith("  reference (plain PyTorch): ") and legend[0].startswith("* has no backward")
    assert "geglu" in " ".join(device[6:]) and "swiglu" not in " ".join(device[6:])
    assert plugins[1:3] == [
        "  absent 1.2 for npu is unavailable: no [bold]card[/bold] :smile:",
        "  present 1.2 for cpu is ready",
    ]
    assert "'extra'" in plugins[3]

    report = json.loads(run("info", "--json"))
    expected = {"name": "present", "version": "1.2", "device_type": "cpu", "status": "ready", "reason": ""}
    assert report["plugins"][1].items() >= expected.items()
    own = {c["plugin"]: (c["dtypes"], c["has_backward"]) for c in report["capabilities"] if c["op"] == "llm.swiglu"}
    assert (own["present"], own["absent"]) == ((["float32"], False), (["float16"], None))


@pytest.mark.parametrize("columns", [3, 24, 40, 80])
def test_info_fits_the_terminal_and_loses_nothing(machine, columns):
    text = run("info", "--all", columns=columns)
    assert max(map(len, text.splitlines())) <= columns
    assert "".join(text.split()) == "".join(run("info", "--all").split())


@pytest.mark.parametrize(
    ("options", "shown", "hidden"),
    [
        (["--all"], ["cannot run here\n  absent/fast (hardware; float16): 1 op\n    llm: swiglu\n"], []),
        (["--op", "*.swiglu"], ["present/fast (hardware; float32), forward only, max_width=64"], ["geglu", "absent/"]),
        (["--op", "llm.swiglu", "--plugin", "absent"], ["float16), forward and backward"], ["present", "reference"]),
        (["--device", "CPU"], ["present/fast"], ["absent"]),
        (["--device", "npu"], ["absent/fast", "the ascend plugin is not installed"], ["present"]),
        (["--dtype", "float16"], ["swiglu"], ["present/fast", "histogram"]),
    ],
)
def test_infos_filters(machine, options, shown, hidden):
    text = run("info", *options)
    assert [words for words in shown if words not in text] == [words for words in hidden if words in text] == []


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--op", "llm.swigl", "did you mean 'llm.swiglu'"),
        ("--plugin", "presnt", "did you mean 'present'"),
        ("--dtype", "bf16", "--dtype is an unknown dtype 'bf16'"),
        ("--device", "gpu", "--device is an unknown device 'gpu'"),
        ("--device", "npu:3", "--device is an unknown device 'npu:3'"),
    ],
)
def test_a_bad_filter_is_an_error(machine, option, value, message):
    result = invoke("info", option, value)
    assert result.exit_code == 1 and message in result.stderr


def test_an_accelerator_without_a_plugin_comes_first_and_is_told_which(machine, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    names, advice, command, fallback, *_ = run("info").split("\n\n")[1].splitlines()
    assert names == "xpu:0, xpu:1" and "the xpu plugin is not installed" in advice
    assert re.fullmatch(r"    pip install \S+/plugins/xpu'?", command) and fallback.startswith("  reference")


def test_info_names_a_plugin_that_hangs_and_goes_on(site, monkeypatch):
    monkeypatch.setattr(waiting, "SLOW", 0)
    monkeypatch.setattr(waiting, "HUNG", 0.5)
    site.add("stuck", MANIFEST.replace('"cpu"', '"npu"'), "import threading; threading.Event().wait()")
    site.discover()
    result = CliRunner().invoke(build_app([]), ["info", "--json"])
    assert "the plugin stuck is still loading" in result.stderr and "OPDOCK_DISABLE=stuck" in result.stderr
    stuck = json.loads(result.stdout)["plugins"][0]
    assert stuck["status"] == "broken" and "it had not finished after 0.5 s" in stuck["reason"]


@pytest.mark.thorough
@pytest.mark.parametrize("arguments", ["--help", "greet you", "new-plugin --help"])
def test_a_plugin_that_hangs_or_crashes_on_import_does_not_stop_the_command(site, arguments):
    site.add("a-stuck", code="import ctypes; ctypes.PyDLL(None).sleep(600)")  # it holds the GIL, as a driver may
    site.add("b-crash", code="import os; os._exit(1)")
    site.add("greeter", code=CODE + COMMANDS)
    result = site.python("-m", "opdock", *arguments.split())
    assert result.returncode == 0, result.stderr
    if arguments == "--help":
        assert "greet" in result.stdout and "new-plugin" in result.stdout
        assert "the plugin a-stuck is still loading" in result.stderr and "b-crash crashes" in result.stderr
    else:
        assert ("hello you" if "greet" in arguments else "--language") in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each plugin's process imports torch again")
def test_the_search_for_commands_leaves_out_a_plugin_that_hangs(site, monkeypatch, capsys):
    monkeypatch.setattr(waiting, "SLOW", 0.1)
    stuck = site.add("a-stuck", code="import threading; threading.Event().wait()")
    site.discover()
    assert waiting.plugins_with_commands(None) == [] and stuck not in sys.modules
    assert "the plugin a-stuck is still loading after 0.1 s, so its commands are left out" in capsys.readouterr().err
    site.add("greeter", code=CODE + COMMANDS)
    site.discover()
    assert [plugin.name for plugin in waiting.plugins_with_commands("greet")] == ["greeter"]


def test_a_plugin_adds_commands_without_its_hardware_and_bad_ones_are_skipped(site, logged_warnings):
    site.add("absent", code=CODE + COMMANDS)
    site.discover()
    assert run("greet", "you") == "hello you\n"
    assert [warning.split("'")[1] for warning in logged_warnings()] == ["info", "odd"]


def test_only_the_command_starts_where_an_extension_breaks_import_torch(site):
    site.add("present")
    for name, body in (("bad", "raise OSError('no driver')"), ("good", "print('good is loaded')")):
        (site.folder / f"{name}_extension.py").write_text(f"def start():\n    {body}")
        info = site.folder / f"{name}_extension-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}_extension\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[torch.backends]\n{name} = {name}_extension:start\n")
    (site.folder / "program.py").write_text("import opdock")
    autoload = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    assert "Failed to load the backend extension: bad" in site.python("-m", "program", "opdock", **autoload).stderr

    result = site.python("-m", "opdock", "info", "--json", **autoload)
    assert "its extension bad raises OSError: no driver" in result.stderr and "good is loaded" in result.stderr
    assert {plugin["name"]: plugin["status"] for plugin in json.loads(result.stdout)["plugins"]}["present"] == "ready"
