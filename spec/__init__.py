"""The contracts: for each its version, rules, prose, layouts, schemas and profiles."""

from importlib import import_module

CONTRACTS = ("dspk", "pp3q", "trace", "cache", "gate")


def version(contract: str) -> int:
    """The current spec version of a contract."""
    return int(import_module(f"servecheck.spec.{contract}").VERSION)
