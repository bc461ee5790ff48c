"""Replaces a bundle so that, whenever the process dies, no manifest lies beside files that it does not describe."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from servecheck.reference.errors import UsageError
from servecheck.reference.files import naming_full_disk
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.trace.store import records
from servecheck.reference.trace.store.records import DELAYS, FILE_NAMES, MANIFEST, PRIVATE, PUBLIC

STAGE = ".servecheck-stage"
_FOLDER_MODES = {PUBLIC: 0o777, PRIVATE: 0o700}
_FILE_MODES = {PUBLIC: 0o666, PRIVATE: 0o600}
_FORMATS = {
    MANIFEST.name: Format.TRACE_MANIFEST,
    FILE_NAMES[PUBLIC]: Format.FRONTIER,
    FILE_NAMES[PRIVATE]: Format.TRACE_REQUESTS,
    DELAYS: Format.TRACE_DELAYS,
}


class Stage:
    """The new files of a bundle. Each waits in a hidden folder of its own half, so prompts never leave `private/`."""

    def __init__(self, root: Path, has_prompts: bool, cleanup: contextlib.ExitStack) -> None:
        self.root, self.has_prompts, self._cleanup = root, has_prompts, cleanup
        self._files: dict[PurePosixPath, tuple[Path, IO[bytes]]] = {}
        for half in (PUBLIC, PRIVATE) if has_prompts else (PUBLIC,):
            _make_folder(root / half, _FOLDER_MODES[half], cleanup)
            shutil.rmtree(root / half / STAGE, ignore_errors=True)  # left by a run that was killed
            cleanup.callback(shutil.rmtree, root / half / STAGE, ignore_errors=True)
            (root / half / STAGE).mkdir(0o700)

    def scratch_file(self) -> IO[bytes]:
        """A file without a name on the bundle's disk. No other process can open it, and a killed run leaves none."""
        folder = self.root / (PRIVATE if self.has_prompts else PUBLIC) / STAGE
        return self._cleanup.enter_context(tempfile.TemporaryFile(dir=folder))

    def create(self, name: PurePosixPath) -> IO[bytes]:
        """Open the file that `commit` will put at this place in the bundle."""
        half, target = name.parts[0], self.root / name
        _require_writable(target)
        path = self.root / half / STAGE / str(len(self._files))
        # A file that its owner has closed to others stays closed.
        allowed = target.stat().st_mode | 0o600 if target.exists() else 0o666
        path.touch(_FILE_MODES[half] & allowed, exist_ok=False)
        self._files[name] = path, self._cleanup.enter_context(path.open("wb", 1 << 18))
        return self._files[name][1]

    def commit(self, manifest: bytes) -> None:
        """Remove the old manifest first and put the new one in place last, so that none ever describes other files."""
        self.create(MANIFEST).write(manifest)
        for name, (_, stream) in self._files.items():
            stream.flush()
            os.fsync(stream.fileno())
            _make_folder((self.root / name).parent, _FOLDER_MODES[name.parts[0]], self._cleanup)
            if name.parts[0] == PRIVATE:
                for folder in name.parents[:-1]:
                    (self.root / folder).chmod(_FOLDER_MODES[PRIVATE])
        (self.root / MANIFEST).unlink(missing_ok=True)
        for path in _bundle_files(self.root, self.has_prompts):
            if PurePosixPath(path.relative_to(self.root)) not in self._files:
                path.unlink()
                if not any(self.root / name.parent == path.parent for name in self._files):
                    _remove_if_empty(path.parent)
        for name, (path, _) in self._files.items():
            path.replace(self.root / name)


@contextlib.contextmanager
def staging(root: Path, source: Path, has_prompts: bool) -> Iterator[Stage]:
    """Lock `root` for a new bundle that is made from `source`. Without a `commit`, the folder is left as it was."""
    with naming_full_disk(root), contextlib.ExitStack() as cleanup:
        _make_folder(root, 0o777, cleanup)
        lock = os.open(root, os.O_RDONLY)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"{root}: another run is writing this bundle") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        _require_replaceable(root, source, has_prompts)
        yield Stage(root, has_prompts, cleanup)


def _bundle_files(root: Path, with_private: bool) -> list[Path]:
    """The files in `root` whose names make them part of a bundle. A run replaces or removes all of them."""
    manifests, patterns = [root / MANIFEST], [f"{PUBLIC}/u*/{FILE_NAMES[PUBLIC]}", f"{PUBLIC}/u*/{DELAYS}"]
    if with_private:
        manifests.append(root / records.PRIVATE_MANIFEST)
        patterns.append(f"{PRIVATE}/u*/{FILE_NAMES[PRIVATE]}")
    data = [path for pattern in patterns for path in root.glob(pattern) if records.is_threshold_name(path.parent.name)]
    return [path for path in manifests + data if path.is_file()]


def _require_replaceable(root: Path, source: Path, has_prompts: bool) -> None:
    """Raise UsageError if writing the bundle would lose the trace, a bundle's prompts, or a file of another kind."""
    if not has_prompts and any(root.glob(f"{PRIVATE}/u*/{FILE_NAMES[PRIVATE]}")):
        raise UsageError(f"{root} holds a bundle with prompts, which would be lost; name another --output-root")
    for path in _bundle_files(root, has_prompts):
        check_outputs({_FORMATS[path.name]: path}, [source])


def _require_writable(path: Path) -> None:
    """Raise OSError now, before the old bundle is touched, if a file could not be moved to `path` later."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.parent.is_file():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path.parent))
    if path.parent.is_dir() and not os.access(path.parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path.parent))


def _make_folder(folder: Path, mode: int, cleanup: contextlib.ExitStack) -> None:
    if folder.is_file():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
    if not folder.is_dir():
        folder.mkdir(mode, parents=True, exist_ok=True)
        cleanup.callback(_remove_if_empty, folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
