"""Turns a trace that `prepare` cannot take into a bundle: block ids without text, or a plain log of prompts."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from servecheck.reference.errors import UsageError
from servecheck.reference.files import scratch_file
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest import dialects
from servecheck.reference.trace.ingest.clock import TICKS_PER_SECOND, Clock
from servecheck.reference.trace.ingest.options import ImportOptions
from servecheck.reference.trace.ingest.preparing import hashed_prompts
from servecheck.reference.trace.ingest.schedule import schedule
from servecheck.reference.trace.ingest.sessions import ImportedSessions
from servecheck.reference.trace.ingest.source_ids import SourceIds, block_labels
from servecheck.reference.trace.ingest.spool import SpooledRow
from servecheck.reference.trace.ingest.writing import BundleWriter, new_bundle
from servecheck.reference.trace.store.collisions import Collisions
from servecheck.reference.trace.store.identity import BlockHasher
from servecheck.reference.trace.store.numbering import BlockNumbers
from servecheck.spec.trace import layouts


def import_trace(
    trace: str | Path,
    trace_format: str,
    output_root: str | Path,
    options: ImportOptions | None = None,
    *,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Make a bundle in the folder `output_root` from `trace`, a file or (for `weka`) a folder of files.

    `trace_format` is a value of `--format`. `prompts` gives both halves, and the others give only the public half.
    Returns the public manifest, whose `source.warnings` say what looks wrong in the trace. Raises InputError if the
    trace is malformed or all its rows are dropped, and UsageError if an option is wrong or a file would be lost.
    """
    options = options or ImportOptions()
    kind, block_size, clock = _chosen_format(trace_format, options)
    if has_prompts := kind is dialects.Prompts:  # the manifest of a bundle with prompts always states a limit
        options = replace(options, max_model_len=options.max_model_len or dialects.MAX_LENGTH)
    with new_bundle(Path(trace), Path(output_root), options, has_prompts) as writer:
        dialect, source_ids = kind(writer.eligibility, clock, block_size, options.runtime_block_size), SourceIds()
        sessions = _read(writer, dialect, source_ids, progress)
        writer.details["source"] |= {"format": trace_format, "seed": options.seed, "warnings": dialect.warnings}
        importer = _Importer(writer, sessions, options.seed, progress)
        if has_prompts:
            collisions = importer.write_prompts(str(options.model))
        elif options.redact or dialect.is_sorted_on_import:
            collisions = importer.write_numbered(source_ids)
        else:
            collisions = importer.write_hashed(source_ids)
        return writer.commit(dialect.block_size, collisions, options.window_seconds)


def _chosen_format(name: str, options: ImportOptions) -> tuple[type[dialects.Dialect], int, Clock]:
    """The named format, with the block size and the clock that the options give it."""
    if not (kind := dialects.FORMATS.get(name)):
        raise UsageError(f"no format {name!r}; the formats are {', '.join(dialects.FORMATS)}")
    if options.time_unit not in (None, *TICKS_PER_SECOND):
        raise UsageError(f"no time unit {options.time_unit!r}; the units are {', '.join(TICKS_PER_SECOND)}")
    block_size = kind.block_size if options.source_block_size is None else options.source_block_size
    if kind is dialects.Prompts:
        if options.model is None:
            raise UsageError("--format prompts needs --model: a tokenizer's folder, or its name on a hub")
        if options.source_block_size is not None:
            raise UsageError("--source-block-size is the block size of hash_ids, which --format prompts does not read")
        block_size = options.runtime_block_size
    elif options.model is not None:
        raise UsageError(f"--model is only for --format prompts; a {name} trace has no text to tokenise")
    # Each conversation of a WEKA trace states its own block size, which is checked when it is read.
    options.check(options.runtime_block_size if kind is dialects.Weka else block_size)
    return kind, block_size, Clock(TICKS_PER_SECOND.get(options.time_unit or "", kind.ticks_per_second))


def _read(writer: BundleWriter, dialect: dialects.Dialect, source_ids: SourceIds, progress: Progress) -> list[int]:
    """Check every request, and spool the eligible ones with their times. Returns the session of each request."""
    finder, timings, eligible = ImportedSessions(dialect.has_parents), [], []
    for index, turn in enumerate(dialect.turns(writer.source.rows(progress, isinstance(dialect, dialects.Weka)))):
        finder.add(turn.row)
        timings.append(turn.timing)
        if turn.fields:
            writer.spool.append(row := SpooledRow(turn.row.line, index, chat_id=index, arrival=0, **turn.fields))
            source_ids.note_last(row)
            eligible.append(index)
    writer.source.count, sessions = len(timings), finder.resolve()
    arrivals, writer.waits = schedule(timings, sessions)
    writer.spool.set_arrivals([arrivals[index] for index in eligible], sort=dialect.is_sorted_on_import)
    return sessions


class _Importer:
    """Writes the spooled rows. Each method finds the blocks in its own way, and returns how many are different."""

    def __init__(self, writer: BundleWriter, sessions: list[int], seed: int, progress: Progress) -> None:
        self._writer, self._sessions, self._seed, self._progress = writer, sessions, seed, progress
        self._size = writer.options.runtime_block_size

    def _add(self, row: SpooledRow, labels: bytes, are_hashes: bool) -> None:
        session = self._sessions[row.source_index]
        self._writer.add(row._replace(sampling_u=_sampling_u(self._seed, session)), session, labels, are_hashes)

    def _rows(self, source_ids: SourceIds) -> Iterator[SpooledRow]:
        with self._progress("Writing", len(self._writer.spool)) as advance:
            for row in self._writer.spool:
                source_ids.add(row)
                yield row
                advance(1)
        self._writer.details["source"]["warnings"] += source_ids.warnings()
        self._writer.details["block_contract"]["unique_source_relations"] = source_ids.unique()

    def write_numbered(self, source_ids: SourceIds) -> Collisions:
        self._writer.details["block_contract"]["identity"] = "serial numbers, in order of first appearance"
        with scratch_file() as file:
            # The manifest counts the blocks of all eligible rows, but the writer numbers only those that it selects.
            selects_all = max(self._writer.options.sampling_u_max) == 1
            all_blocks = self._writer.blocks if selects_all else BlockNumbers(file)
            for row in self._rows(source_ids):
                self._add(row, labels := block_labels(row, self._size), are_hashes=False)
                if not selects_all:
                    all_blocks.number(labels)
        return Collisions(all_blocks.count, [])

    def write_hashed(self, source_ids: SourceIds) -> Collisions:
        """Hash each block onto the one before it, with its source id in place of its tokens."""
        identity = "BLAKE2b-128 of the parent's identity, the block's length and its source id"
        self._writer.details["block_contract"]["identity"] = identity
        hasher = BlockHasher(self._size)
        for row in self._rows(source_ids):
            identities = hasher.of_source_ids(row.hash_ids, row.known.block_size, row.input_length, row.line)
            self._add(row, identities, are_hashes=True)
        return hasher.collisions.result()

    def write_prompts(self, model: str) -> Collisions:
        writer, hasher, misstated = self._writer, BlockHasher(self._size), []
        for row, length, identities in hashed_prompts(
            writer, model, hasher, layouts.DEFAULT_BATCH_SIZE, self._progress
        ):
            if row.input_length not in (dialects.NOT_STATED, length):
                misstated.append(row.line)
            if writer.eligibility.admits(length, row.output_length):
                self._add(row._replace(input_length=length), identities, are_hashes=True)
        if misstated:
            writer.details["source"]["warnings"].append(
                f"input_length is not the prompt's number of tokens in {counted(len(misstated), 'row')}, first in line"
                f" {misstated[0]}; the bundle has the tokenizer's count, so check --model and the chat markers"
            )
        return hasher.collisions.result()


def _sampling_u(seed: int, session: int) -> float:
    """A number in (0, 1] that is uniform over sessions, so that a threshold keeps or leaves out each session whole."""
    return ((int.from_bytes(hashlib.sha256(f"{seed}:{session}".encode()).digest()[:8]) >> 11) + 1) / 2**53
