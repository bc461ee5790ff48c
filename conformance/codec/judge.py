"""Sends a case's requests to the codec's adapter, and finds where an answer differs from what the rules require."""

import math
import re
import struct
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from servecheck.conformance.cases import Case, fail, not_applicable, undecided
from servecheck.conformance.process.adapter import Adapter, Answer, shown
from servecheck.reference.findings import Finding, Message
from servecheck.reference.gate.values import same
from servecheck.spec.dspk import layouts
from servecheck.spec.layout import fields
from servecheck.vectors.dspk.forms import DEFINED_BITS, Form, build, padding_offset, parse
from servecheck.vectors.dspk.outcomes import ACCEPT_VALID, CLEAN_ERROR, DECODE, ENCODE

_MAX_EVIDENCE_FIELDS = 80
_F32 = struct.Struct("<f")
_FLOATS = "confidence", "margin", "q"
_HEX = "body", "rows", "drafter_identity", "markov_identity"
_ROWS_OFFSET = next(field for field in fields(layouts.STEP_HEADER) if field.name == "rows_offset")


class Difference(NamedTuple):
    path: str
    expected: str
    actual: str


def differences(expected: Any, actual: Any, path: str = "", name: str = "") -> Iterator[Difference]:
    """Compare the expected fields with a decoder's answer. The answer may add keys, and may omit empty values."""
    if name == "stats":
        if not same(expected, actual):
            yield Difference(path, shown(expected), shown(actual))
    elif isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from differences(value, actual.get(key), f"{path}.{key}" if path else key, key)
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield Difference(path, f"of {len(expected)} items", f"{len(actual)} items")
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            yield from differences(*pair, f"{path}[{index}]", name)
    elif name in _HEX and isinstance(actual, str):
        if actual.lower() != expected:
            yield _first_differing_byte(path, expected, actual.lower())
    elif not _same_value(expected, actual, name):
        yield Difference(path or "fields", shown(expected), shown(actual))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _same_value(expected: Any, actual: Any, name: str) -> bool:
    if expected is None or expected == []:
        return actual is None or actual == []
    if isinstance(expected, str):  # a 64-bit number may also come as a JSON integer, if it is exact
        return expected == actual or (type(actual) is int and str(actual) == expected)
    if not _is_number(expected):
        return False
    if not math.isfinite(expected):  # JSON cannot represent NaN or infinity, so any answer is accepted
        return True
    if not _is_number(actual):
        return False
    if name in _FLOATS:  # compare after rounding to float32, so that 0.1 matches the float32 nearest to 0.1
        try:
            return bool(_F32.unpack(_F32.pack(actual))[0] == expected)
        except (OverflowError, struct.error):
            return False
    if name in DEFINED_BITS and isinstance(actual, int):  # undefined bits may be dropped
        return actual in (expected, expected & DEFINED_BITS[name])
    return bool(expected == actual)


def _first_differing_byte(path: str, expected: str, actual: str) -> Difference:
    # A binary search, because a Python loop over the 31 million hex digits of a full batch would be slow.
    same_digits = bisect_left(range(len(expected)), True, key=lambda last: not actual.startswith(expected[: last + 1]))
    at = same_digits - same_digits % 2
    wanted, got = (text[at : at + 16] or "the end" for text in (expected, actual))
    return Difference(path, f"{wanted} at byte {at // 2} of {len(expected) // 2}", f"{got} (of {len(actual) // 2})")


def encoding_difference(message: str, form: Form, data: bytes) -> Difference | None:
    """The first difference between an encoder's bytes and the right ones. JSON formatting and rows_offset may vary."""
    offset = None
    if message.endswith("step"):
        chosen = int.from_bytes(data[_ROWS_OFFSET.offset :][: _ROWS_OFFSET.size], "little")
        if padding_offset(form) <= chosen <= len(data) and chosen % layouts.ROWS_ALIGNMENT == 0:
            offset = chosen
    expected = build(message, form, rows_offset=offset)
    if data == expected:
        return None
    understood = parse(message, data)
    in_values = understood and next(differences(form, understood), None)
    if message == "stats" and understood:
        return in_values or None
    return in_values or _first_differing_byte("bytes", expected.hex(), data.hex())


class CodecChecker:
    """Checks a codec's answers. Each method's `about` describes the input, and is shown in any finding."""

    def __init__(self, adapter: Adapter, case: Case) -> None:
        self._adapter, self._case = adapter, case
        self._last: tuple[Form, Answer] | None = None
        case.exchange = self._evidence

    def needs(self, operation: str, message: str) -> None:
        """End the case if the adapter does not support this operation on this message, or keeps failing on it."""
        job = f"{operation}:{message}"
        if job not in self._adapter.declared:
            not_applicable(f"the adapter does not declare {job}")
        if self._adapter.has_exhausted(job):
            undecided(f"not asked, since the adapter hung or died too often on {job}")

    def decodes(self, question: Form, expect: Form, about: str) -> None:
        """Check one decoding. `question` and `expect` have the form of `input` and `expect` in a golden vector."""
        answer = self._ask("decode", question)
        self._judge_outcome(answer, expect, DECODE, "the message's fields", about)
        if answer.outcome == "ok" and (difference := next(differences(expect["fields"], answer.value), None)):
            self._note(difference, DECODE, about)

    def encodes(self, message: str, form: Form, about: str) -> None:
        answer = self._ask("encode", {"message": message, "fields": form})
        self._judge_outcome(answer, {"result": "valid"}, ENCODE, "the message's bytes", about)
        try:
            data = bytes.fromhex(answer.value)
        except (TypeError, ValueError):
            fail("the message's bytes in hex", shown(answer.value), rule=ENCODE, field="ok")
        if difference := encoding_difference(message, form, data):
            self._note(difference, ENCODE, about)

    def validates(self, operation: str, question: Form, expect: Form, about: str) -> None:
        answer = self._ask(operation, question)
        if answer.outcome == "ok" and answer.value is not True:
            fail('"ok": true, or a refusal', f'"ok": {shown(answer.value)}', field="ok")
        self._judge_outcome(answer, expect, ACCEPT_VALID, "the reply to be accepted", about)

    def _ask(self, operation: str, question: Form) -> Answer:
        self.needs(operation, question["message"])
        request = {"op": operation, **question}
        self._last = request, self._adapter.ask(request)
        return self._last[1]

    def _judge_outcome(self, answer: Answer, expect: Form, valid_rule: str, wanted: str, about: str) -> None:
        result = expect["result"]
        if answer.outcome in {"valid": ["ok"], "invalid": ["refused"], "either": ["ok", "refused"]}[result]:
            return
        if result == "invalid":
            wanted = f"a refusal, since {expect['field']} breaks {expect['rule']}" if "rule" in expect else "a refusal"
        elif result == "either":
            wanted += " or a refusal"
        actual = {
            "ok": "no refusal",
            "refused": "a refusal: {}",
            "crashed": "an error that is not the codec's own: {}",
            "broke": "{}",
        }[answer.outcome].format(answer.value if answer.outcome == "broke" else shown(answer.value))
        fail(wanted, actual, rule=valid_rule if result == "valid" else CLEAN_ERROR, where=about, field=answer.outcome)

    def _note(self, difference: Difference, rule: str, about: str) -> None:
        field = re.sub(r"(\[\d+\])+$", "", difference.path)  # without indexes, since the evidence shows an array whole
        self._case.note(Finding(rule, f"{difference.path} {difference.expected}", difference.actual, about, field))

    def _evidence(self) -> list[Message]:
        if self._last is None:
            return []
        request, answer = self._last
        has_fields = answer.outcome == "ok" and isinstance(answer.value, dict)
        said = [*_flattened(answer.value)] if has_fields else [(answer.outcome, shown(answer.value))]
        log = [("stderr", answer.log[-400:])] if answer.log else []
        asked = {key: value for key, value in request.items() if key != "fields"} | request.get("fields", {})
        return [
            Message("to the adapter", tuple(_flattened(asked))[:_MAX_EVIDENCE_FIELDS]),
            Message("from the adapter", (*said[:_MAX_EVIDENCE_FIELDS], *log)),
        ]


def _flattened(form: dict[str, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, str]]:
    for key, value in form.items():
        name = prefix + shown(key)
        if depth and isinstance(value, dict) and key != "stats":
            yield from _flattened(value, f"{name}.", depth - 1)
        elif depth and isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            for index, each in enumerate(value[:_MAX_EVIDENCE_FIELDS]):
                yield from _flattened(each, f"{name}[{index}].", depth - 1)
        elif value is not None:
            yield name, value[:1000] if key == "hex" and isinstance(value, str) else shown(value)
