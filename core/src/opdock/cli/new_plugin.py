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
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.plugins import discovery, known, registry

_TEMPLATES = resources.files("opdock.cli") / "template"

# For the README: what swiglu.py holds, and what else there is to know.
_ABOUT = {
    "pytorch": ("a kernel in plain PyTorch, to replace with your own", ""),
    "triton": (
        "a Triton kernel, to replace with your own",
        "To run opdock's own Triton kernels for the other ops, follow its `docs/plugins/triton-backend.md`.\n\n",
    ),
    "cpp": (
        "the launches of the C++ kernel in `csrc/swiglu.cpp`, to replace with your own",
        "It needs a C++ compiler. Run `pip install -e .` again after changing the C++. The library links neither\n"
        "Python nor torch, so the wheel from `pip wheel .` serves all their releases.\n\n",
    ),
}


def new_plugin(
    name: Annotated[str, typer.Argument(help="The plugin's name, such as 'acme'. Its distribution is opdock-NAME.")],
    device: Annotated[str, typer.Option(help="The torch device type that it serves, such as 'npu' or 'cpu'.")],
    out: Annotated[Path, typer.Option(help="The project's folder, which must be new or empty.")],
    language: Annotated[str, typer.Option(help="What its kernel is written in: pytorch, triton or cpp.")] = "pytorch",
) -> None:
    """Write an installable plugin with a manifest, one kernel, a stream wrapper and tests."""
    _check_name(name)
    _check_device(device)
    kind, build = _device_type(device)
    if language not in _ABOUT:
        stop(f"--language is an {unknown_name('language', language, _ABOUT)}")
    if language == "triton" and kind == "cpu":
        stop("--device is 'cpu', for which Triton has no back end; expected an accelerator, or --language cpp")
    files = _render(name, kind, build, language)
    try:
        if (out.exists() or out.is_symlink()) and not (out.is_dir() and {p.name for p in out.iterdir()} <= {".git"}):
            stop(f"--out is {str(out)!r}, which exists; expected a new or empty folder, as nothing is overwritten")
        for path, text in files.items():
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            with (out / path).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        stop(f"cannot write the project: {error}")
    if kind != device:
        typer.echo(f"In torch, {device} devices have the type {kind!r}, so the plugin serves that.")
    typer.echo(f"Wrote opdock-{name}. Next:\n  {shlex.join(['pip', 'install', '-e', str(out.absolute())])}")
    typer.echo(f"  opdock check --plugin {name}" + " --simulate" * (kind != "cpu"))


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


def _device_type(device: str) -> tuple[str, str | None]:
    """torch's type for a platform that is better known by another name, and the build of torch that it needs."""
    for name, facts in known.plugins().items():
        if device in (name, facts.get("torch_build")):
            return facts["device_type"], facts.get("torch_build")
    return device, None


def _probe(device: str, build: str | None) -> str:
    reasons = {f'not hasattr(torch, "{device}")': f"torch has no {device} back end; install the vendor's extension"}
    if build:
        reasons = {f"torch.version.{build} is None": f"this build of torch is not for {build}"}
    reasons[f"torch.{device}.device_count() == 0"] = f"no {device} device is visible"
    return "\n".join(f'    if {condition}:\n        return "{reason}"' for condition, reason in reasons.items())


def _render(name: str, device: str, build: str | None, language: str) -> dict[str, str]:
    from opdock.testing.simulator.api import is_built_in

    package, is_cpp = f"opdock_{name.replace('-', '_')}", language == "cpp"
    built_in = "HostStreams()" if device == "cpu" else "Streams()"
    streams = built_in if is_built_in(device) else f'DeviceModuleStreams("{device}")'
    values = {
        "name": name,
        "device": device,
        "package": package,
        "imports": ", ".join(sorted({"Kernel", "Streams", streams.partition("(")[0], *["Refusal"] * is_cpp})),
        "probe": _probe(device, build),
        "streams": streams,
        "simulate": " --simulate" * (device != "cpu"),
        "pytest_simulate": " --opdock-simulate" * (device != "cpu"),
        "kernel": _ABOUT[language][0],
        "more": _ABOUT[language][1],
    }
    sources = {
        ".gitignore": "gitignore",
        "README.md": "README.md",
        "pyproject.toml": "cpp/pyproject.toml" if is_cpp else "pyproject.toml",
        f"src/{package}/__init__.py": f"{language}/hooks.py",
        f"src/{package}/opdock.toml": f"{language}/opdock.toml",
        f"src/{package}/swiglu.py": f"{language}/swiglu.py",
        "tests/test_plugin.py": "test_plugin.py",
    }
    if is_cpp:
        sources |= {"CMakeLists.txt": "cpp/CMakeLists.txt", "csrc/swiglu.cpp": "cpp/swiglu.cpp"}
    texts = {path: _TEMPLATES.joinpath(f"{source}.in").read_text(encoding="utf-8") for path, source in sources.items()}
    return {path: Template(text).substitute(values) for path, text in texts.items()}
