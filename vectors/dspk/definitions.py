"""The groups of DSPK vectors."""

from collections.abc import Iterable

from servecheck.vectors.dspk import audits, conversations, messages, replies, transports
from servecheck.vectors.dspk.schema import spelt_out
from servecheck.vectors.store import Vector

schema_object = spelt_out


def groups() -> dict[str, Iterable[Vector]]:
    modules = messages, replies, transports, conversations, audits
    return {module.__name__.rpartition(".")[2]: module.vectors() for module in modules}
