"""Judges frontier.csv, in which a preparer chooses the ids of blocks and sessions and may shift all times."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from servecheck.conformance.cases import fail, require
from servecheck.conformance.trace import judge
from servecheck.conformance.trace.expected import contents, data_files
from servecheck.conformance.trace.target import Run
from servecheck.reference.trace.store.records import CSV_HEADER, PRIVATE
from servecheck.spec.trace.layouts import MAX_PUBLIC_ID_BITS, TIME_TOLERANCE

_NUMBER = rb"(?:0|[1-9]\d{0,199})"
_LINE = re.compile(rb"(-?\d{1,309}\.\d{12}),(%b,%b),(-?%b),((?:%b(?:\|%b)*+)?)\n" % ((_NUMBER,) * 5))


class CsvRow(NamedTuple):
    where: str
    time: str
    lengths: str
    session: int
    ids: list[int]


def parse(data: bytes, name: str) -> list[CsvRow]:
    header, *lines = data.splitlines(keepends=True) or [b""]
    rule, rows = "trace.files.frontier", []
    require(header == CSV_HEADER, repr(CSV_HEADER)[1:], repr(header[:100])[1:], rule=rule, where=f"{name}, line 1")
    for number, line in enumerate(lines, 2):
        where, cells = f"{name}, line {number}", _LINE.fullmatch(line)
        form = "a time with 12 decimals, three whole numbers, ids joined by | and LF"
        require(cells, form, repr(line[:100])[1:], rule=rule, where=where)
        assert cells
        ids = [int(each) for each in cells[4].split(b"|") if each]
        rows.append(CsvRow(where, cells[1].decode(), cells[2].decode(), int(cells[3]), ids))
    return rows


def rows_in(run: Run, path: Path) -> list[CsvRow]:
    return parse(judge.read(run, path), judge.place(run, path))


def require_rows(run: Run) -> None:
    """Each threshold's file has the expected rows, apart from a renaming of the ids and one shift of the times."""
    for threshold in run.expect["thresholds"]:
        path = data_files(run, threshold)[0]
        expected, actual = parse(contents(run.expect, threshold)[0], ""), rows_in(run, path)
        require(len(actual) == len(expected), f"{len(expected)} rows", len(actual), where=judge.place(run, path))
        sessions, blocks = _Renaming("session"), _Renaming("block")
        for right, given in zip(expected, actual, strict=True):
            require(given.lengths == right.lengths, f"the lengths {right.lengths}", given.lengths, where=given.where)
            _require_time(right, given, shift=float(expected[0].time) - float(actual[0].time))
            sessions.require_consistent(right.session, given.session, given.where)
            require(len(given.ids) == len(right.ids), f"{len(right.ids)} block ids", len(given.ids), where=given.where)
            for identity, public_id in zip(right.ids, given.ids, strict=True):
                blocks.require_consistent(identity, public_id, given.where)
            bits = max(given.ids, default=0).bit_length()
            require(bits <= MAX_PUBLIC_ID_BITS, f"ids of at most {MAX_PUBLIC_ID_BITS} bits", bits, where=given.where)


def _require_time(right: CsvRow, given: CsvRow, shift: float) -> None:
    if not shift:
        require(given.time == right.time, f"the time {right.time}", given.time, where=given.where)
    shifted = float(right.time) - shift
    is_close = math.isclose(shifted, float(given.time), rel_tol=1e-15, abs_tol=TIME_TOLERANCE + 2 * math.ulp(shift))
    require(is_close, f"the time {shifted:.6f}, shifted as the first row's is", given.time, where=given.where)


class _Renaming:
    """Checks that the preparer's ids correspond one to one with the true ones."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._public_ids: dict[int, int] = {}
        self._true_ids: dict[int, int] = {}

    def require_consistent(self, true_id: int, public_id: int, where: str) -> None:
        if (earlier := self._public_ids.setdefault(true_id, public_id)) != public_id:
            fail(f"the id {earlier} that this {self._noun} had before", public_id, where=where)
        if self._true_ids.setdefault(public_id, true_id) != true_id:
            fail(f"an id that no other {self._noun} has", public_id, where=where)


def require_whole_bundle(run: Run, window: float | None = None) -> None:
    """The run succeeded, and its data files and manifest are all right. `window` is that of --window-seconds."""
    judge.require_success(run)
    require_rows(run)
    judge.require_bytes(run, PRIVATE)
    judge.require_schema(run)
    judge.require_facts(run, window)
    judge.require_digests(run)
