"""Sends requests to one server and waits for the answers, for callers that are not asynchronous."""

import asyncio
import json
import statistics
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from time import perf_counter
from typing import Any, TypeVar

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.address import ServerAddress
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.client import Client, connect, run
from servecheck.reference.openai.request import Request

MAX_AT_ONCE = 16
BUSY = HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.05, 2.0
PATIENCE = 6
"""A busy server, or one that may still be loading its model, is given this many times the timeout."""
SLOWDOWN = 10
"""Beyond the timeout, an answer may take this many times as long as the server's speed so far predicts."""
CHARACTERS_PER_TOKEN, PROMPT_TOKEN_COST = 4, 0.25
"""Rough figures for that prediction: reading a prompt token costs about a quarter of generating one, or less."""
T = TypeVar("T")


@dataclass
class Consumption:
    """What has been asked of a server so far. The tokens are those that it counted."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    retries: int = 0


class BlockingClient:
    """It cannot be used inside a running event loop; call it from there through `asyncio.to_thread`."""

    def __init__(self, url: str, model: str, timeout: float) -> None:
        """`timeout` is the wait for a short answer. Longer work gets more, in proportion to the server's speed."""
        self.address, self.model, self.timeout = ServerAddress.parse(url), model, timeout
        self.used = Consumption()
        self._seconds_per_token: deque[float] = deque(maxlen=32)
        self._url, self._last_success = url, 0.0
        self._cancelled_cost = 0.0
        """Work that the last call cancelled. A server may finish it before it starts on the next request."""

    def call(self, job: Callable[[Client], Awaitable[T]], timeout: float | None = None) -> T:
        """Runs a function on the asynchronous client."""

        async def connected() -> T:
            async with connect(self._url, timeout or self.timeout) as client:
                return await job(client)

        return run(connected)

    def get(self, path: str, body: Mapping[str, Any] | None = None) -> str:
        """The text at a path, or an empty string if the status is not 200. With a body, the request is a POST."""
        data = None if body is None else json.dumps(body).encode()
        status, text = self.call(lambda client: client.get(path, data))
        return text if status == HTTPStatus.OK else ""

    def send(self, request: Request, timeout: float | None = None) -> Answer:
        return self.send_all([request], timeout=timeout)[0]

    def send_all(
        self,
        requests: Sequence[Request],
        defaults: Mapping[bool, Mapping[str, Any]] | None = None,
        timeout: float | None = None,
    ) -> list[Answer]:
        """Sends at most 16 at a time, and returns the answers in the requests' order. A failed request raises nothing.

        `defaults[True]` has extra JSON fields for the body of each chat request, and `defaults[False]` for the others.
        A 429 or a 503 is retried after a pause. Raises UsageError if the server keeps answering 429.
        """
        answers = [
            Answer(each, self.address.url(each.path), each.body(self.model, (defaults or {}).get(each.chat)))
            for each in requests
        ]
        costs = sorted(map(_cost, requests))
        expected = self.seconds_per_token * (sum(costs[-MAX_AT_ONCE:]) + self._cancelled_cost)
        timeout = timeout or (self.timeout + SLOWDOWN * expected if expected else self.timeout * PATIENCE)
        started = perf_counter()
        self.call(lambda client: self._send_together(client, answers), min(timeout, 86400))
        if answers and all(answer.ok for answer in answers):
            self._seconds_per_token.append((perf_counter() - started) / sum(costs))
        self._cancelled_cost = sum(_cost(answer.request) for answer in answers if answer.cancelled)
        return answers

    @property
    def seconds_per_token(self) -> float:
        """Roughly how long the server has lately taken for a generated token. 0 before its first answer."""
        return statistics.median(self._seconds_per_token or [0])

    async def _send_together(self, client: Client, answers: list[Answer]) -> None:
        places, signals = asyncio.Semaphore(MAX_AT_ONCE), [answer.started for answer in answers]
        unanswered: list[Answer] = []

        async def send(index: int) -> None:
            request = answers[index].request
            if request.wait_for is not None:
                await signals[:index][request.wait_for].wait()
            await asyncio.sleep(request.delay)
            async with places:
                # Once a request has hung, those not yet sent share its answer, or each 16 would wait out the timeout.
                if unanswered:
                    answers[index] = unanswered[0]
                else:
                    answers[index] = answer = await self._send_until_accepted(client, answers[index])
                    if answer.timed_out:
                        unanswered.append(answer)
            signals[index].set()

        try:
            async with asyncio.TaskGroup() as group:
                for index in range(len(answers)):
                    group.create_task(send(index))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _send_until_accepted(self, client: Client, answer: Answer) -> Answer:
        pause, deadline = FIRST_RETRY_SECONDS, perf_counter() + self.timeout * PATIENCE
        while True:
            await self._send_once(client, answer)
            if answer.status not in BUSY:
                return answer
            retry_after = answer.headers.get("Retry-After", "")
            wait = max(pause, float(retry_after)) if retry_after.isdecimal() else pause
            if perf_counter() + wait > max(deadline, self._last_success + self.timeout * PATIENCE):
                if answer.status == HTTPStatus.TOO_MANY_REQUESTS:
                    raise UsageError(
                        f"{answer.url} keeps answering {answer.error}; raise its rate limit, "
                        f"or --timeout to wait longer than {self.timeout * PATIENCE:g} s"
                    )
                return answer
            await asyncio.sleep(wait)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)
            self.used.retries += 1
            started, answer = answer.started, Answer(answer.request, answer.url, answer.body)
            answer.started = started

    async def _send_once(self, client: Client, answer: Answer) -> None:
        self.used.requests += 1
        try:
            async with asyncio.timeout(answer.request.cancel_after_seconds):
                await client.stream(answer.request.path, json.dumps(answer.body).encode(), answer)
        except TimeoutError:
            answer.cancelled, answer.ended = True, perf_counter()
        if answer.cancelled:
            answer.flaw = None
        if answer.ok:
            self._last_success = answer.ended
        if answer.usage:
            self.used.prompt_tokens += answer.usage.prompt_tokens
            self.used.completion_tokens += answer.usage.completion_tokens


def _cost(request: Request) -> float:
    """The work that a request asks for, in generated tokens."""
    prompt = request.prompt
    is_ids = not isinstance(prompt, str) and not request.chat
    prompt_tokens = len(prompt) if is_ids else len(str(prompt)) / CHARACTERS_PER_TOKEN
    return 1 + PROMPT_TOKEN_COST * prompt_tokens + request.n * (request.max_tokens or 0)
