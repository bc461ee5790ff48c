"""What a user's program can name: the commands with their options, and the library's functions and classes."""

import inspect
from enum import Enum
from importlib import import_module

import typer

from servecheck.cli import COMMANDS, load_app

MODULES = [
    "runner",
    "spec",
    "spec.rules",
    "vectors.store",
    "conformance.cases",
    "conformance.results",
    "conformance.settings",
    *(f"conformance.dspk.{name}" for name in ("entries", "session")),
    *(f"reference.{name}" for name in ("errors", "findings", "dspk", "pp3q", "trace", "cache", "gate")),
    *(f"reference.dspk.{name}" for name in ("client", "drafter", "server", "worker")),
    "reference.cache.model",
    "reference.gate.compare",
]


def current_surface():
    """Each name, with the parameters of a callable or a command. `?` marks an optional one, and `=` a keyword."""
    surface = {}
    for name in COMMANDS:
        surface |= _commands(f"servecheck {name}", typer.main.get_command(load_app(name)))
    for module in (import_module(f"servecheck.{name}") for name in MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            surface |= _members(f"{module.__name__}.{name}", getattr(module, name))
    return {name: parameters for name, parameters in surface.items() if "._" not in name}


def _commands(name, command):
    if hasattr(command, "commands"):
        return {
            key: value
            for word, each in command.commands.items()
            for key, value in _commands(f"{name} {word}", each).items()
        }
    words = [
        flag + "=" * flag.startswith("-") + "?" * (not each.required)
        for each in command.params
        for flag in (*each.opts, *each.secondary_opts)
    ]
    if name == "servecheck cache replay":  # recorded with its arguments as the spec writes them, and its help
        words[:6] = [*(each.metavar for each in command.params[:6]), "-h=?", "--help=?"]
    return {name: " ".join(words)}


def _members(name, value):
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    keys = [*vars(value), *getattr(value, "_fields", ())]
    members = {f"{name}.{key}": _parameters(getattr(value, key)) for key in keys if not key.startswith("_")}
    return members | {name: "" if issubclass(value, Enum) else _parameters(value)}


def _parameters(value):
    # What Python says of a built-in or a type alias differs from one version to the next.
    makers = (value.__init__, value.__new__) if inspect.isclass(value) else (inspect.unwrap(value),)
    if not any(inspect.isfunction(each) or inspect.ismethod(each) for each in makers):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return " ".join(
        each.name
        + "=" * (each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD))
        + "?" * (each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        for each in parameters
    )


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
