"""What users' programs may rely on: the commands with their options, and the names in docs/python-api.md."""

import inspect
import pkgutil
import re
from enum import Enum
from pathlib import Path

import typer

from servecheck.cli import COMMANDS, load_app

API_PAGE = Path(__file__).parent.parent / "docs" / "python-api.md"


def declared_names():
    """Each name in the first column of the page's tables, as `module:name`. The heading above gives the module."""
    names, module = [], None
    for line in API_PAGE.read_text().splitlines():
        if heading := re.fullmatch(r"#+ `(servecheck[\w.]*)`", line):
            module = heading[1]
        elif line.startswith("| `"):
            names += [f"{module}:{name}" for name in re.findall(r"`([\w.]+)`", line.split("|")[1])]
    return names


def current_surface():
    """Each command and name, with its parameters. `?` marks an optional parameter, and `=` a keyword or an option."""
    surface = {name: _parameters(pkgutil.resolve_name(name)) for name in declared_names()}
    for name in COMMANDS:
        surface |= _commands(f"servecheck {name}", typer.main.get_command(load_app(name)))
    return surface


def _commands(name, command):
    if hasattr(command, "commands"):
        return {
            key: value
            for word, each in command.commands.items()
            for key, value in _commands(f"{name} {word}", each).items()
        }
    words = [
        flag + ("=" if flag.startswith("-") else "") + ("" if each.required else "?")
        for each in sorted(command.params, key=lambda each: each.opts[0].startswith("-"))
        for flag in (*each.opts, *each.secondary_opts)
    ]
    # An argument's name is not part of the command line, so only its position is recorded.
    return {name: " ".join(word if "=" in word else re.sub(r"\w+", str(at), word) for at, word in enumerate(words))}


def _parameters(value):
    # The signature of a built-in or an enum differs from one Python version to the next, so it is not recorded.
    makers = (value.__init__, value.__new__) if inspect.isclass(value) else (value,)
    is_enum = inspect.isclass(value) and issubclass(value, Enum)
    if is_enum or is_fixture(value) or not any(inspect.isfunction(inspect.unwrap(each)) for each in makers):
        return ""
    return " ".join(
        each.name
        + ("=" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else "")
        + ("?" if each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) else "")
        for each in inspect.signature(value).parameters.values()
    )


def is_fixture(value):
    """pytest supplies a fixture's arguments, so users do not depend on them."""
    return hasattr(value, "_fixture_function_marker") or hasattr(value, "_pytestfixturefunction")


def still_callable(old, new):
    """Whether every call that fitted the old parameters fits the new ones."""

    def names(parameters, without=None):
        return [word.rstrip("=?") for word in parameters.split() if not (without and without in word)]

    positional = names(old, without="=")
    return (
        names(new, without="=")[: len(positional)] == positional
        and set(names(old)) <= set(names(new))
        and set(names(new, without="?")) <= set(names(old, without="?"))
    )
