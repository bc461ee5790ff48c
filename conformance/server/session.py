"""The `server` fixture's value, through which a case sends requests and reports findings."""

import json
import random
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import NoReturn

from servecheck.conformance.cases import CannotRun, Case, Violation, not_applicable, undecided
from servecheck.conformance.server.evidence import finding
from servecheck.conformance.server.judge import COUNT_RULES, FORM_RULES, judge_answer
from servecheck.conformance.server.target import ServerTarget
from servecheck.reference.findings import Finding, Message
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.blocking import PATIENCE
from servecheck.reference.openai.discovery import Endpoint
from servecheck.reference.openai.prompts import random_words
from servecheck.reference.openai.request import Request

ANSWERED = "server.stream.answered"
MAX_DELAYS, MAX_HANGS = 2, 3
"""How many late answers a run puts down to a busy machine, and after how many hangs it gives up."""
SMALLEST_CONTEXT = 256
"""Every server is taken to hold this many tokens."""
_INVALID = HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.NOT_IMPLEMENTED
_DENIED = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN


class ServerSession:
    """One case's view of the server under test.

    Every request has the model's sampling defaults switched off. Every answer is checked against the rules that need no
    other answer, and what is found is noted without ending the case.
    """

    def __init__(self, target: ServerTarget, case: Case) -> None:
        if target.gone:
            raise CannotRun(target.gone)
        self.target, self.case, self.effort = target, case, target.settings.effort
        self.discovery, self.cache = target.discovery, target.cache
        self.fresh = random.Random(f"{target.nonce}:{case.id}")
        """For the content of prompts: it differs in every run. `case.random()` depends on the seed alone."""
        target.on_no_answer = self._no_answer

    def endpoint(self, chat: bool | None = None) -> Endpoint:
        """Chat, completions, or by default whichever the server has. The case does not apply if it lacks that one."""
        preferred = self.discovery.preferred
        endpoint = preferred if chat is None else self.discovery.endpoint(chat)
        if not endpoint.exists:
            not_applicable(f"the server has no {endpoint.name} endpoint ({endpoint.first_answer.error})")
        return endpoint

    def words(self, count: int) -> str:
        """Text that the server has not seen, of about one token a word."""
        return random_words(count, self.fresh)

    def ask(self, request: Request) -> Answer:
        return self.ask_all([request])[0]

    def ask_all(self, requests: Sequence[Request]) -> list[Answer]:
        """Sends valid requests, at most 16 at once. The case ends unless each is answered, or cancelled as it asks."""
        answers = self.try_all(requests)
        for answer in answers:
            if answer.status in _INVALID and _uses_extensions(answer.request):
                not_applicable(f"the server refuses this combination of fields: {answer.error}")
            if answer.flaw:
                self.fail(ANSWERED, answer.flaw.expected, answer.error, answer)
        return answers

    def try_all(self, requests: Sequence[Request]) -> list[Answer]:
        """Like `ask_all`, but an HTTP error or an error event is returned in its answer, for the case to judge."""
        endpoints = {request.chat: self.endpoint(request.chat) for request in requests}
        defaults = {chat: endpoint.neutral_sampling for chat, endpoint in endpoints.items()}
        answers = self.target.client.send_all([_adapted(each, endpoints[each.chat]) for each in requests], defaults)
        self._track_cancels(answers)
        for answer in answers:
            if answer.ok:
                self._judge(answer)
            elif answer.status in _DENIED:
                raise CannotRun(f"{answer.url} answers {answer.error} in the middle of the run")
        if lost := next((each for each in answers if each.is_lost), None):
            raise Violation(self._no_answer(lost))
        return answers

    def note(
        self, rule: str, expected: object, actual: object, *answers: Answer, notes: Sequence[Message] = ()
    ) -> None:
        """Records a broken rule and goes on. The report shows the answers, then the notes, then curl commands."""
        self.case.note(finding(rule, expected, actual, *answers, notes=notes))

    def fail(
        self, rule: str, expected: object, actual: object, *answers: Answer, notes: Sequence[Message] = ()
    ) -> NoReturn:
        """Like `note`, but ends the case."""
        raise Violation(finding(rule, expected, actual, *answers, notes=notes))

    def _track_cancels(self, answers: list[Answer]) -> None:
        """Remembers a cancelled request until a later one is answered, so that a hang in between can name it."""
        latest = next((each for each in reversed(answers) if each.cancelled), self.target.cancelled)
        has_recovered = latest and any(each.ok and each.sent > latest.ended for each in answers)
        self.target.cancelled = None if has_recovered else latest

    def _judge(self, answer: Answer) -> None:
        room = max(SMALLEST_CONTEXT, self.discovery.endpoint(answer.request.chat).known_room)
        for found in [*judge_answer(answer, room), *self._recount(answer)]:
            if found.rule in COUNT_RULES and not (answer.first.tokens or answer.first.token_ids):
                found = self._limit_or_count(found, answer, room)
            # A fault that shows in every answer is reported by its own cases and by the first other case to meet it.
            is_news = found.rule in self.case.rules or found.rule not in self.case.broken
            if found.rule in FORM_RULES:  # the case cannot go on with an answer that it cannot read
                if not is_news:
                    self.case.rests_on(found.rule)
                raise Violation(found)
            if is_news:
                self.case.note(found)

    def _limit_or_count(self, found: Finding, answer: Answer, room: int) -> Finding:
        """Decides whether the reply has the wrong length or is only miscounted, by asking for its tokens too."""
        broken = {*self.case.broken, *(each.rule for each in self.case.findings)}
        if found.rule in broken:
            return found
        endpoint = self.discovery.endpoint(answer.request.chat)
        if endpoint.logprobs is not None:
            [listing] = self.discovery.send_all(
                [answer.request.but(logprobs=min(1, endpoint.logprobs), wait_for=None)], neutral=True
            )
            findings = judge_answer(listing, room) if listing.ok else []
            if certain := next((each for each in findings if each.rule in COUNT_RULES), None):
                return certain
        return replace(found, rule=next((rule for rule in COUNT_RULES if rule in broken), found.rule))

    def _recount(self, answer: Answer) -> list[Finding]:
        """A prompt has the same number of tokens however it is asked for."""
        if not answer.usage or answer.request.extra:
            return []
        key = json.dumps([answer.request.model, answer.request.prompt_members])
        first = self.target.first_answers.setdefault(key, answer)
        if not first.usage or first.usage.prompt_tokens == answer.usage.prompt_tokens:
            return []
        expected = f"prompt_tokens {first.usage.prompt_tokens} in B, as in A with the same prompt"
        return [finding("server.usage.prompt", expected, answer.usage.prompt_tokens, first, answer)]

    def _no_answer(self, answer: Answer) -> Finding:
        """Notes a hang or a lost connection. Ends the run if the server is gone, or has hung too often."""
        target, simplest = self.target, vars(self.discovery).get("preferred")
        if not simplest:
            target.gone = f"{answer.url} does not answer the simplest request: {answer.error}"
            raise CannotRun(target.gone)
        patient = target.client.timeout
        if answer.timed_out:  # vLLM, for one, stalls while it compiles a kernel that a request is the first to need
            patient *= PATIENCE
            target.say(f"no answer after {answer.seconds:.0f} s; waiting up to {patient:g} s for a sign of life")
        if not (check := target.client.send(simplest.request(max_tokens=1), patient)).ok:
            target.gone = f"the server no longer answers ({check.error}), so the run ends here"
        elif answer.timed_out:
            self._excuse_a_delay(answer)
            target.hangs += 1
            if target.hangs >= MAX_HANGS:
                target.gone = f"the server has hung {MAX_HANGS} times, so the run ends here; is --timeout too short?"
        expected = "a complete response"
        if answer.timed_out:
            expected += f" within {answer.seconds:.0f} s (--timeout allows more)"
        ending = target.command.ending() if target.command and target.gone else []
        actual, shown = answer.error, [answer]
        if target.cancelled:
            actual, shown = f"{actual} for A, right after B was cancelled", [answer, target.cancelled]
        self.case.note(found := finding(ANSWERED, expected, actual, *shown, notes=list(map(Message, ending))))
        if target.gone:
            raise CannotRun(target.gone)
        return found

    def _excuse_a_delay(self, answer: Answer) -> None:
        """If a request that timed out is answered the second time, the case is undecided and the run waits longer."""
        target, again = self.target, answer.request.but(wait_for=None, delay=0)
        if target.delays < MAX_DELAYS and not target.client.send(again, 2 * answer.seconds).is_lost:
            target.delays += 1
            target.client.timeout *= 2
            undecided(f"a request got no answer within {answer.seconds:.0f} s, but got one when it was sent again")


def _adapted(request: Request, endpoint: Endpoint) -> Request:
    """The request with its limit under the name that the endpoint takes."""
    return request.but(limit_field=endpoint.limit_field) if request.limit_field == "max_tokens" else request


def _uses_extensions(request: Request) -> bool:
    """Whether a request has a field that servers may lack, or may refuse together with another."""
    return bool(
        request.n > 1
        or request.logprobs is not None
        or request.token_ids
        or request.echo
        or request.min_tokens
        or request.extra
        or isinstance(request.stop, str)
    )
