"""Turns a public trace, which has block ids but no text, into the public half of a bundle."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.checks import ContractChecks
from servecheck.reference.trace.identity import Chain, block_head
from servecheck.reference.trace.records import PUBLIC, block_count, ordered_thresholds
from servecheck.reference.trace.source import Eligibility, Row, Sessions, SourceFile
from servecheck.reference.trace.spool import Pending, Spool, spool_in
from servecheck.reference.trace.staging import staging
from servecheck.reference.trace.writing import BundleWriter, check_options
from servecheck.spec.trace.layouts import DEFAULT_RUNTIME_BLOCK_SIZE, IMPORT_ROOT

MAX_LENGTH = 1 << 24


class Format(NamedTuple):
    block_size: int
    ticks_per_second: int
    has_sessions: bool


FORMATS = {"bailian": Format(16, 1, True), "mooncake": Format(512, 1000, False)}


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """Each is the flag of the same name of `servecheck trace import`."""

    sampling_u_max: Sequence[float] = (1.0,)
    seed: int = 0
    max_model_len: int | None = None
    source_block_size: int | None = None
    """None stands for the format's own."""
    runtime_block_size: int = DEFAULT_RUNTIME_BLOCK_SIZE
    window_seconds: float | None = None
    """None stands for the time from the first arrival to the last."""
    redact: bool = False


def import_trace(
    trace: str | Path,
    trace_format: str,
    output_root: str | Path,
    options: ImportOptions | None = None,
    *,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Write the public half of a bundle from a `bailian` or `mooncake` trace, and return its manifest."""
    options = options or ImportOptions()
    if not (form := FORMATS.get(trace_format)):
        raise UsageError(f"no format {trace_format!r}; the formats are {', '.join(FORMATS)}")
    if options.source_block_size is not None:
        form = form._replace(block_size=options.source_block_size)
    thresholds = ordered_thresholds(options.sampling_u_max)
    check_options(form.block_size, options.runtime_block_size, options.max_model_len, options.window_seconds)
    source, eligibility = SourceFile(Path(trace)), Eligibility(options.max_model_len)
    with staging(Path(output_root)) as stage, spool_in(stage.folder(PUBLIC)) as spool:
        writer = BundleWriter(stage, thresholds, None, options.redact)
        roots = _read(source.rows(progress), form, eligibility, spool)
        chain, source_ids = Chain(form.block_size, options.runtime_block_size), set()
        with progress("Chaining", len(spool)) as advance:
            for row in spool:
                session = roots.get(row.chat_id, row.chat_id)
                source_ids.update(row.hash_ids)
                identities = _identities(chain, row, form.block_size, options.runtime_block_size)
                writer.add(row.request(session, identities), _sampling_u(options.seed, session))
                advance(1)
        particulars: dict[str, dict[str, Any]] = {
            "execution": {"transformers": None, "tokenizer": None},
            "source": {"model": None, "format": trace_format, "seed": options.seed},
            "block_contract": {
                "source_block_size": form.block_size,
                "runtime_block_size": options.runtime_block_size,
                "identity": "BLAKE2b-128 of the parent's identity, the block's length and its source id",
                **ContractChecks().conclude(chain.ledger.audit()),
                "unique_source_relations": len(source_ids),
            },
        }
        return writer.commit(source, eligibility, options.window_seconds, particulars)


def _read(rows: Iterable[Row], form: Format, eligibility: Eligibility, spool: Spool) -> dict[int, int]:
    sessions = Sessions()
    for index, row in enumerate(rows):
        chat_id = sessions.add(row) if form.has_sessions else index
        input_length, output_length = row.length("input_length"), row.integer("output_length")
        if not eligibility.admits(input_length, output_length):
            continue
        if input_length + output_length > MAX_LENGTH:
            row.refuse("input_length", f"plus output_length is above the limit of {MAX_LENGTH} tokens")
        hash_ids, blocks = row.integers("hash_ids"), block_count(input_length, form.block_size)
        if len(hash_ids) != blocks:
            need = f"{input_length} tokens in blocks of {form.block_size} need {blocks}"
            row.refuse("hash_ids", f"has {len(hash_ids)} ids, but {need}; check --format and --source-block-size")
        arrival = row.number("timestamp") / form.ticks_per_second
        spool.append(Pending(row.line, index, chat_id, arrival, input_length, output_length, hash_ids))
    return sessions.roots()


def _sampling_u(seed: int, session: int) -> float:
    """Uniform in (0, 1]."""
    return ((int.from_bytes(hashlib.sha256(f"{seed}:{session}".encode()).digest()[:8]) >> 11) + 1) / 2**53


def _identities(chain: Chain, row: Pending, source_size: int, size: int) -> str:
    """Chains ids that may depend on content alone, with the source id standing in for a block's tokens."""
    labels, starts = [str(source_id).encode() for source_id in row.hash_ids], range(0, row.input_length, size)
    blocks = (block_head(min(size, row.input_length - start)) + labels[start // source_size] for start in starts)
    span = chain.link(IMPORT_ROOT, blocks)
    chain.ledger.close_line(row.line)
    return span.decimal
