"""use, set_default, record and the environment."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opdock
from opdock.ops import llm
from support.plugins import served_by


@pytest.fixture
def two(add_swiglu):
    add_swiglu("low/a", priority=1)
    add_swiglu("low/b")
    add_swiglu("high", priority=2)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_use_picks_a_plugin_or_a_kernel_and_ends_with_its_block(two):
    x = torch.ones(1)
    for backend, expected in {
        "auto": "high/default",
        " LOW ": "low/a",
        "low/b": "low/b",
        "reference": "reference/reference",
    }.items():
        with opdock.use(backend), opdock.record() as calls:
            llm.swiglu(x, x)
        assert [f"{call.plugin}/{call.kernel}" for call in calls] == [expected]
    with pytest.raises(KeyError), opdock.use("low"):
        raise KeyError
    assert served_by() == "high"


def test_rules_for_ops_nest_and_an_exact_name_beats_a_pattern(two):
    with opdock.use(ops={"llm.*": "reference", llm.swiglu: "low"}):
        assert served_by() == "low"
        with opdock.use(strict=True):
            assert (served_by(), served_by(llm.geglu)) == ("low", "reference")
        with opdock.use(ops={"*glu": "high"}):
            assert served_by() == "high"
        with opdock.use("reference"):
            assert served_by() == "reference"


def test_strict_raises_with_every_reason_and_is_inherited(two):
    wide = torch.ones(2, dtype=torch.float64)
    assert served_by(x=wide) == "reference"
    with opdock.use(strict=True):
        with (
            opdock.use("low"),
            pytest.raises(opdock.FallbackError, match=r"llm\.swiglu.*low/a: takes float32, not float64"),
        ):
            served_by(x=wide)
        with pytest.raises(opdock.FallbackError, match="the cpu plugin is not installed"):
            served_by(llm.geglu)
        with opdock.use("low"), pytest.raises(opdock.FallbackError, match="low has no kernel"):
            served_by(llm.geglu)
        with opdock.use(strict=False):
            assert served_by(x=wide) == "reference"


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (
            {"backend": "hihg"},
            ValueError,
            "did you mean 'high'.*known: auto, high, high/default, low, low/a, low/b, reference",
        ),
        ({"backend": "low/c"}, ValueError, "unknown plugin or kernel 'low/c'"),
        ({"backend": 3}, TypeError, "the backend is 3"),
        ({"ops": {"lm.*": "low"}}, ValueError, r"unknown op 'lm\.\*'.*llm.rope"),
        ({"ops": {"llm.*": "nobody"}}, ValueError, "unknown plugin or kernel 'nobody'"),
        ({"ops": ["llm.rope"]}, TypeError, "`ops` is"),
        ({"strict": "no"}, TypeError, "`strict` is 'no'"),
    ],
)
def test_a_bad_choice_is_an_error_and_changes_nothing(two, options, kind, message):
    with pytest.raises(kind, match=message):
        opdock.use(**options)
    with pytest.raises(kind, match=message):
        opdock.set_default(**options)
    assert served_by() == "high"


def test_only_the_default_reaches_other_threads(two):
    with opdock.use("reference"):
        assert in_thread(served_by) == "high"
        opdock.set_default("low")
        assert (in_thread(served_by), served_by()) == ("low", "reference")
    opdock.set_default()
    assert served_by() == "high"


def test_threads_keep_their_own_choice_and_recording(two):
    names, start = ["low", "high", "reference"] * 2, threading.Barrier(6)

    def work(name):
        with opdock.use(name), opdock.record() as calls:
            start.wait()
            for size in range(1, 60):
                llm.swiglu(torch.ones(size % 7), torch.ones(size % 7))
        return [call.plugin for call in calls]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, names)) == [[name] * 59 for name in names]


def test_a_compiled_function_follows_each_tasks_choice(two, fresh_compiler):
    compiled = torch.compile(lambda a, b: llm.swiglu(a, b), fullgraph=True, backend="aot_eager")

    async def task(name):
        with opdock.use(name):
            await asyncio.sleep(0)
            return served_by(compiled)

    async def all_tasks():
        return await asyncio.gather(*map(task, ["low", "high", "reference", "low"]))

    assert asyncio.run(all_tasks()) == ["low", "high", "reference", "low"]
    opdock.set_default("low")
    assert served_by(compiled) == "low"


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_backward_runs_the_kernel_that_forward_chose(add_swiglu, fresh_compiler, compiled):
    for number in (1, 2):
        add_swiglu(f"p{number}", backward=lambda plan, g, gate, up, *, n=number: (g * n, g * n), priority=number)
    function = torch.compile(llm.swiglu, fullgraph=True, backend="aot_eager") if compiled else llm.swiglu
    gate = torch.ones(2, requires_grad=True)
    with opdock.use("p1"):
        out = function(gate, torch.ones(2))
    in_thread(out.sum().backward)
    assert gate.grad.tolist() == [1, 1]


def test_recordings_nest_see_other_threads_and_summarise(two):
    x = torch.ones(1)
    with opdock.record() as outer:
        in_thread(lambda: llm.geglu(x, x))
        with opdock.record() as inner:
            llm.swiglu(x, x)
            llm.swiglu(x, x)
    llm.swiglu(x, x)
    assert (len(outer), len(inner)) == (3, 2)
    assert [[cell.strip() for cell in line.split("|")] for line in outer.summary().splitlines()[2:]] == [
        ["llm.geglu", "reference", "reference", "-", "1"],
        ["llm.swiglu", "high", "default", "hardware", "2"],
    ]


PROBE = """
import torch, opdock
x = torch.ones(2)
print({p.name: p.status for p in opdock.plugins()}["one"], end=" ")
with opdock.record() as calls:
    opdock.ops.llm.swiglu(x, x)
    print(calls[0].plugin, end=" ")
    opdock.ops.llm.geglu(x, x)
"""


@pytest.mark.parametrize(
    ("variables", "printed", "logged"),
    [
        (
            {"OPDOCK_USE": " Reference , LLM.swi* = Two ", "OPDOCK_LOG": " Info"},
            "ready two",
            ["opdock: llm.swiglu -> two/fast"],
        ),
        (
            {"OPDOCK_DISABLE": " ONE, cpu, thre ", "OPDOCK_STRICT": " Yes "},
            "disabled two",
            ["'thre'; known: ascend, cpu, cuda, musa, one, rocm, tpu, two, xpu", "FallbackError: llm.geglu"],
        ),
        (
            {"OPDOCK_USE": "tow", "OPDOCK_DEBUG": "maybe", "OPDOCK_LOG": "loud"},
            "ready",
            [
                "OPDOCK_USE: unknown plugin or kernel 'tow' (did you mean 'two'?)",
                "OPDOCK_DEBUG is ignored",
                "known: debug, error",
            ],
        ),
    ],
    ids=["use and log", "disable and strict", "mistakes"],
)
def test_environment(site, variables, printed, logged):
    site.add("one")
    site.add("two")
    result = site.python("-c", PROBE, **variables)
    assert result.stdout.strip() == printed
    for text in logged:
        assert text in result.stderr
