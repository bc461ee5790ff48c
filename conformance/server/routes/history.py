"""Describes an experiment as a history: which requests are sent, in what order, and which answers are checked.

Prompts are given as named placeholders with a length. Each trial fills them with new random words, so an experiment can
be repeated with prompts that the server has not seen.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from servecheck.reference.text import counted


class Words(NamedTuple):
    """A stretch of a random text, one token for each word. Within a trial, one name always stands for the same text."""

    text: str
    length: int
    start: int = 0


class Reply(NamedTuple):
    """What the server answered to an earlier call, without its last `dropped` tokens."""

    call: str
    dropped: int = 0


class Turn(NamedTuple):
    """Starts a new chat message with this role. It is ignored on the completions endpoint."""

    role: str


Part = Words | Reply | Turn


class Start(Enum):
    ALONE = auto()
    """When all earlier calls have ended."""
    WITH = auto()
    """At the same moment as the call before it."""
    DURING = auto()
    """When the call before it has sent its first text."""


class Check(Enum):
    NONE = auto()
    BASELINE = auto()
    """Compare the answer with that of the same request, cold and alone."""
    AS_PROMPT = auto()
    """Compare each of `positions` in the reply with the answer to a prompt that ends just before that position."""
    ECHO = auto()
    """Compare the reply's logprobs with those that `echo` gives when the reply is part of the prompt."""


@dataclass(frozen=True)
class Call:
    """One request of a history. Unless its settings say otherwise, it is greedy and asks for logprobs."""

    name: str
    prompt: tuple[Part, ...]
    tokens: int
    check: Check = Check.NONE
    start: Start = Start.ALONE
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the `Request`. Besides, `adapter` chooses the server's first adapter, `stop_from` takes a stop string
    from the reply to the named call, and `cancel_in_prefill` hangs up after that share of the time to read the prompt.
    """
    positions: tuple[int, ...] = ()
    same_as: str = ""
    """An earlier call with the same request. Its answer is the baseline, which also works where no request is cold."""
    twin: str = ""
    """An earlier call with nearly the same prompt, whose answer a faulty cache would give for this one."""

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def with_settings(self, **settings: Any) -> Self:
        return self.but(settings={**self.settings, **settings})

    @property
    def together(self) -> Self:
        return self.but(start=Start.WITH)

    @property
    def meanwhile(self) -> Self:
        return self.but(start=Start.DURING)

    def __str__(self) -> str:
        start = {Start.ALONE: "", Start.WITH: "at the same time, ", Start.DURING: "after that one's first text, "}
        settings = "".join(f", {name} {value}" for name, value in self.settings.items())
        prompt = " + ".join(map(_in_words, self.prompt))
        return f"{start[self.start]}{prompt}, for {counted(self.tokens, 'token')}{settings}"


History = tuple[Call, ...]


def send(name: str, *prompt: Part, tokens: int = 1, **settings: Any) -> Call:
    """A call whose answer is not checked. It fills the cache, or runs beside a checked call."""
    return Call(name, prompt, tokens, settings=settings)


def check(name: str, *prompt: Part, tokens: int = 4, **settings: Any) -> Call:
    """A call whose answer must agree with its baseline."""
    return Call(name, prompt, tokens, Check.BASELINE, settings=settings)


def rescore(name: str, *prompt: Part, tokens: int, at: Any, **settings: Any) -> Call:
    """A call whose logprobs at these positions must match those for a prompt that ends with the same tokens."""
    return Call(name, prompt, tokens, Check.AS_PROMPT, settings=settings, positions=tuple(at))


def again(first: Call) -> Call:
    """The same request once more, whose answer must agree with the first."""
    return first.but(name=f"{first.name} again", check=Check.BASELINE, start=Start.ALONE, same_as=first.name)


def waves(history: History) -> Iterator[History]:
    """Splits a history into the groups of calls that overlap in time."""
    first = 0
    for index in range(1, len(history) + 1):
        if index == len(history) or history[index].start is Start.ALONE:
            yield history[first:index]
            first = index


def has_overlap(history: History) -> bool:
    return any(len(wave) > 1 for wave in waves(history))


def _in_words(part: Part) -> str:
    match part:
        case Words(text, length, start):
            return f"{text}[{start}:{start + length}]"
        case Reply(call, dropped):
            return f"the reply to {call!r}" + (f" less {counted(dropped, 'token')}" if dropped else "")
        case Turn(role):
            return f"<{role}>"
