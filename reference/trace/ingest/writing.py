"""Writes requests into a staged bundle, and describes the bundle in a manifest."""

import contextlib
import hashlib
import json
import math
import platform
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from servecheck import __version__
from servecheck.native.traces.blocks import join_digests
from servecheck.reference.errors import InputError
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.options import MAX_SECONDS, BundleOptions
from servecheck.reference.trace.ingest.schedule import Wait
from servecheck.reference.trace.ingest.source import Eligibility, SourceFile
from servecheck.reference.trace.ingest.spool import Spool, SpooledRow
from servecheck.reference.trace.store import records
from servecheck.reference.trace.store.checks import ContractChecks
from servecheck.reference.trace.store.collisions import Collisions
from servecheck.reference.trace.store.numbering import BlockNumbers, SerialNumbers, join_numbers, time_origin
from servecheck.reference.trace.store.records import CSV_HEADER, PRIVATE, PUBLIC, Request, data_file
from servecheck.reference.trace.store.staging import Stage, staging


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
        self._stage, self._lines = stage, dict[int, int]()
        self._delays: _DigestedFile | None = None

    def add(self, arrival: float, public: bytes, private: bytes, vector: bytes) -> None:
        self.count += 1
        self.latest, self.in_time_order = arrival, self.in_time_order and arrival >= self.latest
        self.row_vector.update(vector)
        self.public.write(public)
        if self.private:
            self.private.write(private)

    def add_wait(self, index: int, waits: dict[int, Wait]) -> None:
        """Record what the row that was just added waits for. A dropped turn is skipped, but its delay still counts."""
        self._lines[index], delay = self.count + 1, 0.0
        while wait := waits.get(index):
            index, delay = wait.previous, delay + wait.delay
            if index in self._lines:
                if not self._delays:
                    self._delays = _DigestedFile(self._stage, self.public.name.with_name(records.DELAYS))
                    self._delays.write(records.DELAYS_HEADER)
                self._delays.write(f"{self.count + 1},{self._lines[index]},{delay:.12f}\n".encode())
                return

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
            **({"delays_csv_sha256": self._delays.digest.hexdigest()} if self._delays else {}),
        }


class BundleWriter:
    """Makes one bundle in two passes: the caller checks and spools all rows of `source`, and then adds each one."""

    def __init__(self, stage: Stage, source: SourceFile, options: BundleOptions, thresholds: list[float]) -> None:
        self.source, self.options, self.spool = source, options, Spool(stage.scratch_file())
        self.eligibility, self.checks = Eligibility(options.max_model_len), ContractChecks()
        self.details: dict[str, dict[str, Any]] = {
            "execution": {"transformers": None, "tokenizer": None},
            "source": {"model": None},
            "block_contract": {},
        }
        """What the caller adds to these parts of the manifest."""
        self._stage, self._selections = stage, [_Selection(stage, threshold) for threshold in thresholds]
        self.waits: dict[int, Wait] = {}
        """For each row that waits for an earlier turn, by source_index: that turn, and the delay."""
        self.blocks, self._sessions = BlockNumbers(stage.scratch_file()), SerialNumbers()
        self._started, self._first, self._last = time.monotonic(), math.inf, -math.inf

    def add(self, row: SpooledRow, session: int, labels: bytes, are_hashes: bool) -> None:
        """Write an eligible row to the files of each threshold that selects it.

        `labels` is as for `BlockNumbers.number`. If the labels are not the blocks' identities (`are_hashes`), the
        blocks get serial numbers even in a bundle that is not redacted.
        """
        self._first, self._last = min(self._first, row.arrival), max(self._last, row.arrival)
        if not (selections := [each for each in self._selections if row.sampling_u <= each.threshold]):
            return
        redact, has_prompts = self.options.redact, self._stage.has_prompts
        numbers = join_numbers(self.blocks.number(labels)) if redact or not are_hashes else ""
        identities = join_digests(labels) if are_hashes else numbers
        lengths = row.input_length, row.output_length
        public = request = Request(row.source_index, row.arrival, *lengths, session, identities)
        if redact:
            arrival = min(row.arrival - time_origin(self.spool.earliest), sys.float_info.max)
            public = request._replace(arrival=arrival, session_id=self._sessions[session], identities=numbers)
        private = request.private_line(self.options.served_model_name, row.prompt) if has_prompts else b""
        lines = public.csv_line(), private, request.vector_line() if has_prompts or not redact else b""
        for selection in selections:
            selection.add(row.arrival, *lines)
            if self.waits:
                selection.add_wait(row.source_index, self.waits)

    def commit(self, source_block_size: int, collisions: Collisions, window_seconds: float | None) -> dict[str, Any]:
        """Put the bundle in place, and return its public manifest. The default window is the span of the arrivals."""
        source, dropped, contract = self.source, self.eligibility.dropped, self.checks.conclude(collisions)
        if not (eligible := source.count - sum(dropped.values())):
            raise InputError(f"{source.path}: no request is left; {describe_dropped(dropped, source.count)}")
        span = round(min(self._last - self._first, MAX_SECONDS), 9)
        window = float(window_seconds or span)
        manifest = {
            "schema": records.PREPARED_SCHEMA if self._stage.has_prompts else records.IMPORTED_SCHEMA,
            "status": "fail" if any(contract["failures"].values()) else "pass",
            "redacted": self.options.redact,
            "execution": {
                "host": socket.gethostname(),
                "python": platform.python_version(),
                "servecheck": __version__,
                "elapsed_seconds": round(time.monotonic() - self._started, 3),
                **self.details["execution"],
            },
            "source": {
                "trace": str(source.path.resolve()),
                "trace_sha256": source.sha256,
                "requests": source.count,
                "eligible_requests": eligible,
                "dropped_requests": dropped,
                "max_model_len": self.options.max_model_len,
                "arrival_span_seconds": span,
                "window_seconds": window,
                **self.details["source"],
            },
            "block_contract": {
                "source_block_size": source_block_size,
                "runtime_block_size": self.options.runtime_block_size,
                **contract,
                **self.details["block_contract"],
            },
            "selection_contract": "the eligible rows with sampling_u <= sampling_u_max, unchanged and in file order",
            "thresholds": [selection.describe(self._stage.root.resolve(), window) for selection in self._selections],
            "privacy": "not for sharing: the digests here, or hashed block ids, can confirm a guessed prompt",
        }
        if self.options.redact:
            if self._stage.has_prompts:
                self._stage.create(records.PRIVATE_MANIFEST).write(_manifest_bytes(manifest))
            self._remove_private_facts(manifest, window)
        self._stage.commit(_manifest_bytes(manifest))
        return manifest

    def _remove_private_facts(self, manifest: dict[str, Any], window: float) -> None:
        """Blank what names the host or a file, and each digest that someone who guessed the prompts could reproduce."""
        manifest["execution"] |= dict.fromkeys(("host", "python", "elapsed_seconds"))
        manifest["source"] |= dict.fromkeys(("trace", "trace_sha256", "model"))
        manifest["block_contract"]["identity"] = "serial numbers, in order of first appearance"
        no_digests = dict.fromkeys(records.PRIVATE_DIGESTS)
        manifest["thresholds"] = [selection.describe(Path(), window) | no_digests for selection in self._selections]
        manifest["privacy"] = "public/ has only lengths, relative times, and serial numbers for sessions and blocks"


@contextlib.contextmanager
def new_bundle(trace: Path, root: Path, options: BundleOptions, has_prompts: bool) -> Iterator[BundleWriter]:
    """Start a bundle in the folder `root`. Unless the writer's `commit` is called, the folder is left as it was."""
    thresholds = records.ordered_thresholds(options.sampling_u_max)
    with staging(root, trace, has_prompts) as stage:
        yield BundleWriter(stage, SourceFile(trace), options, thresholds)


def describe_dropped(dropped: dict[str, int], rows: int) -> str:
    reasons = "{too_long} too long, {no_output} without output".format_map(dropped)
    return f"dropped {sum(dropped.values())} of {counted(rows, 'row')}: {reasons}"


def _manifest_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=2, sort_keys=True).encode() + b"\n"
