"""Writes a source trace row by row, and works out the bundle that it must give."""

import hashlib
import json
import string
from collections.abc import Sequence
from typing import Any

from servecheck.reference.trace.ingest.sessions import Sessions
from servecheck.reference.trace.ingest.source import Eligibility, Row
from servecheck.reference.trace.store.checks import CHECK_DESCRIPTIONS
from servecheck.reference.trace.store.identity import block_identities
from servecheck.reference.trace.store.numbering import SerialNumbers, time_origin
from servecheck.reference.trace.store.records import CSV_HEADER, Request, threshold_name
from servecheck.spec.trace import layouts
from servecheck.vectors.store import Vector
from servecheck.vectors.trace.tokenizer import tokens_of

MARKED_LINE = 137
"""The line of a trace's faulty row. An error message is unlikely to contain this number by chance."""

DEFAULTS: dict[str, Any] = {
    "served-model-name": layouts.DEFAULT_SERVED_MODEL_NAME,
    "max-model-len": layouts.DEFAULT_MAX_MODEL_LEN,
    "source-block-size": layouts.DEFAULT_SOURCE_BLOCK_SIZE,
    "runtime-block-size": layouts.DEFAULT_RUNTIME_BLOCK_SIZE,
}


def words(count: int, salt: object) -> str:
    """A text of exactly `count` tokens. Texts with the same salt are prefixes of one another."""
    return "".join(
        " " + string.ascii_lowercase[byte % 26] for byte in hashlib.shake_128(f"{salt}".encode()).digest(count)
    )


def _sha256(lines: Sequence[bytes]) -> str:
    return hashlib.sha256(b"".join(lines)).hexdigest()


def _redacted_lines(requests: list[Request], origin: float) -> dict[Request, bytes]:
    """Each request's line of frontier.csv, with blocks and sessions numbered in order of first appearance."""
    blocks, sessions, lines = SerialNumbers(), SerialNumbers(), {}
    for request in requests:
        ids = "|".join(str(blocks[identity]) for identity in request.identities.split("|") if identity)
        session = sessions[request.session_id]
        lines[request] = request._replace(
            arrival=request.arrival - origin, session_id=session, identities=ids
        ).csv_line()
    return lines


class TraceBuilder:
    def __init__(self, *thresholds: str, **options: object) -> None:
        self._thresholds = thresholds
        self._given = {name.replace("_", "-"): value for name, value in options.items()}
        self._options: dict[str, Any] = DEFAULTS | self._given
        self._lines: list[dict[str, Any] | str] = []
        self._source_ids: dict[int, int] = {}

    def hash_ids(self, prompt: str) -> list[int]:
        """Correct source ids for the prompt. Half are above 2**62, so a reader that uses doubles confuses them."""
        prefixes = block_identities(tokens_of(prompt), self._options["source-block-size"])
        numbers = [self._source_ids.setdefault(prefix, len(self._source_ids)) for prefix in prefixes]
        return [number // 2 + (number % 2 << 62) for number in numbers]

    def add(self, text: str, *, without: str = "", **fields: object) -> int:
        """Add a row with this prompt, and return its chat id. It is valid unless `fields` or `without` spoil it."""
        serial = len(self._lines)
        row: dict[str, Any] = {
            "chat_id": 500_000 - 7 * serial,
            "parent_chat_id": layouts.NO_PARENT,
            "timestamp": 2.5 + serial * 37 % 101 / 4,
            "input_length": len(tokens_of(text)),
            "output_length": 2 + serial % 5,
            "type": "text",
            "hash_ids": fields["hash_ids"] if "hash_ids" in fields else self.hash_ids(text),
            "sampling_u": 0.25,
            "prompt": text,
            **fields,
        }
        self._lines.append({name: value for name, value in row.items() if name != without})
        return row["chat_id"]  # type: ignore[no-any-return]

    def add_line(self, text: str) -> None:
        self._lines.append(text)

    def skip_to_marked_line(self) -> None:
        self._lines += [""] * (MARKED_LINE - 1 - len(self._lines))

    def _input(self) -> dict[str, Any]:
        # Some rows have raw UTF-8 and others escapes, and the order of the keys varies.
        lines = (
            line if isinstance(line, str) else json.dumps(line, ensure_ascii=at % 3 == 2, sort_keys=at % 4 == 3)
            for at, line in enumerate(self._lines)
        )
        pairs = [*(("sampling-u-max", each) for each in self._thresholds), *self._given.items()]
        return {
            "trace": "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace").decode(),
            "arguments": [word for name, value in pairs for word in (f"--{name}", str(value))],
        }

    def refused(self, id_: str, rule: str, catches: str, field: str | None = None) -> Vector:
        """A vector that must be refused. With `field`, the error should name that field and the marked line."""
        place = {} if field is None else {"line": MARKED_LINE, "field": field}
        return Vector(id_, (rule,), catches, self._input(), {"status": "refused", **place})

    def bundle(self, id_: str, rules: Sequence[str], catches: str, **failures: int) -> Vector:
        """A vector with the bundle that the trace must give. `failures` gives the counts of the checks that fail."""
        rows = [Row("", 0, line) for line in self._lines if isinstance(line, dict)]
        sessions, eligibility = Sessions(), Eligibility(self._options["max-model-len"])
        chats = [sessions.add(row) for row in rows]
        roots, eligible, identities = sessions.roots(), [], set()
        for index, (chat, row) in enumerate(zip(chats, rows, strict=True)):
            lengths = row.integer("input_length"), row.integer("output_length")
            if eligibility.admits(*lengths):
                own = block_identities(tokens_of(row.text("prompt")), self._options["runtime-block-size"])
                identities.update(own)
                request = Request(index, row.number("timestamp"), *lengths, roots[chat], "|".join(map(str, own)))
                eligible.append((request, row))
        name = self._options["served-model-name"]
        private = {request: request.private_line(name, row.text("prompt")) for request, row in eligible}
        widest = max(map(float, self._thresholds))
        origin = time_origin(min((request.arrival for request in private), default=0))
        redacted = _redacted_lines([request for request, row in eligible if row.number("sampling_u") <= widest], origin)
        thresholds = []
        for threshold in sorted(set(map(float, self._thresholds))):
            selected = [request for request, row in eligible if row.number("sampling_u") <= threshold]
            thresholds.append(
                {
                    "sampling_u_max": threshold,
                    "name": threshold_name(threshold),
                    "selected": [request.source_index for request in selected],
                    "frontier_csv_sha256": _sha256([CSV_HEADER, *map(Request.csv_line, selected)]),
                    "redacted_csv_sha256": _sha256([CSV_HEADER, *(redacted[request] for request in selected)]),
                    "real_requests_private_sha256": _sha256([private[request] for request in selected]),
                    "row_vector_sha256": _sha256(list(map(Request.vector_line, selected))),
                }
            )
        expect = {
            "status": "fail" if failures else "pass",
            "failures": dict.fromkeys(CHECK_DESCRIPTIONS, 0) | failures,
            "requests": len(rows),
            "dropped_requests": eligibility.dropped,
            **{option.replace("-", "_"): self._options[option] for option in DEFAULTS},
            "unique_runtime_identities": len(identities),
            "unique_source_relations": len({id_ for _, row in eligible for id_ in row.integers("hash_ids")}),
            "eligible": [
                {"source_index": request.source_index, "csv": request.csv_line().decode(), "request": line.decode()}
                for request, line in private.items()
            ],
            "thresholds": thresholds,
        }
        return Vector(id_, tuple(rules), catches, self._input(), expect)
