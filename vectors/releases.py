"""The record that makes a spec version released: `<contract>/releases/v<version>.json`.

It holds a digest of each golden file and of each rule, layout and schema. A version without one is a draft.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from servecheck.reference.errors import InputError
from servecheck.reference.files import read_json
from servecheck.vectors import store

FORMAT = 1


@dataclass(frozen=True)
class Release:
    spec: dict[str, str]
    files: dict[str, str]

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1, sort_keys=True) + "\n"


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def record_path(contract: str, version: int) -> Path:
    return store.ROOT / contract / "releases" / f"v{version}.json"


def known_versions(contract: str) -> list[int]:
    """The versions that have a record or golden files."""
    folder = store.ROOT / contract
    names = (path.stem[1:] for path in (*folder.glob("golden/v*"), *folder.glob("releases/v*.json")))
    return sorted({int(name) for name in names if name.isdecimal()})


def read_release(contract: str, version: int) -> Release | None:
    path = record_path(contract, version)
    if not path.exists():
        return None
    match read_json(path):
        case {"format": number, "spec": dict(spec), "files": dict(files)} if number == FORMAT:
            return Release(spec, files)
    raise InputError(f"{path}: not a release record of format {FORMAT}; restore it from version control")
