"""Puts one case's questions to the adapter, and judges the answers."""

import re
from collections.abc import Iterator
from typing import Any

from servecheck.conformance.cases import Case, fail, not_applicable, undecided
from servecheck.conformance.codec.adapter import Adapter, Answer
from servecheck.conformance.codec.compare import Difference, differences, encoding_difference, shown
from servecheck.reference.findings import Finding, Message
from servecheck.vectors.dspk.forms import Form
from servecheck.vectors.dspk.outcomes import ACCEPT_VALID, CLEAN_ERROR, DECODE, ENCODE

_MAX_EVIDENCE_FIELDS = 80


class Examiner:
    """`about` says in a finding what the question was meant to catch."""

    def __init__(self, adapter: Adapter, case: Case) -> None:
        self._adapter, self._case = adapter, case
        self._last: tuple[Form, Answer] | None = None
        case.exchange = self._evidence

    def needs(self, operation: str, message: str) -> None:
        """End the case unless the adapter can be asked this."""
        job = f"{operation}:{message}"
        if job not in self._adapter.jobs:
            not_applicable(f"the adapter does not declare {job}")
        if self._adapter.has_exhausted(job):
            undecided(f"not asked, since the adapter hung or died too often on {job}")

    def decodes(self, question: Form, expect: Form, about: str) -> None:
        """`question` and `expect` are as in a vector of one message."""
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
        field = re.sub(r"(\[\d+\])+$", "", difference.path)  # an array of numbers is one field in the evidence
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
