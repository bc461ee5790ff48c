"""One request, and what a mischief may change about its answer."""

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


class FickleWorker(Worker):
    """The reference worker, with ways to lose what it holds."""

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
        """Offer so many rows a STEP from the next HELLO on, whatever it asks for."""
        self._about = self._about._replace(max_rows_per_step=rows)


class Occasion(StrEnum):
    CONNECTION = "connection"
    HANDSHAKE = "handshake"
    HELLO = "hello"
    STEP = "step"


class Ending(Enum):
    """What becomes of the connection once the answer is out."""

    NONE = auto()
    CLOSE = auto()
    RESET = auto()
    DEAF = auto()
    """It stays open, and is never read again."""
    DOWN = auto()
    """Every connection is closed, and new ones are refused for a moment."""


class Unfit(Exception):
    """The mischief needs something that this request does not have. It has changed nothing."""


class Mischief(NamedTuple):
    name: str
    occasion: Occasion
    act: Callable[["Turn"], object]
    needs: str = ""
    """The one transport or mode that it is for."""
    stalls: bool = False
    """A client may have to wait for its deadline."""
    harmless: bool = False
    """A healthy worker may do this all the time."""
    final: bool = False
    """A client may stop for good."""

    def fits(self, scheme: str, sampled: bool) -> bool:
        return self.needs in ("", scheme, "sampled" if sampled else "greedy")


class Cue(NamedTuple):
    mischief: Mischief
    skip: int = 0
    """The occasions to let pass first."""
    entry: int = -1
    """Which of the entries that it could harm. Like `position`, it wraps around."""
    position: int = -1
    tries: int = 1
    """The occasions to try it on, until one fits."""


@dataclass
class Turn:
    worker: FickleWorker
    request: bytes
    """A frame, or the payload of an ofl handshake."""
    envelope: OflHeader | None
    """The ofl header of the answer, without its length."""
    deadline: float
    random: random.Random
    cue: Cue | None = None
    length: int | None = None
    """The length to announce, if not the true one."""
    deliver: Callable[[bytes], Sequence[tuple[float, bytes]]] = field(default=lambda wire: [(0.0, wire)])
    """From the bytes of the answer to the pieces that are sent, each after a pause."""
    missing: Missing | None = None
    """Set if no reply can be read from those pieces: LOST if the client is left waiting, else REFUSED."""
    strays: bool = False
    ending: Ending = Ending.NONE

    @cached_property
    def reply(self) -> bytes:
        """The worker gets the request when this is first read, and never if this is set before."""
        return self.worker.handle(self.request)

    @cached_property
    def step(self) -> Step:
        return codec.decode_step(codec.decode_frame(self.request)[1], self.worker.terms.limits)

    @property
    def position(self) -> int:
        return self.cue.position if self.cue else 0

    def aim(self, candidates: Sequence[T]) -> T:
        if not candidates:
            raise Unfit
        return candidates[(self.cue.entry if self.cue else 0) % len(candidates)]

    def wire(self) -> bytes:
        length = len(self.reply) if self.length is None else self.length
        if self.envelope:
            return OFL_HEADER.pack(self.envelope._replace(payload_len=length)) + self.reply
        return TCP_PREFIX.pack(TcpPrefix(length=length)) + self.reply
