"""A client for use inside an engine: each round ends by its deadline, and a failure only means a missing draft."""

import contextlib
import math
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from servecheck.reference.dspk.client import Client, Draft, RefusedError, Update
from servecheck.reference.dspk.messages import FATAL
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import Address, Connection, establish, open_stream
from servecheck.reference.wire import CodecError

_WAITING_SHARE = 0.9
"""The share of the deadline that may be spent waiting. The rest is for checking and returning the last reply."""
_FAILURES = OSError, CodecError, RefusedError


class Policy(NamedTuple):
    """An `EngineClient`'s settings. Times are in seconds, and the defaults are those of the deployed client.

    `deadline` limits a round. After a failed connect the client waits `backoff`, doubling up to `backoff_max`. After
    `trip` failed STEPs in a row it sends none for `cooldown` rounds. A `trip` of 0 turns that breaker off.
    """

    deadline: float = 0.05
    backoff: float = 1.0
    backoff_max: float = 30.0
    trip: int = 3
    cooldown: int = 256


DEPLOYED = Policy()


class EngineClient(Client):
    """A `Client` with a deadline, a backoff and a breaker, which apply to `round`. It connects within a round.

    `url`, `profile` and `sampled` are as for `Client`. Raises ValueError if the `policy` is invalid.
    """

    def __init__(
        self, url: str | Address, profile: Profile, *, sampled: bool = False, policy: Policy = DEPLOYED
    ) -> None:
        if not (0 < policy.deadline < math.inf and min(policy) >= 0):
            raise ValueError(f"{policy} needs a deadline above 0 and nothing negative")
        super().__init__(url, profile, sampled=sampled, retries=0, connect=self._dial)
        self.error: Exception | None = None
        """The last failure, for the engine's log."""
        self.stopped = False
        """True once the worker has answered with a fatal status. No later round contacts it."""
        self._policy, self._wait = policy, policy.backoff
        self._ends_at: float | None = None
        self._resolver = ThreadPoolExecutor(1)
        self._lookup: Future[Any] | None = None
        self._retry_at = 0.0
        self._failures = self._pause = 0

    def round(self, updates: Sequence[Update]) -> list[Draft | None]:
        """Return a draft or None for each update, within the deadline. An invalid update raises ValueError."""
        drafts: dict[int, Draft] = {}
        self._ends_at = time.monotonic() + _WAITING_SHARE * self._policy.deadline
        try:
            self._keep(updates)
            if self._pause:
                self._pause -= 1
            else:
                probing = 0 < self._policy.trip <= self._failures
                self._ask([update for update in updates if update.draft or not probing], drafts)
        finally:
            self._ends_at = None
        for update in updates:
            if update.slot not in drafts:
                self._windows[update.slot].lose_sync()
        return [draft if (draft := drafts.get(update.slot)) and draft.tokens else None for update in updates]

    def _ask(self, updates: list[Update], drafts: dict[int, Draft]) -> None:
        while updates and not self._pause and self._is_ready():
            try:
                answers = self._attempt(partial(self._step, updates, False))
            except _FAILURES as error:
                self._note(error)
                self._count_failure()
                return
            sent, updates = updates[: len(answers)], updates[len(answers) :]
            drafts.update((update.slot, answer) for update, answer in zip(sent, answers, strict=True))
            if any(answer.tokens for answer in answers):
                self._failures = 0
            elif any(update.draft for update in sent):
                self._count_failure()

    def _is_ready(self) -> bool:
        """Whether a session is open. If none is, try to open one, unless the backoff or a fatal status forbids that."""
        if self._terms is None and not self.stopped and time.monotonic() >= self._retry_at:
            try:
                self._attempt(lambda terms: None)
            except _FAILURES as error:
                self._note(error)
                self._retry_at = time.monotonic() + self._wait
                self._wait = min(2 * self._wait, self._policy.backoff_max)
            else:
                self._wait = self._policy.backoff
        return self._terms is not None

    def _note(self, error: Exception) -> None:
        self.error = error
        self.stopped = isinstance(error, RefusedError) and error.status in FATAL

    def _count_failure(self) -> None:
        self._failures += 1
        if 0 < self._policy.trip <= self._failures:
            self._pause = self._policy.cooldown

    def _left(self) -> float:
        if self._ends_at is None:
            return self._timeout
        if (left := self._ends_at - time.monotonic()) <= 0:
            raise TimeoutError("the round's deadline has passed")
        return left

    def _dial(self, address: Address, timeout: float) -> Connection:
        *others, last = self._resolve(address)
        for host in others:
            with contextlib.suppress(OSError):
                return self._dial_ip(host, address)
        return self._dial_ip(last, address)

    def _dial_ip(self, host: str, address: Address) -> Connection:
        stream = open_stream(address._replace(host=host), self._left())
        stream.time_limit = self._left
        return establish(stream, address.scheme)

    def _resolve(self, address: Address) -> list[str]:
        """The host's IP addresses. A lookup that outlasts the round goes on in a thread, and a later round uses it."""
        if self._lookup is None:
            self._lookup = self._resolver.submit(socket.getaddrinfo, address.host, None, type=socket.SOCK_STREAM)
        self._lookup.exception(self._left())  # waits, and raises TimeoutError at the deadline
        finished, self._lookup = self._lookup, None
        return [socket_address[0] for *_, socket_address in finished.result()]
