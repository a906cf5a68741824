"""The simulated devices' streams, events and allocations. The methods that take two integers answer backend.cpp."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opdock.testing.simulator.backend import DEVICES, Backend
from opdock.testing.simulator.memory import Access, Block, View
from opdock.testing.simulator.schedule import Queue, Scheduler, Work

_FIRST_HANDLE = 0x7F00_0000_0000  # too large for an int32, as a real pointer is


class Driver:
    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.backend = name, backend
        self.scheduler = Scheduler()
        self.default_stream_is_null = True
        self.device_syncs = 0
        self._queues = [Queue(index, f"the default stream of {name}:{index}") for index in range(DEVICES)]
        self._null_queues = [Queue(index, f"the null stream of {name}:{index}") for index in range(DEVICES)]
        self._blocks: dict[int, Block] = {}
        self._events: dict[int, Work] = {}
        self._event_ids = itertools.count(1)

    def holds(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == self.name

    def view(self, tensor: Tensor) -> View:
        return View.of(tensor, self._blocks[tensor.untyped_storage().data_ptr()] if tensor.numel() else None)

    def current_queue(self, device: int) -> Queue:
        return self._queues[self.backend.current_stream(device)]

    def finish(self, queues: Sequence[Queue] | None = None, *, drain: bool = True) -> None:
        """Block the host until these streams, by default all, are empty."""
        with self.scheduler.lock:
            if drain:
                self.scheduler.drain_host_queue()
            chosen = [*self._queues, *self._null_queues] if queues is None else queues
            self.scheduler.wait([queue.unseen[-1] for queue in chosen if queue.unseen])

    def finish_device(self, device: int, *, drain: bool) -> None:
        self.device_syncs += 1
        self.finish([queue for queue in (*self._queues, *self._null_queues) if queue.device == device], drain=drain)

    def order(self, first: Queue, then: Queue) -> None:
        self.scheduler.issue(Work("wait", then, after=self.scheduler.issue(Work("event", first))))

    def launch(self, name: str, function: Callable[..., object], handle: int, args: Any, kwargs: Any) -> None:
        """Queue a host function as a native kernel. It gets a CPU alias of each device tensor."""
        queue = self._queue_with(handle)
        args, kwargs = tree_map_only(Tensor, lambda t: self.view(t) if self.holds(t) else t, (args, kwargs))
        touches = [touch for value in tree_leaves((args, kwargs)) for touch in self._touches(value)]
        for block, _ in touches:
            if block.queue.device != queue.device:
                raise RuntimeError(
                    f"{name} was launched on {queue.label} with memory of {self.name}:{block.queue.device}"
                )

        def run() -> None:
            host_args, host_kwargs = tree_map_only(View, View.host, (args, kwargs))
            function(*host_args, **host_kwargs)

        self.scheduler.issue(Work(name, queue, run, touches), direct=True)

    def _touches(self, value: object) -> list[tuple[Block, Access]]:
        if isinstance(value, View):
            return value.touches(None)
        if type(value) is not int:
            return []
        # A pointer says nothing of its extent, so it counts as reaching to the end of its block.
        blocks = [block for block in list(self._blocks.values()) if 0 <= value - block.address < block.size]
        return [(block, Access(value - block.address, block.size, None)) for block in blocks]

    def _queue_with(self, handle: int) -> Queue:
        if handle == 0:
            return (self._queues if self.default_stream_is_null else self._null_queues)[self.backend.current_device()]
        if type(handle) is not int or not 0 <= handle - _FIRST_HANDLE < len(self._queues):
            raise ValueError(f"the first argument is {handle!r}; expected the raw handle of a {self.name} stream")
        return self._queues[handle - _FIRST_HANDLE]

    def allocate(self, size: int, stream: int) -> int:
        with self.scheduler.lock:
            for resource in self.backend.released():
                self._events.pop(resource, None)
                block = self._blocks.pop(resource, None)
                if block and (self.scheduler.uses_host_queue or block.pending.keys() - {block.queue}):
                    block.queue.freed.append(block)
            self.scheduler.reuse(self._queues[stream])
            block = Block(size, self._queues[stream])
            self._blocks[block.address] = block
        return block.address

    def copy_block(self, target: int, source: int) -> None:
        new, old = self._blocks[target], self._blocks[source]
        size = min(new.size, old.size)
        touches = [(new, Access(0, size, True)), (old, Access(0, size, False))]
        self.scheduler.issue(Work("resize", new.queue, lambda: new.bytes(0, size).copy_(old.bytes(0, size)), touches))

    def record_stream(self, address: int, stream: int) -> None:
        if address:
            self._blocks[address].recorded.add(self._queues[stream])

    def new_stream(self, device: int, _: int) -> int:
        with self.scheduler.lock:
            self._queues.append(Queue(device, f"stream {len(self._queues)} of {self.name}:{device}"))
            return len(self._queues) - 1

    def handle(self, stream: int, _: int = 0) -> int:
        self.scheduler.drain_host_queue()
        return 0 if stream < DEVICES and self.default_stream_is_null else _FIRST_HANDLE + stream

    def query_stream(self, stream: int, _: int) -> bool:
        self.scheduler.drain_host_queue()
        unseen = self._queues[stream].unseen
        return not unseen or self.scheduler.poll(unseen[-1])

    def synchronize_stream(self, stream: int, _: int) -> None:
        self.finish([self._queues[stream]])

    def synchronize_device(self, device: int, _: int) -> None:
        self.finish_device(device, drain=True)

    def record_event(self, event: int, stream: int) -> int:
        event = event or next(self._event_ids)
        self._events[event] = self.scheduler.issue(Work("event", self._queues[stream]))
        return event

    def wait_event(self, event: int, stream: int) -> None:
        self.scheduler.issue(Work("wait", self._queues[stream], after=self._events[event]))

    def query_event(self, event: int, _: int) -> bool:
        return self.scheduler.poll(self._events[event])

    def synchronize_event(self, event: int, _: int = 0) -> None:
        self.scheduler.drain_host_queue()
        self.scheduler.wait([self._events[event]])

    def nanoseconds_between(self, start: int, end: int) -> int:
        self.synchronize_event(start)
        self.synchronize_event(end)
        return self._events[end].finished_ns - self._events[start].finished_ns
