"""Writes requests into a staged bundle, and describes the bundle in a manifest."""

import hashlib
import json
import math
import platform
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from servecheck import __version__
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.source import Eligibility, SourceFile
from servecheck.reference.trace.store.numbering import BlockNumbers, SerialNumbers, join_numbers, time_origin
from servecheck.reference.trace.store.records import (
    CSV_HEADER,
    IMPORTED_SCHEMA,
    PREPARED_SCHEMA,
    PRIVATE,
    PRIVATE_DIGESTS,
    PRIVATE_MANIFEST,
    PUBLIC,
    Request,
    data_file,
)
from servecheck.reference.trace.store.staging import Stage
from servecheck.spec.trace.layouts import MAX_BLOCK_SIZE

MAX_THRESHOLDS = 100
_MAX_SECONDS = 1e300


def check_options(source_size: int, runtime_size: int, max_model_len: int | None, window: float | None) -> None:
    """Raise UsageError if one of the options that `prepare` and `import` share is out of range."""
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
    """A staged file, with the SHA-256 of what has been written to it."""

    def __init__(self, stage: Stage, name: PurePosixPath) -> None:
        self.name, self.digest = name, hashlib.sha256()
        self._stream = stage.create(name)

    def write(self, data: bytes) -> None:
        self._stream.write(data)
        self.digest.update(data)


class _Selection:
    """The files of one threshold."""

    def __init__(self, stage: Stage, threshold: float) -> None:
        self.threshold, self.count, self.row_vector = threshold, 0, hashlib.sha256()
        self.latest, self.in_time_order = -math.inf, True
        self.public = _DigestedFile(stage, data_file(PUBLIC, threshold))
        self.private = _DigestedFile(stage, data_file(PRIVATE, threshold)) if stage.has_prompts else None
        self.public.write(CSV_HEADER)

    def add(self, arrival: float, public: bytes, private: bytes, vector: bytes) -> None:
        self.count += 1
        self.latest, self.in_time_order = arrival, self.in_time_order and arrival >= self.latest
        self.row_vector.update(vector)
        self.public.write(public)
        if self.private:
            self.private.write(private)

    def describe(self, root: Path, window: float) -> dict[str, Any]:
        """The threshold's entry in the manifest."""
        return {
            "sampling_u_max": self.threshold,
            "selected_requests": self.count,
            "request_rate": self.count / window if window else None,
            "in_time_order": self.in_time_order,
            "frontier_csv": str(root / self.public.name),
            "frontier_csv_sha256": self.public.digest.hexdigest(),
            "real_requests_private": str(root / self.private.name) if self.private else None,
            "real_requests_private_sha256": self.private.digest.hexdigest() if self.private else None,
            "row_vector_sha256": self.row_vector.hexdigest(),
        }


class BundleWriter:
    def __init__(self, stage: Stage, thresholds: Sequence[float], served_model_name: str, redact: bool) -> None:
        if len(thresholds) > MAX_THRESHOLDS:
            raise UsageError(f"give at most {MAX_THRESHOLDS} values of --sampling-u-max, not {len(thresholds)}")
        self.earliest = 0.0
        """The trace's first arrival. Set it before the first `add`, since dates are published as offsets from it."""
        self._stage, self._served_model_name, self._redact = stage, served_model_name, redact
        self._selections = [_Selection(stage, threshold) for threshold in thresholds]
        self._blocks, self._sessions = BlockNumbers(stage.scratch_file()), SerialNumbers()
        self._started, self._first, self._last = time.monotonic(), math.inf, -math.inf

    def add(self, request: Request, labels: bytes, sampling_u: float, prompt: str = "") -> None:
        """Write an eligible request to each threshold that selects it. `labels` is as for `BlockNumbers.number`."""
        self._first, self._last = min(self._first, request.arrival), max(self._last, request.arrival)
        if not (selections := [each for each in self._selections if sampling_u <= each.threshold]):
            return
        public = (self._redacted(request, labels) if self._redact else request).csv_line()
        private = request.private_line(self._served_model_name, prompt) if self._stage.has_prompts else b""
        vector = request.vector_line()
        for selection in selections:
            selection.add(request.arrival, public, private, vector)

    def _redacted(self, request: Request, labels: bytes) -> Request:
        return request._replace(
            arrival=min(request.arrival - time_origin(self.earliest), sys.float_info.max),
            session_id=self._sessions[request.session_id],
            identities=join_numbers(self._blocks.number(labels)),
        )

    def commit(
        self,
        source: SourceFile,
        eligibility: Eligibility,
        window_seconds: float | None,
        details: dict[str, dict[str, Any]],
    ) -> dict[str, Any]:
        """Put the bundle in place, and return its public manifest.

        `details` adds keys to the manifest's `execution`, `source` and `block_contract`.
        """
        if not (eligible := source.count - sum(eligibility.dropped.values())):
            raise InputError(
                f"{source.path}: no request is left; {describe_dropped(eligibility.dropped, source.count)}"
            )
        span = min(self._last - self._first, _MAX_SECONDS)
        window = float(window_seconds or round(span, 9))
        manifest = {
            "schema": PREPARED_SCHEMA if self._stage.has_prompts else IMPORTED_SCHEMA,
            "status": "fail" if any(details["block_contract"]["failures"].values()) else "pass",
            "redacted": self._redact,
            "execution": {
                "host": socket.gethostname(),
                "python": platform.python_version(),
                "servecheck": __version__,
                "elapsed_seconds": round(time.monotonic() - self._started, 3),
                **details["execution"],
            },
            "source": {
                "trace": str(source.path.resolve()),
                "trace_sha256": source.sha256,
                "requests": source.count,
                "eligible_requests": eligible,
                "dropped_requests": eligibility.dropped,
                "max_model_len": eligibility.max_model_len,
                "arrival_span_seconds": round(span, 9),
                "window_seconds": window,
                **details["source"],
            },
            "block_contract": details["block_contract"],
            "selection_contract": "the eligible rows with sampling_u <= sampling_u_max, unchanged and in file order",
            "thresholds": [selection.describe(self._stage.root.resolve(), window) for selection in self._selections],
            "privacy": "not for sharing: the digests here, or hashed block ids, can confirm a guessed prompt",
        }
        if self._redact:
            if self._stage.has_prompts:
                self._stage.create(PRIVATE_MANIFEST).write(_manifest_bytes(manifest))
            self._remove_private_facts(manifest, window)
        self._stage.commit(_manifest_bytes(manifest))
        return manifest

    def _remove_private_facts(self, manifest: dict[str, Any], window: float) -> None:
        """Blank what names the host or a file, and each digest that someone who guessed the prompts could reproduce."""
        manifest["execution"] |= dict.fromkeys(("host", "python", "elapsed_seconds"))
        manifest["source"] |= dict.fromkeys(("trace", "trace_sha256", "model"))
        manifest["block_contract"]["identity"] = "serial numbers, in order of first appearance"
        manifest["thresholds"] = [
            selection.describe(Path(), window) | dict.fromkeys(PRIVATE_DIGESTS) for selection in self._selections
        ]
        manifest["privacy"] = "public/ has only lengths, relative times, and serial numbers for sessions and blocks"


def describe_dropped(dropped: dict[str, int], rows: int) -> str:
    reasons = "{too_long} too long, {no_output} without output".format_map(dropped)
    return f"dropped {sum(dropped.values())} of {counted(rows, 'row')}: {reasons}"


def _manifest_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=2, sort_keys=True).encode() + b"\n"
