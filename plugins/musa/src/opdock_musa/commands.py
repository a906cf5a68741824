"""`opdock port`."""

import contextlib
import dataclasses
import json
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer


def port(
    src: Annotated[str, typer.Argument(help="A folder of CUDA C++ sources, or one file.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write the ported tree here, outside SRC.")] = None,
    in_place: Annotated[bool, typer.Option("--in-place", help="Replace the sources, each atomically.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Write nothing, and print a unified diff.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and exit 1 if a file needs porting.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files in --out that differ.")] = False,
    pairs: Annotated[
        list[str] | None, typer.Option("--map", metavar="OLD=NEW", help="Map a name or a header. Repeat it for more.")
    ] = None,
    map_file: Annotated[Path | None, typer.Option(help="A JSON object of such mappings.")] = None,
    map_version: Annotated[bool, typer.Option("--map-version", help="Map CUDA_VERSION to MUSA_VERSION.")] = False,
) -> None:
    """Port a CUDA C++ extension's sources to MUSA, and warn about what cannot be ported safely."""
    from opdock_musa.port import PortError, port_tree  # its tables would slow every other command's start

    writes = not (diff or check)
    if writes and out is None and not in_place:
        _stop("expected one of --out DIR, --in-place, --diff and --check")
    mappings = _read_mappings(map_file) | dict(map(_split, pairs or ()))
    try:
        with _cleaning_up_on_signals():
            report = port_tree(
                src,
                out if writes else None,
                in_place=in_place and writes,
                overwrite=overwrite,
                mappings=mappings,
                map_version=map_version,
            )
    except PortError as error:
        _stop(str(error))

    if as_json:
        warnings = [dataclasses.asdict(warning) for warning in report.warnings]
        answer = {"changed": report.changed, "unchanged": report.unchanged, "warnings": warnings}
        patch = {"diff": report.diff().decode("utf-8", "surrogateescape")} if diff else {}
        typer.echo(json.dumps(answer | patch, indent=2))
    else:
        if diff:
            typer.echo(report.diff(), nl=False)
        elif check:
            for name in report.changed:
                typer.echo(f"would port {name!r}")
        for warning in report.warnings:
            typer.echo(warning, err=True)
        counts = f"{len(report.changed)} of {len(report.changed) + len(report.unchanged)} files"
        summary = f"Ported {counts}" if writes else f"Wrote nothing; would port {counts}"
        typer.echo(f"{summary}. Warnings: {len(report.warnings)}.", err=diff)
    if check and report.changed:
        raise typer.Exit(1)


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """By default these signals end the process where it stands. As exceptions, they let it remove its files."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]

    def leave(number: int, frame: object) -> NoReturn:
        for each in fatal:
            signal.signal(each, signal.SIG_IGN)  # a second one must not cut the cleaning short
        raise SystemExit(128 + number)

    for number in fatal:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _stop(message: str) -> NoReturn:
    typer.echo(f"opdock: {message}", err=True)
    raise typer.Exit(2)  # 1 is --check's answer


def _split(pair: str) -> tuple[str, str]:
    old, equals, new = pair.partition("=")
    if not equals:
        _stop(f"--map is {pair!r}; expected OLD=NEW")
    return old.strip(), new.strip()


def _read_mappings(path: Path | None) -> dict[str, str]:
    try:
        mappings = {} if path is None else json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        _stop(f"cannot read --map-file {str(path)!r} as JSON: {error}")
    if not isinstance(mappings, dict):
        _stop(f'--map-file {str(path)!r} holds a {type(mappings).__name__}; expected an object, {{"OLD": "NEW"}}')
    return mappings
