"""Leaves a head's ignored rows out of its matmuls, by counting the others on the host."""

from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.plugins import registry
from opdock.runtime.schema.call import Call

LEAST_WORK = 2**40  # multiply-adds: 3 ms at 700 TFLOPS, where a host sync idles the device for some 0.1 ms
_FEW = 32  # with no more than one row in this many to leave out, copying the others gains too little


class KeptRows:
    """The rows of `x` that a fused linear loss must multiply. Run it on `gather`'s tensors, and `scatter` the results.

    Finding them takes one host sync. Every row is kept, with no sync, if `wanted` is false or `target` is None, while a
    graph is being captured, and in traced code.

    An ignored row's zero gradient still carries a NaN between x and the weight, as in torch. So one such row stays and
    gives the others their results, and so does any that is not finite.
    """

    def __init__(self, x: Tensor, target: Tensor | None, ignore_index: int, wanted: bool = True) -> None:
        self._rows: Tensor | None = None
        if not wanted or target is None or not (torch_private.is_plain(x) and torch_private.is_plain(target)):
            return
        if torch_private.tracing() or torch_private.transforms_active():  # any other mode must change no bit
            return
        if (count := x.shape[0]) < 2 or registry.is_capturing(x.device):  # a replay may have other targets
            return
        ignored = target.long() == ignore_index
        stand_in = ignored.int().argmax(0, keepdim=True)
        stays = (~(ignored & x.sum(1).isfinite())).index_fill_(0, stand_in, True)
        rows = stays.nonzero()[:, 0]
        if (count - rows.shape[0]) * _FEW > count:
            places = stays.cumsum(0) - 1
            self._rows, self._sources = rows, torch.where(stays, places, places.index_select(0, stand_in))

    @staticmethod
    def worth_a_sync(call: Call) -> bool:
        """For a plan: whether the matmuls of this call of a `fused_linear` op take some milliseconds."""
        (rows, hidden), teacher = call["x"].shape, call.args.get("teacher_x")
        depth = hidden * (1 + len(call.needs_grad & {"x", "weight"})) + (0 if teacher is None else teacher.shape[1])
        return bool(rows * call["weight"].shape[0] * depth >= LEAST_WORK)

    def gather(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        """The kept rows of each, in order. None stays None."""
        return tensors if self._rows is None else _selected(tensors, self._rows)

    def scatter(self, *results: Tensor | None) -> tuple[Any, ...]:
        """Each result of the kept rows as one of all the rows."""
        return results if self._rows is None else _selected(results, self._sources)


def _selected(tensors: tuple[Tensor | None, ...], rows: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.index_select(0, rows) for tensor in tensors)
