"""The groups of vectors."""

from collections.abc import Iterable

from servecheck.vectors.server.replies import REPLIES
from servecheck.vectors.server.responses import RESPONSES
from servecheck.vectors.store import Vector


def groups() -> dict[str, Iterable[Vector]]:
    return {"replies": REPLIES, "responses": RESPONSES}
