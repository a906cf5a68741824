"""Stops the program if a condition on an accelerator is false, without making the host wait for it.

Where aten has a device assertion, that does it. Elsewhere the answer is copied to the host in the background, and the
first op on that device to find it there raises.
"""

import atexit
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.plugins import registry


class _Answer(NamedTuple):
    holds: Tensor  # on the host, once `arrival` has happened
    arrival: Any  # the vendor's event
    message: str


_awaited: defaultdict[torch.device, deque[_Answer]] = defaultdict(deque)
_lock = threading.Lock()


def is_deferred(device: torch.device) -> bool:
    """Whether a failure on this device has to be looked for."""
    return device.type != "meta" and not torch_private.has_device_assertion(device)


def assert_all(condition: Tensor, message: str) -> None:
    """For a plain tensor, outside tracing. On the CPU it raises IndexError at once."""
    holds, device = condition.all(), condition.device
    streams = None if device.type == "cpu" else registry.streams_for(device.type)
    if streams is None:
        if not holds:
            raise IndexError(message)
    elif not is_deferred(device):
        torch_private.assert_async(holds, message)
    elif streams.is_capturing(device):  # no Python runs in a replay, so aten itself is handed a bad index
        holds.new_zeros(1).index_select(0, (~holds).long()[None])
    else:
        answer = _Answer(holds.to("cpu", non_blocking=True), streams.new_event(device, False), message)
        answer.arrival.record(streams.current_stream(device))
        _report_at_exit(device)
        with _lock:
            _awaited[device].append(answer)


def raise_if_failed(device: torch.device, *, wait: bool = False) -> None:
    """Raise IndexError for the first failure that has reached the host. Later ones may follow from it, so they go."""
    answers = _awaited.get(device)
    if not answers or registry.is_capturing(device):
        return
    with _lock:
        while answers:
            if wait:
                answers[0].arrival.synchronize()
            elif not answers[0].arrival.query():
                return
            answer = answers.popleft()
            if not answer.holds:
                answers.clear()
                raise IndexError(f"{answer.message}. That call on {device} has already returned, with invalid results")


def unless_failed(device: torch.device, step: Callable[..., Any], *args: Any) -> Any:
    raise_if_failed(device)
    return step(*args)


@functools.cache
def _report_at_exit(device: torch.device) -> None:
    """Registered this late, it runs before the vendor's runtime shuts down."""
    atexit.register(raise_if_failed, device, wait=True)


def checked(indices: Tensor, condition: Tensor, message: str) -> Tensor:
    """`indices`, after `assert_all`. It also works in traced code and under torch.func."""
    if torch_private.tracing() or torch_private.jit_tracing() or not torch_private.is_plain(condition):
        result: Tensor = torch.ops.opdock.checked(indices, condition, message)
        return result
    assert_all(condition, message)
    return indices


def _checked_copy(indices: Tensor, condition: Tensor, message: str) -> Tensor:
    assert_all(condition, message)
    return indices.clone()


def _batched(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int | None]:
    return torch.ops.opdock.checked(*args), dims[0]


# A compiler drops an op whose result nothing uses, and vmap cannot batch one that has none.
# Exported programs hold this op, so its name and schema must never change.
_library = torch.library.Library("opdock", "FRAGMENT")
_library.define("checked(Tensor indices, Tensor condition, str message) -> Tensor")
_library.impl("checked", _checked_copy, "CompositeExplicitAutograd")
_library.impl("checked", lambda indices, condition, message: indices.clone(), "Meta")
torch.library.register_vmap("opdock::checked", _batched, lib=_library)
