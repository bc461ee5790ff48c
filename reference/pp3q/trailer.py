"""Building, decoding and validating the trailer."""

import zlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.wire import Buffer, CodecError, Packer, array_bytes, pinned
from servecheck.reference.wire.records import TrailerHeader
from servecheck.spec.pp3q.layouts import DEPTHS, MASS, SEMANTIC, SUPPORT, TRAILER_HEADER, TRAILER_MAGIC

I32, U32, F32 = np.dtype("<i4"), np.dtype("<u4"), np.dtype("<f4")
CRC_BYTES = U32.itemsize
_ARRAYS = ("mask", I32), ("ids", I32), ("q", F32)
_CHECKED = "magic", "semantic", "n", "depth"
_checked_fields = attrgetter(*_CHECKED)


class Trailer(NamedTuple):
    """A reply's sampling data for n entries: whether each was sampled, and the ids and q of each draft position."""

    mask: NDArray[np.int32]
    """[n]"""
    ids: NDArray[np.int32]
    """[n, depth, 32]"""
    q: NDArray[np.float32]
    """[n, depth, 32]"""


HEADER = Packer(TRAILER_HEADER, TrailerHeader)


def trailer_size(n: int, depth: int) -> int:
    return HEADER.size + n * (I32.itemsize + depth * SUPPORT * (I32.itemsize + F32.itemsize)) + CRC_BYTES


def append_trailer(body: bytes, trailer: Trailer) -> bytes:
    """Append the trailer and the CRC to a STEP reply's body. Raises CodecError if the arrays' shapes do not match."""
    arrays = [array_bytes(f"trailer.{name}", getattr(trailer, name), dtype) for name, dtype in _ARRAYS]
    mask, ids, q = map(np.shape, trailer)
    if len(ids) != 3 or ids != q or (ids[:1], ids[2]) != (mask, SUPPORT):
        expected = f"mask, ids and q of shapes [n], and [n, depth, {SUPPORT}] twice"
        raise CodecError("pp3q.trailer.header", "trailer.ids", expected, f"{mask}, {ids} and {q}")
    covered = b"".join((body, HEADER.pack(TrailerHeader(n=ids[0], depth=ids[1])), *arrays))
    return covered + zlib.crc32(covered).to_bytes(CRC_BYTES, "little")


def decode_trailer(body: Buffer, offset: int, n: int, depth: int) -> Trailer:
    """Decode the trailer at `offset` in a STEP reply's body, for `n` entries of `depth` draft tokens.

    The arrays are views of `body`. Raises CodecError for a wrong length, header or CRC.
    """
    if len(body) != (size := offset + trailer_size(n, depth)):
        raise CodecError("dspk.reply.length", "body_len", size, len(body))
    header, wanted = _checked_fields(HEADER.unpack(body, offset)), (TRAILER_MAGIC, SEMANTIC, n, depth)
    if header != wanted:
        name, expected, actual = next(f for f in zip(_CHECKED, wanted, header, strict=True) if f[1] != f[2])
        raise CodecError("pp3q.trailer.header", f"trailer.{name}", expected, actual)
    crc, stated = zlib.crc32(memoryview(body)[:-CRC_BYTES]), int.from_bytes(body[-CRC_BYTES:], "little")
    if crc != stated:
        raise CodecError("pp3q.trailer.crc", "trailer.crc", f"{crc:#010x}", f"{stated:#010x}")
    return trailer_views(body, offset, n, depth)


def trailer_views(body: Buffer, offset: int, n: int, depth: int) -> Trailer:
    """The arrays of a trailer whose length has been checked."""
    mask_at, shape, body = offset + HEADER.size, (n, depth, SUPPORT), pinned(body)
    ids: NDArray[np.int32] = np.ndarray(shape, I32, body, mask_at + n * I32.itemsize)
    q: NDArray[np.float32] = np.ndarray(shape, F32, body, mask_at + n * I32.itemsize + ids.nbytes)
    return Trailer(np.ndarray(n, I32, body, mask_at), ids, q)


def validate_trailer(
    trailer: Trailer,
    tokens: NDArray[np.int32],
    drafted: Sequence[bool],
    vocab_size: int,
    requested_masks: Sequence[int] | None = None,
) -> None:
    """Raise CodecError for the first MUST rule that the trailer's values break.

    `tokens` are the reply's draft ids. `drafted` and `requested_masks` say for each entry whether it got a draft, and
    which mask its request had.
    """
    if tokens.shape[-1] not in DEPTHS:
        raise CodecError("pp3q.mode.hello", "trailer.depth", " or ".join(map(str, DEPTHS)), tokens.shape[-1])
    for fault in trailer_faults(trailer, tokens, drafted, vocab_size, requested_masks):
        raise fault


def trailer_faults(
    trailer: Trailer,
    tokens: NDArray[np.int32],
    drafted: Sequence[bool],
    vocab_size: int,
    requested_masks: Sequence[int] | None = None,
    *,
    consumed: Sequence[int] | None = None,
) -> Iterator[CodecError]:
    """Yield one error for each MUST rule that the trailer's values break.

    `consumed` is each entry's number of draft tokens. It matters only if the worker accepted an n_out below N.
    """
    mask, ids, q = trailer
    if not (ids.shape == q.shape == (*tokens.shape, SUPPORT) and len(mask) == len(drafted) == len(tokens)):
        yield CodecError("pp3q.trailer.header", "trailer.n", f"the shape {tokens.shape} of the drafts", ids.shape[:2])
        return
    sampled = []
    for index, bit in enumerate(mask.tolist()):
        wanted = (requested_masks[index],) if requested_masks is not None and drafted[index] else (0, 1)
        if bit not in wanted:
            yield CodecError("pp3q.trailer.mask", f"entries[{index}].mask", " or ".join(map(str, wanted)), bit)
        if bit == 1 and drafted[index]:
            sampled.append(index)
        elif (bit == 0 or not drafted[index]) and q[index].any():
            yield CodecError("pp3q.q.unused-zero", f"entries[{index}].q", "all 0", q[index][q[index] != 0][0])
    everyone = range(len(mask))
    if (
        ids.size and ids.astype(I32, copy=False).view(U32).max() >= vocab_size
    ):  # viewed as unsigned, a negative id is huge
        yield _fault("pp3q.trailer.ids", "ids", f"below {vocab_size}", (ids < 0) | (ids >= vocab_size), ids, everyone)
    if consumed and any(consumed[index] < tokens.shape[1] for index in sampled):
        # Positions past n_out may hold anything. Replace each by the entry's first position, so that it passes.
        positions = np.arange(tokens.shape[1])
        places = np.arange(len(mask))[:, None], positions * (positions < np.array(consumed)[:, None])
        ids, q, tokens = ids[places], q[places], tokens[places]
    if sampled:
        if len(sampled) < len(mask):
            ids, q, tokens = ids[sampled], q[sampled], tokens[sampled]
        yield from _distribution_faults(ids, q, tokens, sampled)


def _distribution_faults(
    ids: NDArray[np.int32], q: NDArray[np.float32], tokens: NDArray[np.int32], entries: Sequence[int]
) -> Iterator[CodecError]:
    descending = ids[..., 1:] <= ids[..., :-1]
    if np.count_nonzero(descending):
        yield _fault("pp3q.q.ascending", "ids", "strictly ascending", descending, ids[..., 1:], entries)
    if not 0 <= q.min() <= q.max() <= 1:
        if (senseless := ~np.isfinite(q) | (q < 0)).any():
            yield _fault("pp3q.q.dyadic", "q", "finite and at least 0", senseless, q, entries)
        else:
            yield _fault("pp3q.q.sum", "q", "at most 1", q > 1, q, entries)
        return
    counts = q * np.float32(MASS)  # exact, since MASS is a power of two
    whole = counts.astype(np.int32)
    if np.count_nonzero(fractional := np.floor(counts) != counts):
        yield _fault("pp3q.q.dyadic", "q", "a whole number of 2^-24", fractional, counts, entries)
    elif np.count_nonzero(off := (totals := np.add.reduce(whole, axis=2)) != MASS):
        yield _fault("pp3q.q.sum", "q", f"to add up to {MASS} tickets", off, totals, entries)
    backed = np.logical_or.reduce(np.logical_and(ids == tokens[..., None], q), axis=2)
    if np.count_nonzero(backed) != backed.size:
        yield _fault("pp3q.q.token", "draft_ids", "among the ids with q above 0", ~backed, tokens, entries)


def _fault(
    rule: str, name: str, expected: str, wrong: NDArray[np.bool_], values: NDArray[Any], entries: Sequence[int]
) -> CodecError:
    place = tuple(np.argwhere(wrong)[0])
    return CodecError(rule, f"entries[{entries[place[0]]}].{name}", expected, f"{values[place]} at position {place[1]}")
