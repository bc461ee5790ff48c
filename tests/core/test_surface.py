"""A program that was written against a release keeps working."""

import inspect
import pkgutil
import re

import pytest

from tests.support import ROOT
from tools.released import released_surface
from tools.surface import current_surface, declared_names, still_callable


def test_released_commands_and_functions_take_what_they_took():
    current = current_surface()
    broken = {
        name: (old, current.get(name))
        for name, old in released_surface().items()
        if name not in current or not still_callable(old, current[name])
    }
    assert broken == {}


def test_new_commands_and_functions_are_recorded():
    assert current_surface() == released_surface(), "run `python -m tools.released`"


def test_every_declared_function_and_class_has_a_docstring():
    values = {name: pkgutil.resolve_name(name) for name in declared_names()}
    described = {name: value for name, value in values.items() if inspect.isclass(value) or callable(value)}
    # Without a docstring, a dataclass or a named tuple gets its signature as one.
    assert [name for name, value in described.items() if re.match(r"$|\w+\(", value.__doc__ or "")] == []


def test_the_manual_and_the_examples_import_only_declared_names():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py")]
    imports = [each for path in paths for each in re.findall(r"from (servecheck\S*) import (.*)", path.read_text())]
    used = {f"{module}:{name}" for module, names in imports for name in names.split(", ")}
    modules = {":".join(name.partition(":")[0].rsplit(".", 1)) for name in declared_names()}
    assert len(used) > 20
    assert sorted(used - modules - set(declared_names())) == []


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
