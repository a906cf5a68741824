"""Optional and non-differentiable results, lists of tensors, and dtypes as parameters and by argument."""

import io
import uuid
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.plugin import Kernel, PluginError, TensorMeta, like
from opdock.runtime.dispatch import bound_kernel
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.selector import select

pytestmark = pytest.mark.usefixtures("scratch_registry", "fresh_compiler")
_names = (f"wide.op{uuid.uuid4().hex}" for _ in range(1000))  # the compiler's cache on disk goes by an op's name
FP8 = torch.float8_e4m3fn

RUNNERS = {
    "eager": lambda f: f,
    "checkpoint": lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
    "aot_eager": lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
    "inductor": lambda f: torch.compile(f, fullgraph=True, dynamic=True),
}
WAYS = ("reference", "backward", "kernel")
EVERY_WAY = [
    *((way, runner) for way in WAYS for runner in ("eager", "checkpoint", "aot_eager")),
    ("kernel", "inductor"),
]


@pytest.fixture(autouse=True, params=["library", "built-in"])
def owner(request, monkeypatch):
    """Core's own ops are not watched, and take other paths."""
    monkeypatch.setattr(OpSpec, "is_built_in", request.param == "built-in")


def register(op, forward, backward=None, plan=lambda call, chip: None, **keys):
    keys = {"name": "mylib", "device_type": "cpu", "dtypes": [torch.float32]} | keys
    opdock.register_kernel(op, Kernel(plan, forward, backward), **keys)


def exported(function, *args, dynamic_shapes=None):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    program = torch.export.export(Model(), args, dynamic_shapes=dynamic_shapes and (dynamic_shapes,))
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


class Squares(NamedTuple):
    positive: Tensor
    square: Tensor
    double: Tensor
    cube: Tensor | None


def define_squares(way):
    def samples(make):
        yield "plain", {"x": make(3, 5)}
        yield "cubed", {"x": make(3, 5), "cubed": True}

    def backward(call, grad_square, grad_cube, x):
        return (2 * x * grad_square + (0 if grad_cube is None else 3 * x * x * grad_cube),)

    outputs = {
        "positive": lambda call: TensorMeta.contiguous(call["x"].shape, torch.bool),
        "square": like("x"),
        "double": like("x"),
        "cube": lambda call: call["x"].dense() if call["cubed"] else None,
    }
    inferred = {"non_differentiable": ["output2"]}
    declared = {
        "non_differentiable": ["double"],
        "outputs": outputs,
        "backward": backward if way == "backward" else None,
    }

    @opdock.define_op(next(_names), samples=samples, **(inferred if way == "reference" else declared))
    def squares(x: Tensor, cubed: bool = False) -> Squares:
        return Squares(x > 0, x.square(), x + x, x.pow(3) if cubed else None)

    if way == "kernel":
        register(squares, lambda plan, x, cubed: (x > 0, x * x, 2 * x, x * x * x if cubed else None), backward)
    return squares


@pytest.mark.parametrize(("way", "runner"), EVERY_WAY)
def test_optional_and_non_differentiable_results(way, runner):
    squares = define_squares(way)
    function = RUNNERS[runner](lambda x, cubed: squares(x, cubed))
    with opdock.use("auto", strict=way == "kernel"):
        for cubed, size in ((False, 3), (True, 3), (True, 4), (True, 5)):
            values = range(-1, size - 1)
            x = torch.tensor(values, dtype=torch.float32, requires_grad=True)
            positive, square, double, cube = function(x, cubed)
            assert (positive.tolist(), double.tolist()) == ([v > 0 for v in values], [2 * v for v in values])
            assert (square.requires_grad, double.requires_grad, cube is not None) == (True, False, cubed)
            (square + double + (cube if cubed else 0)).sum().backward()
            assert x.grad.tolist() == [2 * v + 3 * v * v * cubed for v in values]


@pytest.mark.parametrize("way", WAYS)
def test_such_results_under_create_graph_torch_func_export_and_conformance(way):
    squares, x = define_squares(way), torch.tensor([1.0, 2.0], requires_grad=True)
    (grad,) = torch.autograd.grad(squares(x, True).cube.sum(), x, create_graph=True)
    assert (grad.tolist(), torch.autograd.grad(grad.sum(), x)[0].tolist()) == ([3, 12], [6, 12])
    assert torch.func.grad(lambda x: sum(squares(x)[1:3]).sum())(x).tolist() == [2, 4]
    for cubed, expected in ((False, None), (True, [1, 8])):
        _, square, double, cube = exported(lambda x, cubed=cubed: tuple(squares(x, cubed)), x)(x)
        assert (cube if cube is None else cube.tolist(), double.requires_grad) == (expected, False)
        assert torch.autograd.grad(square.sum(), x)[0].tolist() == [2, 4]
    opdock.testing.check_op(squares)


def test_a_kernel_that_takes_an_integers_gradient_does_not_run(logged_warnings):
    squares = define_squares("backward")
    register(squares, lambda plan, x, cubed: (), lambda plan, grad_positive, grad_square, grad_cube, x: ())
    assert squares(torch.ones(2, requires_grad=True)).square.tolist() == [1, 1]
    assert "expected (plan, grad_square, grad_cube, x)" in logged_warnings()[0]


def test_only_an_optional_result_may_be_absent():
    @opdock.define_op(next(_names))
    def pair(x: Tensor) -> tuple[Tensor, Tensor]:
        return x + 1, None

    with pytest.raises(TypeError, match="the result `output1` is None; expected a tensor"):
        pair(torch.ones(2))


def define_energy(way):
    """`scale * sum(x²)` over all of `xs`, plus the sum of `offsets`, which take no gradient."""

    def samples(make):
        yield "plain", {"xs": [make(3, 5), make(7), make(2, 2)], "scale": make(), "offsets": [make(2)]}
        yield "none", {"xs": [], "scale": make()}

    def backward(call, grad, xs, scale):
        return [2 * grad * scale * x for x in xs], (grad * sum((x.float() * x).sum() for x in xs)).to(scale.dtype)

    def plan(call, chip):
        return [meta.numel for meta in call["xs"]], call.backward_strides["xs"] if call.needs_grad else None

    def kernel_forward(plan, xs, scale, offsets):
        assert plan[0] == [x.numel() for x in xs]
        return (scale * sum(x.flatten() @ x.flatten() for x in xs) + sum(t.sum() for t in offsets or ()),)

    def kernel_backward(plan, grad, xs, scale):
        assert plan[1] == tuple(x.stride() for x in xs)
        return backward(None, grad, xs, scale)

    declared = {"backward": backward, "saves": ["xs", "scale"], "differentiable_backward": True}
    options = {"differentiable": ["xs", "scale"], "autocast": ["xs"], "samples": samples}
    options |= {"outputs": {"out": like("scale")}} if way == "kernel" else {}

    @opdock.define_op(next(_names), **options, **(declared if way == "backward" else {}))
    def energy(xs: list[Tensor], scale: Tensor, offsets: list[Tensor] | None = None) -> Tensor:
        assert isinstance(xs, list)
        wide = torch.promote_types(scale.dtype, torch.float32)
        total = scale * sum(x.to(wide).square().sum() for x in xs) + sum(t.to(wide).sum() for t in offsets or ())
        return total.to(scale.dtype)

    if way == "kernel":
        register(energy, kernel_forward, kernel_backward, plan)
    return energy


@pytest.mark.parametrize(("way", "runner"), EVERY_WAY)
def test_lists_of_any_length(way, runner):
    energy = define_energy(way)
    function = RUNNERS[runner](lambda xs, scale, offsets: energy(xs, scale, offsets))
    with opdock.use("auto", strict=way == "kernel"):
        for sizes, offsets in (((2, 3, 4), [torch.ones(5)]), ((5, 6, 7), [torch.ones(5)]), ((3,), None), ((), [])):
            xs = [torch.full((size, 2), float(size)).t().requires_grad_(i != 1) for i, size in enumerate(sizes)]
            scale, total = torch.tensor(3.0, requires_grad=True), sum(2 * size**3 for size in sizes)
            (out := function(xs, scale, offsets)).backward()
            assert (out.item(), scale.grad.item()) == (3 * total + 5 * len(offsets or ()), total)
            for x in xs:
                assert torch.equal(x.grad, 6 * x) if x.requires_grad else x.grad is None


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.thorough
def test_lists_under_create_graph_torch_func_export_and_conformance(way):
    energy, x, scale = define_energy(way), torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor(3.0)
    (grad,) = torch.autograd.grad(energy((x, x, 2 * x), scale), x, create_graph=True)
    assert (grad.tolist(), torch.autograd.grad(grad.sum(), x)[0].tolist()) == ([36, 72], [36, 36])
    assert torch.func.grad(lambda xs: energy(xs, scale))([x, -x])[1].tolist() == [-6, -12]
    assert torch.autograd.grad(energy([], scale, [x]), x)[0].tolist() == [1, 1]
    assert energy([torch._neg_view(x)], scale, [torch._neg_view(x.detach())]).item() == 12
    sizes = None, {0: torch.export.Dim("n")}, None
    loaded = exported(lambda a, b, scale: energy([a, b], scale), x, torch.ones(3), scale, dynamic_shapes=sizes)
    (out := loaded(x, torch.ones(7), scale)).backward()
    assert (out.item(), x.grad.tolist()) == (36, [6, 12])
    opdock.testing.check_op(energy)


def test_torch_func_inside_a_compiled_function():
    energy, squares, x = define_energy("kernel"), define_squares("kernel"), torch.tensor([1.0, 2.0])
    gradient = torch.func.grad(lambda x: energy([squares(x).square, squares(x).double], torch.ones(())))
    assert RUNNERS["aot_eager"](gradient)(x).tolist() == [4, 32]


def test_a_saved_list_that_a_hook_repacks_is_planned_again():
    energy, x = define_energy("kernel"), torch.arange(6.0).view(2, 3).t().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.contiguous, lambda saved: saved):
        out = energy([x], torch.tensor(1.0))
    assert torch.equal(torch.autograd.grad(out, x)[0], 2 * x)


def test_core_makes_a_list_contiguous_and_keeps_only_the_shapes_of_an_unread_one():
    def backward(call, grad, xs):
        assert all(x.stride() == (0, 0) for x in xs)
        return ([grad.expand(x.shape) for x in xs],)

    def forward(plan, xs):
        return (sum(x.view(-1).sum() for x in xs),)

    @opdock.define_op(next(_names), backward=backward, unread=lambda call: ["xs"])
    def total(xs: list[Tensor]) -> Tensor:
        return sum(x.sum() for x in xs)

    register(total, forward, evidence="hardware", requires={"contiguous": True})
    for function in (total, RUNNERS["aot_eager"](total)):
        x = torch.ones(2, 3, requires_grad=True)
        (out := function([x.t(), x])).backward()
        assert (out.item(), x.grad.tolist()) == (12, [[2] * 3] * 2)


def test_autocast_casts_each_tensor_of_a_list():
    energy, xs, scale = define_energy("kernel"), [torch.tensor([1.001])], torch.tensor(1.0)
    assert opdock.explain(energy, xs, scale).plan == ([1], None)
    with torch.autocast("cpu", torch.bfloat16):
        assert energy(xs, scale).item() == 1
        assert "not bfloat16" in str(opdock.explain(energy, xs, scale))


def test_new_sizes_of_a_list_come_from_a_template(monkeypatch):
    energy, selections = define_energy("kernel"), []
    monkeypatch.setattr(bound_kernel, "select", lambda *args, **more: selections.append(1) or select(*args, **more))
    for size in range(5, 25):
        xs = [torch.ones(size, requires_grad=True), torch.ones(size + 40, 2)]
        (out := energy(xs, torch.tensor(1.0))).backward()
        assert (out.item(), xs[0].grad.tolist()) == (3 * size + 80, [2] * size)
    assert len(selections) == 3


def test_a_list_that_is_not_saved_may_hold_integers():
    def backward(call, grad):
        return ([meta and grad.expand(meta.shape) for meta in call.gradients[0]],)

    @opdock.define_op(next(_names), backward=backward, saves=[])
    def total(xs: list[Tensor], unused: tuple[int, ...] = ()) -> Tensor:
        return sum(x.sum() for x in xs)

    for function in (total, RUNNERS["aot_eager"](total)):
        x = torch.ones(2, requires_grad=True)
        (out := function([torch.arange(4), x])).backward()
        assert (out.item(), x.grad.tolist()) == (8, [1, 1])


@pytest.mark.parametrize(
    ("xs", "kind", "message"),
    [
        (torch.ones(2), TypeError, "`xs` has type Tensor; expected a list or tuple of tensors"),
        ([torch.ones(2), None], TypeError, r"`xs\[1\]` is None; expected a tensor"),
        ([torch.ones(2), torch.ones(2, device="meta")], ValueError, r"`xs\[1\]` is on meta; expected cpu"),
    ],
)
def test_a_bad_list(xs, kind, message):
    with pytest.raises(kind, match=message):
        define_energy("reference")(xs, torch.tensor(1.0))


def test_a_kernel_must_return_a_gradient_for_each_tensor():
    energy = define_energy("reference")
    register(energy, lambda plan, xs, scale: (scale + 1,), lambda plan, grad, xs: (xs[:1], None), evidence="hardware")
    out = energy([torch.ones(2, requires_grad=True)] * 2, torch.tensor(1.0))
    with pytest.raises(PluginError, match="returned 1 values for `grad_xs`; expected a sequence of 2"):
        out.backward()


@pytest.mark.parametrize("owner", ["library"], indirect=True)
def test_a_write_to_a_list_is_refused():
    @opdock.define_op(next(_names))
    def bump(xs: list[Tensor]) -> Tensor:
        return xs[0] + xs[1].add_(1)

    with pytest.raises(RuntimeError, match=r"writes to `xs\[1\]`"):
        bump([torch.ones(2), torch.ones(2)])


def define_cast():
    def samples(make):
        yield "plain", {"x": make(3, 5)}
        yield "fp8", {"x": make(3, 5), "out_dtype": FP8}

    allowed = {"out_dtype": [torch.float16, torch.float64, FP8]}

    @opdock.define_op(next(_names), samples=samples, argument_dtypes=allowed)
    def cast(x: Tensor, out_dtype: torch.dtype | None = None, via: torch.dtype = torch.float64) -> Tensor:
        return (2 * x.to(via)).to(out_dtype or x.dtype)

    return cast


@pytest.mark.parametrize("runner", RUNNERS)
def test_dtype_parameters(runner):
    cast = define_cast()
    register(cast, lambda plan, x, out_dtype: ((x + x).to(out_dtype or x.dtype),))
    function = RUNNERS[runner](lambda x, dtype: cast(x, dtype))
    for dtype, expected in ((None, 2.0625), (torch.float16, 2.0625), (FP8, 2)):
        out = function(x := torch.tensor([1.03125, 3], requires_grad=True), dtype)
        out.backward(torch.ones(2).to(out.dtype))
        assert (out.dtype, out.float().tolist(), x.grad.tolist()) == (dtype or torch.float32, [expected, 6], [2, 2])


def test_dtype_parameters_in_export_errors_and_checks(logged_warnings):
    cast, x = define_cast(), torch.tensor([1.5, 3])
    out = exported(lambda x: cast(x, FP8, torch.int32), x)(x)
    assert (out.dtype, out.float().tolist()) == (FP8, [2, 6])
    with pytest.raises(TypeError, match=r"`out_dtype` has type str; expected a torch\.dtype or None"):
        cast(x, "float16")
    with pytest.raises(TypeError, match=r"`out_dtype` is torch\.int8; expected float16, float64 or float8_e4m3fn"):
        cast(x, torch.int8)
    opdock.testing.check_op(cast)
    register(cast, lambda plan, x, out_dtype: ((x * (3 if out_dtype == FP8 else 2)).to(out_dtype or x.dtype),))
    assert (cast(x, torch.float16).tolist(), logged_warnings()) == ([3, 6], [])
    assert cast(x, FP8).float().tolist() == [3, 6]
    assert "failed its self-test in float32 with `out_dtype`" in logged_warnings()[0]


def define_lookup():
    def samples(make):
        yield "plain", {"x": make(4, 3), "weight": make(3, 6).t(), "ids": make(4, dtype=torch.int64, high=6)}

    allowed = {"weight": [torch.bfloat16, torch.float16, FP8], "ids": [torch.int64, torch.int32]}

    @opdock.define_op(next(_names), samples=samples, differentiable=["x"], argument_dtypes=allowed)
    def lookup(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        return (x.to(wide) * weight.to(wide)[ids.long()]).to(x.dtype)

    return lookup


def lookup_arguments(weight, ids):
    return torch.ones(1, 2).bfloat16(), torch.tensor([[1.0, 2], [3, 4]]).to(weight), torch.tensor([1], dtype=ids)


def test_a_kernel_takes_only_the_dtypes_of_its_table():
    lookup, table = define_lookup(), {"weight": [FP8], "ids": [torch.int32]}

    def forward(plan, x, weight, ids):
        assert (weight.dtype, ids.dtype) == (FP8, torch.int32)
        return ((x * weight.float().index_select(0, ids)).to(x.dtype),)

    register(lookup, forward, dtypes=[torch.bfloat16], argument_dtypes=table)
    for weight, ids, reasons in (
        (FP8, torch.int32, []),
        (FP8, torch.int64, ["takes int32 for `ids`, not int64"]),
        (torch.bfloat16, torch.int32, ["takes float8_e4m3fn for `weight`, not bfloat16"]),
    ):
        with opdock.record() as calls:
            assert_close(lookup(*lookup_arguments(weight, ids)), torch.tensor([[3.0, 4]]).bfloat16())
        assert [rejection.reason for rejection in calls[0].rejected] == reasons
    with pytest.raises(TypeError, match=r"`ids` has dtype torch\.int16; expected int64 or int32"):
        lookup(*lookup_arguments(FP8, torch.int16))
    assert opdock.capabilities(lookup)[0].argument_dtypes == {"weight": (FP8,), "ids": (torch.int32,)}
    opdock.testing.check_op(lookup)


def test_each_dtype_of_the_table_is_checked(logged_warnings):
    lookup = define_lookup()

    def forward(plan, x, weight, ids):
        return ((x * weight.float()[ids] * (2 if weight.dtype == FP8 else 1)).to(x.dtype),)

    register(lookup, forward, dtypes=[torch.bfloat16], argument_dtypes={"weight": [torch.bfloat16, FP8]})
    with pytest.raises(AssertionError, match=r"1 of \d+ cases failed.*\n.*dtypes:weight-float8_e4m3fn"):
        opdock.testing.check_op(lookup)
    for weight, warnings in ((torch.bfloat16, 0), (FP8, 1)):
        assert lookup(*lookup_arguments(weight, torch.int64)).tolist() == [[3, 4]]
        assert len(logged_warnings()) == warnings


def test_a_manifest_has_the_table_too(site):
    def manifest(table):
        kernel = (
            f'op = "llm.embedding"\nname = "k"\ndtypes = ["float32"]\nevidence = "hardware"\nargument_dtypes = {table}'
        )
        return f'api_version = 1\ndevice_type = "cpu"\n[[kernels]]\n{kernel}'

    site.add("narrow", manifest('{ indices = ["int32"] }'), "")
    site.add("misspelt", manifest('{ indexes = ["int32"] }'), "")
    site.add("bad", manifest('{ indices = "int32" }'), "")
    site.discover()
    decision = str(opdock.explain("llm.embedding", indices=torch.arange(2), weight=torch.ones(2, 2)))
    assert "narrow/k: takes int32 for `indices`, not int64" in decision
    assert "misspelt/k: disabled: `argument_dtypes` has an unknown argument 'indexes'" in decision
    assert "`argument_dtypes` is {'indices': 'int32'}; expected a table" in decision
    with pytest.raises(ValueError, match="unknown argument 'id'"):
        register(define_lookup(), lambda plan, x, weight, ids: (), argument_dtypes={"id": [torch.int32]})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"non_differentiable": ["y"]}, "`non_differentiable` has an unknown output 'y'"),
        ({"own_inputs": {"y": ["x"]}}, "`own_inputs` has an unknown output 'y'"),
        ({"own_inputs": {"output0": ["p"]}}, "`own_inputs` has an unknown differentiable input 'p'"),
        ({"argument_dtypes": {"p": [torch.int32]}}, "unknown tensor or dtype parameter 'p'"),
        ({"argument_dtypes": {"x": torch.int32}}, "has torch.int32 for `x`; expected a list"),
        ({"differentiable": [("x", "xs")]}, "cannot share its gradient"),
        ({"seed": "x"}, "`seed` is 'x'; expected the name of a parameter"),
        ({"seed": "seed", "differentiable": ["seed"]}, "the seed cannot be `differentiable`"),
        ({"random_if": bool}, "`random_if` needs a `seed`"),
    ],
)
def test_a_bad_declaration(keywords, message):
    def function(x: Tensor, xs: list[Tensor], p: float, seed: Tensor | None = None) -> Tensor:
        return x

    with pytest.raises(ValueError, match=message):
        opdock.define_op(next(_names), **keywords)(function)
