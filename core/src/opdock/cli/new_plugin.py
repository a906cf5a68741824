"""`opdock new-plugin`: writes a working plugin project from the files in template/."""

import keyword
import re
import shlex
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import torch
import typer

from opdock.cli.shared import stop
from opdock.runtime.plugins import discovery, registry

_TEMPLATES = resources.files("opdock.cli") / "template"


def new_plugin(
    name: Annotated[str, typer.Argument(help="The plugin's name, such as 'acme'. Its distribution is opdock-NAME.")],
    device: Annotated[str, typer.Option(help="The torch device type that it serves, such as 'npu' or 'cpu'.")],
    out: Annotated[Path, typer.Option(help="The project's folder, which must be new or empty.")],
) -> None:
    """Write an installable plugin with a manifest, one kernel, a stream wrapper and tests."""
    _check_name(name)
    _check_device(device)
    files = _render(name, device)
    try:
        if (out.exists() or out.is_symlink()) and not (out.is_dir() and {p.name for p in out.iterdir()} <= {".git"}):
            stop(f"--out is {str(out)!r}, which exists; expected a new or empty folder, as nothing is overwritten")
        for path, text in files.items():
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            with (out / path).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        stop(f"cannot write the project: {error}")
    typer.echo(f"Wrote opdock-{name}. Next:\n  {shlex.join(['pip', 'install', '-e', str(out.absolute())])}")
    typer.echo(f"  opdock check --plugin {name}" + " --simulate" * (device != "cpu"))


def _check_name(name: str) -> None:
    if not re.fullmatch("[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 64:
        stop(f"NAME is {name!r}; expected up to 64 lower-case letters and digits, a letter first, joined by '-' or '_'")
    taken = {*discovery.RESERVED, *(plugin.name.replace("-", "_") for plugin in registry.installed)}
    if name.replace("-", "_") in taken:
        stop(f"NAME is {name!r}, which is reserved or installed; expected none of {', '.join(sorted(taken))}")


def _check_device(device: str) -> None:
    usable = re.fullmatch("[a-z][a-z_]*", device) and not keyword.iskeyword(device) and device != "meta"
    if not usable or (hasattr(torch, device) and not hasattr(getattr(torch, device), "device_count")):
        stop(f"--device is {device!r}; expected a torch device type in lower-case letters with no index, such as 'npu'")


def _render(name: str, device: str) -> dict[str, str]:
    from opdock.testing.simulator.api import is_built_in

    package = f"opdock_{name.replace('-', '_')}"
    built_in = "HostStreams()" if device == "cpu" else "Streams()"
    streams = built_in if is_built_in(device) else f'DeviceModuleStreams("{device}")'
    values = {
        "name": name,
        "device": device,
        "package": package,
        "imports": ", ".join(sorted({"Kernel", "Streams", streams.partition("(")[0]})),
        "streams": streams,
        "simulate": " --simulate" * (device != "cpu"),
        "pytest_simulate": " --opdock-simulate" * (device != "cpu"),
    }
    sources = {
        ".gitignore": "gitignore",
        "README.md": "README.md",
        "pyproject.toml": "pyproject.toml",
        f"src/{package}/__init__.py": "hooks.py",
        f"src/{package}/opdock.toml": "opdock.toml",
        f"src/{package}/swiglu.py": "swiglu.py",
        "tests/test_plugin.py": "test_plugin.py",
    }
    texts = {path: (_TEMPLATES / f"{source}.in").read_text(encoding="utf-8") for path, source in sources.items()}
    return {path: Template(text).substitute(values) for path, text in texts.items()}
