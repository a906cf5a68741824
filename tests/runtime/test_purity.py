"""A library's op that is random, writes to its inputs or hides a parameter is right or refused, however it is run."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.ops import llm
from opdock.plugin import Kernel, like
from opdock.runtime.base import torch_private
from opdock.runtime.schema import effects

pytestmark = pytest.mark.usefixtures("scratch_registry", "fresh_compiler")
DECLARED = {"outputs": {"out": like("x")}}  # so the reference never runs on meta tensors
both_ways = pytest.mark.parametrize("options", [{}, DECLARED], ids=["inferred", "declared"])
_numbers = itertools.count()


def define(body, **options):
    def op(x: Tensor, cache: Tensor, training: bool = True) -> Tensor:
        return body(x, cache) if training else x * cache

    return opdock.define_op(f"purity.op{next(_numbers)}", **options)(op)


def arguments():
    return torch.randn(4, 4, requires_grad=True), torch.ones(4, 4)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, cache):
        return self.function(x, cache)


def exported(function):
    return lambda *args: torch.export.export(Calling(function), args).module()(*args)


MODES = {
    "eager": lambda function: function,
    "inference": torch.inference_mode(),
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "exported": exported,
}


@both_ways
@pytest.mark.parametrize("mode", MODES)
def test_dropout_is_refused(mode, options):
    op = define(lambda x, cache: F.dropout(x), **options)
    assert op(*arguments(), training=False).shape == (4, 4)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"purity\.op\d+ is random or keeps state: it calls aten\."):
            MODES[mode](op)(*arguments())


@both_ways
@pytest.mark.parametrize("mode", MODES)
def test_a_write_is_refused_even_if_the_result_is_unused(mode, options):
    op, (x, cache) = define(lambda x, cache: cache.add_(x) * 2, **options), arguments()

    def step(x, cache):
        op(x, cache)
        return cache + x

    with pytest.raises(RuntimeError, match=r"purity\.op\d+ writes to `cache`, with aten\.add_"):
        MODES[mode](step)(x.detach(), cache)
    assert cache.eq(1).all()


def test_export_itself_refuses_a_write_and_keeps_sizes_dynamic():
    rows = {0: torch.export.Dim("rows")}
    pure, impure = (define(body, **DECLARED) for body in (lambda x, c: x * len(x), lambda x, c: x + c.zero_()))
    program = torch.export.export(Calling(pure), arguments(), dynamic_shapes=(rows, rows))
    assert program.module()(torch.ones(7, 4), torch.ones(7, 4)).eq(7).all()
    with pytest.raises(RuntimeError, match="writes to `cache`"):
        torch.export.export(Calling(impure), arguments(), dynamic_shapes=(rows, rows))


def test_a_write_that_needs_data_is_not_dropped_by_the_compiler():
    op = define(lambda x, cache: x + cache[int(x[0, 0])].zero_(), **DECLARED)

    def step(x, cache):
        op(x, cache)
        return cache + x

    with pytest.raises(RuntimeError, match="writes to `cache`"):
        MODES["compiled"](step)(torch.ones(4, 4), torch.ones(4, 4))


STATE, TEMPERATURE, GENERATOR = torch.zeros(()), torch.ones((), requires_grad=True), torch.Generator()


def attention(x, dropout_p):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=dropout_p)[0, 0]


IMPURE = {
    "a view": (lambda x, cache: x + cache.t()[0].zero_(), "writes to `cache`"),
    "data": (lambda x, cache: x + cache.data.zero_(), "writes to `cache`"),
    "out": (lambda x, cache: x + torch.neg(cache, out=cache), "writes to `cache`"),
    "no copy": (lambda x, cache: x.float().contiguous().relu_(), "writes to `x`"),
    "its shape": (lambda x, cache: x + cache.t_(), "writes to `cache`"),
    "batch norm": (lambda x, cache: F.batch_norm(x, cache[0], cache[1], training=True), "writes to `cache`"),
    "a global": (lambda x, cache: x + STATE.add_(1), "writes to a tensor from outside the op"),
    "a parameter": (lambda x, cache: x * TEMPERATURE, "requires a gradient but is not an argument"),
    "noise": (lambda x, cache: x + torch.randn(x.shape, device=x.device), "it calls aten.randn"),
    "attention dropout": (lambda x, cache: attention(x, 0.5), "is random"),
    "a kept generator": (lambda x, cache: x * torch.rand((), generator=GENERATOR), "two runs"),
    "python": (lambda x, cache: x * (random.random() < 0.8), "two runs"),
    "numpy": (lambda x, cache: x * (np.random.rand() < 0.8), "two runs"),
}


@both_ways
@pytest.mark.parametrize("fault", IMPURE)
def test_each_kind_of_effect_is_named(fault, options):
    random.seed(0)
    np.random.seed(0)
    (body, message), (x, cache) = IMPURE[fault], arguments()
    with pytest.raises(RuntimeError, match=message):
        define(body, **options)(x, cache)
    assert cache.eq(1).all() and STATE == 0


@both_ways
def test_an_effect_at_one_size_alone_is_refused_when_compiled(options):
    op = MODES["compiled"](define(lambda x, cache: F.dropout(x, training=len(x) > 4) * cache, **options))
    assert op(torch.ones(4), torch.ones(4)).eq(1).all()
    with pytest.raises(RuntimeError, match="is random"):
        op(torch.ones(5), torch.ones(5))


def test_a_write_that_bypasses_torch_is_refused():
    op, (x, cache) = define(lambda x, cache: cache.numpy().fill(0) or x + 1, **DECLARED), arguments()
    with pytest.raises(RuntimeError, match="writes to `cache`"):
        op(x, cache)
    assert cache.eq(1).all()


@both_ways
def test_a_kernel_does_not_hide_the_write(options):
    op = define(lambda x, cache: x + cache.zero_(), **options)
    kernel = Kernel(lambda call, chip: None, lambda plan, x, cache: (x + cache.zero_(),))
    opdock.register_kernel(op, kernel, name="p", device_type="cpu", dtypes=[torch.float32], evidence="hardware")
    with pytest.raises(RuntimeError, match="writes to `cache`"):
        op(*arguments())


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_backward_that_writes_to_a_saved_input_is_refused(mode):
    op = define(torch.mul, backward=lambda call, grad, x, cache: (cache.mul_(grad), None))
    x, cache = arguments()
    with pytest.raises(RuntimeError, match="its backward writes to `cache`"):
        MODES[mode](op)(x, cache).backward(torch.zeros(4, 4))
    assert cache.eq(1).all()


PURE = {
    "its own tensors": lambda x, cache: (x * cache).add_(torch.tensor(1.0).mul_(2)).t().mul_(3),
    "the shape of its own view": lambda x, cache: x * cache.data[0].unsqueeze_(1),
    "no dropout": lambda x, cache: F.dropout(attention(x, 0.0), training=False) + F.rrelu(x),
    "its own seed": lambda x, cache: x * torch.rand(4, generator=torch.Generator().manual_seed(7)).to(x.device),
    "a detached parameter": lambda x, cache: x * TEMPERATURE.detach(),
    "batch norm": lambda x, cache: F.batch_norm(x, cache[0], cache[1]),
    "another op": lambda x, cache: llm.swiglu(x, cache),
}


@both_ways
@pytest.mark.parametrize("kind", PURE)
def test_a_pure_op_runs(kind, options):
    body, (x, cache), grad = PURE[kind], arguments(), torch.randn(4, 4)
    op, state = define(body, **options), torch.get_rng_state()
    with torch.inference_mode():
        torch.testing.assert_close(op(x, cache), body(x, cache))
    found, expected = checkpoint(op, x, cache, use_reentrant=False), body(x, cache)
    torch.testing.assert_close(*((out, torch.autograd.grad(out, x, grad)) for out in (found, expected)))
    assert torch.equal(state, torch.get_rng_state())


@both_ways
@pytest.mark.parametrize("mode", ["compiled", "exported"])
def test_a_pure_op_traces(mode, options):
    body, (x, cache) = PURE["its own tensors"], arguments()
    outs = MODES[mode](define(body, **options))(x, cache), body(x, cache)
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), x)) for out in outs))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="no dispatch mode lets Dynamo compile")
def test_an_op_may_call_compiled_code():
    double = torch.compile(lambda x: 2 * x, fullgraph=True, backend="eager")
    assert define(lambda x, cache: double(cache), **DECLARED)(*arguments()).eq(2).all()


def test_a_cached_call_is_not_checked_and_no_check_is_recorded():
    runs = []
    op = define(lambda x, cache: runs.append(len(x)) or llm.swiglu(x, cache), **DECLARED)
    with opdock.record() as calls:
        for size in (2, 2, 3, 3):
            op(torch.ones(size), torch.ones(size))
    assert (runs, len(calls)) == ([2, 2, 2, 2, 3, 3], 8)


under_autograd = pytest.mark.skipif(torch_private.may_hook_saved_tensors(), reason="this torch hides a checkpoint")


@under_autograd
def test_dropout_that_comes_later_has_one_mask():
    op = define(lambda x, cache: F.dropout(x) if x.max() > 5 else x * 1, **DECLARED)
    for value in (1.0, 9.0):
        x = torch.full((1000,), value, requires_grad=True)
        out = op(x, torch.ones(()))
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0] * value, out)
    assert out.eq(0).any()


@under_autograd
@both_ways
def test_what_the_function_reads_may_change_in_eager_mode(options):
    weight, scale, (x, cache) = torch.tensor(2.0), [3.0], arguments()
    op = define(lambda x, cache: x * weight * scale[0], **options)
    op(x, cache)
    weight.requires_grad_()
    out = op(x, cache)
    scale[0] = 5.0
    out.sum().backward()
    assert x.grad.eq(6).all()
    torch.testing.assert_close(weight.grad, 3 * x.sum())


@pytest.mark.parametrize("body", [lambda x, cache: x, lambda x, cache: x.t(), lambda x, cache: x.exp()])
def test_an_output_is_fresh_and_may_be_changed_in_place(body):
    op, (x, cache) = define(body), arguments()
    before = x.detach().clone()
    for _ in range(2):
        out = op(x, cache).mul_(2)
        assert out.is_contiguous() and torch.equal(x, before)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, 2 * body(x, cache))))


def add_kernel(op, body, backward=None):
    kernel = Kernel(lambda call, chip: None, lambda plan, x, cache: (body(x, cache),), backward)
    opdock.register_kernel(op, kernel, name="p", device_type="cpu", dtypes=[torch.float32], evidence="hardware")
    return op


def test_a_checkpoint_may_recompute_with_a_kernel():
    def backward(plan, grad_output0, x, cache):
        return grad_output0 * x.exp(), None

    op = add_kernel(define(lambda x, cache: x.exp()), lambda x, cache: x.exp(), backward)
    x, cache = arguments()
    with opdock.use("reference"):
        out = checkpoint(op, x, cache, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], x.exp())


RECOMPUTED = {
    "compiled": lambda body: MODES["compiled"](define(body)),
    "exported": lambda body: torch.export.export(Calling(define(body)), arguments()).module(),
    "a forward": lambda body: define(body, forward=lambda call, x, cache, training: (body(x, cache),)),
    "a kernel": lambda body: add_kernel(define(body), body),
}
HIDDEN = RECOMPUTED | {
    "a backward": lambda body: define(body, backward=lambda call, grad, x, cache: (grad, None)),
    "a checkpoint": lambda body: partial(checkpoint, define(body), use_reentrant=False),
}


@pytest.mark.parametrize("fault", ["a global", "a parameter", "noise"])
@pytest.mark.parametrize("way", HIDDEN)
def test_an_effect_that_comes_later_is_refused_where_autograd_cannot_see(way, fault):
    bodies, (x, cache) = [lambda x, cache: x * 1], arguments()
    op = HIDDEN[way](lambda x, cache: bodies[-1](x, cache))
    op(x, cache).sum().backward()
    bodies.append(IMPURE[fault][0])
    with pytest.raises(RuntimeError, match=IMPURE[fault][1]):
        op(x, cache).sum().backward()
    STATE.zero_()  # a kernel is not watched


def test_a_declared_backward_is_watched_on_every_call():
    rate, (x, cache) = [0.0], arguments()
    op = define(torch.mul, backward=lambda call, grad, x, cache: (F.dropout(grad, rate[0]), None))
    op(x, cache).sum().backward()
    rate[0] = 0.5
    with pytest.raises(RuntimeError, match="its backward is random"):
        op(x, cache).sum().backward()


@pytest.mark.parametrize("way", RECOMPUTED)
def test_a_value_that_changes_before_backward_is_refused(way):
    scale, (x, cache) = [2.0], arguments()
    op = RECOMPUTED[way](lambda x, cache: x * scale[0])
    for create_graph in {False, way != "compiled"}:
        assert torch.autograd.grad(op(x, cache).sum(), x, create_graph=create_graph)[0].eq(scale[0]).all()
        out = op(x, cache)
        scale[0] *= 1.01
        with pytest.raises(RuntimeError, match="gave other results when backward ran it again"):
            torch.autograd.grad(out.sum(), x, create_graph=create_graph)


def test_a_kernels_own_rounding_of_a_sum_that_cancels_is_no_change():
    op = add_kernel(define(lambda x, cache: x[0] + x[1] + x[2]), lambda x, cache: x[0] + x[2] + x[1])
    x = torch.tensor([1.0, 1e-8, -1.0], requires_grad=True)
    assert torch.autograd.grad(op(x, x.detach()), x)[0].eq(1).all()


@both_ways
def test_a_kernel_does_not_hide_an_unfrozen_parameter(options):
    weight, (x, cache) = torch.tensor(2.0), arguments()
    op = add_kernel(define(lambda x, cache: x * weight, **options), lambda x, cache: x * weight.detach())
    op(x.detach(), cache)
    weight.requires_grad_()
    with pytest.raises(RuntimeError, match="requires a gradient but is not an argument"):
        op(x.detach(), cache)


def test_built_in_ops_are_not_watched(monkeypatch):
    watched = []
    monkeypatch.setattr(effects, "run_watched", lambda who, *rest: watched.append(who))
    llm.swiglu(*arguments()).sum().backward()
    assert watched == []


def test_a_function_that_fails_in_its_purity_check_raises_its_own_error():
    with pytest.raises(ZeroDivisionError):
        define(lambda x, cache: x * (1 / 0), **DECLARED)(*arguments())
