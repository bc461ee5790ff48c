"""The suite's end of the adapter protocol."""

import json
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import Any

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.codec.process import AdapterProcess, Breakdown, Hang
from servecheck.conformance.command import Command
from servecheck.reference.errors import InputError
from servecheck.reference.files import decode_text, parse_json
from servecheck.reference.text import printable
from servecheck.vectors.dspk.forms import MESSAGES, Form

FORMAT = 1
OPERATIONS = {
    "decode": MESSAGES,
    "encode": MESSAGES,
    "validate_reply": ("step_reply", "sampled_step_reply"),
    "validate_q": ("sampled_step_reply",),
}
OUTCOMES = "ok", "refused", "crashed"

# Each restart costs points, and a hang more: one job may cost two hangs, and the whole run five.
HANG_COST, JOB_BUDGET, RUN_BUDGET = 20, 40, 100
MIN_START_SECONDS = 5.0
_EXIT_SECONDS = 1.0
_ANSWER_BYTES, _ANSWER_GROWTH = 1 << 20, 16


@dataclass(frozen=True)
class Answer:
    outcome: str
    """One of OUTCOMES, or `broke` if there was no proper answer."""
    value: Any
    log: str = ""


class Adapter:
    """An adapter command, started again whenever it breaks down. A job is `operation:message`."""

    def __init__(self, command: Command) -> None:
        self._command, self._last_id = command, 0
        self._process: AdapterProcess | None = None
        self._costs: Counter[str] = Counter()
        try:
            self.jobs = _declared_jobs(self._start())
        except CannotRun:
            self.close()
            raise

    def has_exhausted(self, job: str) -> bool:
        return self._costs[job] >= JOB_BUDGET

    def ask(self, request: Form) -> Answer:
        if self._costs.total() >= RUN_BUDGET:
            raise CannotRun(
                "gave up on the adapter, which keeps hanging or dying, so the run ends here; is --timeout too short?"
            )
        if self._process is None:
            self._start()
        return self._exchange(request, self._command.timeout)

    def close(self, grace: float = _EXIT_SECONDS) -> None:
        if self._process:
            self._process.close(grace)
            self._process = None

    def _start(self) -> object:
        self._process = AdapterProcess(self._command)
        answer = self._exchange({"op": "describe", "format": FORMAT}, max(self._command.timeout, MIN_START_SECONDS))
        if answer.outcome != "ok":
            self.close()
            said = f"; its last words were: {answer.log.splitlines()[-1]}" if answer.log else ""
            cause = printable(f"{answer.value}{said}", 600)
            raise CannotRun(f"the adapter {shlex.join(self._command.argv)} did not answer `describe`: {cause}")
        return answer.value

    def _exchange(self, request: Form, timeout: float) -> Answer:
        process, self._last_id = self._process, self._last_id + 1
        assert process
        line = json.dumps({"id": self._last_id, **request}, allow_nan=False).encode() + b"\n"
        try:
            output = process.exchange(line, timeout, _ANSWER_BYTES + _ANSWER_GROWTH * len(line))
            return Answer(*_read_answer(output, self._last_id), process.log)
        except Breakdown as breakdown:
            self._costs[f"{request['op']}:{request.get('message')}"] += HANG_COST if isinstance(breakdown, Hang) else 1
            self.close(grace=0)
            return Answer("broke", str(breakdown), process.log)
        except KeyboardInterrupt:
            self.close(grace=0)
            raise


def _read_answer(output: bytes, request_id: int) -> tuple[str, Any]:
    def improper(fault: str) -> Breakdown:
        return Breakdown(f"{fault}: {printable(output[:1000].decode(errors='replace').strip(), 200)}")

    if b"\n" in output.strip():
        raise improper("more than one line")
    try:
        answer = parse_json(decode_text(output, "answer"), "answer")
    except InputError:
        raise improper("a line that is not JSON in UTF-8") from None
    if not isinstance(answer, dict) or answer.get("id") != request_id:
        raise improper(f'a line that is not an object with "id": {request_id}')
    outcomes = [outcome for outcome in OUTCOMES if answer.get(outcome) is not None]
    if len(outcomes) != 1:
        raise improper(f"an answer without exactly one of {', '.join(OUTCOMES)}")
    return outcomes[0], answer[outcomes[0]]


def _declared_jobs(declared: object) -> frozenset[str]:
    by_name = {operation: [f"{operation}:{each}" for each in messages] for operation, messages in OPERATIONS.items()}
    by_name |= {job: [job] for jobs in by_name.values() for job in jobs}
    advice = f"list some of {', '.join(OPERATIONS)}, each alone or with a message as in decode:step"
    if not isinstance(declared, list) or not declared:
        raise CannotRun(f"the adapter declares no operation, so there is nothing to test: {advice}")
    for name in declared:
        if not isinstance(name, str) or name not in by_name:
            raise CannotRun(f"the adapter declares {printable(json.dumps(name), 100)}, which is unknown: {advice}")
    return frozenset(job for name in declared for job in by_name[name])
