"""Reads the picks from a Q4RT trace or from another tool's capture, and converts a capture to an ids-only trace."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.importing import captures
from servecheck.reference.cache.importing.route_csv import read_route_csv
from servecheck.reference.cache.importing.route_lines import is_route_line, read_route_lines, skipped_notes
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.picks import NO_PICK, Picks
from servecheck.reference.cache.q4rt.arrays import in_chunks
from servecheck.reference.cache.q4rt.records import Record, Trace
from servecheck.reference.cache.q4rt.trace import MAX_DIMENSION, read_trace_stream, write_trace
from servecheck.reference.cache.simulator import replay
from servecheck.reference.errors import InputError
from servecheck.reference.files import is_private, scratch_file
from servecheck.reference.text import counted, printable
from servecheck.spec.cache.layouts import MAGIC

_ARCHIVE_MAGIC = b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"  # gzip, zip, zstd, xz
_MAX_LINES_BEFORE_PICKS = 10


@dataclass(frozen=True)
class Source:
    """A file of picks: a Q4RT trace, a .npy array, JSON Lines or a CSV route table.

    The other arguments supply what the file may not state. `top_k` is the picks per token, `layers` the number of
    layers including dense ones, `experts` the experts per layer, and `field` the JSON key that holds the picks.
    """

    path: str | os.PathLike[str]
    top_k: int | None = None
    layers: int | None = None
    experts: int | None = None
    field: str = captures.TOKEN_FIELD

    def read(self) -> Picks:
        """Read the file and check every record. Returns the picks, which `planner.plan` takes.

        Their `with_sizes` and `with_prompt` set the experts' sizes and the prompt's length. Raises OSError if the file
        cannot be read, InputError if it is malformed, and UsageError if a trace needs `top_k` and it was not given.
        """
        path = Path(self.path)
        with path.open("rb") as stream:
            if stream.peek(len(MAGIC)).startswith(MAGIC) or path.suffix.lower() == ".q4rt":
                return picks_of(read_trace_stream(stream, str(path)), self.top_k)
            return self.read_capture(stream)

    def read_capture(self, stream: BufferedReader) -> Picks:
        name, suffix, start = str(self.path), Path(self.path).suffix.lower(), stream.peek(64)
        if start.startswith(_ARCHIVE_MAGIC):
            raise InputError(f"{name}: is compressed or an archive; unpack it first")
        is_json = start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[") or b"\0" in start[:16]
        is_table = False
        if start.startswith(captures.NPY_MAGIC) or suffix in (".npy", ".npz"):
            picks = self._from_arrays(in_chunks(captures.read_npy(stream, name)))
        elif is_json or suffix in (".json", ".jsonl"):
            picks, is_table = self._from_json_lines(stream)
        else:
            picks, is_table = read_route_csv(stream, name), True
        if self.top_k not in (None, picks.top_k):
            raise InputError(f"{name}: has {counted(picks.top_k, 'pick')} per token, but --top-k is {self.top_k}")
        return _checked(_without_dense_layers(picks), self.experts or picks.experts, may_repeat=is_table)

    def _from_json_lines(self, stream: BufferedReader) -> tuple[Picks, bool]:
        """Returns the picks, and whether the file is a route table. The first line that has picks decides that."""
        name, is_default_field = str(self.path), self.field == captures.TOKEN_FIELD
        rows, head = captures.json_rows(stream, name), []
        for number, row in islice(rows, _MAX_LINES_BEFORE_PICKS + 1):
            head.append((number, row))
            if is_route_line(row) and not isinstance(row.get(captures.TOKEN_FIELD), list):
                return read_route_lines(chain(head, rows), name, None if is_default_field else self.field), True
            if any(isinstance(value, list | str) for _, value in captures.picks_in(row, self.field)):
                break
        skipped: list[int] = []
        chunks = captures.read_lines(chain(head, rows), name, self.field, self.layers, self.top_k, skipped)
        picks = self._from_arrays(chunks)
        return replace(picks, notes=skipped_notes(name, skipped)), False

    def _from_arrays(self, chunks: Iterable[NDArray[Any]]) -> Picks:
        ids = _joined_on_disk(chunks, str(self.path))
        if self.layers not in (None, ids.shape[1]):
            raise InputError(f"{self.path}: has {counted(ids.shape[1], 'layer')}, but --layers is {self.layers}")
        return Picks(str(self.path), ids, ids.shape[2], 0, range(ids.shape[1]))


def picks_of(trace: Trace, top_k: int | None = None) -> Picks:
    """The first `top_k` candidates of each record, without copying them. Raises InputError for an invalid record."""
    top_k = trace.known_top_k(top_k)
    checked = replay(trace, Options(max(top_k, trace.experts), top_k=top_k, warmup=0))  # only checks the records
    ids = np.frombuffer(trace.records, "<u2").reshape(trace.tokens, trace.layers, -1)
    return Picks(trace.name, ids, top_k, trace.experts, range(trace.layers), notes=[*trace.warnings, *checked.warnings])


def import_capture(source: Source, output: Path) -> tuple[tuple[int, ...], list[str]]:
    """Write a capture as an ids-only trace. Returns (tokens, layers, experts, top-k), and warnings for the user."""
    with Path(source.path).open("rb") as stream:
        picks = source.read_capture(stream)
    whole = (chunk[(chunk != NO_PICK).all((1, 2))] for chunk in in_chunks(picks.ids))
    advice = "which a Q4RT trace cannot hold; `cache plan` reads the capture itself, with all its tokens"
    if not any((chunk != NO_PICK).all((1, 2)).any() for chunk in in_chunks(picks.ids)):
        raise InputError(f"{picks.name}: every token lacks picks in some layer, {advice}")
    try:
        chunks = ((chunk, None) for chunk in whole)
        tokens = write_trace(output, picks.experts, chunks, private=is_private(Path(source.path), output.parent))
    except InputError as error:
        raise InputError(f"{picks.name}: {error}") from None
    notes = list(picks.notes)
    if picks.experts_guessed:
        notes.append(f"assuming {picks.experts} experts, from the highest id; give --experts if the model has more")
    if lost := picks.tokens - tokens:
        notes.append(f"{picks.name}: left out {counted(lost, 'token')} with picks missing in some layer, {advice}")
    return (tokens, len(picks.layers), picks.experts, picks.top_k), notes


def _joined_on_disk(chunks: Iterable[NDArray[Any]], name: str, gaps: bool = False) -> NDArray[np.uint16]:
    """Join the chunks in a memory-mapped temporary file, so that a long capture needs little memory.

    With `gaps`, the chunks may contain NO_PICK.
    """
    tokens, shape = 0, (0, 0)
    with scratch_file() as spool:
        for chunk in filter(len, chunks):
            shape = chunk.shape[1:]
            if max(shape) > MAX_DIMENSION:
                raise InputError(f"{name}: {shape[0]} layers of {shape[1]} picks; the limit is {MAX_DIMENSION} of each")
            if not gaps and (chunk.min() < 0 or chunk.max() >= NO_PICK):
                token, layer, rank = np.argwhere((chunk < 0) | (chunk.astype(np.uint64) >= NO_PICK))[0]
                fault = f"expert id {chunk[token, layer, rank]} at rank {rank} is out of range"
                raise InputError(f"{name}: token {tokens + token}, layer {layer}: {fault}")
            spool.write(chunk.astype(np.uint16).tobytes())
            tokens += len(chunk)
        if not tokens:
            raise InputError(f"{name}: holds no tokens")
        spool.flush()
        return np.asarray(np.memmap(spool, np.uint16, "r", shape=(tokens, *shape)))


def _without_dense_layers(picks: Picks) -> Picks:
    """Remove the dense layers. A server reports expert 0 for every pick of such a layer, since it has no router."""
    # With top-k 1, a layer that always picks expert 0 looks dense, unless the source gives its experts a size.
    routed = np.array([picks.top_k == 1 and picks.sizes.get(layer, 0) > 0 for layer in picks.layers])
    for chunk in in_chunks(picks.ids):
        routed |= ((chunk != 0) & (chunk != NO_PICK)).any(0).any(-1)
        if routed.all():
            return picks
    if not routed.any():
        raise InputError(f"{picks.name}: all its ids are 0: the capture is probably broken")
    numbers = np.array(picks.layers)
    listed = printable(", ".join(map(str, numbers[~routed])), 200)
    note = f"{picks.name}: dropped {counted((~routed).sum(), 'dense layer')}, whose ids are all 0: layer {listed}"
    ids = _joined_on_disk((chunk[:, routed] for chunk in in_chunks(picks.ids)), picks.name, gaps=True)
    return replace(picks, ids=ids, layers=numbers[routed].tolist(), notes=[*picks.notes, note])


def _checked(picks: Picks, experts: int, may_repeat: bool) -> Picks:
    """Check the ids, and fill in the number of experts. If `experts` is 0, it is taken to be the highest id plus 1."""
    first_token, highest, repeats = 0, picks.top_k - 1, 0
    for chunk in in_chunks(picks.ids):
        ordered = np.sort(chunk)
        present = ordered != NO_PICK
        highest = max(highest, int(ordered.max(initial=0, where=present)))
        bad = present & (ordered >= (experts or NO_PICK))
        repeated = present[..., 1:] & (ordered[..., 1:] == ordered[..., :-1])
        repeats += int(repeated.sum())
        if not may_repeat:
            bad[..., 1:] |= repeated
        if bad.any():
            token, layer, _ = np.argwhere(bad)[0]
            fault = Record(chunk[token, layer].tolist(), ()).fault(experts or NO_PICK, check_logits=False)
            raise InputError(f"{picks.name}: token {first_token + token}, layer {picks.layers[layer]}: {fault}")
        first_token += len(chunk)
    notes = list(picks.notes)
    if repeats:
        notes.append(f"{picks.name}: a token picks the same expert again in one layer, {counted(repeats, 'time')}")
    return replace(picks, experts=experts or highest + 1, experts_guessed=not experts, notes=notes)
