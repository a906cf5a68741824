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
    site.add("present", "extra = 'text'\n" + MANIFEST + "[chips.default]\ncores = 4")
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
