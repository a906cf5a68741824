"""Whether the installed Triton can launch kernels through one of its back ends."""

import os

import triton
from triton.backends import backends


def why_unavailable(backend: str, *, needs: str = "a C compiler and Python's headers") -> str | None:
    """For a plugin's probe. `backend` is a folder of `triton.backends`, and `needs` what its driver is built with.

    Triton loads kernels through a C module, which this compiles unless it is cached.
    """
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if backend not in backends:
        found = f"Triton {triton.__version__} has no {backend} back end, only {' and '.join(sorted(backends))}"
        return f"{found}; uninstall it, then reinstall the one that this torch asks for"
    try:
        getattr(backends[backend].driver(), "utils", None)  # some drivers build it only when it is read
    except Exception as error:
        return f"Triton cannot build its launcher, which needs {needs}: {type(error).__name__}: {error}"
    return None
