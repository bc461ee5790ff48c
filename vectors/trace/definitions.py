"""The golden vectors of exact prefix traces."""

from collections.abc import Iterable, Iterator

from servecheck.reference.trace.store.identity import block_identities
from servecheck.vectors.store import Vector
from servecheck.vectors.trace import invalid, replays, tokenizer, valid


def _identities() -> Iterator[Vector]:
    cases = {
        "no-tokens": ([], 16, "an identity for an empty block"),
        "one-token": ([1], 16, "a wrong root, separator, digest size or byte order"),
        "worked-example": ([1, 2, 65536], 2, "a parent that is left out, or a short block that is padded or lost"),
        "full-block": (list(range(16)), 16, "an extra empty block"),
        "repeated-block": ([7] * 6, 2, "identities that ignore the blocks before"),
        "trailing-zero": ([1, 0], 16, "a count that is left out"),
        "largest-token": ([2**32 - 1, 2**31], 16, "signed or narrow token ids"),
        "two-byte-count": ([3] * 300, 258, "a count in one byte, or big-endian"),
    }
    for id_, (tokens, size, catches) in cases.items():
        expect = {"identities": list(map(str, block_identities(tokens, size)))}
        rules = ("trace.identity.hash", "trace.identity.blocks")
        yield Vector(id_, rules, catches, {"tokens": tokens, "block_size": size}, expect)


def groups() -> dict[str, Iterable[Vector]]:
    return {
        "identities": _identities(),
        "bundles": [*valid.bundles(), *valid.special_bundles(), *invalid.failures()],
        "refusals": invalid.refusals(),
        "replays": replays.replays(),
    }


def assets() -> dict[str, bytes]:
    return {f"tokenizer/{name}": data for name, data in tokenizer.files().items()}
