"""The contracts: for each its version, rules, prose, layouts, schemas and profiles."""

from importlib import import_module
from pathlib import Path

_FOUND = sorted(path.parent.name for path in Path(__file__).parent.glob("*/rules.toml"))
CONTRACTS = tuple(dict.fromkeys(("dspk", "pp3q", "trace", "cache", "gate", *_FOUND)))
"""The name of each folder here that has a `rules.toml`. The names listed above come first, in that order."""


class SpecError(ValueError):
    """A file of the spec itself is wrong, as it may be while someone edits it."""


def version(contract: str) -> int:
    """The current spec version of a contract."""
    return int(import_module(f"servecheck.spec.{contract}").VERSION)
