"""The largest tensor that an op's reference makes."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import opdock
from opdock.runtime.base import caches
from opdock.runtime.execution import reference


class _Largest(TorchDispatchMode):
    elements = steps = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@contextlib.contextmanager
def largest_inside_references(monkeypatch):
    """The mode goes inside forward and backward, as an op is opaque from without."""
    largest = _Largest()

    def watched(step):
        def run(*args):
            largest.steps += 1
            with largest:
                return step(*args)

        return run

    for name in ("forward", "backward"):
        monkeypatch.setattr(reference, name, watched(getattr(reference, name)))
    caches.invalidate()
    try:
        with opdock.use("reference"):
            yield largest
    finally:
        caches.invalidate()
