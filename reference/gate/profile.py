"""Loads an engine's profile, which holds its name, its expected configuration and the texts that it logs."""

from pathlib import Path

from servecheck.reference.gate.bundle import PROFILE, Bundle
from servecheck.reference.gate.findings import Field
from servecheck.reference.profiles import read_profile

DEFAULT_PROFILE = "gem"


def load_profile(name_or_file: str | Path) -> Field:
    return Field("profile", read_profile("gate", name_or_file))


def own_profile(bundle: Bundle) -> Field:
    """The bundle's profile.json, or a falsy Field if it has any finding, since every other check depends on it."""
    profile = bundle.document(PROFILE, "profile")
    return Field.unreadable(PROFILE) if any(finding.file == PROFILE for finding in bundle.findings.found) else profile


def sample_numbers(profile: Field) -> range:
    return range(1, int(profile["repetitions"].value) + 1)


def kv_bytes(profile: Field, context: int) -> float:
    """The size in bytes of the KV cache of all layers, for a context of this many tokens."""
    total: float = 0
    for term in profile["kv_terms"].value:
        rows = min(context, term.get("window", context))
        total += term["layers"] * rows * term["heads"] * term["head_size"] * 2 * term["value_bytes"]
    return total
