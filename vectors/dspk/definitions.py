"""The groups of DSPK vectors."""

from collections.abc import Iterable

from servecheck.vectors.dspk import conversations, messages, replies, transports
from servecheck.vectors.dspk.schema import spelt_out
from servecheck.vectors.store import Vector

schema_object = spelt_out


def groups() -> dict[str, Iterable[Vector]]:
    return {
        "messages": messages.vectors(),
        "replies": replies.vectors(),
        "transports": transports.vectors(),
        **conversations.groups(),
    }
