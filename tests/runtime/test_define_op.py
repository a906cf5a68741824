"""A library's own ops. torch.library never forgets a name, so each test uses a new one."""

from typing import Literal, NamedTuple

import pytest
import torch
from torch import Tensor

import opdock
from opdock.plugin import Kernel, RowAccess, like

pytestmark = pytest.mark.usefixtures("scratch_registry", "fresh_compiler")


def both_paths(op):
    return op, torch.compile(op, fullgraph=True, backend="aot_eager")


def test_a_typed_function_is_all_that_an_op_needs():
    @opdock.define_op("mylib.affine")
    def affine(x: Tensor, scale: Tensor, shift: Tensor | None = None, *, power: int = 1) -> Tensor:
        """Its docstring."""
        return (x * scale + (0 if shift is None else shift)).pow(power).t()

    assert (affine.__name__, affine.__doc__) == ("affine", "Its docstring.")
    for function in both_paths(affine):
        x, scale = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True), torch.tensor(2.0, requires_grad=True)
        out = function(x, scale, power=2)
        out.sum().backward()
        assert (out.tolist(), out.is_contiguous()) == ([[4, 36], [16, 64]], True)
        assert (x.grad.tolist(), scale.grad.item()) == ([[8, 16], [24, 32]], 120)
        assert function(x, scale, torch.ones(2))[0].tolist() == [3, 7]


class Largest(NamedTuple):
    values: Tensor
    indices: Tensor


def test_named_results_integer_outputs_and_list_options():
    @opdock.define_op("mylib.largest")
    def largest(x: Tensor, columns: tuple[int, ...], side: Literal["top", "bottom"] = "top") -> Largest:
        picked = torch.stack([x[:, column] for column in columns], dim=1)
        return Largest(*(picked.max(1) if side == "top" else picked.min(1)))

    for function in both_paths(largest):
        x = torch.tensor([[1.0, 9.0, 5.0]], requires_grad=True)
        assert [function(x, columns).values.item() for columns in ([0, 2], [0, 2], (0, 1))] == [5, 5, 9]
        result = function(x, [1, 2], "bottom")
        result.values.sum().backward()
        assert (result.indices.tolist(), x.grad.tolist()) == ([1], [[0, 0, 1]])
    with pytest.raises(TypeError, match="`columns` has type list; expected a list or tuple of ints"):
        largest(x, [0.0, 2.0])


def test_a_plan_reads_the_described_accesses():
    def describe(call):
        return [RowAccess("gather", *call["table"].shape, call["ids"].numel, call.dtype)]

    def samples(make):
        yield "plain", {"ids": make(5, dtype=torch.int64, high=3), "table": make(3, 2)}

    @opdock.define_op("mylib.take", describe=describe, differentiable=["table"], samples=samples)
    def take(ids: Tensor, table: Tensor) -> Tensor:
        return table.index_select(0, ids)

    def forward(plan, ids, table):
        return (torch.eye(len(table))[ids] @ table,) if plan == "one-hot" else (table[ids],)

    kernel = Kernel(lambda call, chip: "one-hot" if call.accesses[0].rows <= 4 else "direct", forward)
    opdock.register_kernel(take, kernel, name="mylib", device_type="cpu", dtypes=[torch.float32])
    with opdock.record() as calls:
        for rows in (3, 9):
            assert take(torch.tensor([2, 0]), torch.arange(float(rows))[:, None]).tolist() == [[2], [0]]
    assert [call.plan for call in calls] == ["one-hot", "direct"]


def test_autocast_casts_the_named_operands_and_is_off_inside():
    @opdock.define_op("mylib.project", autocast=["x"])
    def project(x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight

    x, weight = torch.tensor([[1 + 2**-10]], requires_grad=True), torch.tensor([[1 + 2**-12]])
    for function in both_paths(project):
        with torch.autocast("cpu", torch.bfloat16):
            out = function(x, weight)
        assert (out.item(), torch.autograd.grad(out, x)[0].dtype) == (1 + 2**-12, torch.float32)
        assert function(x, weight).item() == pytest.approx((1 + 2**-10) * (1 + 2**-12))


def test_create_graph_raises_rather_than_use_a_residual():
    @opdock.define_op(
        "mylib.square",
        residuals={"doubled": like("x")},
        forward=lambda call, x: (x * x, 2 * x),
        backward=lambda call, grad, doubled: (grad * doubled,),
        saves=["doubled"],
    )
    def square(x: Tensor) -> Tensor:
        return x * x

    x = torch.tensor(3.0, requires_grad=True)
    assert torch.autograd.grad(square(x), x)[0] == 6
    with pytest.raises(RuntimeError, match=r"mylib\.square does not support create_graph"):
        torch.autograd.grad(square(x), x, create_graph=True)


def test_an_old_kernel_with_a_backward_survives_a_new_tensor_parameter():
    @opdock.define_op("mylib.double")
    def double(x: Tensor, bias: Tensor | None = None) -> Tensor:
        return 2 * x if bias is None else 2 * x + bias

    kernel = Kernel(lambda call, chip: None, lambda plan, x: (2 * x,), lambda plan, grad, x: (2 * grad,))
    opdock.register_kernel(double, kernel, name="old", device_type="cpu", dtypes=[torch.float32])
    x = torch.ones(1, requires_grad=True)
    with opdock.record() as calls:
        gradients = [torch.autograd.grad(out, x)[0].item() for out in (double(x), double(x, x))]
    assert (gradients, [call.plugin for call in calls]) == ([2, 3], ["old", "reference"])


def test_an_old_backward_gets_its_residual_after_a_new_tensor_parameter():
    @opdock.define_op(
        "mylib.shifted_square",
        residuals={"doubled": like("x")},
        forward=lambda call, x, bias: (x * x + (0 if bias is None else bias), 2 * x),
    )
    def shifted_square(x: Tensor, bias: Tensor | None = None) -> Tensor:
        return x * x + (0 if bias is None else bias)

    def backward(plan, grad, x, doubled):
        return (grad * doubled,)

    kernel = Kernel(lambda call, chip: None, lambda plan, x: (x * x, 2 * x), backward)
    opdock.register_kernel(shifted_square, kernel, name="old", device_type="cpu", dtypes=[torch.float32])
    x = torch.tensor([3.0], requires_grad=True)
    with opdock.use("old", strict=True):
        assert torch.autograd.grad(shifted_square(x), x)[0] == 6


def test_defaults_are_data_and_never_code():
    text = '"); raise SystemExit # {x}\\'

    @opdock.define_op("mylib.quoted")
    def quoted(x: Tensor, label: str = text, type: float = torch.inf) -> Tensor:
        return x.clamp(max=type) + len(label)

    assert [function(torch.zeros(())).item() for function in (quoted, *both_paths(quoted))] == [len(text)] * 3


def plain(x: Tensor) -> Tensor:
    return x + 1


def untyped(x, y: Tensor) -> Tensor:
    return x


def starred(*xs: Tensor) -> Tensor:
    return xs[0]


def no_return(x: Tensor):
    return x


@pytest.mark.parametrize(
    ("name", "options", "function", "message"),
    [
        ("scale", {}, plain, "expected 'family.name'"),
        ("a.b(); import os", {}, plain, "expected 'family.name'"),
        ("llm.rope", {}, plain, "already defined"),
        ("bad.op", {}, untyped, "`x` has the annotation None"),
        ("bad.op", {}, starred, "`xs` is variadic"),
        ("bad.op", {}, no_return, "the return annotation is None"),
        ("bad.op", {"differentiable": ["y"]}, plain, "`differentiable` has an unknown tensor 'y'"),
        ("bad.op", {"saves": []}, plain, "`saves` must hold every tensor input"),
        ("bad.op", {"residuals": {"r": like("x")}}, plain, "needs a `forward`"),
        ("bad.op", {"outputs": {"x": like("x")}}, plain, "a name of its own"),
        ("bad.op", {"outputs": {"a": like("x"), "b": like("x")}}, plain, "`outputs` has 2 entries; expected 1"),
    ],
)
def test_a_bad_declaration_is_an_error(name, options, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        opdock.define_op(name, **options)(function)
    assert "bad.op" not in {capability.op for capability in opdock.capabilities()}


def test_a_size_read_from_data_must_name_an_optional_parameter(scratch_registry):
    def head(x: torch.Tensor, count: int | None = None) -> torch.Tensor:
        return x[:count].clone()

    with pytest.raises(ValueError, match="`from_data` has an unknown optional parameter 'counts'"):
        opdock.define_op("demo.head", from_data={"counts": len})(head)
    op = opdock.define_op("demo.head", from_data={"count": lambda x, count: int(x[0])})(head)
    assert [op(torch.tensor([n, 7.0, 8.0])).tolist() for n in (1, 2)] == [[1], [2, 7]]
