"""Records a bundle from a server. It is written only if it is complete and passes the checker."""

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
from servecheck.reference.gate.bundle import NotRegular
from servecheck.reference.gate.checker import CheckedBundle, check_bundle
from servecheck.reference.gate.checks.digests import BINARY_DIGEST_FILE, sha256_of
from servecheck.reference.gate.checks.host import BUSY
from servecheck.reference.gate.record import readings
from servecheck.reference.gate.record.folder import staged_bundle
from servecheck.reference.gate.record.sampling import NeedsOtherLimitField, RecordedSample, TokenLimit, take
from servecheck.reference.gate.record.writing import GATE, documents, encoded
from servecheck.reference.openai.client import is_local, run
from servecheck.reference.openai.quoting import without_key
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.secrets import masked

PROMPT_FILE = "prompt.txt"
MAX_PROMPT_BYTES = 8 << 20
MAX_SAMPLES, MAX_TOKENS = 100, 8192
ATTEMPTS = 10
"""How often a sample is tried. A busy host may pause this process for a whole response, which then cannot be timed."""
ServerStarter = Callable[[bytearray], AbstractContextManager[str]]
"""A context manager that starts a server, yields its URL when ready, and stops it. Its output goes into the array."""


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """The options of `servecheck gate record`, under the same names."""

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

    def __init__(self, checked: CheckedBundle) -> None:
        findings = "".join(f"\n  {finding}" for finding in checked.faults)
        super().__init__(f"the server's responses do not pass the gate, so no bundle is written:{findings}")


def record(
    directory: Path,
    server: str | ServerStarter,
    options: RecordOptions,
    warn: Callable[[str], None],
    progress: Progress = no_progress,
) -> CheckedBundle:
    """Record a bundle into `directory`. `server` is the URL of a running server, or a function that starts one."""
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
                (staged / BINARY_DIGEST_FILE).write_text(f"{_digest(program, progress)}\n")
        if options.model and (doubt := samples[0].model.doubt):
            warn(f"{doubt}, and may have used another")
        if counter := samples[0].prefix.counter:
            warn(f"the usage gives no cached tokens, so they are taken from {counter[0].name} in /metrics")
        files = documents(samples, settings)
        write_files(
            staged, {PROMPT_FILE: data} | {name: _without_secrets(encoded(each)) for name, each in files.items()}
        )
        if not (checked := check_bundle(staged)).passed:
            raise Refused(checked)
        # The model's path and digest are added after the check, which would otherwise hash the model again.
        (staged / GATE).write_bytes(_without_secrets(encoded(files[GATE] | model)))
    return checked


class _Recorder:
    def __init__(
        self, server: str | ServerStarter, options: RecordOptions, prompt: str, warn: Callable[[str], None]
    ) -> None:
        self._server, self._options, self._prompt, self._warn = server, options, prompt, warn
        self._limit = TokenLimit(options.max_tokens)
        self.programs: set[Path | None] = set()
        """The executables that listened for the samples. None stands for one that could not be identified."""
        self._shares_host = not isinstance(server, str) or is_local(server)
        if options.max_busy and not self._shares_host:
            raise UsageError("--max-busy reads this host, and the server at --url runs on another")

    def sample(self, number: int, folder: Path) -> RecordedSample:
        """Take one sample, and write its streams, its server log and its host readings into `folder`."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                sample, files = self._attempt(number)
            except NeedsOtherLimitField as needed:
                self._limit = needed.limit
                continue
            if not (sample.cold.came_at_once or sample.prefix.came_at_once):
                write_files(folder, {name: _without_secrets(data) for name, data in files.items()})
                return sample
            if attempt == 1:
                self._warn(
                    f"sample {number} is taken again: a whole response arrived at once, so its first token has no time"
                )
        raise InputError("whole responses come at once, so no first token can be timed; does a proxy buffer them?")

    def _attempt(self, number: int) -> tuple[RecordedSample, dict[str, bytes]]:
        options, server, log, files = self._options, self._server, bytearray(), {}
        if self._shares_host:
            files[f"host-preflight-{number}.json"] = encoded(before := readings.preflight())
            if options.max_busy and before[BUSY] > options.max_busy:
                raise UsageError(f"this host is {before[BUSY]:g}% busy, above --max-busy {options.max_busy:g}")
        # A first line that no earlier request can have had keeps the prompt out of a running server's cache.
        prompt = f"{secrets.randbelow(10**12):012}\n{self._prompt}" if isinstance(server, str) else self._prompt
        with nullcontext(server) if isinstance(server, str) else server(log) as url:
            self.programs.add(None if isinstance(server, str) else readings.listening_program(url))
            sample = run(partial(take, url, options.model, prompt, options.extension, self._limit, options.timeout))
        files[f"stream-{number}.sse"] = bytes(sample.cold.reply.stream)
        files[f"prefix-stream-{number}.sse"] = bytes(sample.prefix.reply.stream)
        if not isinstance(server, str):
            files[f"server-{number}.log"] = bytes(log)
        if self._shares_host:
            files[f"host-monitor-{number}.ndjson"] = "".join(f"{json.dumps(row)}\n" for row in sample.monitor).encode()
        return sample, files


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
