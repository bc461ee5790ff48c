"""Sends a workload to a server, at its own times or at a fixed concurrency, and notes what comes back."""

import asyncio
import json
import math
from dataclasses import dataclass, field
from http import HTTPStatus
from time import perf_counter

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.client import COMPLETIONS, Client, Model, connect, run
from servecheck.reference.openai.reply import Flaw, Reply, Usage
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.reference.trace.replay.synthetic_tokens import DEFAULT_VOCABULARY, MIN_VOCABULARY, Inventor
from servecheck.reference.trace.replay.workload import Extent, Workload


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    """Each is the flag of the same name of `servecheck trace replay`."""

    model: str | None = None
    speed: float | None = None
    concurrency: int | None = None
    timeout: float = 600.0
    seed: int = 0
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        if self.speed is not None and self.concurrency is not None:
            raise UsageError("give --speed or --concurrency, not both")
        if self.speed is not None and not 0 < self.speed < math.inf:
            raise UsageError(f"--speed must be a number above 0, not {self.speed}")
        if self.concurrency is not None and self.concurrency < 1:
            raise UsageError(f"--concurrency must be at least 1, not {self.concurrency}")
        if self.vocab_size is not None and self.vocab_size < MIN_VOCABULARY:
            raise UsageError(f"--vocab-size must be at least {MIN_VOCABULARY}, not {self.vocab_size}")


@dataclass(frozen=True, slots=True)
class Outcome:
    """One response. Its times are seconds since the replay began."""

    sent: float
    lag: float
    first_token: float | None
    ended: float
    status: int
    visible_events: int
    usage: Usage | None
    """None if there is a flaw."""
    flaw: Flaw | None
    untidy: str
    text: Extent
    """In the workload's scratch file."""


@dataclass
class Replay:
    url: str = ""
    model: Model = field(default_factory=lambda: Model("", {}))
    alphabet: int = 0
    """How many different token ids the invented prompts use."""
    sent: list[float] = field(default_factory=list)
    """When each request left. They leave in the workload's order."""
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """By the request's index. One that was under way when the replay stopped has none."""
    interrupted: bool = False
    error: str = ""
    """Why this client could not go on."""


def send(workload: Workload, url: str, options: ReplayOptions, advance: Advance = ignore_progress) -> Replay:
    """Raises UsageError if no result came of it. Otherwise the results so far are kept, even after Ctrl-C."""
    replay = Replay()

    async def job() -> None:
        async with connect(url, options.timeout) as client:
            replay.url = client.url
            replay.model = await client.model(options.model, workload.body(0).get("model", ""))
            await _Sender(client, workload, options, replay, advance).send_all()

    try:
        run(job)
    except KeyboardInterrupt:
        replay.interrupted = True
    except UsageError as error:
        if not any(each.status == HTTPStatus.OK for each in replay.outcomes.values()):
            raise
        replay.error = str(error)
    return replay


class _Sender:
    def __init__(self, client: Client, workload: Workload, options: ReplayOptions, replay: Replay, advance: Advance):
        self._client, self._workload, self._options = client, workload, options
        self._replay, self._advance = replay, advance
        self._inventor = Inventor(workload, options.vocab_size or _vocabulary(replay.model), options.seed)
        replay.alphabet = self._inventor.alphabet
        self._freed: asyncio.Queue[float] = asyncio.Queue()
        """With a fixed concurrency, the times at which requests made room for the next."""
        self._start = 0.0

    async def send_all(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(len(self._workload.requests)):
                    body, reply = self._prepare(index)  # before the wait, so that it adds no lag
                    group.create_task(self._send(index, body, reply, await self._turn(index)))
                    await asyncio.sleep(0)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _turn(self, index: int) -> float:
        """Waits until a request is due, and returns that time."""
        self._start = self._start or perf_counter()
        if concurrency := self._options.concurrency:
            return self._start if index < concurrency else await self._freed.get()
        requests = self._workload.requests
        due = self._start + (requests[index].arrival - requests[0].arrival) / (self._options.speed or 1)
        while (wait := due - perf_counter()) > 0:
            await asyncio.sleep(min(wait, 0.5))  # the kernel may stretch a wait by a thousandth
        return due

    def _prepare(self, index: int) -> tuple[bytes, Reply]:
        tokens, stored = self._workload.requests[index].output_length, self._workload.body(index)
        fields = {"min_tokens": tokens, "max_tokens": tokens, "ignore_eos": True, **stored}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        if name := self._replay.model.name:
            fields["model"] = name
        body = json.dumps(fields).encode()
        if not stored:
            body = b'%b, "prompt": %b}' % (body[:-1], self._inventor.prompt_json(index))
        return body, Reply(tokens, stored.get("prompt", ""))

    async def _send(self, index: int, body: bytes, reply: Reply, due: float) -> None:
        replay, start = self._replay, self._start
        replay.sent.append(perf_counter() - start)
        await self._client.stream(COMPLETIONS, body, reply)
        if index == 0 and (mistake := self._client.misdirected(reply, COMPLETIONS, replay.model)):
            raise mistake
        if self._options.concurrency:
            self._freed.put_nowait(perf_counter())
        replay.outcomes[index] = Outcome(
            sent=reply.sent - start,
            lag=reply.sent - due,
            first_token=None if reply.first_token is None else reply.first_token - start,
            ended=reply.ended - start,
            status=reply.status,
            visible_events=reply.visible_events,
            usage=reply.usage,
            flaw=reply.flaw,
            untidy=reply.untidy,
            text=self._workload.scratch.put("".join(reply.pieces).encode(errors="replace")),
        )
        self._advance(1)


def _vocabulary(model: Model) -> int:
    """llama.cpp lists its size."""
    meta = model.listed.get("meta")
    size = meta.get("n_vocab") if isinstance(meta, dict) else None
    return size if isinstance(size, int) and size >= MIN_VOCABULARY else DEFAULT_VOCABULARY
