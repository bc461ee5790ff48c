"""The golden files: `<contract>/golden/v<version>/<group>.json`, and the assets and schemas beside them.

They are built from `<contract>/definitions.py`, which has `groups() -> dict[str, Iterable[Vector]]` and may have
`assets() -> dict[str, bytes]`. A group's cases must match `<contract>/schemas/<group>.schema.json`. If the
definitions have `schema_object(dict) -> dict`, it rewrites each JSON object of that schema first.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from servecheck import spec
from servecheck.reference.files import read_files, read_json

ROOT = Path(__file__).parent
FILE_SCHEMA = ROOT / "vectors.schema.json"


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
    document = read_json(golden_folder(contract, version) / f"{group}.json")
    return tuple(Vector(**{**case, "rules": tuple(case["rules"])}) for case in document["cases"])


def all_vectors(contract: str, version: int | None = None) -> dict[str, Vector]:
    """The vectors of every group, by `group/id`."""
    groups = sorted(path.stem for path in golden_folder(contract, version).glob("*.json"))
    return {f"{group}/{vector.id}": vector for group in groups for vector in load(contract, group, version)}


def stored(contract: str, version: int | None = None) -> dict[str, bytes]:
    """The golden files on disk, by path within the version's folder."""
    return read_files(golden_folder(contract, version))


def is_group(name: str) -> bool:
    return "/" not in name and name.endswith(".json")


def documents(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The parsed group files among a version's files, by group."""
    return {name.removesuffix(".json"): json.loads(data) for name, data in files.items() if is_group(name)}


def build(contract: str) -> dict[str, bytes]:
    """The golden files that the definitions give today, by path within the version's folder."""
    definitions = import_module(f"servecheck.vectors.{contract}.definitions")
    files = {f"assets/{name}": data for name, data in getattr(definitions, "assets", dict)().items()}
    # Each version stores a copy of its schemas. They are parsed and rewritten, so CRLF in a checkout changes nothing.
    for path in sorted((ROOT / contract / "schemas").glob("*.json")):
        schema = json.loads(path.read_bytes(), object_hook=getattr(definitions, "schema_object", None))
        files[f"schemas/{path.name}"] = f"{json.dumps(schema, indent=1)}\n".encode()
    for group, vectors in definitions.groups().items():
        head = json.dumps({"contract": contract, "version": spec.version(contract), "group": group})
        # One case a line keeps files small and diffs readable.
        cases = ",\n".join(json.dumps(asdict(vector), allow_nan=False) for vector in vectors)
        files[f"{group}.json"] = f'{head[:-1]}, "cases": [\n{cases}\n]}}\n'.encode()
    return files
