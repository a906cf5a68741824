"""The conformance suite as pytest cases. Load it with `-p opdock.testing.pytest_plugin` or in `pytest_plugins`.

It has no entry point, as that would import torch into every pytest run of the environment.
"""

import os
from collections.abc import Callable
from functools import partial
from unittest import SkipTest

import pytest

from opdock.testing.conformance.cases import NothingToCheck, find_cases


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--opdock-simulate", action="store_true", help="run conformance cases on a simulated accelerator")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "opdock(plugin, op='*', case='*', device=None): run the test for each conformance case, `opdock_case`",
    )
    if config.getoption("--opdock-simulate"):
        os.environ["TRITON_INTERPRET"] = "1"  # before any test module imports a kernel


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("opdock")
    if marker is None:
        return
    options = {"simulate": metafunc.config.getoption("--opdock-simulate"), **marker.kwargs}
    cases: dict[str, Callable[[], None]]
    try:
        cases = {case.id: partial(_run, case.run) for case in find_cases(*marker.args, **options)}
    except NothingToCheck as reason:  # a failure and not a skip, or a machine that lost its device would stay green
        hint = "; without a device, try --opdock-simulate" * (not options["simulate"] and not reason.is_fault)
        cases = {"no-cases": partial(pytest.fail, f"the plugin cannot be checked: {reason}{hint}", pytrace=False)}
    metafunc.parametrize("opdock_case", cases.values(), ids=list(cases))


def _run(case: Callable[[], None]) -> None:
    try:
        case()
    except SkipTest as reason:
        pytest.skip(str(reason))
