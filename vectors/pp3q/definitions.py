"""The groups of PP3Q vectors."""

from collections.abc import Iterable

from servecheck.vectors.pp3q import draws, proposals, sampled
from servecheck.vectors.store import Vector


def groups() -> dict[str, Iterable[Vector]]:
    return {
        "messages": sampled.messages(),
        "replies": sampled.replies(),
        "proposals": proposals.vectors(),
        "philox": draws.philox(),
        "draws": draws.draws(),
        "picks": draws.picks(),
    }
