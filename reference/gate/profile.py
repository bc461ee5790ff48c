"""The profile: all that is particular to one engine."""

from pathlib import Path

from servecheck.reference.gate.bundle import PROFILE, Bundle
from servecheck.reference.gate.faults import Field
from servecheck.reference.profiles import read_profile

DEFAULT_PROFILE = "gem"


def load_profile(name_or_file: str | Path) -> Field:
    return Field("profile", read_profile("gate", name_or_file))


def own_profile(bundle: Bundle) -> Field:
    """Every check leans on the profile, so one fault makes all of it unsound."""
    profile = bundle.document(PROFILE, "profile")
    return Field.unreadable(PROFILE) if any(fault.file == PROFILE for fault in bundle.faults.found) else profile


def sample_numbers(profile: Field) -> range:
    return range(1, int(profile["repetitions"].value) + 1)


def kv_bytes(profile: Field, context: int) -> float:
    """The size of the keys and the values of every layer."""
    total: float = 0
    for term in profile["kv_terms"].value:
        rows = min(context, term.get("window", context))
        total += term["layers"] * rows * term["heads"] * term["head_size"] * 2 * term["value_bytes"]
    return total
