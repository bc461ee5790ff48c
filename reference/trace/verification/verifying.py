"""Checks a bundle against its manifest and against itself."""

import contextlib
import math
import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

from servecheck.reference.errors import InputError
from servecheck.reference.findings import Finding
from servecheck.reference.progress import Advance, Progress, no_progress
from servecheck.reference.trace.store.bundle import BrokenRule, Bundle, PublicRow, packed_ids
from servecheck.reference.trace.store.collisions import CollisionFinder, Collisions
from servecheck.reference.trace.store.records import PRIVATE_DIGESTS, threshold_name
from servecheck.reference.trace.store.staging import STAGE
from servecheck.reference.trace.verification.agreement import PrivateRow, paired_rows
from servecheck.reference.trace.verification.leaks import LeakSearch

_LONGEST_SERIAL_BITS = 48
_NEED_SOURCE = "trace.identity.hash", "trace.selection.threshold"
_NEED_PRIVATE = "trace.files.requests", "trace.selection.order", "trace.privacy.no-public-text"
_FILE_RULES = "trace.files.layout", "trace.files.frontier", "trace.manifest.facts", "trace.manifest.digests"
_ROW_RULES = "trace.selection.output", "trace.selection.length-limit", "trace.identity.blocks", *_NEED_PRIVATE
RULES = "trace.manifest.keys", "trace.checks.verdict", *_FILE_RULES, *_ROW_RULES, *_NEED_SOURCE


@dataclass
class Verification:
    """The result of `verify`."""

    problems: list[str] = field(default_factory=list)
    """One sentence for each broken rule, with the file, the place and the cause. A valid bundle has none."""
    warnings: list[str] = field(default_factory=list)
    requests: dict[float, int] = field(default_factory=dict)
    """For each threshold whose files passed, its number of requests."""
    private_checked: bool = False
    findings: list[Finding] = field(default_factory=list)
    """The same problems, each with the id of the rule that it breaks."""
    undecided: dict[str, str] = field(default_factory=dict)
    """For each rule that could not be checked in full, the reason."""


def verify(folder: str | Path, *, progress: Progress = no_progress) -> Verification:
    """Check the bundle in `folder`, which may also be a public half alone, and return what was found.

    A damaged bundle is reported in the result. Raises UsageError if `folder` is not a folder, and OSError if one of the
    bundle's own files cannot be read.
    """
    result = Verification(undecided=dict.fromkeys(_NEED_SOURCE, "cannot be confirmed without the source trace"))
    with _recording(result, Path(folder), RULES, syntax_rule="manifest.keys"):
        _Verifier(Bundle(folder), result).run(progress)
    result.problems = [f"{each.where}: expected {each.expected}, got {each.actual}" for each in result.findings]
    return result


@contextlib.contextmanager
def _recording(result: Verification, where: Path, rules: tuple[str, ...] = (), syntax_rule: str = "") -> Iterator[None]:
    """Record the error that ends a step as a finding, and mark the step's other `rules` as undecided.

    An error of a JSON reader names no rule, so it counts against `syntax_rule`.
    """
    try:
        yield
    except InputError as error:
        if not isinstance(error, BrokenRule):
            error = BrokenRule(syntax_rule, where, "JSON in the specified form", f"the error {error}")
        result.findings.append(error.finding)
        reason = f"the check stopped early, when {error.finding.rule} failed"
        result.undecided = dict.fromkeys(rules, reason) | result.undecided


class _Verifier:
    def __init__(self, bundle: Bundle, result: Verification) -> None:
        self._bundle, self._result, self._leaks = bundle, result, LeakSearch()
        self._guessable = False
        """Whether the public block ids seem to be plain hashes."""
        self._wider_rows: list[tuple[int, int]] | None = None
        """For each row of the next larger threshold: a hash of its request, and a hash of its line in the CSV."""

    def run(self, progress: Progress) -> None:
        bundle, result = self._bundle, self._result
        result.private_checked = bundle.private is not None
        result.undecided |= dict.fromkeys(
            () if bundle.private else _NEED_PRIVATE, "cannot be confirmed without private/"
        )
        for step in (bundle.require_pass, self._check_manifest, self._gather_public_text):
            with _recording(result, bundle.public):
                step()
        with progress("Verifying", sum(entry["selected_requests"] for entry in bundle.thresholds)) as advance:
            for entry in reversed(bundle.thresholds):
                with _recording(result, bundle.private or bundle.public, _FILE_RULES + _ROW_RULES, "files.requests"):
                    self._check_threshold(entry, advance)
                    result.requests[entry["sampling_u_max"]] = entry["selected_requests"]
        result.findings += [fault.finding for fault in self._leaks.found.values()]
        self._warn_of_private_facts()

    def _warn_of_private_facts(self) -> None:
        """Bundles of release 0.1.0, and those made with --no-redact, are valid but not safe to share."""
        manifest = self._bundle.manifest
        if self._guessable:
            leak = "its block ids look like plain hashes, from which a guessed prompt can be confirmed"
        elif manifest["source"].get("trace_sha256") or any(map(manifest["thresholds"][-1].get, PRIVATE_DIGESTS)):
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
        # Another preparer need not state its window, but it must use the same one for all thresholds.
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
        """Check one threshold's files. The largest threshold comes first, and each is compared with the last."""
        bundle, collisions, summaries = self._bundle, CollisionFinder(), []
        path, limit = bundle.public_file(entry), bundle.manifest["source"]["max_model_len"]
        wider = None if self._wider_rows is None else iter(self._wider_rows)
        # Another preparer may number blocks and sessions afresh in each file, so then the lines are not compared.
        compared = 2 if "servecheck" in bundle.manifest["execution"] or self._guessable else 1
        for row, request in self._rows_with_requests(entry):
            place = f"{path}, line {row.line}"
            if row.output_length == 0:
                raise BrokenRule("selection.output", place, "an output of 1 token or more", 0)
            if limit is not None and (total := row.input_length + row.output_length) > limit:
                raise BrokenRule("selection.length-limit", place, f"at most the {limit} tokens of max_model_len", total)
            content = row.input_length, row.output_length, request and (request.source_index, request.prompt)
            summaries.append(summary := (hash(content), hash(row.text)))
            if wider is None:
                self._inspect_blocks(row, request, collisions)
            elif not any(each[:compared] == summary[:compared] for each in wider):
                expected = "only rows that the next larger threshold has, in the same order"
                raise BrokenRule("selection.threshold", place, expected, "a row that it lacks")
            advance(1)
        if wider is None:
            self._check_ids(path, collisions.result(), entry)
        self._wider_rows = summaries

    def _rows_with_requests(self, entry: dict[str, Any]) -> Iterable[tuple[PublicRow, PrivateRow | None]]:
        if not (path := self._bundle.private_file(entry)):
            return zip(self._bundle.rows(entry), repeat(None))
        if path.exists() and all(each.stat().st_mode & 0o077 for each in (path, *path.parents[:2])):
            self._result.warnings.append(f"other users can read {path}; run chmod -R go= {path.parents[1]}")
        return paired_rows(self._bundle, entry, path)

    def _inspect_blocks(self, row: PublicRow, request: PrivateRow | None, collisions: CollisionFinder) -> None:
        """Look for the row's prompt and its hashes in the public half, and record what each of its ids stands for."""
        if request:
            self._leaks.search(request.prompt, f"line {request.line} of the largest threshold's private file")
            self._guessable |= not set(row.identities).isdisjoint(request.identities)
        elif not self._bundle.manifest.get("redacted"):
            self._guessable |= max(row.identities, default=0).bit_length() > _LONGEST_SERIAL_BITS
        size = self._bundle.block_size
        sizes, parents = [size] * (row.input_length // size) + [row.input_length % size], [None, *row.identities][:-1]
        collisions.add(row.line, packed_ids(row.identities), array("q", map(hash, zip(parents, sizes, strict=False))))

    def _check_ids(self, path: Path, collisions: Collisions, entry: dict[str, Any]) -> None:
        if collisions.lines:
            actual = "an id that an earlier line has after another parent block or with another length"
            raise BrokenRule("identity.hash", f"{path}, line {collisions.lines[0]}", "one id for one prefix", actual)
        unique, stated = collisions.unique, self._bundle.manifest["block_contract"]["unique_runtime_identities"]
        has_all = entry["selected_requests"] == self._bundle.manifest["source"]["eligible_requests"]
        if unique > stated or (has_all and unique != stated):
            raise BrokenRule("manifest.facts", path, f"the {stated} different ids of unique_runtime_identities", unique)
