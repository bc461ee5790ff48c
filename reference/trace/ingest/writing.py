"""Streams requests into a staged bundle, and describes it in a manifest."""

import hashlib
import json
import math
import platform
import socket
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from servecheck import __version__
from servecheck.reference.errors import UsageError
from servecheck.reference.trace.ingest.source import Eligibility, SourceFile
from servecheck.reference.trace.store.records import CSV_HEADER, PRIVATE, PUBLIC, Request, data_file
from servecheck.reference.trace.store.staging import Stage
from servecheck.spec.trace.layouts import DEFAULT_WINDOW_SECONDS, MAX_BLOCK_SIZE

PREPARED_SCHEMA = "qwen30-exact-trace-block16-v1"
IMPORTED_SCHEMA = "servecheck-imported-trace-v1"
MAX_THRESHOLDS = 100
_MAX_SECONDS = 1e300


def check_options(source_size: int, runtime_size: int, max_model_len: int | None, window: float | None) -> None:
    """The options that `prepare` and `import` share."""
    if not 0 < runtime_size <= MAX_BLOCK_SIZE:
        raise UsageError(f"--runtime-block-size must be from 1 to {MAX_BLOCK_SIZE}, not {runtime_size}")
    if source_size <= 0 or source_size % runtime_size:
        wanted = f"a positive multiple of --runtime-block-size ({runtime_size})"
        raise UsageError(f"--source-block-size must be {wanted}, not {source_size}")
    if max_model_len is not None and max_model_len <= 0:
        raise UsageError(f"--max-model-len must be positive, not {max_model_len}")
    if window is not None and not 1e-9 <= window <= _MAX_SECONDS:
        raise UsageError(f"--window-seconds must be a positive number, not {window}")


class _DigestedFile:
    def __init__(self, stage: Stage, name: PurePosixPath) -> None:
        self.name, self.digest = name, hashlib.sha256()
        self._stream = stage.create(name)

    def write(self, data: bytes) -> None:
        self._stream.write(data)
        self.digest.update(data)


class _Selection:
    """The files of one threshold."""

    def __init__(self, stage: Stage, threshold: float, with_private: bool) -> None:
        self.threshold, self.count, self.row_vector = threshold, 0, hashlib.sha256()
        self.public = _DigestedFile(stage, data_file(PUBLIC, threshold))
        self.private = _DigestedFile(stage, data_file(PRIVATE, threshold)) if with_private else None
        self.public.write(CSV_HEADER)


class BundleWriter:
    def __init__(self, stage: Stage, thresholds: Sequence[float], served_model_name: str | None, redact: bool) -> None:
        """Without a served model's name, only the public half is written."""
        if len(thresholds) > MAX_THRESHOLDS:
            raise UsageError(f"give at most {MAX_THRESHOLDS} values of --sampling-u-max, not {len(thresholds)}")
        self._stage, self._served_model_name, self._redact = stage, served_model_name, redact
        self._selections = [_Selection(stage, each, served_model_name is not None) for each in thresholds]
        self._started, self._first, self._last = time.monotonic(), math.inf, -math.inf

    def add(self, request: Request, sampling_u: float, prompt: str = "") -> None:
        self._first, self._last = min(self._first, request.arrival), max(self._last, request.arrival)
        if not (selections := [each for each in self._selections if sampling_u <= each.threshold]):
            return
        public, vector = request.csv_line(), request.vector_line()
        private = b"" if self._served_model_name is None else request.private_line(self._served_model_name, prompt)
        for selection in selections:
            selection.count += 1
            selection.row_vector.update(vector)
            selection.public.write(public)
            if selection.private:
                selection.private.write(private)

    def shown_path(self, path: Path) -> str:
        return path.resolve().name if self._redact else str(path.resolve())

    def commit(
        self,
        source: SourceFile,
        eligibility: Eligibility,
        window_seconds: float | None,
        particulars: dict[str, dict[str, Any]],
    ) -> dict[str, Any]:
        """Put the bundle in place. `particulars` adds to the manifest's `execution`, `source` and `block_contract`."""
        span = min(max(self._last - self._first, 0.0), _MAX_SECONDS)
        window = float(window_seconds or round(span, 6) or DEFAULT_WINDOW_SECONDS)
        manifest = {
            "schema": IMPORTED_SCHEMA if self._served_model_name is None else PREPARED_SCHEMA,
            "status": "fail" if any(particulars["block_contract"]["failures"].values()) else "pass",
            "execution": {
                "host": "redacted" if self._redact else socket.gethostname(),
                "python": platform.python_version(),
                "servecheck": __version__,
                "elapsed_seconds": round(time.monotonic() - self._started, 3),
                **particulars["execution"],
            },
            "source": {
                "trace": self.shown_path(source.path),
                "trace_sha256": source.sha256,
                "requests": source.count,
                "eligible_requests": source.count - sum(eligibility.dropped.values()),
                "dropped_requests": eligibility.dropped,
                "max_model_len": eligibility.max_model_len,
                "arrival_span_seconds": round(span, 6),
                "window_seconds": window,
                **particulars["source"],
            },
            "block_contract": particulars["block_contract"],
            "selection_contract": "the eligible rows with sampling_u <= sampling_u_max, unchanged and in file order",
            "thresholds": [self._describe(selection, window) for selection in self._selections],
            "privacy": "only private/ holds prompts; the public identities are unsalted and can confirm a guess",
        }
        self._stage.commit(json.dumps(manifest, indent=2, sort_keys=True).encode() + b"\n")
        return manifest

    def _describe(self, selection: _Selection, window: float) -> dict[str, Any]:
        root = Path() if self._redact else self._stage.root.resolve()
        public, private = selection.public, selection.private
        return {
            "sampling_u_max": selection.threshold,
            "selected_requests": selection.count,
            "request_rate": selection.count / window,
            "frontier_csv": str(root / public.name),
            "frontier_csv_sha256": public.digest.hexdigest(),
            "real_requests_private": str(root / private.name) if private else None,
            "real_requests_private_sha256": private.digest.hexdigest() if private else None,
            "row_vector_sha256": selection.row_vector.hexdigest(),
        }
