"""Checks the SHA-256 digests that a bundle records for its model, its prompt and the server's executable."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from servecheck.reference.gate.bundle import MAX_JSON_BYTES, BenchmarkRun, NotRegular, open_regular
from servecheck.reference.gate.findings import Field
from servecheck.reference.gate.values import shown
from servecheck.reference.progress import Progress, no_progress

BINARY_DIGEST_FILE = "live-binary-sha256.txt"
BLOCK_BYTES = 64 << 10  # small enough to stay in the processor's cache between reading and hashing
PROGRESS_FROM_BYTES = 64 << 20
_PATH_FIELDS = {"model": "model", "prompt": "prompt_file"}


def sha256_of(path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    with open_regular(path) as (stream, size):
        shown_progress = progress if size >= PROGRESS_FROM_BYTES else no_progress
        with shown_progress(f"Hashing {path.name}", size) as advance:
            # Stop at the size that the file reports, because reading a file under /proc may never end.
            for offset in range(0, size, BLOCK_BYTES):
                block = stream.read(min(BLOCK_BYTES, size - offset))
                digest.update(block)
                advance(len(block))
    return digest.hexdigest()


def _located(run: BenchmarkRun, named: Field) -> Path:
    return Path(run.bundle.directory if run.is_schema_5 else "", named.value)


def prompt_text(run: BenchmarkRun, moved_to: Path | None) -> str:
    """The prompt's text, from its recorded path or from the bundle, or "" if neither file has the recorded digest."""
    named = run.config["prompt_file"]
    places = [_located(run, named), run.bundle.directory / Path(named.value).name] if named else []
    for path in [moved_to] if moved_to else places:
        with contextlib.suppress(NotRegular, OSError, ValueError), open_regular(path) as (stream, size):
            data = stream.read(size if size <= MAX_JSON_BYTES else 0)
            if hashlib.sha256(data).hexdigest() == run.config["prompt_sha256"].value:
                return data.decode("utf-8-sig")
    return ""


def verify_input(run: BenchmarkRun, name: str, moved_to: Path | None, progress: Progress) -> bool:
    """Compare the digest of the model or the prompt with the recorded one. Returns whether the file could be hashed."""
    named, claimed = run.config[_PATH_FIELDS[name]].optional, run.config[f"{name}_sha256"]
    # If the user names a file and the bundle has no digest for it, it is hashed anyway and reported as a mismatch.
    if not (claimed and (moved_to or named)):
        return False
    path = moved_to or _located(run, named)
    try:
        digest = sha256_of(path, progress)
    except NotRegular as kind:
        run.findings.add("gate.files.regular", named, f"a regular file at {shown(str(path))}", str(kind))
        return False
    except (OSError, ValueError) as error:  # ValueError: a NUL or a lone surrogate in the path
        if moved_to:
            raise
        expected = f"a file to hash at {shown(named.value)} (--{name} gives its new location)"
        cause = getattr(error, "strerror", "an invalid path")
        run.findings.add("gate.doubt.unverified-input", named, expected, cause.lower())
        return False
    run.bundle.files.append(path)
    run.findings.equal(f"gate.digest.{name}", claimed, Field(f"the SHA-256 of {shown(str(path))}", digest))
    return True


def verify_binary(run: BenchmarkRun, binary: Path, progress: Progress) -> str | None:
    """Compare the executable's digest with the recorded one. Returns the digest, or None if it cannot be read."""
    claimed, at = _recorded_digest(run), Field(str(binary))
    try:
        digest = sha256_of(binary, progress)
    except NotRegular as kind:
        run.findings.add("gate.files.regular", at, "a regular file", str(kind))
        return None
    except OSError as error:
        run.findings.add("gate.digest.binary", at, "a copy of the server's executable", str(error.strerror).lower())
        return None
    if not os.access(binary, os.X_OK):
        run.findings.add("gate.digest.binary", at, "an executable file", "one without that permission")
    run.findings.equal("gate.digest.binary", claimed, Field(f"the SHA-256 of {shown(str(binary))}", digest))
    return digest


def _recorded_digest(run: BenchmarkRun) -> Field:
    if (data := run.bundle.data(BINARY_DIGEST_FILE, MAX_JSON_BYTES)) is None:
        return Field.unreadable(BINARY_DIGEST_FILE)
    line = data.partition(b"\n")[0].decode("utf-8-sig", "replace").strip()
    # sha256sum puts a backslash first if the file's name has one.
    if found := re.match(r"\\?([0-9a-fA-F]{64})(?!\S)", line):
        return Field(BINARY_DIGEST_FILE, found[1].lower(), line=1)
    run.findings.add(
        "gate.digest.binary", Field(BINARY_DIGEST_FILE, line, line=1), "a line that starts with 64 hex digits"
    )
    return Field.unreadable(BINARY_DIGEST_FILE)
