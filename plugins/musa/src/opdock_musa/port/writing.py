"""Puts a ported tree on disk. Every file is written in full beside its place before the first one is moved in."""

import contextlib
import filecmp
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from opdock_musa.port.listing import Listing, strays_in, temporary_name
from opdock_musa.port.options import PortError


class _Stage:
    def __init__(self) -> None:
        self.moves: list[tuple[Path, Path]] = []
        self.folders: list[Path] = []

    def make_folder(self, path: Path, mode: int = 0o777) -> None:
        if not path.is_dir():
            self.make_folder(path.parent)
            self.folders.append(path)  # first, as a signal may come between the two
            path.mkdir(mode)

    def beside(self, path: Path) -> Path:
        self.moves.append((path.with_name(temporary_name()), path))
        return self.moves[-1][0]

    def new_file(self, path: Path) -> Path:
        """Private until it has its source's mode."""
        temporary = self.beside(path)
        temporary.touch(0o600, exist_ok=False)
        return temporary


@contextlib.contextmanager
def _staging() -> Iterator[_Stage]:
    stage, moved = _Stage(), 0
    try:
        yield stage
        for temporary, path in stage.moves:
            os.replace(temporary, path)
            moved += 1
    except BaseException as error:
        for temporary, _ in stage.moves[moved:]:
            with contextlib.suppress(OSError):
                temporary.unlink()
        for folder in reversed(stage.folders):
            with contextlib.suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError):
            state = (
                f"{moved} of {len(stage.moves)} files were written, each in full" if moved else "Nothing was changed"
            )
            raise PortError(f"cannot write the port: {error}. {state}") from error
        raise


def write_in_place(listing: Listing, changes: Mapping[str, tuple[bytes, bytes]]) -> None:
    with _staging() as stage:
        for name, (_, ported) in changes.items():
            path, status = listing.root / name, listing.files[name]
            temporary = stage.new_file(path)
            with temporary.open("wb") as file:
                file.write(ported)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave an empty file in place of the only copy
            with contextlib.suppress(PermissionError):
                os.chown(temporary, status.st_uid, status.st_gid)
            shutil.copystat(path, temporary)
            os.utime(temporary)  # so that a build sees the change
        for name, (original, _) in changes.items():
            if (listing.root / name).read_bytes() != original:
                raise PortError(f"{name!r} was edited during the port. Nothing was changed; run it again")
        for name in listing.strays:
            (listing.root / name).unlink(missing_ok=True)


def write_copy(listing: Listing, changes: Mapping[str, tuple[bytes, bytes]], out: Path, overwrite: bool) -> None:
    links = {name: os.path.relpath(out / target, (out / name).parent) for name, target in listing.links.items()}
    with _staging() as stage:
        for name in listing.folders:
            if (out / name).is_symlink() or (out / name).exists() != (out / name).is_dir():
                raise PortError(f"{str(out / name)!r} is in the way of a folder. Nothing was changed; move it")
        files = [name for name in listing.files if not _has_file(out / name, listing.root / name, changes.get(name))]
        links = {
            name: to for name, to in links.items() if not ((out / name).is_symlink() and os.readlink(out / name) == to)
        }
        for name in [*files, *links]:
            _check_replaceable(out / name, overwrite)

        for folder in (out, *(out / name for name in listing.folders)):
            for name in strays_in(folder):
                (folder / name).unlink(missing_ok=True)
        stage.make_folder(out)
        for name in listing.folders:
            stage.make_folder(out / name, stat.S_IMODE((listing.root / name).stat().st_mode) | 0o700)
        for name in files:
            temporary = stage.new_file(out / name)
            if name in changes:
                temporary.write_bytes(changes[name][1])
            else:
                shutil.copyfile(listing.root / name, temporary)
            temporary.chmod(listing.files[name].st_mode & 0o777)
        for name, target in links.items():
            stage.beside(out / name).symlink_to(target)


def _has_file(path: Path, source: Path, change: tuple[bytes, bytes] | None) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if change is None:
        filecmp.clear_cache()  # it would trust sizes and times from an earlier port
        return filecmp.cmp(source, path, shallow=False)
    return path.stat().st_size == len(change[1]) and path.read_bytes() == change[1]


def _check_replaceable(path: Path, overwrite: bool) -> None:
    if path.is_symlink() or path.is_file():
        if not overwrite:
            raise PortError(f"{str(path)!r} exists and differs. Nothing was changed; --overwrite replaces such files")
    elif path.exists():
        raise PortError(f"{str(path)!r} is in the way of a file. Nothing was changed; move it")
