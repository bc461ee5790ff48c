"""Reading users' files and writing outputs, the same way in every command."""

import contextlib
import errno
import json
import os
import re
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from servecheck.reference.errors import InputError, UsageError

MAX_TEXT_BYTES = 64 << 20
MAX_LINE_BYTES = 256 << 20


@contextlib.contextmanager
def atomic_path(path: Path, permissions: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` if the block succeeds, and is deleted if it fails.

    A device or a pipe cannot be replaced, so its own path is yielded. If `path` is a name such as /dev/stdout that the
    shell has redirected to a file, the output is appended to that file.
    """
    if (descriptor := inherited_descriptor(path)) is not None:
        with naming_full_disk(path), _appending(descriptor) as waiting:
            yield waiting
    elif (staged := stage(path, permissions)) is None:
        with naming_full_disk(path):
            yield path
    else:
        try:
            with naming_full_disk(path):
                yield staged
            with _errors_naming(path):
                staged.replace(os.path.realpath(path))
        finally:
            staged.unlink(missing_ok=True)


def inherited_descriptor(path: Path) -> int | None:
    """The file descriptor that a name such as /dev/stdout stands for, if it is redirected to a regular file."""
    named = re.fullmatch(r"/dev/(stdout|stderr)|/(?:dev|proc/self)/fd/([0-9]+)", str(path))
    return int({"stdout": 1, "stderr": 2}.get(named[1]) or named[2]) if named and path.is_file() else None


@contextlib.contextmanager
def _appending(descriptor: int) -> Iterator[Path]:
    """Yield a temporary file, and then append it to the descriptor. Reopening the target by name would truncate it."""
    import shutil
    import tempfile

    with tempfile.NamedTemporaryFile() as waiting:
        yield Path(waiting.name)
        sys.stdout.flush()
        with open(descriptor, "wb", closefd=False) as stream:
            shutil.copyfileobj(waiting, stream)


def stage(path: Path, permissions: int = 0o666) -> Path | None:
    """Create the temporary file that will replace `path`. A device or a pipe is not replaced, and gives None."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists():
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        if not path.is_file():
            return None
        permissions &= path.stat().st_mode  # The new file is never more readable than the old one.
    staged = _beside(Path(os.path.realpath(path)))
    with _errors_naming(path):
        staged.touch(permissions, exist_ok=False)
    return staged


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder that replaces `path`, with all its contents, if the block succeeds."""
    import shutil  # It is imported here because it would slow down the start of every command.

    target = path.resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path))
    staged, replaced = _beside(target), _beside(target)
    try:
        with _errors_naming(path):
            staged.mkdir()
        with naming_full_disk(path):
            yield staged
        if target.exists():
            target.rename(replaced)
        staged.rename(target)
    finally:
        if replaced.exists() and not target.exists():
            replaced.rename(target)
        shutil.rmtree(staged, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


@contextlib.contextmanager
def filling_folder(path: Path) -> Iterator[None]:
    """Make `path` an empty folder for the block to write into. If the block fails, delete what it wrote."""
    import shutil

    if (existed := path.exists()) and any(path.iterdir()):
        raise UsageError(f"{path}: not empty")
    path.mkdir(parents=True, exist_ok=True)
    try:
        with naming_full_disk(path):
            yield
    except BaseException:
        for made in list(path.iterdir()) if existed else [path]:
            shutil.rmtree(made) if made.is_dir() and not made.is_symlink() else made.unlink()
        raise


def _beside(target: Path) -> Path:
    return target.with_name(f".{os.urandom(4).hex()}.{target.name[-50:]}")


@contextlib.contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Make an OSError in the block name `path`, which the user knows, instead of the temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Add `path` to a "disk full" error in the block, since the operating system does not name the file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A temporary file. If the block runs out of room, the error names its folder."""
    import tempfile

    with naming_full_disk(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        yield file


def is_private(source: Path, destination_folder: Path) -> bool:
    """Whether a copy of `source` in this folder must be readable by its owner alone.

    It must if other users are kept out by the file's mode, or by a parent folder that does not also enclose the copy.
    """
    if not (source.is_file() and source.stat().st_mode & stat.S_IROTH):
        return True
    folders = (each for each in source.resolve().parents if not destination_folder.resolve().is_relative_to(each))
    return any(not folder.stat().st_mode & stat.S_IXOTH for folder in folders)


def read_files(folder: Path) -> dict[str, bytes]:
    """Every file under a folder, by its path within it. A missing folder has none."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()
    }


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def write_text(path: Path, text: str, permissions: int = 0o666) -> None:
    """Write UTF-8 atomically."""
    with atomic_path(path, permissions) as staged, _errors_naming(path):
        staged.write_text(text, encoding="utf-8", newline="")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A whole UTF-8 file, with or without a BOM."""
    with path.open("rb") as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit} bytes")
    return decode_text(data, str(path))


def decode_text(data: bytes, place: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{place}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise InputError(f"{place}: not JSON: {error.msg} ({line}column {error.colno})") from None
    except RecursionError:
        raise InputError(f"{place}: JSON nested too deeply") from None
    except ValueError:
        raise InputError(f"{place}: a JSON number has too many digits") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def json_lines(stream: IO[bytes], name: str, limit: int = MAX_LINE_BYTES) -> Iterator[tuple[int, dict[str, Any]]]:
    """The line number and object of each line that is not blank."""
    for number, line in enumerate(iter(lambda: stream.readline(limit + 1), b""), 1):
        place = f"{name}, line {number}"
        if len(line) > limit:
            raise InputError(f"{place}: longer than the limit of {limit} bytes")
        if text := decode_text(line, place).strip():
            try:
                row = parse_json(text, place)
            except InputError as error:
                raise InputError(f"{error}; expected one JSON object on each line, ended by LF or CRLF") from None
            if not isinstance(row, dict):
                raise InputError(f"{place}: expected one JSON object on each line")
            yield number, row
