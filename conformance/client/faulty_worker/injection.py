"""The types for injecting a fault: the fault itself, when to inject it, and the response that it changes."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import NamedTuple, TypeVar

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import HelloReply, Missing, Step, Terms
from servecheck.reference.dspk.transport import OFL_HEADER, TCP_PREFIX, OflHeader, TcpPrefix
from servecheck.reference.dspk.worker import Worker

T = TypeVar("T")


class ForgetfulWorker(Worker):
    """The reference worker, with methods that make it lose its session or its rows."""

    @property
    def terms(self) -> Terms:
        return self._terms

    @property
    def about(self) -> HelloReply:
        return self._about

    def restart(self) -> None:
        self._session = None

    def forget(self, slot: int, keep: int = 0) -> None:
        """Drop all but a slot's newest `keep` rows."""
        rows = self._slots[slot].rows
        del rows[: max(0, len(rows) - keep)]

    def grant(self, rows: int) -> None:
        """From the next HELLO on, grant this many rows a STEP, whatever the client asks for."""
        self._about = self._about._replace(max_rows_per_step=rows)


class Trigger(StrEnum):
    """The event at which a fault is injected."""

    CONNECTION = "connection"
    HANDSHAKE = "handshake"
    HELLO = "hello"
    STEP = "step"


class AfterReply(Enum):
    """What happens to the connection once the response has been sent."""

    NONE = auto()
    CLOSE = auto()
    RESET = auto()
    DOWN = auto()
    """Every connection is closed, and new ones are refused for a moment."""


class SlowReading(NamedTuple):
    """How a worker reads once it has fallen behind. It discards what it reads, and never answers again."""

    pause: float
    """The wait before each burst of reading, as a share of the client's deadline."""
    burst: float
    """The bytes that it reads in each burst."""


class DoesNotApply(Exception):
    """The fault cannot be injected into this response, for example because it has no draft. Nothing was changed."""


class InjectedFault(NamedTuple):
    name: str
    description: str
    """What the worker does, as the rest of a sentence that starts with "The worker"."""
    trigger: Trigger
    inject: Callable[["Response"], object]
    needs: str = ""
    """The transport or mode that the fault needs, or empty if it works in all."""
    stalls: bool = False
    """Whether the client may have to wait until its deadline."""
    harmless: bool = False
    """Whether this is unusual but valid behaviour, which must not cost the client a draft."""
    final: bool = False
    """Whether a client may stop for good after this fault."""

    def fits(self, scheme: str, sampled: bool) -> bool:
        return self.needs in ("", scheme, "sampled" if sampled else "greedy")


class PlannedFault(NamedTuple):
    fault: InjectedFault
    skip: int = 0
    """How many requests of the fault's trigger to answer normally first."""
    entry: int = -1
    """The index of the entry to corrupt, among those that qualify. Like `position`, it is taken modulo their number."""
    position: int = -1
    tries: int = 1
    """On how many requests to try the fault before it is dropped as not applicable."""


@dataclass
class Response:
    """A request, and how the server is going to answer it. A fault works by changing these fields."""

    worker: ForgetfulWorker
    request: bytes
    """A frame, or the payload of an ofl handshake."""
    envelope: OflHeader | None
    """The ofl header of the answer, without its length."""
    deadline: float
    random: random.Random
    planned: PlannedFault | None = None
    length: int | None = None
    """The length to put into the framing, if it is to be wrong."""
    deliver: Callable[[bytes], Sequence[tuple[float, bytes]]] = field(default=lambda wire: [(0.0, wire)])
    """Splits the response's bytes into the pieces to send, each with the seconds to pause before it."""
    missing: Missing | None = None
    """Set if those pieces hold no usable reply: LOST if the client is left waiting, REFUSED if it sees an error."""
    has_extra_bytes: bool = False
    after_reply: AfterReply = AfterReply.NONE
    slow_reading: SlowReading | None = None

    @cached_property
    def reply(self) -> bytes:
        """The worker's reply, computed on first use. If a fault sets it earlier, the request is never applied."""
        return self.worker.handle(self.request)

    @cached_property
    def step(self) -> Step:
        return codec.decode_step(codec.decode_frame(self.request)[1], self.worker.terms.limits)

    @property
    def position(self) -> int:
        return self.planned.position if self.planned else 0

    def choose(self, candidates: Sequence[T]) -> T:
        """The candidate that the planned fault points at. Raises DoesNotApply if there is none."""
        if not candidates:
            raise DoesNotApply
        return candidates[(self.planned.entry if self.planned else 0) % len(candidates)]

    def wire(self) -> bytes:
        length = len(self.reply) if self.length is None else self.length
        if self.envelope:
            return OFL_HEADER.pack(self.envelope._replace(payload_len=length)) + self.reply
        return TCP_PREFIX.pack(TcpPrefix(length=length)) + self.reply
