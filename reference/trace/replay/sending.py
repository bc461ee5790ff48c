"""Sends a workload to a server, at the trace's times or at a fixed concurrency, and records each response.

The first request is sent at once in the usual form. Only if the server refuses it is the right form found by trial,
and the replay then starts again. A server that accepts the usual form therefore gets no prompt before the trace's own.
"""

import asyncio
import json
import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from itertools import chain
from time import perf_counter

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.caching import HitCounter
from servecheck.reference.openai.client import Client, connect, run
from servecheck.reference.openai.reply import Flaw, Reply, Usage
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.reference.trace.replay.server import ReplayServer
from servecheck.reference.trace.replay.synthetic_tokens import MIN_VOCABULARY, SyntheticPrompts, ordinary_ids
from servecheck.reference.trace.replay.workload import Extent, TraceRequest, Workload

_REFUSALS = 400, 404, 405, 415, 422, 500, 501
"""The HTTP statuses with which servers refuse an endpoint, a field or a kind of prompt."""


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    """The options of `servecheck trace replay`, under the same names."""

    model: str | None = None
    speed: float | None = None
    concurrency: int | None = None
    timeout: float = 600.0
    seed: int | None = None
    vocab_size: int | None = None
    min_hit_rate: float | None = None
    max_ttft: float | None = None

    def __post_init__(self) -> None:
        if self.speed is not None and self.concurrency is not None:
            raise UsageError("give --speed or --concurrency, not both")
        for name, value in ("--speed", self.speed), ("--max-ttft", self.max_ttft):
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"{name} must be a number above 0, not {value}")
        if self.concurrency is not None and self.concurrency < 1:
            raise UsageError(f"--concurrency must be at least 1, not {self.concurrency}")
        if self.vocab_size is not None and self.vocab_size < MIN_VOCABULARY:
            raise UsageError(f"--vocab-size must be at least {MIN_VOCABULARY}, not {self.vocab_size}")
        if self.min_hit_rate is not None and not 0 <= self.min_hit_rate <= 1:
            raise UsageError(f"--min-hit-rate must be a share from 0 to 1, such as 0.6, not {self.min_hit_rate}")


@dataclass(frozen=True, slots=True)
class Outcome:
    """One response. Its times are seconds since the replay began."""

    sent: float
    lag: float
    """How long after it was due the request was sent."""
    first_token: float | None
    ended: float
    status: int
    visible_events: int
    arrived_whole: bool
    usage: Usage | None
    flaw: Flaw | None
    untidy: str
    """What was wrong with the HTTP framing of an otherwise complete stream."""
    text: Extent
    """Where the generated text is in the workload's scratch file."""


@dataclass
class Replay:
    """What happened when a workload was sent."""

    workload: Workload
    server: ReplayServer
    options: ReplayOptions
    seed: int
    alphabet_size: int = 0
    """How many different tokens the synthetic prompts use."""
    sent: list[float] = field(default_factory=list)
    """When each request was sent, by its index."""
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """By the request's index. A request that was still running when the replay stopped has none."""
    empty_prompts: int = 0
    too_long: int = 0
    """This and `empty_prompts` count the requests that were left out, because a server would rightly refuse them."""
    counted_hits: HitCounter | None = None
    """By how much the server's Prometheus counter of cached tokens rose during the replay."""
    interrupted: bool = False
    error: str = ""
    """Why this client could not finish the replay."""

    @property
    def has_exact_prompts(self) -> bool:
        """Whether the server should count the trace's own input lengths: no chat template, and no made-up text."""
        return self.server.form.takes_ids and not self.server.form.chat

    def added_tokens(self, index: int) -> int:
        """How many more prompt tokens the server counted than the trace has, such as a BOS or a chat template."""
        usage = self.outcomes[index].usage
        return max(0, usage.prompt_tokens - self.workload.requests[index].input_length) if usage else 0


class _FormChanged(Exception):
    """The server refused the first request, and another form has been found that it accepts."""


def send(workload: Workload, url: str, options: ReplayOptions, advance: Advance = ignore_progress) -> Replay:
    """After Ctrl-C or an error, this returns the results so far. If there are none, the error is raised."""
    requests = workload.read()
    if not (first := next(requests, None)):
        raise UsageError("the bundle has no request at this threshold")
    bundle_model = workload.body(first).get("model", "")
    server = ReplayServer(url, options.model, bundle_model, options.timeout, has_text=workload.has_text)
    seed = secrets.randbits(32) if options.seed is None else options.seed
    try:
        replay = _attempt(Replay(workload, server, options, seed), chain([first], requests), advance, may_adapt=True)
    except _FormChanged:
        replay = _attempt(Replay(workload, server, options, seed), workload.read(), advance, may_adapt=False)
    if not (replay.sent or replay.interrupted):
        too_long = f"is longer than the server's context of {server.context} tokens"
        raise UsageError(f"nothing to send: every request {too_long if replay.too_long else 'has an empty prompt'}")
    return replay


def _attempt(replay: Replay, requests: Iterable[TraceRequest], advance: Advance, *, may_adapt: bool) -> Replay:
    before = replay.server.cache.counter()
    try:
        run(partial(_Sender(replay, advance, may_adapt).send_all, requests))
        if before and (after := replay.server.cache.counter()) and after.tokens >= before.tokens:
            replay.counted_hits = after._replace(tokens=after.tokens - before.tokens)
    except KeyboardInterrupt:
        replay.interrupted = True
    except UsageError as error:
        if not any(each.status == HTTPStatus.OK for each in replay.outcomes.values()):
            raise
        replay.error = str(error)
    return replay


class _Sender:
    def __init__(self, replay: Replay, advance: Advance, may_adapt: bool) -> None:
        self._replay, self._advance, self._may_adapt = replay, advance, may_adapt
        options, server = replay.options, replay.server
        ids = ordinary_ids(options.vocab_size or server.vocabulary) if server.form.takes_ids else None
        self._prompts = SyntheticPrompts(replay.workload, ids, replay.seed)
        replay.alphabet_size = self._prompts.alphabet_size
        self._speed, self._start = options.speed or 1, 0.0
        self._slots = asyncio.Semaphore(options.concurrency) if options.concurrency else None

    async def send_all(self, requests: Iterable[TraceRequest]) -> None:
        replay, first_arrival = self._replay, 0.0
        tasks_by_line: dict[int | None, asyncio.Task[float]] = {}
        try:
            async with connect(replay.server.url, replay.options.timeout) as client, asyncio.TaskGroup() as group:
                for request in filter(self._is_sendable, requests):
                    if not self._start:
                        self._start, first_arrival = perf_counter(), request.arrival
                    due = self._start + (request.arrival - first_arrival) / self._speed
                    await (self._slots.acquire() if self._slots else _sleep_until(due))
                    turn = self._take_turn(client, request, due, tasks_by_line.get(request.after))
                    tasks_by_line[request.line] = group.create_task(turn)
                    await asyncio.sleep(0)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _is_sendable(self, request: TraceRequest) -> bool:
        """Whether the server can be expected to answer the request. If not, it is counted as left out."""
        if not request.input_length:
            self._replay.empty_prompts += 1
        elif request.input_length + request.output_length > (self._replay.server.context or math.inf):
            self._replay.too_long += 1
        else:
            return True
        self._advance(1)
        return False

    async def _take_turn(
        self, client: Client, request: TraceRequest, due: float, previous_turn: asyncio.Task[float] | None
    ) -> float:
        """Wait for the session's previous turn, if any, and send the request. Returns when its response ended."""
        if not self._slots:
            if previous_turn:
                due = max(due, await previous_turn + request.delay / self._speed)
                await _sleep_until(due)
            return await self._send(client, request, due)
        if previous_turn and not previous_turn.done():
            self._slots.release()  # so that another session can use the slot meanwhile
            await previous_turn
            await self._slots.acquire()
        ended = await self._send(client, request, perf_counter())
        self._slots.release()
        return ended

    async def _send(self, client: Client, request: TraceRequest, due: float) -> float:
        replay, workload, server, start = self._replay, self._replay.workload, self._replay.server, self._start
        stored = workload.body(request)
        index, path = workload.add(request, prompt := stored.get("prompt", "")), server.form.path
        prompt_json = json.dumps(prompt).encode() if stored else self._prompts.prompt_json(index)
        body, reply = server.body(prompt_json, request.output_length, stored), Reply(request.output_length, prompt)
        replay.sent.append(perf_counter() - start)
        await client.stream(path, body, reply)
        if index == 0:
            if self._may_adapt and reply.status in _REFUSALS and await asyncio.to_thread(server.discover_form):
                raise _FormChanged
            if mistake := client.misdirected(reply, path, server.model):
                raise mistake
        replay.outcomes[index] = Outcome(
            sent=reply.sent - start,
            lag=reply.sent - due,
            first_token=None if reply.first_token is None else reply.first_token - start,
            ended=reply.ended - start,
            status=reply.status,
            visible_events=reply.visible_events,
            arrived_whole=reply.arrived_whole,
            usage=reply.usage,
            flaw=reply.flaw,
            untidy=reply.untidy,
            text=workload.scratch.put("".join(reply.pieces).encode(errors="replace")),
        )
        self._advance(1)
        return reply.ended


async def _sleep_until(moment: float) -> None:
    while (wait := moment - perf_counter()) > 0:
        await asyncio.sleep(min(wait, 0.5))  # Linux may oversleep by 0.1%, so a long wait is made of short ones
