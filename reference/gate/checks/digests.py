"""The digests of the model, the prompt and the binary."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from servecheck.reference.gate.bundle import MAX_JSON_BYTES, NotRegular, Run, open_regular
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.values import shown
from servecheck.reference.progress import Progress, no_progress

RECEIPT = "live-binary-sha256.txt"
BLOCK_BYTES = 64 << 10  # small enough to stay in the processor's cache between reading and hashing
PROGRESS_FROM_BYTES = 64 << 20
_PATH_FIELDS = {"model": "model", "prompt": "prompt_file"}


def sha256_of(path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    with open_regular(path) as (stream, size):
        shown_progress = progress if size >= PROGRESS_FROM_BYTES else no_progress
        with shown_progress(f"Hashing {path.name}", size) as advance:
            # No further than its size: a file under /proc can go on for ever.
            for offset in range(0, size, BLOCK_BYTES):
                block = stream.read(min(BLOCK_BYTES, size - offset))
                digest.update(block)
                advance(len(block))
    return digest.hexdigest()


def _located(run: Run, named: Field) -> Path:
    return Path(run.bundle.directory if run.is_open else "", named.value)


def prompt_text(run: Run, moved_to: Path | None) -> str:
    """Empty unless a text with the gate's digest lies where it should, or under the same name in the bundle."""
    named = run.gate["prompt_file"]
    places = [_located(run, named), run.bundle.directory / Path(named.value).name] if named else []
    for path in [moved_to] if moved_to else places:
        with contextlib.suppress(NotRegular, OSError, ValueError), open_regular(path) as (stream, size):
            data = stream.read(size if size <= MAX_JSON_BYTES else 0)
            if hashlib.sha256(data).hexdigest() == run.gate["prompt_sha256"].value:
                return data.decode("utf-8-sig")
    return ""


def verify_input(run: Run, name: str, moved_to: Path | None, progress: Progress) -> bool:
    """Whether the model or the prompt was there to hash."""
    named, claimed = run.gate[_PATH_FIELDS[name]].optional, run.gate[f"{name}_sha256"]
    # A file that the user names must not go unhashed for want of a digest.
    if not (claimed and (moved_to or named)):
        return False
    path = moved_to or _located(run, named)
    try:
        digest = sha256_of(path, progress)
    except NotRegular as kind:
        run.faults.add("gate.files.regular", named, f"a regular file at {shown(str(path))}", str(kind))
        return False
    except (OSError, ValueError) as error:  # ValueError: a NUL or a lone surrogate in the path
        if moved_to:
            raise
        expected = f"a file to hash at {shown(named.value)} (--{name} says where it lies now)"
        cause = getattr(error, "strerror", "a path that no file can have")
        run.faults.add("gate.doubt.unverified-input", named, expected, cause.lower())
        return False
    run.bundle.files.append(path)
    run.faults.equal(f"gate.digest.{name}", claimed, Field(f"the SHA-256 of {shown(str(path))}", digest))
    return True


def verify_binary(run: Run, binary: Path, progress: Progress) -> str | None:
    """The binary's digest."""
    claimed, at = _receipt(run), Field(str(binary))
    try:
        digest = sha256_of(binary, progress)
    except NotRegular as kind:
        run.faults.add("gate.files.regular", at, "a regular file", str(kind))
        return None
    except OSError as error:
        run.faults.add("gate.digest.binary", at, "the frozen binary", str(error.strerror).lower())
        return None
    if not os.access(binary, os.X_OK):
        run.faults.add("gate.digest.binary", at, "an executable file", "one without that permission")
    run.faults.equal("gate.digest.binary", claimed, Field(f"the SHA-256 of {shown(str(binary))}", digest))
    return digest


def _receipt(run: Run) -> Field:
    if (data := run.bundle.data(RECEIPT, MAX_JSON_BYTES)) is None:
        return Field.unreadable(RECEIPT)
    line = data.partition(b"\n")[0].decode("utf-8-sig", "replace").strip()
    # sha256sum puts a backslash first if the file's name has one.
    if found := re.match(r"\\?([0-9a-fA-F]{64})(?!\S)", line):
        return Field(RECEIPT, found[1].lower(), line=1)
    run.faults.add("gate.digest.binary", Field(RECEIPT, line, line=1), "a line that starts with 64 hex digits")
    return Field.unreadable(RECEIPT)
