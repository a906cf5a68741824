"""The `opdock` command."""

import json

from typer.testing import CliRunner

from opdock.cli import build_app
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


def run(*args):
    result = CliRunner().invoke(build_app(), args)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_info_shows_status_devices_notes_and_kernels(site):
    site.add("absent", code=CODE + COMMANDS)
    site.add("present", "extra = 1\n" + MANIFEST + "[chips.default]\ncores = 4")
    site.discover()
    rows = [[cell.strip() for cell in line.split("|")] for line in run("info").splitlines()]
    assert ["absent", "1.2", "cpu", "unavailable", "no [bold]card[/bold] :smile:"] in rows
    assert ["cpu", "present", "cores=4"] in rows
    assert ["op", "absent", "present", "reference"] in rows
    assert ["llm.swiglu", "fast (hardware): float32", "fast (hardware): float32", "yes"] in rows
    assert ["llm.rope", "-", "-", "yes"] in rows
    assert any("note on present" in row[0] and "'extra'" in row[0] for row in rows)

    report = json.loads(run("info", "--json"))
    expected = {"name": "present", "version": "1.2", "device_type": "cpu", "status": "ready", "reason": ""}
    assert report["plugins"][1].items() >= expected.items()
    assert [c["dtypes"] for c in report["capabilities"] if c["plugin"] == "present"] == [["float32"]]


def test_a_plugin_adds_commands_without_its_hardware_and_bad_ones_are_skipped(site, logged_warnings):
    site.add("absent", code=CODE + COMMANDS)
    site.discover()
    assert run("greet", "you") == "hello you\n"
    assert [warning.split("'")[1] for warning in logged_warnings()] == ["info", "odd"]
