"""What the real torch_npu wheel says of its ops. `make test` downloads it, and nothing installs it."""

import ast
import functools
import math
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from torch.utils._pytree import tree_map_only

_library = torch.library.Library("torch_npu_wheel", "FRAGMENT")


def wheel():
    found = sorted(Path(sys.prefix, "torch-npu").glob("torch_npu-*.whl"))
    if not found:
        pytest.skip("needs the torch_npu wheel, which `make test` downloads")
    return zipfile.ZipFile(found[-1])


@functools.cache
def _declarations():
    text = wheel().read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")
    sections = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    lists = {name: entries for name, entries in sections.items() if isinstance(entries, list)}
    return {name: [e if isinstance(e, str) else e["func"] for e in entries] for name, entries in lists.items()}


def schema(name):
    (text,) = (text for text in _declarations()["custom"] if text.startswith(f"{name}("))
    return text


@functools.cache
def aten_ops():
    """Those with an NPU kernel, such as "sort.stable". torch_npu serves any other by a copy to the CPU and back."""
    return {text.partition("(")[0] for section in ("supported", "autograd") for text in _declarations()[section]}


@functools.cache
def _meta_functions():
    """The module's functions and constants, without its imports of torch_npu and without registering anything."""
    module = ast.parse(wheel().read("torch_npu/op_plugin/meta/_meta_registrations.py"))
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    serves = {}
    for function in functions:
        for decorator in function.decorator_list:
            if ast.unparse(decorator).startswith("impl(m, "):
                serves[ast.literal_eval(decorator.args[1])] = function
        function.decorator_list = []
    scope = {"torch": torch, "math": math, "torch_npu": mock.Mock(), "ErrCode": mock.Mock(), "ops_error": lambda _: ""}
    constants = [
        node for node in module.body if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper()
    ]

    def define(nodes):
        exec(compile(ast.Module(nodes, []), "_meta_registrations.py", "exec"), scope)

    def function_for(name):
        define([serves[name]])  # the module uses some names twice
        return scope[serves[name].name]

    define([*constants, *(function for function in functions if function not in serves.values())])
    return function_for


@functools.cache
def _op(name):
    _library.impl(_library.define(schema(name)), _meta_functions()(name), "Meta")
    return getattr(torch.ops.torch_npu_wheel, name)


def on_meta(name, *args, **kwargs):
    """The results that `torch.ops.npu.<name>` would give, as meta tensors. A call outside its schema raises."""

    def described(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(torch.Tensor, described, (args, kwargs))
    return _op(name)(*args, **kwargs)
