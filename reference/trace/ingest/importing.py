"""Turns a trace that `prepare` cannot take into a bundle: block ids without text, or a plain log of prompts."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.lines import MAX_VALUES
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.clock import TICKS_PER_SECOND, Clock
from servecheck.reference.trace.ingest.options import ImportOptions
from servecheck.reference.trace.ingest.preparing import hashed_prompts
from servecheck.reference.trace.ingest.source import NamedSessions, Row
from servecheck.reference.trace.ingest.source_ids import SourceIds
from servecheck.reference.trace.ingest.spool import SpooledRow
from servecheck.reference.trace.ingest.writing import BundleWriter, new_bundle
from servecheck.reference.trace.store.identity import Chain, Span, block_head
from servecheck.reference.trace.store.records import block_count
from servecheck.spec.trace import layouts

MAX_LENGTH = 1 << 24
PROMPTS = "prompts"
_NOT_STATED = -1
_BLOCKS_A_SPAN = layouts.DEFAULT_SOURCE_BLOCK_SIZE // layouts.DEFAULT_RUNTIME_BLOCK_SIZE


class SourceFormat(NamedTuple):
    block_size: int
    """The tokens for each id in `hash_ids`, or 0 if the rows have no ids."""
    ticks_per_second: int
    has_parents: bool
    """Whether every row must have `chat_id` and `parent_chat_id`."""


FORMATS = {
    "bailian": SourceFormat(16, 1, True),
    "mooncake": SourceFormat(512, 1000, False),
    PROMPTS: SourceFormat(0, 1, False),
}


def import_trace(
    trace: str | Path,
    trace_format: str,
    output_root: str | Path,
    options: ImportOptions | None = None,
    *,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Make a bundle in the folder `output_root` from the file `trace`.

    `trace_format` is a value of `--format`. `prompts` gives both halves, and the others give only the public half.
    Returns the public manifest, whose `source.warnings` say what looks wrong in the trace. Raises InputError if the
    trace is malformed or all its rows are dropped, and UsageError if an option is wrong or a file would be lost.
    """
    options, has_prompts = options or ImportOptions(), trace_format == PROMPTS
    form = _chosen_format(trace_format, options)
    options.check(form.block_size)
    if has_prompts:  # the manifest of a bundle with prompts always states a limit
        options = replace(options, max_model_len=options.max_model_len or MAX_LENGTH)
    with new_bundle(Path(trace), Path(output_root), options, has_prompts) as writer:
        sessions, clock = NamedSessions(form.has_parents), Clock(form.ticks_per_second)
        reader = _PromptReader(writer, str(options.model)) if has_prompts else _IdReader(writer, form.block_size)
        for index, row in enumerate(writer.source.rows(progress)):
            chat_id = sessions.add(row, index)
            if fields := reader.read(row, index):
                writer.spool.append(SpooledRow(row.line, index, chat_id, clock.arrival(row), **fields))
        roots = sessions.roots()
        writer.details["source"] |= {"format": trace_format, "seed": options.seed, "warnings": clock.warnings()}
        for spooled, spans in reader.identities(progress):
            session = roots.get(spooled.chat_id, spooled.chat_id)
            writer.add(spooled._replace(sampling_u=_sampling_u(options.seed, session)), session, spans)
        return writer.commit(form.block_size, reader.chain.collisions.result(), options.window_seconds)


def _chosen_format(name: str, options: ImportOptions) -> SourceFormat:
    """The named format, with the time unit and the block size that the options give it."""
    if not (form := FORMATS.get(name)):
        raise UsageError(f"no format {name!r}; the formats are {', '.join(FORMATS)}")
    if options.time_unit is not None:
        if options.time_unit not in TICKS_PER_SECOND:
            raise UsageError(f"no time unit {options.time_unit!r}; the units are {', '.join(TICKS_PER_SECOND)}")
        form = form._replace(ticks_per_second=TICKS_PER_SECOND[options.time_unit])
    if name != PROMPTS:
        if options.model is not None:
            raise UsageError(f"--model is only for --format prompts; a {name} trace has no text to tokenise")
        return form if options.source_block_size is None else form._replace(block_size=options.source_block_size)
    if options.model is None:
        raise UsageError("--format prompts needs --model: a tokenizer's folder, or its name on a hub")
    if options.source_block_size is not None:
        raise UsageError("--source-block-size is the block size of hash_ids, which --format prompts does not read")
    return form._replace(block_size=options.runtime_block_size)


class _IdReader:
    """Reads rows that have block ids and no text."""

    def __init__(self, writer: BundleWriter, source_size: int) -> None:
        self._writer, self._source_size, self._size = writer, source_size, writer.options.runtime_block_size
        self._source_ids, self.chain = SourceIds(source_size), Chain(source_size, self._size)

    def read(self, row: Row, index: int) -> dict[str, Any] | None:
        """The fields to spool, or None if the row is dropped."""
        if "prompt" in row.fields and "hash_ids" not in row.fields and index == 0:
            row.refuse("hash_ids", "is missing; for a log of prompts, use --format prompts")
        input_length, output_length = row.length("input_length"), row.integer("output_length")
        if not self._writer.eligibility.admits(input_length, output_length):
            return None
        if input_length + output_length > MAX_LENGTH:
            row.refuse("input_length", f"plus output_length is above the limit of {MAX_LENGTH} tokens")
        if block_count(input_length, self._size) > MAX_VALUES:
            row.refuse("input_length", f"is above the limit of {MAX_VALUES} blocks; raise --runtime-block-size")
        hash_ids, blocks = row.integers("hash_ids"), block_count(input_length, self._source_size)
        if len(hash_ids) != blocks:
            need = f"{input_length} tokens in blocks of {self._source_size} need {blocks}"
            row.refuse("hash_ids", f"has {len(hash_ids)} ids, but {need}; check --format and --source-block-size")
        self._source_ids.note_last(row.line, input_length, hash_ids)
        return {"input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}

    def identities(self, progress: Progress) -> Iterator[tuple[SpooledRow, list[Span]]]:
        """Hash each block onto the one before it, with its source id in place of its tokens."""
        head, per_id = block_head(self._size), self._source_size // self._size
        with progress("Hashing", len(self._writer.spool)) as advance:
            for row in self._writer.spool:
                self._source_ids.add(row.line, row.input_length, row.hash_ids)
                full, rest = divmod(row.input_length, self._size)
                blocks = list(chain(*(repeat(b"%b%d" % (head, id_), min(per_id, full)) for id_ in row.hash_ids)))[:full]
                if rest:
                    blocks.append(b"%b%d" % (block_head(rest), row.hash_ids[-1]))
                yield row, [self.chain.link(layouts.IMPORT_ROOT, blocks, row.line)]
                advance(1)
        self._writer.details["source"]["warnings"] += self._source_ids.warnings()
        self._writer.details["block_contract"] |= {
            "identity": "BLAKE2b-128 of the parent's identity, the block's length and its source id",
            "unique_source_relations": self._source_ids.unique(),
        }


class _PromptReader:
    """Reads rows that have text and no block ids. Their lengths are known only after tokenising."""

    def __init__(self, writer: BundleWriter, model: str) -> None:
        self._writer, self._model = writer, model
        self.chain = Chain(writer.options.runtime_block_size * _BLOCKS_A_SPAN, writer.options.runtime_block_size)

    def read(self, row: Row, index: int) -> dict[str, Any] | None:
        if not self._writer.eligibility.admits(0, output_length := row.integer("output_length")):
            return None
        stated = _NOT_STATED if row.fields.get("input_length") is None else row.length("input_length")
        return {"input_length": stated, "output_length": output_length, "hash_ids": [], "prompt": row.prompt()}

    def identities(self, progress: Progress) -> Iterator[tuple[SpooledRow, list[Span]]]:
        writer, misstated = self._writer, []
        for row, length, spans in hashed_prompts(writer, self._model, self.chain, layouts.DEFAULT_BATCH_SIZE, progress):
            if row.input_length not in (_NOT_STATED, length):
                misstated.append(row.line)
            if writer.eligibility.admits(length, row.output_length):
                yield row._replace(input_length=length), spans
        if misstated:
            writer.details["source"]["warnings"].append(
                f"input_length is not the prompt's number of tokens in {counted(len(misstated), 'row')}, first in line"
                f" {misstated[0]}; the bundle has the tokenizer's count, so check --model and the chat markers"
            )


def _sampling_u(seed: int, session: int) -> float:
    """A number in (0, 1] that is uniform over sessions, so that a threshold keeps or leaves out each session whole."""
    return ((int.from_bytes(hashlib.sha256(f"{seed}:{session}".encode()).digest()[:8]) >> 11) + 1) / 2**53
