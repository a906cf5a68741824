"""Each way to install, in a new environment outside the checkout that holds torch alone. `make test-installs`."""

import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from support.installing import PLUGINS, build_wheels, copy_source, git_urls, run
from support.pages import ROOT

pytestmark = [pytest.mark.thorough, pytest.mark.network]
PIP = sys.executable, "-m", "pip"
UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
PROGRAM = """
import json, pathlib, sys, torch, opdock
x = torch.tensor([3.0, 4.0], requires_grad=True)
y = opdock.ops.llm.rms_norm(x, eps=3.5)
site = pathlib.Path(opdock.__file__).parents[1]
print(json.dumps({
    "values": y.tolist(),
    "gradient": torch.autograd.grad(y[1], x)[0].tolist(),
    "installed": site.is_relative_to(sys.prefix),
    "typed": sorted(path.parent.name for path in site.glob("opdock*/py.typed")),
    "with kernels": sorted({capability.plugin for capability in opdock.capabilities()}),
}))
"""


@pytest.fixture(scope="module")
def torch_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    run(*PIP, "install", "-q", "--target", folder, f"torch=={torch.__version__.partition('+')[0]}")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def requirements(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("source"))
    return {"git": git_urls(source), "wheels": build_wheels(source, tmp_path_factory.mktemp("dist"))}


@pytest.fixture
def python(tmp_path, torch_alone):
    home = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
    shutil.copytree(torch_alone, paths["purelib"], copy_function=os.link, dirs_exist_ok=True)
    yield Path(paths["scripts"], "python")
    shutil.rmtree(home)


@pytest.mark.parametrize(
    "plugins", [[], *([name] for name in PLUGINS), PLUGINS], ids=lambda names: "+".join(["core", *names])
)
@pytest.mark.parametrize("origin", ["wheels", "git"])
@pytest.mark.parametrize("tool", ["pip", pytest.param("uv", marks=pytest.mark.skipif(not UV, reason="needs uv"))])
def test_it_installs_and_runs(tmp_path, python, requirements, tool, origin, plugins):
    def installer(action, *arguments):
        start = (*PIP, "--python", python, action) if tool == "pip" else (UV, "pip", action, "--python", python)
        run(*start, *arguments, cwd=tmp_path, env=CLEAN)

    installer("install", "-q", *(requirements[origin][name] for name in ("core", *plugins)))
    installer("check")
    assert json.loads(run(python, "-c", PROGRAM, cwd=tmp_path, env=CLEAN)) == {
        "values": [0.75, 1.0],
        "gradient": [-0.09375, 0.125],
        "installed": True,
        "typed": ["opdock", *(f"opdock_{name}" for name in plugins)],
        "with kernels": sorted([*plugins, "reference"]),
    }
    report = json.loads(run(python.with_name("opdock"), "info", "--json", cwd=tmp_path, env=CLEAN))
    assert [plugin["name"] for plugin in report["plugins"]] == [*plugins, "reference"]
    assert {plugin["status"] for plugin in report["plugins"]} <= {"ready", "unavailable"}
    if "cpu" in plugins:
        demo = run(python, ROOT / "examples/train_tiny_llama.py", "--steps=2", "--device=cpu", cwd=tmp_path, env=CLEAN)
        assert len(re.findall(r"^llm\.\w+ +\| cpu ", demo, re.MULTILINE)) == 4
