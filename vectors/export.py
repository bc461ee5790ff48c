"""Copies the vectors, their schemas and the spec out of the package, for use from other languages."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from servecheck import spec
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import atomic_folder, read_files, write_files
from servecheck.spec.prose import prose_path
from servecheck.vectors import store
from servecheck.vectors.lifecycle import damage
from servecheck.vectors.releases import known_versions, read_release


def export(folder: Path, contracts: Iterable[str] = spec.CONTRACTS) -> int:
    """Write `folder/<contract>/`, in place of an earlier export. Returns the number of files."""
    exports = {folder / contract: _files(contract) for contract in contracts}
    for target, files in exports.items():
        for path in target.rglob("*"):
            if (path.is_symlink() or not path.is_dir()) and path.relative_to(target).as_posix() not in files:
                raise UsageError(f"{path} is no part of the export and would be lost; move it away")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.ExitStack() as staging:
            for target, files in exports.items():
                write_files(staging.enter_context(atomic_folder(target)), files)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
    return sum(map(len, exports.values()))


def _files(contract: str) -> dict[str, bytes]:
    files = {store.FILE_SCHEMA.name: store.FILE_SCHEMA.read_bytes()}
    for version in known_versions(contract):
        if (record := read_release(contract, version)) and (found := damage(contract, version, record)):
            raise InputError(f"{found[0]}; run `servecheck vectors check`")
        files |= {f"v{version}/{name}": data for name, data in store.stored(contract, version).items()}
    source = read_files(prose_path(contract).parent)
    return files | {f"spec/{name}": data for name, data in source.items() if name.endswith((".md", ".toml", ".json"))}
