"""Lets the `opdock` command start where `import torch` fails, as it does if a vendor's extension lacks its driver.

torch loads those extensions last, and cannot be imported again after one fails. So the command loads them itself. In
any other program this module does nothing, and torch's error stands.
"""

import os
import sys

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _is_the_command() -> bool:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    if program == "-m":  # Python is still importing the module's packages
        return sys.orig_argv[-len(sys.argv)] in ("opdock", "-mopdock")
    return program in ("opdock", "opdock.exe")


def _import_torch() -> None:
    import contextlib
    import importlib.metadata

    os.environ[_AUTOLOAD] = "0"
    importlib.import_module("torch")
    del os.environ[_AUTOLOAD]
    for extension in importlib.metadata.entry_points(group="torch.backends"):
        try:
            with contextlib.redirect_stdout(sys.stderr):  # the command's output may be JSON
                extension.load()()
        except Exception as error:
            os.environ[_AUTOLOAD] = "0"  # for the processes of `opdock check`
            print(
                f"opdock: `import torch` fails on this machine, as its extension {extension.name} raises "
                f"{type(error).__name__}: {error}\nopdock: going on without it, as with {_AUTOLOAD}=0",
                file=sys.stderr,
            )


if _is_the_command() and os.environ.get(_AUTOLOAD, "1") == "1":
    _import_torch()
