"""Where the simulator cannot start, it says why. Each test needs a process of its own."""

import pytest

from support.pages import blocks

START = """
import torch, opdock
{before}
try:
    opdock.testing.simulate({name!r})
except (opdock.testing.SimulatorError, ValueError) as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("before", "name", "message"),
    [
        ("torch.ones((), requires_grad=True).exp().backward()", "npu", "before the process's first backward()"),
        ("torch.utils.rename_privateuse1_backend('musa')", "npu", "'musa' holds it; to simulate 'npu', set TORCH_"),
        ("", "cuda", "torch already uses the name 'cuda'"),
    ],
)
def test_a_process_that_cannot_host_it(site, before, name, message):
    result = site.python("-c", START.format(before=before, name=name))
    assert message in result.stdout and result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-compiler", "the simulator needs a C++20 compiler, and 'no-such-compiler' was not found"),
        ("c++ -include torch/gone.h", "cannot host the simulator: c++ failed to build its back end: "),
    ],
)
def test_a_torch_or_machine_that_cannot_build_it(site, compiler, message):
    command = "-m", "opdock", "check", "--simulate", "--plugin", "reference"
    result = site.python(*command, CXX=compiler, XDG_CACHE_HOME=str(site.folder))
    assert (result.returncode, message in result.stdout, "Traceback" in result.stderr) == (1, True, False)


def test_the_manuals_example(site):
    result = site.python("-c", "import torch, opdock\n" + blocks("docs/plugins/simulator.md", "text")[0])
    assert result.stdout.startswith("tensor([nan, nan])\n['aten::mul writes on the default stream of npu:0, and")
    assert result.returncode == 0
