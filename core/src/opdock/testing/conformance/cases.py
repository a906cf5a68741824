"""Turns a plugin's manifest into cases, and runs one."""

import fnmatch
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal
from unittest import SkipTest

import torch

from opdock import streams
from opdock.runtime import query
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.manifest import DROPPED, ManifestEntry
from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema import libraries
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.schema.samples import draw, maker
from opdock.runtime.schema.spec import CATALOGUE, OpSpec, why_unknown
from opdock.runtime.verify import self_test
from opdock.testing.conformance import compiled, derived, placement, sampled
from opdock.testing.conformance.target import Target, fail
from opdock.testing.simulator import api
from opdock.testing.simulator.backend import SimulatorError

_CHECKS = (
    derived.strides,
    derived.sizes,
    derived.dtypes,
    derived.state,
    derived.frozen,
    derived.nonfinite,
    derived.accumulation,
    compiled.opcheck,
    compiled.compile,
    placement.device,
    placement.stream,
)
_REFERENCE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # many devices lack fp64


class NothingToCheck(RuntimeError):
    def __init__(self, reason: str, *, is_fault: bool = True) -> None:
        super().__init__(reason)
        self.is_fault = is_fault  # false if only the hardware or the choice of ops is to blame


@dataclass(frozen=True)
class Result:
    id: str
    plugin: str
    kernel: str
    op: str
    dtype: str
    device: str
    check: str
    outcome: Literal["passed", "failed", "skipped"]
    message: str = ""


@dataclass(frozen=True)
class Case:
    target: Target
    check: str
    variant: str
    function: Callable[[], None]

    @property
    def id(self) -> str:
        target = self.target
        return f"{target.backend}:{target.spec.name}:{dtype_name(target.dtype)}:{self.check}:{self.variant}"

    def __repr__(self) -> str:
        return f"<Case {self.id}>"

    def run(self) -> None:
        """Raise AssertionError or the kernel's own error for a failure, and unittest.SkipTest if it does not apply."""
        target, simulator = self.target, self.target.simulator
        with self_test.waived(target.spec.name, target.backend):
            try:
                self.function()
            except AssertionError as error:
                if races := simulator and simulator.take_races():
                    fail(f"{error}; the simulator logged a race: {races[0]}")
                raise
            finally:
                races = simulator and simulator.take_races()
        if races:
            fail(f"the simulator logged a race: {races[0]}")

    def result(self) -> Result:
        try:
            self.run()
        except SkipTest as reason:
            return self.as_result("skipped", str(reason))
        except Exception as error:
            return self.as_result("failed", _describe(error))
        return self.as_result("passed")

    def as_result(self, outcome: Literal["passed", "failed", "skipped"], message: str = "") -> Result:
        target = self.target
        where = target.plugin, target.entry.name, target.spec.name, dtype_name(target.dtype), str(target.device)
        return Result(self.id, *where, self.check, outcome, message)


def cases_of(target: Target) -> Iterator[Case]:
    yield from (Case(target, "claim", *variant) for variant in derived.entry(target))
    for label in target.labels:
        for check in sampled.checks(target):
            yield Case(target, check.__name__, label, partial(check, target, label))
    for group in _CHECKS if target.labels else ():
        yield from (Case(target, group.__name__, *variant) for variant in group(target))


def find_cases(
    plugin: str, op: str = "*", case: str = "*", device: str | None = None, simulate: bool = False
) -> list[Case]:
    """The cases that `opdock check` runs for these options. Raises NothingToCheck if there are none."""
    targets = find_targets(plugin, op, device, simulate)
    cases = [found for target in targets for found in cases_of(target)]
    if op == "*" and plugin != REFERENCE:
        cases.insert(0, Case(targets[0], "claim", "whole-manifest", partial(_require_whole_manifest, plugin)))
    cases = [found for found in cases if fnmatch.fnmatchcase(found.id, case)]
    if not cases:
        raise NothingToCheck(f"it has no case that matches {case!r}", is_fault=False)
    return cases


def _dropped(plugin: str) -> str:
    """Core skips a kernel that it does not understand, and no case would then stand for it."""
    notes = next(query.info(owner).notes for owner in registry.installed if owner.name == plugin)
    return "; ".join(note for note in notes if DROPPED in note)


def _require_whole_manifest(plugin: str) -> None:
    if dropped := _dropped(plugin):
        fail(dropped)


def find_targets(
    plugin: str,
    op: str = "*",
    device: str | None = None,
    simulate: bool = False,
    specs: Mapping[str, OpSpec] = CATALOGUE,
) -> list[Target]:
    """One for each op and dtype that `plugin` claims. The reference claims every op on `device`."""
    if specs is CATALOGUE and all(installed.name != plugin for installed in registry.installed):
        problems = libraries.load(op)  # for their ops' references, or for the kernels that they register
        if problems and plugin == REFERENCE:
            raise NothingToCheck("; ".join(problems))
    known = {installed.name: installed for installed in reversed(registry.installed)}
    if plugin != REFERENCE and plugin not in known:
        raise NothingToCheck(unknown_name("plugin", plugin, [*known, REFERENCE]))
    asked = (device or "").partition(":")[0]
    if plugin == REFERENCE:
        kind = _simulated(asked) if simulate else asked or streams.current().device.type
        names = [name for name in sorted(fnmatch.filter(specs, op)) if specs[name].samples]
        entries = [
            ManifestEntry(
                name, REFERENCE, kind, _reference_dtypes(specs[name]), "hardware", capturable=specs[name].capturable
            )
            for name in names
        ]
    else:
        owner = known[plugin]
        if simulate and owner.manifest.device_type:
            kind = _simulated(owner.manifest.device_type, plugin)
            asked = asked and kind
        if owner.status != "ready":
            raise NothingToCheck(f"it is {owner.status}: {owner.reason}", is_fault=owner.status == "broken")
        entries = [entry for entry in owner.manifest.entries if asked in ("", entry.device_type)]
    entries = [entry for entry in entries if fnmatch.fnmatchcase(entry.op, op)]
    unknown = [why for entry in entries if (why := why_unknown(entry.op))]  # it imports other packages' ops
    if not any(entry.op in specs for entry in entries):
        if unknown and op != "*":
            raise NothingToCheck(unknown[0])
        if op == "*" and plugin != REFERENCE and (dropped := _dropped(plugin)):
            raise NothingToCheck(dropped)
        raise NothingToCheck(f"it has no kernel for {op!r}" + f" on {asked}" * bool(asked), is_fault=False)
    index = "".join((device or "").partition(":")[1:])
    return [
        Target(plugin, entry, specs[entry.op], dtype, _device(entry.device_type + index))
        for entry in entries
        if entry.op in specs
        for dtype in entry.dtypes
    ]


def _reference_dtypes(spec: OpSpec) -> tuple[torch.dtype, ...]:
    """Those that its first sample takes on, which for an op on integers is its own."""
    firsts = (sample for dtype in _REFERENCE_DTYPES for _, sample in islice(draw(spec, maker(dtype)), 1))
    return tuple(dict.fromkeys(spec.call(sample, frozenset()).dtype for sample in firsts))


def _simulated(kind: str, plugin: str | None = None) -> str:
    """Start the simulator for this device type, move its plugins there, and return the type that stands for it."""
    if kind == "cpu":
        return kind
    try:
        simulator = api.running() if not kind or api.is_built_in(kind) else api.simulate(kind)
        simulator = simulator or api.simulate()
    except (SimulatorError, ValueError) as error:
        raise NothingToCheck(str(error)) from error
    for installed in registry.installed:
        if installed.name == plugin or (plugin is None and installed.manifest.device_type == simulator.name):
            installed.move_to(simulator)
            _ = installed.status  # runs its opdock_simulate, which may take aten ops away
    return simulator.name


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        raise NothingToCheck(
            f"there is no device {name!r} here: {str(error).splitlines()[0]}", is_fault=False
        ) from None


def _describe(error: BaseException) -> str:
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    frames = traceback.extract_tb(cause.__traceback__)
    if isinstance(error, AssertionError) and frames[-1].name == fail.__name__:
        return str(error)
    homes = [Path(torch.__file__).parent, Path(__file__).parents[2]]
    foreign = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, homes))]
    place = (foreign or frames)[-1:]
    return f"{type(error).__name__}: {error}" + "".join(f" ({frame.filename}:{frame.lineno})" for frame in place)
