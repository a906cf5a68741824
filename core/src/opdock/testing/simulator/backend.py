"""Builds and loads backend.cpp, and passes its requests to a Python object's methods."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import torch

DEVICES = 2  # kDevices in backend.cpp

_SOURCE = resources.files("opdock.testing.simulator") / "backend.cpp"
_INT = ctypes.c_int64
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, _INT, _INT, ctypes.POINTER(_INT))


class SimulatorError(RuntimeError):
    """This process, machine or torch cannot host the simulated accelerator."""


class Backend:
    def __init__(self) -> None:
        try:
            self._library = ctypes.PyDLL(str(_built()))
        except OSError as error:
            raise SimulatorError(f"the simulator's back end cannot be built or loaded: {error}") from error
        for name in ("current_device", "current_stream", "next_released"):
            getattr(self._library, f"opdock_{name}").restype = _INT
        self._thread = threading.local()

    def install(self, handler: object) -> None:
        """From now on, `ask("name", a, b)` in C++ is `handler.name(a, b)`."""

        def answer(request: bytes, first: int, second: int, result: "ctypes._Pointer[_INT]") -> int | None:
            try:
                result[0] = int(getattr(handler, request.decode())(first, second) or 0)
            except BaseException as error:  # ctypes would print it and carry on
                self._thread.error = ctypes.create_string_buffer((str(error) or repr(error)).encode(errors="replace"))
                return ctypes.addressof(self._thread.error)
            return None

        self._callback = _CALLBACK(answer)
        self._library.opdock_install(self._callback)

    def current_device(self) -> int:
        return int(self._library.opdock_current_device())

    def current_stream(self, device: int) -> int:
        return int(self._library.opdock_current_stream(_INT(device)))

    def released(self) -> Iterator[int]:
        """The addresses and events that torch has let go since the last call."""
        return iter(self._library.opdock_next_released, 0)


def _built() -> Path:
    """The compiled back end, from the user's cache if it is there."""
    root = Path(torch.__file__).parent
    identity = repr((torch.__version__, torch.version.git_version, str(root))).encode() + _SOURCE.read_bytes()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opdock")
    target = cache / f"simulator-{hashlib.sha256(identity).hexdigest()[:16]}.so"
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder, resources.as_file(_SOURCE) as source:
            _compile(root, source, Path(folder, target.name))
            Path(folder, target.name).replace(target)  # other processes may be building it too
    return target


def _compile(root: Path, source: Path, target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-Xlinker", "-rpath", "-Xlinker", str(root / "lib")]
    command = [*compiler, *flags, str(source), *paths, "-lc10", "-ltorch_cpu", "-o", str(target)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except FileNotFoundError:
        raise SimulatorError(
            f"the simulator needs a C++20 compiler, and {compiler[0]!r} was not found; install one, or name it in CXX"
        ) from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise SimulatorError(
            f"torch {torch.__version__} cannot host the simulator: {compiler[0]} failed to build its back end: "
            + next((line for line in lines if "error" in line), lines[-1])
        )
