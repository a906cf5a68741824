"""The report of `opdock info` as text. It is lists that wrap, as a table of ops by plugins fits no terminal."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from opdock.runtime.plugins.registry import REFERENCE
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.schema.spec import CATALOGUE

Record = dict[str, Any]
_STYLES = {"ready": "green", "unavailable": "dim", "disabled": "yellow", "broken": "red"}
_NO_BACKWARD = "*"
_NARROW = 40  # columns below which indents would leave little room


class Line(NamedTuple):
    depth: int
    text: str
    style: str = ""


_BLANK = Line(0, "")


def show(report: Record, *, in_detail: bool, absent_too: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    width = shutil.get_terminal_size().columns
    console = Console(width=width, height=25, force_jupyter=False)
    for depth, text, style in _lines(report, in_detail, absent_too):
        indent, hanging = (2 * depth, 2) if width >= _NARROW else (min(depth, width - 1), 0)
        for number, part in enumerate(Text(text, style).wrap(console, width - indent - hanging)):
            part.rstrip()
            part.pad_left(indent + hanging * bool(number))
            console.print(part, soft_wrap=True)


def _lines(report: Record, in_detail: bool, absent_too: bool) -> list[Line]:
    declared = {(c["op"], c["plugin"], c["kernel"]): c for c in report["capabilities"]}
    ops = [capability["op"] for capability in report["capabilities"] if capability["plugin"] == REFERENCE]
    lines = [Line(0, "opdock {opdock}, plugin API {api_version}, torch {torch}, Python {python}".format_map(report))]
    running = set()
    for names, entries in _alike(report["devices"]):
        pairs = ((entry["plugin"], kernel) for entry in entries for kernel in entry["kernels"])
        kernels = [declared[kernel["op"], plugin, kernel["kernel"]] | kernel for plugin, kernel in pairs]
        running |= {(kernel["op"], kernel["plugin"], kernel["kernel"]) for kernel in kernels}
        kernels.sort(key=lambda kernel: kernel["rank"])
        lines += [_BLANK, Line(0, names, "bold"), *_about(entries, report["plugins"])]
        lines += _by_op(kernels, ops) if in_detail else [*_by_kernel(kernels), *_fallbacks(kernels, ops)]
    absent = [c for key, c in declared.items() if key not in running and c["plugin"] != REFERENCE]
    if absent and absent_too:
        lines += [_BLANK, Line(0, "kernels that cannot run here", "bold")]
        lines += _by_op(absent, []) if in_detail else _by_kernel(absent)
    if not in_detail and any(_lacks_backward(c) for key, c in declared.items() if absent_too or key in running):
        lines += [_BLANK, Line(0, f"{_NO_BACKWARD} has no backward, so the reference computes its gradients", "dim")]
    if states := [line for plugin in report["plugins"] for line in _plugin(plugin)]:
        lines += [_BLANK, Line(0, "plugins", "bold"), *states]
    lines += [line for note in report["notes"] for line in (_BLANK, *_advice(0, note))]
    if not (in_detail or absent_too):
        lines += [_BLANK, Line(0, "More with --op NAME, --device, --plugin, --dtype, --all or --json.", "dim")]
    return lines


def _alike(devices: list[Record]) -> Iterator[tuple[str, list[Record]]]:
    """The names of devices that differ in nothing else, and the entries of one. Accelerators come first."""
    by_device: dict[str, list[Record]] = {}
    for entry in sorted(devices, key=lambda entry: entry["device"] == "cpu"):
        by_device.setdefault(entry["device"], []).append(entry | {"device": entry["device"].partition(":")[0]})
    for entries, group in itertools.groupby(by_device, by_device.__getitem__):
        yield ", ".join(group), entries


def _about(entries: list[Record], plugins: list[Record]) -> Iterator[Line]:
    facts = {key: value for entry in entries for key, value in entry["chip"].items()}
    if facts:
        yield Line(1, ", ".join(f"{key}={value}" for key, value in facts.items()))
    if missing := entries[0]["missing"]:
        yield from _advice(1, missing)
    if all(entry["plugin"] == REFERENCE for entry in entries):
        for plugin in (plugin for plugin in plugins if plugin["device_type"] == entries[0]["device"]):
            yield Line(1, "the plugin {name} is {status}: {reason}".format_map(plugin), "yellow")
    yield from (Line(1, f"{entry['plugin']}/{note}", "yellow") for entry in entries for note in entry["notes"])


def _advice(depth: int, text: str) -> Iterator[Line]:
    """With its command on a line of its own, to copy."""
    words, command, arguments = text.partition("pip install ")
    yield Line(depth, words.strip(), "yellow")
    yield from [Line(depth + 1, command + arguments)] * bool(command)


def _by_kernel(kernels: list[Record]) -> Iterator[Line]:
    groups: dict[str, list[str]] = {}
    for kernel in kernels:
        groups.setdefault(_title(kernel), []).append(kernel["op"] + _NO_BACKWARD * _lacks_backward(kernel))
    for title, ops in groups.items():
        yield from _group(title, ops)


def _fallbacks(kernels: list[Record], ops: list[str]) -> Iterator[Line]:
    served = {kernel["op"] for kernel in kernels if kernel["priority"] >= 0}
    for title, needs_kernel in (("plain PyTorch", True), ("plain PyTorch, which is as good as a kernel", False)):
        if rest := [op for op in ops if op not in served and CATALOGUE[op].needs_kernel == needs_kernel]:
            yield from _group(f"{REFERENCE} ({title})", rest)


def _group(title: str, ops: list[str]) -> Iterator[Line]:
    yield Line(1, f"{title}: {len(ops)} op{'s' * (len(ops) > 1)}", "cyan")
    for family, members in itertools.groupby(sorted(ops), lambda op: op.partition(".")[0]):
        yield Line(2, f"{family}: {', '.join(op.partition('.')[2] for op in members)}")


def _by_op(kernels: list[Record], with_reference: Iterable[str]) -> Iterator[Line]:
    """Each op's kernels, in the order in which they are tried."""
    for op in sorted({*with_reference, *(kernel["op"] for kernel in kernels)}):
        yield Line(1, op, "cyan")
        for kernel in (kernel for kernel in kernels if kernel["op"] == op):
            yield Line(2, ", ".join([_title(kernel), *_details(kernel)]))
        if op in with_reference:
            yield Line(2, f"{REFERENCE} (plain PyTorch; {_dtypes(CATALOGUE[op].dtypes)})")


def _title(kernel: Record) -> str:
    opt_in = "; only when asked for by name" * (kernel["priority"] < 0)
    return f"{kernel['plugin']}/{kernel['kernel']} ({kernel['evidence']}; {_dtypes(kernel['dtypes'])}{opt_in})"


def _details(kernel: Record) -> Iterator[str]:
    if CATALOGUE[kernel["op"]].differentiable and kernel["has_backward"] is not None:
        yield "forward and backward" if kernel["has_backward"] else "forward only"
    yield from [f"priority {kernel['priority']}"] * bool(kernel["priority"])
    yield from (f"not {key}" for key in ("deterministic", "capturable") if not kernel[key])
    yield from (f"{key}={limit}" for key, limit in kernel["limits"].items())
    yield from (f"`{name}` in {_dtypes(dtypes)}" for name, dtypes in kernel["argument_dtypes"].items())


def _lacks_backward(kernel: Record) -> bool:
    return kernel["has_backward"] is False and bool(CATALOGUE[kernel["op"]].differentiable)


def _dtypes(dtypes: Iterable[Any]) -> str:
    return " ".join(sorted(map(dtype_name, dtypes)))


def _plugin(plugin: Record) -> Iterator[Line]:
    if plugin["name"] != REFERENCE:
        where = f" for {plugin['device_type']}" * bool(plugin["device_type"])
        state = ": ".join(filter(None, [plugin["status"], plugin["reason"]]))
        yield Line(1, f"{plugin['name']} {plugin['version']}{where} is {state}", _STYLES[plugin["status"]])
        yield from (Line(2, note) for note in plugin["notes"])
