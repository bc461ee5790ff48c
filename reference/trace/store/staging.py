"""Replaces a bundle so that, whenever the process dies, no manifest lies beside files that it does not describe."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from servecheck.reference.errors import UsageError
from servecheck.reference.files import naming_full_disk
from servecheck.reference.trace.store.records import FILE_NAMES, MANIFEST, PRIVATE, PUBLIC, is_threshold_name

STAGE = ".servecheck-stage"
_FOLDER_MODES = {PUBLIC: 0o777, PRIVATE: 0o700}
_FILE_MODES = {PUBLIC: 0o666, PRIVATE: 0o600}


class Stage:
    """New files wait in a hidden folder within their own half, so prompts never lie outside `private/`."""

    def __init__(self, root: Path, cleanup: contextlib.ExitStack) -> None:
        self.root, self._cleanup = root, cleanup
        self._folders: dict[str, Path] = {}
        self._files: dict[PurePosixPath, tuple[Path, IO[bytes]]] = {}

    def folder(self, half: str) -> Path:
        if half not in self._folders:
            _make_folder(self.root / half, _FOLDER_MODES[half], self._cleanup)
            folder = self._folders[half] = self.root / half / STAGE
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir(0o700)
        return self._folders[half]

    def create(self, name: PurePosixPath) -> IO[bytes]:
        """The file that `commit` will put at this place within the bundle."""
        half = name.parts[0]
        _require_room(self.root / name)
        path = self.folder(half) / str(len(self._files))
        path.touch(_FILE_MODES[half], exist_ok=False)
        self._files[name] = path, self._cleanup.enter_context(path.open("wb", 1 << 18))
        return self._files[name][1]

    def commit(self, manifest: bytes) -> None:
        self.create(MANIFEST).write(manifest)
        for name, (_, stream) in self._files.items():
            stream.flush()
            os.fsync(stream.fileno())
            _make_folder((self.root / name).parent, _FOLDER_MODES[name.parts[0]], self._cleanup)
            if name.parts[0] == PRIVATE:
                for folder in name.parents[:2]:
                    (self.root / folder).chmod(_FOLDER_MODES[PRIVATE])
        (self.root / MANIFEST).unlink(missing_ok=True)
        self._remove_other_thresholds()
        for name, (path, _) in self._files.items():  # the manifest was created last
            path.replace(self.root / name)

    def _remove_other_thresholds(self) -> None:
        for half, file_name in FILE_NAMES.items():
            for path in list((self.root / half).glob(f"u*/{file_name}")):
                name = path.parent.name
                if is_threshold_name(name) and PurePosixPath(half, name, file_name) not in self._files:
                    path.unlink()
                    _remove_if_empty(path.parent)
        _remove_if_empty(self.root / PRIVATE)


@contextlib.contextmanager
def staging(root: Path) -> Iterator[Stage]:
    """Without a `commit`, the folder is left as it was."""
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
        for half in FILE_NAMES:
            shutil.rmtree(root / half / STAGE, ignore_errors=True)  # what a killed run left
        yield Stage(root, cleanup)


def _require_room(path: Path) -> None:
    """Fail before the work, and before the old bundle is touched, if something is in a file's way."""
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
