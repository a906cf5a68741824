"""What users and plugins may rely on: public names, commands, hooks, the manifest's keys and the ops' schemas."""

import pytest

from tools import surface


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_that_is_recorded_has_broken(current):
    assert surface.breaks(surface.recorded(), current) == []


def test_all_that_is_public_is_recorded(current):
    assert current == surface.recorded(), "if it is meant to stay public for good, run `make docs`"


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        (lambda x, y=1, *, z=2: 0, False),
        (lambda x, y=1, more=0, *, first=0, z=2: 0, False),
        (lambda x, more=0, y=1, *, z=2: 0, True),
        (lambda x, y=1, *, z=2, needed: 0, True),
        (lambda renamed, y=1, *, z=2: 0, True),
        (lambda x, y=5, *, z=2: 0, True),
        (lambda x, *, y=1, z=2: 0, True),
        (lambda x, y=1: 0, True),
        (lambda x, y=1, /, *, z=2: 0, True),
    ],
)
def test_which_changes_are_breaks(now, is_break):
    before = {"f": surface.parameters(lambda x, y=1, *, z=2: 0)}
    assert bool(surface.breaks(before, {"f": surface.parameters(now)})) == is_break


def test_so_are_a_lost_name_a_new_residual_and_a_parameter_before_args():
    before = {"lost": [], "returns": ["y"], "f": ["a", "*rest"]}
    assert len(surface.breaks(before, {"returns": ["y", "rstd"], "f": ["a", "b=1", "*rest"]})) == 3


def test_only_what_the_manual_shows_as_code_is_public():
    pages = ["A box has a `lid`, and is made by `m.Box(3)`. It has a hinge.", "```python\nm.pack(size)\n```"]
    public = {"m.Box", "m.Box()", "m.Box.lid", "m.pack"}
    assert surface.shown([*public, "m.Box.hinge", "m.Box.size", "m.unpack"], pages) == public
