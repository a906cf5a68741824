"""The manual shows what its examples print."""

import doctest

import pytest

from support.pages import blocks


@pytest.mark.parametrize("page", ["docs/internals/planning.md", "docs/vendors/tpu.md"])
def test_the_output_is_current(page):
    examples, report = doctest.DocTestParser().get_doctest("".join(blocks(page, "pycon")), {}, page, page, 0), []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert attempted and not failed, "".join(report)
