"""A notebook's cell that defines an op, or registers a kernel, can run again."""

import io
import itertools

import pytest
import torch

import opdock
from opdock.plugin import Kernel
from support.plugins import CODE, MANIFEST, served_by

pytestmark = pytest.mark.usefixtures("scratch_registry", "fresh_compiler")
_numbers = itertools.count()
CELL = """
import torch, opdock
from opdock.plugin import Kernel

@opdock.define_op({name!r}, {keywords})
def op(x: torch.Tensor{more}) -> torch.Tensor:
    return {body}

def model(x):
    return op(x)
"""
REGISTER = """
kernel = Kernel(lambda call, chip: None, lambda plan, x: ({body},))
opdock.register_kernel(op, kernel, name="cell", device_type="cpu", dtypes=[torch.float32])
"""


class Notebook(dict):
    def __init__(self):
        super().__init__(__name__="__main__")
        self.name = f"cell.op{next(_numbers)}"

    def define(self, body, more="", keywords=""):
        exec(CELL.format(name=self.name, body=body, more=more, keywords=keywords), self)
        return self["op"]

    def register(self, body):
        exec(REGISTER.format(body=body), self)


def value_and_gradient(function):
    x = torch.tensor([2.0], requires_grad=True)
    with opdock.record() as calls:
        out = function(x)
    return out.item(), torch.autograd.grad(out, x)[0].item(), calls[0].plugin


def test_the_whole_cell_runs_twice_and_the_last_edit_holds():
    notebook = Notebook()
    for body, expected in (("3 * x", (6, 3)), ("3 * x", (6, 3)), ("x * x * x", (8, 12))):
        op = notebook.define(body)
        notebook.register(body)
        compiled = torch.compile(notebook["model"], fullgraph=True, backend="aot_eager")
        assert value_and_gradient(op) == value_and_gradient(compiled) == (*expected, "cell")
    assert opdock.testing.check_op(op, samples=lambda make: [("plain", {"x": make(3)})])


def test_a_kernel_for_the_old_definition_is_dropped():
    notebook = Notebook()
    notebook.define("3 * x")
    notebook.register("3 * x")
    assert value_and_gradient(notebook["op"]) == (6, 3, "cell")
    assert value_and_gradient(notebook.define("5 * x")) == (10, 5, "reference")


def test_a_kernel_that_is_registered_again_gets_a_new_self_test():
    notebook = Notebook()
    op = notebook.define("3 * x")
    for body, plugin in (("3 * x", "cell"), ("4 * x", "reference"), ("x + x + x", "cell")):
        notebook.register(body)
        assert value_and_gradient(op) == (6, 3, plugin)
    assert len(opdock.capabilities(plugin="cell")) == 1


def test_an_installed_plugins_kernel_is_tested_against_the_new_definition(site):
    manifest = MANIFEST.replace("hardware", "simulated")
    site.add("vendor", manifest.replace("llm.swiglu", "cell.gate"), CODE.replace("llm.swiglu", "cell.gate"))
    site.discover()
    for scale, plugin in ((1, "vendor"), (2, "reference"), (1, "vendor")):

        @opdock.define_op("cell.gate")
        def gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
            return scale * gate * gate.sigmoid() * up  # noqa: B023

        assert served_by(gated) == plugin


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_what_holds_the_old_definition_raises_once_the_parameters_change():
    notebook, x = Notebook(), torch.ones(2)
    old = notebook.define("3 * x")
    holders = old, torch.compile(old, backend="aot_eager"), torch.export.export(Module(old), (x,)).module()
    assert [holder(x).tolist() for holder in holders] == [[3, 3]] * 3
    new = notebook.define("scale * x", ", scale: float = 7.0")
    for holder in holders:
        with pytest.raises(RuntimeError, match="has been defined again"):
            holder(x)
    assert value_and_gradient(torch.compile(new, fullgraph=True, backend="aot_eager")) == (14, 7, "reference")


def test_with_the_same_parameters_an_exported_program_names_the_op_as_a_new_process_would():
    notebook, x, file = Notebook(), torch.ones(2), io.BytesIO()
    notebook.define("3 * x")
    torch.export.save(torch.export.export(Module(notebook.define("4 * x")), (x,)), file)
    file.seek(0)
    program = torch.export.load(file)
    assert f"{notebook.name.replace('.', '__')}.default" in str(program.graph)
    assert program.module()(x).tolist() == [4, 4]


def test_another_module_cannot_take_an_ops_name():
    first, second = Notebook(), Notebook()
    second["__name__"], second.name = "other", first.name
    op = first.define("3 * x")
    with pytest.raises(ValueError, match="is already defined, in __main__"):
        second.define("4 * x")
    assert value_and_gradient(op) == (6, 3, "reference")


def test_a_bad_edit_leaves_the_old_definition_working():
    notebook = Notebook()
    op = notebook.define("3 * x")
    opdock.register_kernel(
        op, Kernel(lambda call, chip: None, lambda plan, x: (3 * x,)), name="k", device_type="cpu", dtypes=[torch.float]
    )
    with pytest.raises(ValueError, match="unknown tensor 'y'"):
        notebook.define("4 * x", keywords="saves=['y']")
    assert value_and_gradient(op) == (6, 3, "k")


EDITED = """
import torch, opdock

@opdock.define_op("cell.exp", outputs={{"out": opdock.plugin.like("x")}}, saves=[{saved!r}], backward={backward})
def exp(x: torch.Tensor) -> torch.Tensor:
    return x.exp()

x = torch.zeros(1, requires_grad=True)
print(torch.autograd.grad(torch.compile(lambda x: exp(x), fullgraph=True)(x), x)[0].item())
"""


@pytest.mark.thorough
def test_torchs_cache_on_disk_does_not_serve_an_edited_op_the_old_graph(site):
    for saved, backward in (
        ("x", "lambda call, grad, x: grad * x.exp()"),
        ("out", "lambda call, grad, out: grad * out"),
    ):
        done = site.python(
            "-c", EDITED.format(saved=saved, backward=backward), TORCHINDUCTOR_CACHE_DIR=str(site.folder)
        )
        assert done.stdout.strip() == "1.0", done.stderr


def test_a_graph_holds_the_checksum_of_a_built_in_op_too():
    """A release may change what such an op saves, and torch's cache on disk outlives the upgrade."""
    graphs = []
    compiled = torch.compile(lambda p: opdock.ops.llm.tvd(p, p), backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(2, 3))
    assert '"definition": ' in graphs[0].code
