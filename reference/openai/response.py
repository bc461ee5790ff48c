"""What the client fills in while a response arrives. `Reply` and `Answer` read the body in their own ways."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from servecheck.reference.openai.quoting import quoted
from servecheck.reference.text import counted

MAX_BYTES, MAX_BYTES_PER_TOKEN = 16 << 20, 4 << 10
"""A response may be this long, plus this much for each token asked for. A server that sends more is cut off."""


class Aspect(StrEnum):
    """The kinds of thing that can be wrong with a response. Each is the name of a rule in `trace.replay`."""

    STATUS = "status"
    IN_TIME = "in-time"
    CHUNKS = "chunks"
    NO_ERROR = "no-error"
    ONE_RESPONSE = "one-response"
    DONE = "done"
    FINISH = "finish"
    USAGE = "usage"


@dataclass
class Flaw(Exception):
    """What is wrong with a response. It quotes neither the prompt nor the generated text."""

    aspect: Aspect
    expected: str
    actual: str

    def __str__(self) -> str:
        return f"expected {self.expected}, got {self.actual}"


class Response(ABC):
    """All times are those of `time.perf_counter`."""

    def __init__(self, max_tokens: int, private_prompt: str = "") -> None:
        """`private_prompt` is removed from the server's error messages before they are quoted."""
        self.sent = self.headers_at = self.last_token = self.ended = 0.0
        self.first_token: float | None = None
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.visible_events = 0
        """How many events of the stream carried generated text."""
        self.done = False
        """Whether the stream's `[DONE]` has come."""
        self.flaw: Flaw | None = None
        self.untidy = ""
        """What is wrong with the HTTP framing of a stream that is otherwise complete."""
        self._private_prompt = private_prompt
        self._bytes_read, self._max_bytes = 0, MAX_BYTES + MAX_BYTES_PER_TOKEN * max_tokens

    @abstractmethod
    def feed(self, data: bytes, now: float) -> None:
        """Takes the next bytes of the body. Raises Flaw to stop reading."""

    @abstractmethod
    def close(self, now: float, cut: Flaw | None = None) -> None:
        """Ends the body. `cut` says how the connection was cut short, if it was. May raise Flaw."""

    def quote(self, text: str) -> str:
        return quoted(text, self._private_prompt)

    @property
    def progress(self) -> str:
        return f"after {counted(self.visible_events, 'visible event')}"

    def _count_bytes(self, data: bytes) -> None:
        self._bytes_read += len(data)
        if self._bytes_read > self._max_bytes:
            raise Flaw(Aspect.CHUNKS, f"a stream of at most {self._max_bytes} bytes", "a longer one")

    def _count_visible_event(self, now: float) -> None:
        if self.first_token is None:
            self.first_token = now
        self.last_token = now
        self.visible_events += 1
