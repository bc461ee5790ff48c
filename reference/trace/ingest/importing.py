"""Turns a trace that `prepare` cannot take into a bundle: block ids without text, or text without anything else."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.lines import MAX_VALUES
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.text import counted
from servecheck.reference.trace.ingest.clock import TICKS_PER_SECOND, Clock
from servecheck.reference.trace.ingest.preparing import TOKEN_IDENTITY, tokenised, tokenizer_facts
from servecheck.reference.trace.ingest.source import Eligibility, NamedSessions, Row, SourceFile
from servecheck.reference.trace.ingest.source_ids import SourceIds
from servecheck.reference.trace.ingest.spool import Pending, Spool
from servecheck.reference.trace.ingest.tokenising import encoder_for, load_tokenizer
from servecheck.reference.trace.ingest.writing import BundleWriter, check_options
from servecheck.reference.trace.store.checks import ContractChecks
from servecheck.reference.trace.store.identity import TOKEN_BYTES, Chain, Span, block_head
from servecheck.reference.trace.store.records import block_count, ordered_thresholds
from servecheck.reference.trace.store.staging import staging
from servecheck.spec.trace import layouts

MAX_LENGTH = 1 << 24
PROMPTS = "prompts"
_NOT_STATED = -1
_BLOCKS_A_SPAN = layouts.DEFAULT_SOURCE_BLOCK_SIZE // layouts.DEFAULT_RUNTIME_BLOCK_SIZE


class Format(NamedTuple):
    block_size: int
    """0 if the rows have no ids."""
    ticks_per_second: int
    has_sessions: bool
    """Whether every row must name its parent."""


FORMATS = {"bailian": Format(16, 1, True), "mooncake": Format(512, 1000, False), PROMPTS: Format(0, 1, False)}


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """Each is the flag of the same name of `servecheck trace import`."""

    sampling_u_max: Sequence[float] = (1.0,)
    seed: int = 0
    max_model_len: int | None = None
    source_block_size: int | None = None
    """None stands for the format's own."""
    runtime_block_size: int = layouts.DEFAULT_RUNTIME_BLOCK_SIZE
    window_seconds: float | None = None
    """None stands for the time from the first arrival to the last."""
    redact: bool = True
    time_unit: str | None = None
    """None stands for the format's own."""
    model: str | Path | None = None
    served_model_name: str = layouts.DEFAULT_SERVED_MODEL_NAME
    trust_remote_code: bool = False


def import_trace(
    trace: str | Path,
    trace_format: str,
    output_root: str | Path,
    options: ImportOptions | None = None,
    *,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Write a bundle and return its manifest, whose `source.warnings` say what looks wrong in the trace.

    `bailian` and `mooncake` give the public half, and `prompts` gives both.
    """
    options = options or ImportOptions()
    form, has_text = _chosen_format(trace_format, options), trace_format == PROMPTS
    thresholds = ordered_thresholds(options.sampling_u_max)
    check_options(form.block_size, options.runtime_block_size, options.max_model_len, options.window_seconds)
    # The manifest of a bundle with prompts always states a limit.
    source, limit = SourceFile(Path(trace)), options.max_model_len or (MAX_LENGTH if has_text else None)
    with staging(Path(output_root), source.path, has_text) as stage:
        spool = Spool(stage.scratch_file())
        writer = BundleWriter(stage, thresholds, options.served_model_name, options.redact)
        importer = (_PromptImporter if has_text else _IdImporter)(form, options, Eligibility(limit), spool, writer)
        importer.read(source.rows(progress))
        writer.earliest = spool.earliest
        particulars = importer.write(progress)
        particulars["source"] |= {"format": trace_format, "seed": options.seed, "warnings": importer.warnings}
        particulars["block_contract"] |= {
            "source_block_size": form.block_size,
            "runtime_block_size": options.runtime_block_size,
        }
        return writer.commit(source, importer.eligibility, options.window_seconds, particulars)


def _chosen_format(name: str, options: ImportOptions) -> Format:
    if not (form := FORMATS.get(name)):
        raise UsageError(f"no format {name!r}; the formats are {', '.join(FORMATS)}")
    if options.time_unit is not None:
        if options.time_unit not in TICKS_PER_SECOND:
            raise UsageError(f"no time unit {options.time_unit!r}; the units are {', '.join(TICKS_PER_SECOND)}")
        form = form._replace(ticks_per_second=TICKS_PER_SECOND[options.time_unit])
    if name != PROMPTS:
        if options.model is not None:
            raise UsageError(f"--model goes with --format prompts; a {name} trace has no text to tokenise")
        return form if options.source_block_size is None else form._replace(block_size=options.source_block_size)
    if options.model is None:
        raise UsageError("--format prompts needs --model: a tokenizer's folder, or its name on a hub")
    if options.source_block_size is not None:
        raise UsageError("--source-block-size is that of hash_ids, which --format prompts does not read")
    return form._replace(block_size=options.runtime_block_size)


class _Importer:
    """Checks and spools every row first, since a row's session is known only after the last."""

    def __init__(
        self, form: Format, options: ImportOptions, eligibility: Eligibility, spool: Spool, writer: BundleWriter
    ) -> None:
        self.eligibility = eligibility
        self.warnings: list[str] = []
        self._form, self._options, self._spool, self._writer = form, options, spool, writer
        self._clock = Clock(form.ticks_per_second)
        self._roots: dict[int, int] = {}

    def read(self, rows: Iterable[Row]) -> None:
        sessions = NamedSessions(self._form.has_sessions)
        for index, row in enumerate(rows):
            if pending := self._pending(row, index, sessions.add(row, index)):
                self._spool.append(pending)
        self._roots = sessions.roots()
        self.warnings += self._clock.warnings()

    def write(self, progress: Progress) -> dict[str, dict[str, Any]]:
        """Returns what this kind of trace adds to the manifest."""
        raise NotImplementedError

    def _pending(self, row: Row, index: int, chat_id: int) -> Pending | None:
        raise NotImplementedError

    def _add(self, row: Pending, span: Span) -> None:
        session = self._roots.get(row.chat_id, row.chat_id)
        sampling_u = _sampling_u(self._options.seed, session)
        self._writer.add(row.request(session, span.decimal), span.digests, sampling_u, row.prompt)


class _IdImporter(_Importer):
    def _pending(self, row: Row, index: int, chat_id: int) -> Pending | None:
        if "prompt" in row.fields and "hash_ids" not in row.fields and index == 0:
            row.refuse("hash_ids", "is missing; for a log of prompts, use --format prompts")
        input_length, output_length = row.length("input_length"), row.integer("output_length")
        if not self.eligibility.admits(input_length, output_length):
            return None
        if input_length + output_length > MAX_LENGTH:
            row.refuse("input_length", f"plus output_length is above the limit of {MAX_LENGTH} tokens")
        if block_count(input_length, self._options.runtime_block_size) > MAX_VALUES:
            row.refuse("input_length", f"is above the limit of {MAX_VALUES} blocks; raise --runtime-block-size")
        hash_ids, blocks = row.integers("hash_ids"), block_count(input_length, self._form.block_size)
        if len(hash_ids) != blocks:
            need = f"{input_length} tokens in blocks of {self._form.block_size} need {blocks}"
            row.refuse("hash_ids", f"has {len(hash_ids)} ids, but {need}; check --format and --source-block-size")
        self._source_ids.note_last(row.line, input_length, hash_ids)
        return Pending(row.line, index, chat_id, self._clock.arrival(row), input_length, output_length, hash_ids)

    def read(self, rows: Iterable[Row]) -> None:
        self._source_ids = SourceIds(self._form.block_size)
        super().read(rows)

    def write(self, progress: Progress) -> dict[str, dict[str, Any]]:
        hashes = Chain(self._form.block_size, self._options.runtime_block_size)
        with progress("Chaining", len(self._spool)) as advance:
            for row in self._spool:
                self._source_ids.add(row.line, row.input_length, row.hash_ids)
                self._add(row, _identities(hashes, row, self._form.block_size, self._options.runtime_block_size))
                advance(1)
        self.warnings += self._source_ids.warnings()
        return {
            "execution": {"transformers": None, "tokenizer": None},
            "source": {"model": None},
            "block_contract": {
                "identity": "BLAKE2b-128 of the parent's identity, the block's length and its source id",
                **ContractChecks().conclude(hashes.ledger.audit()),
                "unique_source_relations": self._source_ids.unique(),
            },
        }


class _PromptImporter(_Importer):
    def _pending(self, row: Row, index: int, chat_id: int) -> Pending | None:
        if not self.eligibility.admits(0, output_length := row.integer("output_length")):
            return None
        stated = _NOT_STATED if row.fields.get("input_length") is None else row.length("input_length")
        return Pending(row.line, index, chat_id, self._clock.arrival(row), stated, output_length, [], 0, row.prompt())

    def write(self, progress: Progress) -> dict[str, dict[str, Any]]:
        model, size = str(self._options.model), self._options.runtime_block_size
        tokenizer = load_tokenizer(model, self._options.trust_remote_code)
        hashes, misstated = Chain(size * _BLOCKS_A_SPAN, size), []
        with progress("Tokenising", len(self._spool)) as advance:
            for row, tokens in tokenised(self._spool, encoder_for(tokenizer), layouts.DEFAULT_BATCH_SIZE):
                length = len(tokens) // TOKEN_BYTES
                if row.input_length not in (_NOT_STATED, length):
                    misstated.append(row.line)
                if self.eligibility.admits(length, row.output_length):
                    spans = hashes.spans(tokens, row.line)
                    identities = Span(
                        b"".join(each.digests for each in spans), "|".join(each.decimal for each in spans)
                    )
                    self._add(row._replace(input_length=length), identities)
                advance(1)
        if misstated:
            self.warnings.append(
                f"input_length is not the prompt's number of tokens in {counted(len(misstated), 'row')}, first in line"
                f" {misstated[0]}; the bundle has the tokenizer's count, so check --model and the chat markers"
            )
        contract = {"identity": TOKEN_IDENTITY, **ContractChecks().conclude(hashes.ledger.audit())}
        return tokenizer_facts(tokenizer, model) | {"block_contract": contract}


def _sampling_u(seed: int, session: int) -> float:
    """Uniform in (0, 1]."""
    return ((int.from_bytes(hashlib.sha256(f"{seed}:{session}".encode()).digest()[:8]) >> 11) + 1) / 2**53


def _identities(hashes: Chain, row: Pending, source_size: int, size: int) -> Span:
    """Chains ids that may depend on content alone, with the source id standing in for a block's tokens."""
    (full, rest), head = divmod(row.input_length, size), block_head(size)
    each = (repeat(b"%b%d" % (head, source_id), min(source_size // size, full)) for source_id in row.hash_ids)
    blocks = list(chain.from_iterable(each))[:full]
    if rest:
        blocks.append(b"%b%d" % (block_head(rest), row.hash_ids[-1]))
    span = hashes.link(layouts.IMPORT_ROOT, blocks)
    hashes.ledger.close_line(row.line)
    return span
