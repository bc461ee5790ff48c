"""A program that was written against a release keeps working."""

import pytest

from tests.core.released import released_surface
from tests.core.surface import current_surface, still_callable


def test_released_commands_and_functions_take_what_they_took():
    current = current_surface()
    broken = {
        name: (old, current.get(name))
        for name, old in released_surface().items()
        if name not in current or not still_callable(old, current[name])
    }
    assert broken == {}


def test_new_commands_and_functions_are_recorded():
    assert current_surface() == released_surface(), "run `python -m tests.core.released`"


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b? c=?", True),
        ("a? b? d? c=? e=?", True),
        ("a b? c?", True),
        ("a b c=?", False),
        ("a b=? c=?", False),
        ("a d? b? c=?", False),
        ("a b?", False),
        ("a b? c=? d=", False),
    ],
)
def test_a_change_of_parameters_is_judged_by_the_calls_that_it_breaks(new, fits):
    assert still_callable("a b? c=?", new) == fits
