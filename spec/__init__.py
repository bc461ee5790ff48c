"""The contracts: for each its version, rules, prose, layouts, schemas and profiles."""

from importlib import import_module

CONTRACTS = ("dspk", "pp3q", "trace", "cache", "gate")


class SpecError(ValueError):
    """A file of the spec itself is wrong, as it may be while someone edits it."""


def version(contract: str) -> int:
    """The current spec version of a contract."""
    return int(import_module(f"servecheck.spec.{contract}").VERSION)
