"""Profiles: the data files that describe one model or engine to a contract."""

from pathlib import Path
from typing import Any

from servecheck import spec
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import read_json
from servecheck.reference.schemas import schema_fault

_SPEC = Path(spec.__file__).parent


def builtin_profiles(contract: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_SPEC / contract / "profiles").glob("*.json"))}


def read_profile(contract: str, name_or_file: str | Path) -> dict[str, Any]:
    """A built-in profile by name, or a user's file, checked against `schemas/profile.schema.json`."""
    builtin = builtin_profiles(contract)
    if shipped := builtin.get(str(name_or_file).lower()):
        return dict(read_json(shipped))  # The project's tests check the built-in profiles against the schema.
    path = Path(name_or_file)
    if not path.exists():
        raise UsageError(f"profile {path}: no such file, and the built-in profiles are {', '.join(builtin)}")
    try:
        profile = read_json(path)
    except InputError as error:
        raise UsageError(f"profile {error}") from None
    except OSError as error:
        raise UsageError(f"profile {path}: {error.strerror}") from None
    if fault := schema_fault(contract, "profile", profile):
        raise UsageError(f"profile {path}, {fault}")
    return dict(profile)
