"""python -m tools.torch_triton: prints the requirement for the Triton that goes with the installed torch."""

from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

# What each release's CUDA build asks for. A CPU build asks for none.
_SHIPPED = {
    "2.7": "3.3.*",
    "2.8": "3.4.0",
    "2.9": "3.5.*",
    "2.10": "3.6.0",
    "2.11": "3.6.0",
    "2.12": "3.7.*",
    "2.13": "3.7.1",
    "2.14": "3.8.*",
}


def requirement(torch_version: str, torch_requires: Iterable[str]) -> str:
    """A CPU build that is newer than the table gets the newest Triton."""
    for own in map(Requirement, torch_requires):
        if "triton" in own.name:  # ROCm's and Intel's builds have names of their own for it
            return f"{own.name}{own.specifier}"
    version = Version(torch_version)
    shipped = _SHIPPED.get(f"{version.major}.{version.minor}")
    return f"triton=={shipped}" if shipped else "triton"


if __name__ == "__main__":
    print(requirement(metadata.version("torch"), metadata.requires("torch") or ()))
