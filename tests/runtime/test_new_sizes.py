"""A call of a new size reuses its layout's plan: only arithmetic is done again, and nothing goes unchecked."""

import dataclasses
import functools
import math
import random
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock
from opdock.ops import llm, moe
from opdock.plugin import Kernel, Refusal, TensorMeta
from opdock.runtime.base import caches
from opdock.runtime.dispatch import bound_kernel, cache
from opdock.runtime.dispatch.template import NoTemplate, leaves, make_template
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.targets import NOWHERE, planner_for
from opdock.runtime.schema import samples
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.selection.policy import Policy
from opdock.runtime.selection.selector import select
from support.cases import check_call, with_grad

STEPS = [
    *(
        eval(f"lambda a, b: a {symbol} b")
        for symbol in ["+", "-", "*", "//", "%", "&", "|", "^", "<", "<=", "==", "!=", ">", ">="]
    ),
    min,
    max,
    math.gcd,
    lambda a, b: divmod(a, b)[1],
    lambda a, b: -(-a // 16),
    lambda a, b: 1 << abs(a).bit_length(),
    lambda a, b: round(a / 7),
    lambda a, b: a or b,
    lambda a, b: len(f"{a}"),
    lambda a, b: len(range(a % 5)),
    lambda a, b: {2: 7, 3: 9}.get(a % 4, b),
    lambda a, b: b if isinstance(a, int) else 0,
    lambda a, b: sorted([a, b, 40])[1],
    lambda a, b: 0 - a + 0 * b + 1 // (a * a + 1),
]


@settings(max_examples=300)
@given(
    program=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=6),
    first=st.tuples(st.integers(0, 50), st.integers(2, 50)),
)
def test_a_template_gives_what_its_function_would_or_nothing(program, first):
    def function(sizes):
        values = [*sizes, 3]
        for step, left, right in program:
            values.append(step(values[left % len(values)], values[right % len(values)]))
        return values[2:]

    try:
        template = make_template(function, first, [True, True], function(first))
    except (NoTemplate, ArithmeticError):
        return
    assert template(first) == function(first)
    for sizes in ((a, b) for a in (*range(9), first[0], 47) for b in (*range(9), first[1], 48)):
        assert (found := template(sizes)) is None or repr(found) == repr(function(sizes))


def spelt_out(value):
    """A plan as nested lists, which can be compared whatever its classes say of equality."""
    if isinstance(value, functools.partial):
        return spelt_out([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return spelt_out(list(value.items()))
    if isinstance(value, tuple | list):
        return [type(value), *map(spelt_out, value)]
    if isinstance(value, types.FunctionType) and value.__closure__:
        return [value.__code__, *(spelt_out(cell.cell_contents) for cell in value.__closure__)]
    is_plans_own = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return [type(value), spelt_out(vars(value))] if is_plans_own else (type(value), value)


CHIPS = [("cuda", "h100"), ("ascend", "910b"), ("musa", "mp_31"), ("tpu", "v6e")]
CLAIMED = [
    (plugin, chip, op)
    for plugin, chip in CHIPS
    if plugin in {installed.name for installed in registry.installed}
    for op in sorted({kernel.op for kernel in opdock.capabilities(plugin=plugin)})
    if CATALOGUE[op].workload
]


@pytest.mark.parametrize(("plugin", "chip", "op"), CLAIMED)
def test_every_kernels_plan_is_rebuilt_as_it_would_be_made(plugin, chip, op):
    spec, planner = CATALOGUE[op], planner_for(opdock.Target(plugin, chip))

    def metas_of(rows):
        arguments = samples.in_order(spec, spec.workload(samples.maker(torch.bfloat16), rows, 64))
        return [TensorMeta.of(value) if torch.is_tensor(value) else value for value in arguments]

    def sizes_of(rows):
        return cache.sizes_of(metas_of(rows))

    def planned(sizes):
        call = spec.call_from_metas(cache.resized(metas, sizes), NOWHERE, trained)
        return call, select(spec, call, Policy(), among=[planner])[0]

    metas, first = metas_of(531), sizes_of(531)
    given = dict(zip(spec.names, metas, strict=True))
    trained = frozenset(name for name in spec.gradient_of if given[name] and given[name].dtype.is_floating_point)
    dynamic = [a != b for a, b in zip(leaves(first), leaves(sizes_of(700)), strict=True)]
    template, hits = make_template(planned, first, dynamic, planned(first)), 0
    for sizes in map(sizes_of, (533, 535, 537, 544, 1, 2, 16, 300, 1024, 1500)):
        if (rebuilt := template(sizes)) is not None:
            assert spelt_out(rebuilt) == spelt_out(planned(sizes))
            hits += 1
    assert hits >= 3


@pytest.fixture
def selections(monkeypatch):
    """The calls that were selected and planned in full, traces included."""
    calls = []
    monkeypatch.setattr(bound_kernel, "select", lambda *args, **more: calls.append(args[1]) or select(*args, **more))
    caches.invalidate()
    return calls


@pytest.mark.parametrize(
    "op",
    [
        "llm.rms_norm",
        "llm.rope",
        "llm.fused_linear_cross_entropy",
        "llm.fused_linear_distillation",
        "moe.experts",
        "moe.scatter",
        "graph.spmm",
    ],
)
def test_values_and_gradients_are_right_at_each_new_size(backend, selections, op):
    spec, sizes = CATALOGUE[op], range(35, 47)
    for rows in sizes:
        arguments = spec.workload(samples.maker(torch.float32, rows), rows, 16)
        placed = {
            name: value.to(backend.device) if torch.is_tensor(value) else value for name, value in arguments.items()
        }
        check_call(op, with_grad(op, placed))
    assert len(selections) <= 9


def test_compiled_code_plans_once_for_all_sizes_too(backend, selections, fresh_compiler):
    compiled = torch.compile(llm.swiglu, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in range(2, 20):
        pair = {name: torch.randn(rows, 24, device=backend.device) for name in ("gate", "up")}
        check_call("llm.swiglu", with_grad("llm.swiglu", pair), function=compiled)
    assert len(selections) <= 6


def test_a_bad_shape_is_refused_however_many_good_ones_came_first(backend):
    def ones(*shape):
        return torch.ones(shape, device=backend.device)

    for rows, width in [(rows, width) for width in (8, 16) for rows in range(2, 8)]:
        llm.fused_add_rms_norm(ones(rows, width), ones(rows, width), ones(width))
    for shapes in [((9, 8), (10, 8), (8,)), ((9, 8), (9, 8), (16,)), ((9, 8), (9, 8), (8, 1)), ((9, 8), (9,), (8,))]:
        with pytest.raises(ValueError, match="has shape"):
            llm.fused_add_rms_norm(*(ones(*shape) for shape in shapes))


def test_a_size_past_int32_is_refused_too():
    def ids(count):
        return torch.zeros((), dtype=torch.int64).expand(count)

    for count in range(2, 6):
        moe.route(ids(count), 2)
    with pytest.raises(ValueError, match="as positions are int32"):
        moe.route(ids(2**31), 2)


class Remembering:
    """It keeps what it first works out, which would be wrong for another size."""

    def __init__(self):
        self.kept = {}

    def rows(self, tensor):
        return self.kept.setdefault("rows", tensor.shape[0])


def closure(call):
    rows = call["gate"].shape[0]
    return lambda tensor: rows


@pytest.mark.parametrize(
    ("plan", "is_reused"),
    [
        (closure, True),
        (lambda call: Remembering().rows, True),
        (lambda call: functools.partial(lambda tensor, rows: rows, rows=call["gate"].shape[0]), True),
        (
            lambda call: functools.partial(lambda held, tensor: held.item(), torch.tensor(int(call["gate"].shape[0]))),
            False,
        ),
        (lambda call: functools.partial(lambda text, tensor: int(text), str(call["gate"].shape[0])), False),
        (
            lambda call: functools.partial(lambda get, tensor: get(), functools.cache(lambda: call["gate"].shape[0])),
            False,
        ),
        (lambda call: (lambda tensor: tensor.shape[0]) if type(call["gate"].shape[0]) is int else (lambda _: 0), False),
    ],
    ids=["closure", "state", "partial", "tensor", "text", "opaque", "exact type"],
)
def test_a_plugins_plan_of_any_type_fits_each_size(scratch_registry, selections, plan, is_reused):
    kernel = Kernel(lambda call, chip: plan(call), lambda rows, gate, up: (torch.full_like(gate, rows(gate)),))
    opdock.register_kernel(llm.swiglu, kernel, name="p", device_type="cpu", dtypes=[torch.float32], evidence="hardware")
    for rows in range(2, 12):
        assert llm.swiglu(torch.ones(rows), torch.ones(rows)).tolist() == [rows] * rows
    assert (len(selections) == 3) == is_reused


def test_a_refusal_and_a_limit_hold_at_each_size(scratch_registry):
    def plan(call, chip):
        return Refusal("odd") if call["gate"].numel % 2 else None

    kernel = Kernel(plan, lambda plan, gate, up: (torch.zeros_like(gate),))
    options = {"evidence": "hardware", "limits": {"max_elements": 20}}
    opdock.register_kernel(llm.swiglu, kernel, name="p", device_type="cpu", dtypes=[torch.float32], **options)
    for size in random.Random(0).sample(range(1, 40), 39):
        assert llm.swiglu(torch.ones(size), torch.ones(size)).any() == (size % 2 or size > 20)


def test_results_that_were_right_for_one_layout_are_checked_for_another(scratch_registry):
    kernel = Kernel(lambda call, chip: None, lambda plan, gate, up: (torch.ones_like(gate),))
    opdock.register_kernel(llm.swiglu, kernel, name="p", device_type="cpu", dtypes=[torch.float32], evidence="hardware")
    for size in range(2, 9):
        sliced, transposed = torch.ones(size, 40)[:, : 2 * size : 2], torch.ones(size + 1, size).T
        for x in (torch.ones(size, size + 1), sliced, transposed) * 2:
            assert llm.swiglu(x, x).is_contiguous()


def test_the_cache_stays_small_however_many_sizes_pass():
    caches.invalidate()
    for size in range(1, 600):
        llm.swiglu(torch.ones(size), torch.ones(size))
    (by_size,) = cache.CACHES["llm.swiglu"].layouts.values()
    assert len(by_size) <= 128
