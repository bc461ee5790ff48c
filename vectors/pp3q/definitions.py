"""The groups of PP3Q vectors."""

from collections.abc import Iterable

from servecheck.vectors.dspk.schema import spelt_out
from servecheck.vectors.pp3q import draws, proposals, sampled
from servecheck.vectors.store import Vector

schema_object = spelt_out


def groups() -> dict[str, Iterable[Vector]]:
    return {
        "messages": sampled.messages(),
        "replies": sampled.replies(),
        "proposals": proposals.vectors(),
        "philox": draws.philox(),
        "draws": draws.draws(),
        "picks": draws.picks(),
    }
