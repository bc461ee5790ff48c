"""Checks a bundle against its manifest and against itself."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

from servecheck.reference.errors import InputError
from servecheck.reference.findings import Finding
from servecheck.reference.progress import Advance, Progress, no_progress
from servecheck.reference.trace.store.bundle import BrokenRule, Bundle, PublicRow, packed_ids
from servecheck.reference.trace.store.ledger import Ledger
from servecheck.reference.trace.store.records import PRIVATE_DIGESTS, threshold_name
from servecheck.reference.trace.store.staging import STAGE
from servecheck.reference.trace.verification.agreement import PrivateRow, paired_rows
from servecheck.reference.trace.verification.leaks import LeakSearch

_LONGEST_SERIAL_BITS = 48
_NEED_SOURCE = "trace.identity.hash", "trace.selection.threshold"
_NEED_PRIVATE = "trace.files.requests", "trace.selection.order", "trace.privacy.no-public-text"
_OF_FILES = "trace.files.layout", "trace.files.frontier", "trace.manifest.facts", "trace.manifest.digests"
_OF_ROWS = "trace.selection.output", "trace.selection.length-limit", "trace.identity.blocks", *_NEED_PRIVATE
RULES = "trace.manifest.keys", "trace.checks.verdict", *_OF_FILES, *_OF_ROWS, *_NEED_SOURCE


@dataclass
class Verification:
    problems: list[str] = field(default_factory=list)
    """Each names a file, a place and a cause. The bundle is sound if there are none."""
    warnings: list[str] = field(default_factory=list)
    requests: dict[float, int] = field(default_factory=dict)
    """The number of requests of each threshold that is sound."""
    private_checked: bool = False
    findings: list[Finding] = field(default_factory=list)
    """The same problems, each with the one of RULES that it breaks."""
    undecided: dict[str, str] = field(default_factory=dict)
    """Why a rule is not shown to be kept, even if it has no finding."""


def verify(folder: str | Path, *, progress: Progress = no_progress) -> Verification:
    """Check a whole bundle, or its public half alone, wherever it lies now."""
    result = Verification(undecided=dict.fromkeys(_NEED_SOURCE, "only the source trace could show it kept"))
    with _noting(result, *RULES, form="manifest.keys"):
        _Verifier(Bundle(folder), result).run(progress)
    result.problems = [f"{each.where}: expected {each.expected}, got {each.actual}" for each in result.findings]
    return result


@contextlib.contextmanager
def _noting(result: Verification, *rules: str, form: str = "files.requests") -> Iterator[None]:
    """A step ends at its first fault, which leaves `rules` open. What a reader of JSON refuses breaks `form`."""
    try:
        yield
    except InputError as error:
        place, _, cause = str(error).partition(": ")
        fault = (
            error if isinstance(error, BrokenRule) else BrokenRule(form, place, "the given form", f"another: {cause}")
        )
        result.findings.append(fault.finding)
        result.undecided = dict.fromkeys(rules, f"its check ended early, at {fault.finding.rule}") | result.undecided


class _Verifier:
    def __init__(self, bundle: Bundle, result: Verification) -> None:
        self._bundle, self._result, self._leaks = bundle, result, LeakSearch()
        self._guessable = False
        self._wider_rows: tuple[list[int], list[int]] | None = None
        """For each row of the next larger threshold: a hash of its request, and a hash of its line in the CSV."""

    def run(self, progress: Progress) -> None:
        bundle, result = self._bundle, self._result
        result.private_checked = bundle.private is not None
        result.undecided |= dict.fromkeys(() if bundle.private else _NEED_PRIVATE, "it needs the private half")
        for step in (bundle.require_pass, self._check_manifest, self._gather_public_text):
            with _noting(result):
                step()
        with progress("Verifying", sum(entry["selected_requests"] for entry in bundle.thresholds)) as advance:
            for entry in reversed(bundle.thresholds):
                with _noting(result, *_OF_FILES, *_OF_ROWS):
                    self._check_threshold(entry, advance)
                    result.requests[entry["sampling_u_max"]] = entry["selected_requests"]
        result.findings += [fault.finding for fault in self._leaks.found.values()]
        self._warn_of_private_facts()

    def _warn_of_private_facts(self) -> None:
        """Bundles of release 0.1.0, and those made with --no-redact, are sound but not safe to share."""
        manifest = self._bundle.manifest
        if self._guessable:
            leak = "its block ids look like plain hashes, from which a guessed prompt can be confirmed"
        elif manifest["source"].get("trace_sha256") or any(
            each.get(PRIVATE_DIGESTS[0]) for each in manifest["thresholds"]
        ):
            leak = "its manifest has digests of the prompts, from which a guess of all of them can be confirmed"
        else:
            return
        self._result.warnings.append(
            f"{self._bundle.public} is not safe to share: {leak}. To mend that, run `servecheck trace prepare` or"
            " `import` again without --no-redact, or share only the file that `servecheck trace export` writes"
        )

    def _require(self, holds: object, key: str, expected: str, actual: object) -> None:
        if not holds:
            raise BrokenRule("manifest.facts", f"{self._bundle.manifest_path}, {key}", expected, actual)

    def _check_manifest(self) -> None:
        entries, source, size = self._bundle.thresholds, self._bundle.manifest["source"], self._bundle.block_size
        total, eligible, dropped = source["requests"], source["eligible_requests"], source.get("dropped_requests")
        source_size = self._bundle.manifest["block_contract"]["source_block_size"]
        self._require(source_size % size == 0, "source_block_size", f"a multiple of {size}", source_size)
        self._require(eligible <= total, "eligible_requests", f"at most {total}", eligible)
        lost = total - eligible if dropped is None else sum(dropped.values())
        self._require(lost == total - eligible, "dropped_requests", f"{total - eligible} in all", lost)
        names = {threshold_name(entry["sampling_u_max"]) for entry in entries}
        self._require(len(names) == len(entries), "thresholds", "a folder for each", "two that share a folder")
        # Another producer need not state its window, but all its rates must have the same one.
        widest = entries[-1]
        window = source.get("window_seconds", widest["selected_requests"] / (widest["request_rate"] or math.inf))
        for entry in entries:
            threshold, selected, rate = entry["sampling_u_max"], entry["selected_requests"], entry["request_rate"]
            key, share = f"threshold {threshold}", "all" if threshold == 1 else "a share from 0 to 1"
            fits = selected == eligible if threshold == 1 else 0 <= threshold < 1 and selected <= eligible
            self._require(fits, key, f"{share} of the {eligible} eligible requests", selected)
            fits = not window if rate is None else math.isclose(rate * window, selected)
            self._require(fits, key, f"request_rate {selected} / {window}", rate)

    def _gather_public_text(self) -> None:
        bundle = self._bundle
        self._leaks.add_manifest(bundle.manifest_path, bundle.manifest)
        described = set(bundle.files())
        for parent, folders, files in os.walk(bundle.public, onerror=self._leaks.add_unreadable):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for path in sorted({Path(parent, name) for name in files + links} - described):
                self._leaks.add_file(path)
                if path.parent.name != STAGE:
                    unknown = "" if bundle.private else "; without private/, prompts in it cannot be ruled out"
                    self._result.warnings.append(f"{path}: the manifest does not describe this file{unknown}")

    def _check_threshold(self, entry: dict[str, Any], advance: Advance) -> None:
        bundle, ledger, hashes, lines = self._bundle, Ledger(), [], []
        path, limit = bundle.public_file(entry), bundle.manifest["source"]["max_model_len"]
        # Another preparer may number blocks and sessions, and count times, afresh in each threshold's file.
        same_numbers = "servecheck" in bundle.manifest["execution"] or self._guessable
        wider = self._wider_rows and iter(zip(*self._wider_rows, strict=True) if same_numbers else self._wider_rows[0])
        for row, request in self._rows_with_requests(entry):
            place = f"{path}, line {row.line}"
            if row.output_length == 0:
                raise BrokenRule("selection.output", place, "an output of 1 token or more", 0)
            if limit is not None and (total := row.input_length + row.output_length) > limit:
                raise BrokenRule("selection.length-limit", place, f"at most the {limit} tokens of max_model_len", total)
            hashes.append(
                hash((row.input_length, row.output_length, request and (request.source_index, request.prompt)))
            )
            lines.append(hash(row.text))
            if request:
                self._guessable |= not set(row.identities).isdisjoint(request.identities)
            elif not bundle.manifest.get("redacted"):
                self._guessable |= max(row.identities, default=0).bit_length() > _LONGEST_SERIAL_BITS
            if wider is None:
                self._enter_blocks(ledger, row)
            elif ((hashes[-1], lines[-1]) if same_numbers else hashes[-1]) not in wider:
                raise BrokenRule("selection.threshold", place, "rows of the next larger threshold, in order", "another")
            advance(1)
        if wider is None:
            self._check_identities(path, ledger, entry)
        self._wider_rows = hashes, lines

    def _rows_with_requests(self, entry: dict[str, Any]) -> Iterator[tuple[PublicRow, PrivateRow | None]]:
        if not (path := self._bundle.private_file(entry)):
            yield from zip(self._bundle.rows(entry), repeat(None))
            return
        for row, request in paired_rows(self._bundle, entry, path):
            if self._wider_rows is None:  # the largest threshold has every prompt
                self._leaks.search(request.prompt, f"{path}, line {request.line}")
            yield row, request
        if all(each.stat().st_mode & 0o077 for each in (path, *path.parents[:2])):
            self._result.warnings.append(
                f"{path}: other users can read the prompts; run chmod -R go= {path.parents[1]}"
            )

    def _enter_blocks(self, ledger: Ledger, row: PublicRow) -> None:
        size = self._bundle.block_size
        sizes = [size] * (row.input_length // size) + [row.input_length % size]
        ledger.identities += packed_ids(row.identities)
        ledger.witnesses.extend(map(hash, zip([None, *row.identities][:-1], sizes, strict=False)))
        ledger.close_line(row.line)

    def _check_identities(self, path: Path, ledger: Ledger, entry: dict[str, Any]) -> None:
        unique, clash_lines = ledger.audit()
        if clash_lines:
            actual = "an id that had another parent or another length before"
            raise BrokenRule("identity.hash", f"{path}, line {clash_lines[0]}", "one id for one prefix", actual)
        stated = self._bundle.manifest["block_contract"]["unique_runtime_identities"]
        has_all = entry["selected_requests"] == self._bundle.manifest["source"]["eligible_requests"]
        if unique > stated or (has_all and unique != stated):
            raise BrokenRule("manifest.facts", path, f"the {stated} different ids of unique_runtime_identities", unique)
