"""Throwaway plugins, installed as real distributions in a temporary folder."""

import itertools
import os
import subprocess
import sys
import textwrap

import torch

import opdock
from opdock.ops import llm
from opdock.runtime.base import caches
from opdock.runtime.plugins import discovery, registry

MANIFEST = """
api_version = 1
device_type = "cpu"

[[kernels]]
op = "llm.swiglu"
name = "fast"
dtypes = ["float32"]
evidence = "hardware"
"""
CODE = """
import torch
from opdock.plugin import Kernel, Refusal, Streams, hookimpl

def forward(plan, gate, up):
    return (torch.nn.functional.silu(gate) * up,)

@hookimpl
def opdock_kernels():
    return {"fast": {"llm.swiglu": Kernel(lambda call, chip: dict(chip), forward)}}
"""
_numbers = itertools.count()


class Site:
    def __init__(self, folder):
        self.folder = folder

    def add(self, name, manifest=MANIFEST, code=CODE, *, distribution=None, value=None):
        """Returns the package's name, which is new each time, as Python remembers what it has imported."""
        package, distribution = f"throwaway_{next(_numbers)}", distribution or f"opdock-{name}"
        (self.folder / package).mkdir()
        (self.folder / package / "__init__.py").write_text(textwrap.dedent(code))
        if manifest is not None:
            data = manifest if isinstance(manifest, bytes) else manifest.encode()
            (self.folder / package / "opdock.toml").write_bytes(data)
        info = self.folder / f"{package}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[opdock.plugins]\n{name} = {value or package}\n")
        return package

    def discover(self):
        """What `import opdock` does, leaving out the plugins that are really installed."""
        registry.installed[:] = [plugin for plugin in discovery.discover() if plugin.version == "1.2"]
        caches.invalidate()

    def python(self, *args, **variables):
        """Runs a new interpreter that can see these plugins."""
        path = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path} | variables
        command = [sys.executable, *args]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=300)


def served_by(function=llm.swiglu, x=None):
    """The plugin that runs a call of a gated op, once its value is checked."""
    x = torch.ones(2, 4) if x is None else x
    with opdock.record() as calls:
        out = function(x, x)
    if function is llm.swiglu:
        torch.testing.assert_close(out, x * x * x.sigmoid())
    (call,) = calls
    return call.plugin
