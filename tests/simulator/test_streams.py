"""On the simulator a missing wait gives a wrong answer on every run, and opdock.streams has the cures."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opdock import streams

RUNS = 20


def read_after_write(main, side, wait):
    x = torch.full((4,), 2.0, device="npu")
    wait(side, main)
    with side:
        y = x * 3
    torch.ones(1, device="npu")  # later work on the producer's stream must not hide the race
    main.wait_stream(side)
    return y.tolist()


def result_read_early(main, side, wait):
    with side:
        x = torch.full((4,), 2.0, device="npu")
    wait(main, side)
    y = x * 3
    torch.npu.synchronize()  # too late
    return y.tolist()


def write_after_read(main, side, wait):
    x = torch.tensor([2.0] * 4, device="npu")
    with side:
        y = x * 3
    wait(main, side)
    x.zero_()
    side.synchronize()
    return y.tolist()


def write_after_write(main, side, wait):
    with side:
        x = torch.zeros(4, device="npu")
    wait(main, side)
    x.fill_(6)
    main.wait_stream(side)
    return x.tolist()


def by_event(waiter, other):
    event = streams.Event()
    event.record(other)
    event.wait(waiter)


def by_polling(waiter, other):
    while not other.query():
        pass


PROGRAMS = [read_after_write, result_read_early, write_after_read, write_after_write]
WAITS = [streams.Stream.wait_stream, by_event, by_polling, lambda waiter, other: other.record_event().synchronize()]


@pytest.mark.parametrize("host_queue", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_missing_wait_is_wrong_on_every_run_and_is_logged(simulator, program, host_queue):
    simulator.configure(host_queue=host_queue)
    main, side = streams.current("npu"), streams.new("npu")
    for _ in range(RUNS):
        assert program(main, side, lambda waiter, other: other.query()) != [6] * 4
        (race,) = simulator.take_races()
        assert "the default stream of npu:0" in race and "with no wait between them" in race


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_kind_of_wait_cures_it(program, wait):
    assert program(streams.current("npu"), streams.new("npu"), wait) == [6] * 4


@given(steps=st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.integers(0, 2), st.integers(0, 2)), max_size=12))
def test_the_log_holds_a_race_exactly_when_a_conflict_has_no_wait(simulator, steps):
    queues, cells = [streams.new("npu") for _ in range(3)], torch.tensor([1.0, 10, 100], device="npu")
    expected, done, known, racy = [1, 10, 100], [], [set(), set(), set()], False
    for waits, queue, a, b in steps:
        if waits:
            queues[queue].wait_stream(queues[a])
            known[queue] |= known[a]
            continue
        with queues[queue]:
            cells[a].add_(cells[b])
        expected[a] += expected[b]
        racy |= any(i not in known[queue] and (a in pair or b == pair[0]) for i, pair in enumerate(done))
        known[queue].add(len(done))
        done.append((a, b))
    assert bool(simulator.take_races()) == racy
    assert racy or cells.tolist() == expected


@pytest.mark.parametrize("cure", [None, "record_stream", "Tensor.record_stream", "wait"])
def test_freed_memory_is_reused_under_a_stream_that_was_not_recorded(simulator, cure):
    main, side = streams.current("npu"), streams.new("npu")
    x = torch.tensor([2.0], device="npu")
    with side:
        y = x * 3
    if cure == "record_stream":
        streams.record_stream(x, side)
    if cure == "Tensor.record_stream":
        x.record_stream(side.native)
    del x
    if cure == "wait":
        main.wait_stream(side)
    torch.zeros(1, device="npu")
    side.synchronize()
    assert (y.item() == 6) == bool(cure)
    assert ["record_stream is missing" in race for race in simulator.take_races()] == [True] * (cure is None)


def test_an_event_marks_only_the_work_before_it():
    stream, start, middle = streams.new("npu:1"), streams.Event(enable_timing=True), streams.Event(enable_timing=True)
    with stream:
        start.record()
        x = torch.ones(1, device="npu")
        middle.record()
        x.add_(1)
    assert (x.device.index, torch.npu.current_device(), middle.query()) == (1, 0, False)
    assert start.elapsed_time(middle) > 0
    assert (middle.query(), stream.query()) == (True, False)


def test_backward_runs_on_the_stream_of_its_forward():
    side, seen, x = torch.npu.Stream(1), [], torch.tensor([1.0], device="npu:1", requires_grad=True)
    with torch.npu.stream(side):
        y = x * 3
        y.register_hook(lambda grad: seen.append(torch.npu.current_stream().npu_stream))
    assert torch.autograd.grad(y, x, torch.ones_like(x))[0].item() == 3
    assert seen == [side.npu_stream] != [torch.npu.default_stream(1).npu_stream]


@pytest.mark.parametrize("is_null", [True, False])
def test_the_default_stream_may_differ_from_the_null_stream(simulator, is_null):
    simulator.configure(default_stream_is_null=is_null)
    assert (torch.npu.default_stream().npu_stream == 0) == is_null
