"""The golden files: `<contract>/golden/v<version>/<group>.json`, and the assets beside them.

They are built from `<contract>/definitions.py`, which has `groups() -> dict[str, Iterable[Vector]]` and may have
`assets() -> dict[str, bytes]`. A group's cases follow `<contract>/schemas/<group>.schema.json`.
"""

import json
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from servecheck import spec

ROOT = Path(__file__).parent


@dataclass(frozen=True)
class Vector:
    id: str
    """Stable, and unique in its group: lower-case words joined by hyphens."""
    rules: tuple[str, ...]
    catches: str
    """The bug that this case catches."""
    input: dict[str, Any]
    expect: dict[str, Any]


def golden_folder(contract: str, version: int | None = None) -> Path:
    return ROOT / contract / "golden" / f"v{version or spec.version(contract)}"


@cache
def load(contract: str, group: str, version: int | None = None) -> tuple[Vector, ...]:
    """One group's vectors, of the current spec version unless told otherwise."""
    document = json.loads((golden_folder(contract, version) / f"{group}.json").read_bytes())
    return tuple(Vector(**{**case, "rules": tuple(case["rules"])}) for case in document["cases"])


def build(contract: str) -> dict[str, bytes]:
    """The golden files that the definitions give today, by path within the version's folder."""
    definitions = import_module(f"servecheck.vectors.{contract}.definitions")
    files = {f"assets/{name}": data for name, data in getattr(definitions, "assets", dict)().items()}
    for group, vectors in definitions.groups().items():
        head = json.dumps({"contract": contract, "version": spec.version(contract), "group": group})
        # One case a line keeps files small and diffs readable.
        cases = ",\n".join(json.dumps(asdict(vector), allow_nan=False) for vector in vectors)
        files[f"{group}.json"] = f'{head[:-1]}, "cases": [\n{cases}\n]}}\n'.encode()
    return files
