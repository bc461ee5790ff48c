"""Gives each row of an imported trace an arrival time, also where the trace gives only a delay after the last turn."""

from collections.abc import Iterable
from typing import NamedTuple


class Timing(NamedTuple):
    """What a row says about when it is sent. Both times are in seconds."""

    time: float | None
    delay: float | None = None
    """The wait after the end of the previous turn's response."""
    agent: int = 0
    """Which agent of its session sends the row. A turn waits only for a turn of the same agent."""


class Wait(NamedTuple):
    previous: int
    """The index of the row whose response must end first."""
    delay: float


def schedule(timings: Iterable[Timing], sessions: list[int]) -> tuple[list[float], dict[int, Wait]]:
    """Return each row's earliest possible arrival, and the waits by the index of the row that waits.

    A trace does not say how long a response takes, so a row without a time arrives `delay` after its previous turn.
    A session's first turn without a time arrives at the start of the trace, plus its delay.
    """
    timings = list(timings)
    start = min((timing.time for timing in timings if timing.time is not None), default=0.0)
    arrivals: list[float] = []
    waits, last_turns = dict[int, Wait](), dict[tuple[int, int], int]()
    for index, ((time, delay, agent), session) in enumerate(zip(timings, sessions, strict=True)):
        previous, last_turns[session, agent] = last_turns.get((session, agent)), index
        if previous is None:
            arrivals.append(start + (delay or 0) if time is None else time)
        elif delay is None and time is not None:
            arrivals.append(time)
        else:
            waits[index] = Wait(previous, delay or 0.0)
            arrivals.append(arrivals[previous] + (delay or 0) if time is None else max(time, arrivals[previous]))
    return arrivals, waits
