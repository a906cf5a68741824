"""The Python of the real torch-tpu wheel, which nothing installs. None of its native code is loaded."""

import ast
import sys
import types
import zipfile
from pathlib import Path
from unittest import mock

import pytest


def source(path):
    found = sorted(Path(sys.prefix, "torch-tpu").glob("torch_tpu-*.whl"))
    if not found:
        pytest.skip("needs the torch-tpu wheel; see docs/vendors/tpu.md")
    with zipfile.ZipFile(found[-1]) as wheel:
        return ast.parse(wheel.read(f"torch_tpu/_internal/{path}"))


def pallas(native):
    """Its module with `jax_op`. `native` stands in for the part that compiles and runs, and results are on `meta`."""
    tree, module = source("pallas/pallas.py"), types.ModuleType("pallas")
    foreign = ("import frozendict", "from absl ", "from torch_tpu.")
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith(foreign)]
    marks = dict.fromkeys(("experimental", "deprecated"), lambda *_, **__: lambda function: function)
    vars(module).update(
        annotations=types.SimpleNamespace(**marks),
        frozendict=types.SimpleNamespace(frozendict=dict),
        logging=mock.Mock(),
        tpu_torch_pallas=native,
    )
    exec(compile(tree, "pallas.py", "exec"), vars(module))
    module.torch_placeholder.__defaults__ = (*module.torch_placeholder.__defaults__[:-1], "meta")
    return module


def strings(path):
    return {node.value for node in ast.walk(source(path)) if isinstance(node, ast.Constant)}


def methods(path, name):
    """The parameters of each method of a class."""
    (found,) = (node for node in source(path).body if isinstance(node, ast.ClassDef) and node.name == name)
    return {node.name: [arg.arg for arg in node.args.args] for node in found.body if isinstance(node, ast.FunctionDef)}
