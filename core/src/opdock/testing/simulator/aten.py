"""aten on the simulated devices: each op is queued on the current stream, and later runs on CPU aliases."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from opdock.runtime.base.environment import warn_once
from opdock.testing.simulator.backend import DEVICES
from opdock.testing.simulator.driver import Driver
from opdock.testing.simulator.memory import View
from opdock.testing.simulator.schedule import Work

_KEY = "PrivateUse1"
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_CPU_INDICES = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
# Their composite kernels, which outrank a fallback, end in stubs for a vendor to fill or lose precision.
_NOT_COMPOSITE = ("convolution", "convolution_backward", "native_layer_norm")


class Aten:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.generators = [torch.Generator().manual_seed(torch.initial_seed()) for _ in range(DEVICES)]
        self._libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        self._missing: torch.library.Library | None = None
        self._lacking: frozenset[str] = frozenset()
        own, every = self._libraries
        own.impl("copy_", self._copy, _KEY)
        own.impl("resize_", self._resize, _KEY)
        own.impl("set_", lambda tensor: tensor.set_(tensor.new_empty(0)), _KEY)
        for name in _NOT_COMPOSITE:
            own.impl(name, partial(self._run, getattr(torch.ops.aten, name).default), _KEY)
        every.fallback(self._run, _KEY)
        every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):  # older releases
            every.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")

    def lack(self, names: Iterable[str]) -> None:
        """Make these ops, and no others, raise NotImplementedError."""
        overloads = {name.removeprefix("aten::"): _overloads(name.removeprefix("aten::")) for name in names}
        if self._missing:
            self._missing._destroy()
        self._missing, self._lacking = torch.library.Library("aten", "IMPL"), frozenset(overloads)
        for ops in overloads.values():
            for op in ops:  # the fallback would never see an op that is a composite of others
                if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY):
                    self._missing.impl(op, partial(self._run, op), _KEY)

    def _run(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        driver, schema = self._driver, op._schema
        if op.namespace != "aten" or op._opname in self._lacking:  # a custom op's CPU kernel must not stand in
            raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the '{driver.name}' backend")
        if op.is_view or schema.name in ("aten::set_", "aten::is_set_to"):  # the CPU's kernel reads no data
            return op.redispatch(_CPU, *args, **kwargs)
        named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        tensors = [value for value in tree_leaves(named) if isinstance(value, Tensor)]
        device = self._device_of(op, tensors, named.get("device"))
        _wrap_numbers(op, named, tensors)
        written = {a.name: a for a in schema.arguments if a.alias_info and a.alias_info.is_write and a.name in named}
        unsized = [name for name in written if written[name].is_out and _is_empty(named[name])]
        seed = self._seed(device, named) if torch.Tag.nondeterministic_seeded in op.tags else None

        def call(arguments: dict[str, Any]) -> tuple[Any, ...]:
            positional = [arguments[a.name] for a in schema.arguments if not a.kwarg_only and a.name in arguments]
            keywords = {a.name: arguments[a.name] for a in schema.arguments if a.kwarg_only and a.name in arguments}
            result = _seeded(seed, partial(op, *positional, **keywords))
            return tuple(result) if len(schema.returns) > 1 else (result,)

        def results(convert: Callable[[Any], Any], arguments: dict[str, Any]) -> list[Any]:
            """The op's new values: its fresh results, then the `out` tensors that it had to size."""
            arguments = tree_map(convert, arguments)
            sized = {n: arguments[n].shape for n in written if n not in unsized and isinstance(arguments[n], Tensor)}
            returned = zip(schema.returns, call(arguments), strict=False)
            if any(arguments[name].shape != shape for name, shape in sized.items()):
                raise RuntimeError("`out` has the wrong shape, and the simulator resizes only an empty one")
            return [value for r, value in returned if r.alias_info is None] + [arguments[name] for name in unsized]

        queue, described = driver.current_queue(device.index), tree_map_only(Tensor, self._describe, named)
        touches = [
            touch
            for name, value in described.items()
            for view in tree_leaves(value)
            if isinstance(view, View)
            for touch in view.touches(name in written)
        ]
        compute: Callable[[], list[Any]] = partial(results, _on_host, described)
        shapes: list[Any] | None = []
        if unsized or any(r.alias_info is None for r in schema.returns):
            shapes = _shapes(op, partial(results, _on_meta, described))
        if shapes is None:  # its results depend on data, so a real device makes the host wait too
            shapes = self._now(Work(schema.name, queue, compute, touches))
            compute, touches = shapes.copy, []
        count = len(shapes) - len(unsized)
        fresh = tree_map_only(Tensor, partial(_empty_on, device), shapes[:count])
        outs = [self._resize(named[name], shape.shape) for name, shape in zip(unsized, shapes[count:], strict=True)]
        sinks = [driver.view(value) if isinstance(value, Tensor) else None for value in tree_leaves([*fresh, *outs])]

        def run() -> None:
            for sink, value in zip(sinks, tree_leaves(compute()), strict=bool(sinks)):
                if sink and value is not None:
                    sink.host().copy_(value)

        touches += [touch for sink in sinks if sink for touch in sink.touches(True)]
        if touches:
            driver.scheduler.issue(Work(schema.name, queue, run, touches))
        aliased = {frozenset(argument.alias_info.before_set): named[name] for name, argument in written.items()}
        returned = [
            aliased[frozenset(r.alias_info.before_set)] if r.alias_info else fresh.pop(0) for r in schema.returns
        ]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

    def _now(self, work: Work) -> list[Any]:
        """Run the work, wait for it, and return its result or raise its own error."""
        compute, outcome = work.run, list[Any]()

        def run() -> None:
            try:
                outcome.append(compute and compute())
            except Exception as error:
                outcome.append(error)

        work.run = run
        self._driver.finish([self._driver.scheduler.issue(work).queue])
        if isinstance(outcome[0], Exception):
            raise outcome.pop()
        return list(outcome[0])

    def _describe(self, tensor: Tensor) -> View | Tensor:
        return self._driver.view(tensor) if self._driver.holds(tensor) else tensor.detach().clone()

    def _device_of(self, op: Any, tensors: list[Tensor], asked: torch.device | None) -> torch.device:
        strict = op._schema.name not in _TAKE_CPU_INDICES
        devices = {tensor.device for tensor in tensors if self._driver.holds(tensor) or (strict and tensor.ndim)}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op.name()} found {found}")
        index = next(iter(devices), asked or torch.device(self._driver.name)).index
        return torch.device(self._driver.name, self._driver.backend.current_device() if index is None else index)

    def _seed(self, device: torch.device, named: dict[str, Any]) -> int:
        """Drawn now, so that random numbers follow the program's order and not the streams'."""
        generator = named.get("generator") or self.generators[device.index]
        if "generator" in named:
            named["generator"] = None
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        driver = self._driver
        source = source.expand_as(target)
        queues = [driver.current_queue(tensor.device.index) for tensor in (source, target) if driver.holds(tensor)]
        into, out_of = driver.view(target) if driver.holds(target) else target.detach(), self._describe(source)
        pairs = (out_of, False), (into, True)
        touches = [touch for view, writes in pairs if isinstance(view, View) for touch in view.touches(writes)]
        if queues[0] is not queues[-1]:  # between devices, as on CUDA: ordered with both current streams
            driver.order(queues[-1], queues[0])
        driver.scheduler.issue(Work("aten::copy_", queues[0], partial(_copy_on_host, into, out_of), touches))
        if queues[0] is not queues[-1]:
            driver.order(queues[0], queues[-1])
        if len(queues) == 1 and not non_blocking:
            driver.finish(queues)
        return target

    def _resize(self, tensor: Tensor, size: Any, memory_format: torch.memory_format | None = None) -> Tensor:
        if tuple(size) == tensor.shape and memory_format is None:
            return tensor
        layout = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        needed = (offset + layout.numel()) * tensor.element_size()
        if layout.numel() and needed > storage.nbytes():
            storage.resize_(needed)
        set_storage = torch.ops.aten.set_.source_Storage_storage_offset
        set_storage.redispatch(_CPU, tensor, storage, offset, layout.shape, layout.stride())
        return tensor


def _overloads(name: str) -> list[Any]:
    if not name.isidentifier() or name in ("empty", "empty_strided", "copy_", "resize_", "record_stream"):
        raise ValueError(f"`missing_ops` has {name!r}; expected an aten op that a device can lack, such as 'cummax'")
    packet: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(packet, "overloads"):  # no error, as one list must serve every release of torch
        warn_once(("missing_ops", name), f"`missing_ops` has {name!r}, which torch {torch.__version__} does not have")
        return []
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]


def _wrap_numbers(op: Any, named: dict[str, Any], tensors: list[Tensor]) -> None:
    """The 2 of `x % 2` is a tensor in the schema, but reaches Python as a number."""
    if not torch._C._should_allow_numbers_as_tensors(op._opname):
        for argument in op._schema.arguments:
            value = named.get(argument.name)
            if isinstance(value, int | float | complex) and argument.type == torch.TensorType.get():
                named[argument.name] = torch.tensor(value, dtype=torch.result_type(tensors[0], value), device="cpu")


def _shapes(op: Any, on_meta: Callable[[], list[Any]]) -> list[Any] | None:
    """None if only running it will tell. embedding_bag's results have other shapes on the CPU than on meta tensors."""
    if op._opname.startswith("_embedding_bag") or any("Tensor" not in str(r.type) for r in op._schema.returns):
        return None
    try:
        return on_meta()
    except Exception:  # if the arguments are at fault, the CPU's kernel will say so
        return None


def _seeded(seed: int | None, function: Callable[[], Any]) -> Any:
    if seed is None:
        return function()
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        return function()
    finally:
        torch.set_rng_state(state)


def _is_empty(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 0


def _on_host(value: Any) -> Any:
    if isinstance(value, View):
        return value.host()
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, View):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _empty_on(device: torch.device, model: Tensor) -> Tensor:
    return torch.empty_like(model, device=device)


def _copy_on_host(target: View | Tensor, source: View | Tensor) -> None:
    with torch.inference_mode():  # a CPU target may be an inference tensor
        _on_host(target).copy_(_on_host(source))
