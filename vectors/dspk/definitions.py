"""The groups of DSPK vectors."""

from collections.abc import Iterable

from servecheck.vectors.dspk import conversations, messages, replies, transports
from servecheck.vectors.store import Vector


def groups() -> dict[str, Iterable[Vector]]:
    return {
        "messages": messages.vectors(),
        "replies": replies.vectors(),
        "transports": transports.vectors(),
        **conversations.groups(),
    }
