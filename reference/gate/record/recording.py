"""Records a bundle from a server: a whole one that passes, or none."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import decode_text, write_files
from servecheck.reference.gate.audit import Audit, check_bundle
from servecheck.reference.gate.bundle import NotRegular
from servecheck.reference.gate.checks.digests import RECEIPT, sha256_of
from servecheck.reference.gate.checks.host import BUSY
from servecheck.reference.gate.record import readings
from servecheck.reference.gate.record.folder import staged_bundle
from servecheck.reference.gate.record.sampling import Taken, take
from servecheck.reference.gate.record.writing import GATE, documents, encoded
from servecheck.reference.openai.client import is_local, run
from servecheck.reference.openai.quoting import without_key
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.secrets import masked

PROMPT_FILE = "prompt.txt"
MAX_PROMPT_BYTES = 8 << 20
MAX_SAMPLES, MAX_TOKENS = 100, 8192
ATTEMPTS = 10
"""On a busy host, this process may be held up for as long as a fast server takes for a whole response."""
Start = Callable[[bytearray], AbstractContextManager[str]]
"""Starts a fresh server whose output goes into the array, gives its URL once it is ready, and then stops it."""


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """Each is the flag of the same name of `servecheck gate record`."""

    prompt: Path
    model: str | None = None
    model_file: Path | None = None
    extension: str
    max_tokens: int
    samples: int
    max_busy: float | None = None
    timeout: float

    def __post_init__(self) -> None:
        if not 2 <= self.samples <= MAX_SAMPLES:
            raise UsageError(f"--samples must be from 2 to {MAX_SAMPLES}, not {self.samples}")
        if not 1 <= self.max_tokens <= MAX_TOKENS:
            raise UsageError(f"--max-tokens must be from 1 to {MAX_TOKENS}, not {self.max_tokens}")
        if self.max_busy is not None and not 0 < self.max_busy <= 100:
            raise UsageError(f"--max-busy must be above 0 and at most 100, not {self.max_busy}")


class Refused(InputError):
    """The evidence did not pass its check, so no bundle was written."""

    def __init__(self, audit: Audit) -> None:
        faults = "".join(f"\n  {fault}" for fault in audit.faults)
        super().__init__(f"the server's responses do not pass the gate, so no bundle is written:{faults}")


def record(
    directory: Path,
    server: str | Start,
    options: RecordOptions,
    warn: Callable[[str], None],
    progress: Progress = no_progress,
) -> Audit:
    """`server` is the URL of one that keeps running, or the way to start one. Returns the bundle's audit."""
    data, prompt = _read_prompt(options.prompt)
    recorder = _Recorder(server, options, prompt, warn)
    settings: dict[str, Any] = {
        "cold_start": "new-prompt" if isinstance(server, str) else "restart",
        "prompt_file": PROMPT_FILE,
        "prompt_sha256": hashlib.sha256(data).hexdigest(),
        "requested_max_tokens": options.max_tokens,
        "prefix_extension_text": options.extension,
        **({"host_policy": {f"max_{BUSY}": options.max_busy}} if options.max_busy else {}),
    }
    with staged_bundle(directory, options.prompt) as staged:
        model = _model_fields(options.model_file, progress) if options.model_file else {}
        samples = []
        with progress("Recording", options.samples) as advance:
            for number in range(1, options.samples + 1):
                samples.append(recorder.sample(number, staged))
                advance(1)
        if len(recorder.programs) == 1 and (program := recorder.programs.pop()):
            with contextlib.suppress(OSError):  # the program may be unreadable, or inside a container
                (staged / RECEIPT).write_text(f"{_digest(program, progress)}\n")
        if options.model and (doubt := samples[0].model.doubt):
            warn(f"{doubt}, and may have used another")
        files = documents(samples, settings)
        write_files(
            staged, {PROMPT_FILE: data} | {name: _without_secrets(encoded(each)) for name, each in files.items()}
        )
        if not (audit := check_bundle(staged)).passed:
            raise Refused(audit)
        # Only now, or the check would hash the model a second time.
        (staged / GATE).write_bytes(_without_secrets(encoded(files[GATE] | model)))
    return audit


class _Recorder:
    def __init__(self, server: str | Start, options: RecordOptions, prompt: str, warn: Callable[[str], None]) -> None:
        self._server, self._options, self._prompt, self._warn = server, options, prompt, warn
        self.programs: set[Path | None] = set()
        """The executables that listened for the samples. None stands for one that could not be identified."""
        self._shares_host = not isinstance(server, str) or is_local(server)
        if options.max_busy and not self._shares_host:
            raise UsageError("--max-busy reads this host, and the server at --url runs on another")

    def sample(self, number: int, folder: Path) -> Taken:
        """Also writes its streams, its log and its host receipts."""
        for attempt in range(1, ATTEMPTS + 1):
            taken, files = self._attempt(number)
            if not (taken.cold.came_at_once or taken.prefix.came_at_once):
                write_files(folder, {name: _without_secrets(data) for name, data in files.items()})
                return taken
            if attempt == 1:
                self._warn(f"sample {number} is taken again: a whole response came at once, so its times are void")
        raise InputError("whole responses come at once, so no first token can be timed; does a proxy buffer them?")

    def _attempt(self, number: int) -> tuple[Taken, dict[str, bytes]]:
        options, server, log, files = self._options, self._server, bytearray(), {}
        if self._shares_host:
            files[f"host-preflight-{number}.json"] = encoded(before := readings.preflight())
            if options.max_busy and before[BUSY] > options.max_busy:
                raise UsageError(f"this host is {before[BUSY]:g}% busy, above --max-busy {options.max_busy:g}")
        # A first line that no earlier request can have had keeps the prompt out of a running server's cache.
        prompt = f"{secrets.randbelow(10**12):012}\n{self._prompt}" if isinstance(server, str) else self._prompt
        with nullcontext(server) if isinstance(server, str) else server(log) as url:
            self.programs.add(None if isinstance(server, str) else readings.listening_program(url))
            taken = run(
                partial(take, url, options.model, prompt, options.extension, options.max_tokens, options.timeout)
            )
        files[f"stream-{number}.sse"] = bytes(taken.cold.reply.stream)
        files[f"prefix-stream-{number}.sse"] = bytes(taken.prefix.reply.stream)
        if not isinstance(server, str):
            files[f"server-{number}.log"] = bytes(log)
        if self._shares_host:
            files[f"host-monitor-{number}.ndjson"] = "".join(f"{json.dumps(row)}\n" for row in taken.monitor).encode()
        return taken, files


def _read_prompt(path: Path) -> tuple[bytes, str]:
    """The copy of the file to keep in the bundle, and the text to send."""
    with path.open("rb") as stream:
        data = stream.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise UsageError(f"{path}: larger than the limit of {MAX_PROMPT_BYTES} bytes")
    try:
        text = decode_text(data, str(path))
    except InputError as error:
        raise UsageError(str(error)) from None
    if not text.strip():
        raise UsageError(f"{path}: the prompt is empty")
    return _without_secrets(data), text.replace("\r\n", "\n")


def _without_secrets(data: bytes) -> bytes:
    return masked(without_key(data).decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _model_fields(path: Path, progress: Progress) -> dict[str, str]:
    return {"model": str(path.absolute()), "model_sha256": _digest(path, progress)}


def _digest(path: Path, progress: Progress) -> str:
    try:
        return sha256_of(path, progress)
    except NotRegular as kind:
        raise UsageError(f"{path}: expected a file to hash, got {kind}") from None
