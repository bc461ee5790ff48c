"""Turns a vector into files.

A base, `assets/<base>.json`, gives the text of each file by its path below a root folder: the bundle is `bundle/`,
and the model, prompt and binary lie beside it in `inputs/`. `@ROOT@` in a text stands for the root's absolute path,
escaped as inside a JSON string.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from servecheck.reference.errors import UsageError
from servecheck.vectors import store

GROUPS = ("valid", "doubtful", "invalid")
ROOT_MARK = "@ROOT@"
BINARY = "inputs/server"


def find_vector(name: str) -> store.Vector:
    """By its id, or by the id of its case."""
    wanted = name.strip().lower().rpartition("[")[2].removesuffix("]")
    for group in GROUPS:
        for vector in store.load("gate", group):
            if vector.id == wanted:
                return vector
    raise UsageError(f"no gate vector {name!r}; `servecheck run gate --list` shows them")


@cache
def _golden_base(name: str) -> dict[str, str]:
    return dict(json.loads((store.golden_folder("gate") / "assets" / f"{name}.json").read_bytes()))


def unpack_vector(packed: dict[str, Any], root: Path, base: dict[str, str] | None = None) -> list[Path]:
    """Write a vector's `input` below `root`. Returns the checker's arguments."""
    base = _golden_base(packed["base"]) if base is None else base
    edits = {name: {"text": text} for name, text in base.items()} | {edit["file"]: edit for edit in packed["edits"]}
    for folder in {(root / name).parent for name in edits}:
        folder.mkdir(parents=True, exist_ok=True)
    quoted_root = json.dumps(str(root.resolve()))[1:-1]
    for name, edit in edits.items():
        _write(root / name, edit, base.get(name, ""), quoted_root)
        if edit.get("executable", name == BINARY and ("text" in edit or "splices" in edit)):
            (root / name).chmod(0o755)
    return [root / argument for argument in packed["arguments"]]


def _write(path: Path, edit: dict[str, Any], original: str, quoted_root: str) -> None:
    match edit:
        case {"becomes": "absent"}:
            pass
        case {"becomes": "directory"}:
            path.mkdir()
        case {"becomes": "pipe"}:
            os.mkfifo(path)
        case {"link": target}:
            path.symlink_to(target)
        case {"hex": digits}:
            path.write_bytes(bytes.fromhex(digits))
        case {"repeat": [text, times]}:
            path.write_bytes(text.encode() * times)
        case {"zeros": size}:
            with path.open("wb") as sparse:
                sparse.truncate(size)
        case _:
            text = edit.get("text", original)
            for offset, removed, inserted in reversed(edit.get("splices", ())):
                text = text[:offset] + inserted + text[offset + removed :]
            path.write_bytes(text.replace(ROOT_MARK, quoted_root).encode())
