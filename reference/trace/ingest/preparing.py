"""Turns a trace with prompts into a bundle."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from servecheck.reference.errors import UsageError
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.ingest.source import Eligibility, Row, Sessions, SourceFile
from servecheck.reference.trace.ingest.spool import Pending, Spool
from servecheck.reference.trace.ingest.tokenising import Encoder, encoder_for, load_tokenizer
from servecheck.reference.trace.ingest.writing import BundleWriter, check_options
from servecheck.reference.trace.store.checks import ContractChecks
from servecheck.reference.trace.store.identity import TOKEN_BYTES, Chain
from servecheck.reference.trace.store.records import ordered_thresholds
from servecheck.reference.trace.store.staging import staging
from servecheck.spec.trace import layouts

TOKEN_IDENTITY = "BLAKE2b-128 of the parent's identity and the block's token ids"
_MAX_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class PrepareOptions:
    """Each is the flag of the same name of `servecheck trace prepare`."""

    sampling_u_max: Sequence[float] = (1.0,)
    served_model_name: str = layouts.DEFAULT_SERVED_MODEL_NAME
    max_model_len: int = layouts.DEFAULT_MAX_MODEL_LEN
    source_block_size: int = layouts.DEFAULT_SOURCE_BLOCK_SIZE
    runtime_block_size: int = layouts.DEFAULT_RUNTIME_BLOCK_SIZE
    batch_size: int = layouts.DEFAULT_BATCH_SIZE
    window_seconds: float | None = None
    """None stands for the time from the first arrival to the last, or for 600 if `redact` is off."""
    trust_remote_code: bool = False
    redact: bool = True


def prepare(
    trace: str | Path,
    model: str | Path,
    output_root: str | Path,
    options: PrepareOptions | None = None,
    *,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Write the bundle and return its manifest, whose `status` says whether the contract checks passed.

    A malformed trace raises InputError and a wrong option UsageError. Either leaves an earlier bundle as it was.
    """
    options = options or PrepareOptions()
    thresholds = ordered_thresholds(options.sampling_u_max)
    check_options(options.source_block_size, options.runtime_block_size, options.max_model_len, options.window_seconds)
    if options.batch_size <= 0:
        raise UsageError(f"--batch-size must be positive, not {options.batch_size}")
    source, eligibility = SourceFile(Path(trace)), Eligibility(options.max_model_len)
    with staging(Path(output_root), source.path, has_prompts=True) as stage:
        spool = Spool(stage.scratch_file())
        writer = BundleWriter(stage, thresholds, options.served_model_name, options.redact)
        roots = _read(source.rows(progress), eligibility, spool)
        writer.earliest = spool.earliest
        tokenizer = load_tokenizer(model, options.trust_remote_code)
        chain, checks = Chain(options.source_block_size, options.runtime_block_size), ContractChecks()
        with progress("Tokenising", len(spool)) as advance:
            for row, tokens in tokenised(spool, encoder_for(tokenizer), options.batch_size):
                spans = chain.spans(tokens, row.line)
                checks.check(row.line, row.input_length, row.hash_ids, len(tokens) // TOKEN_BYTES, spans)
                request = row.request(roots[row.chat_id], "|".join([span.decimal for span in spans]))
                writer.add(request, b"".join([span.digests for span in spans]), row.sampling_u, row.prompt)
                advance(1)
        particulars = tokenizer_facts(tokenizer, model) | {
            "block_contract": {
                "source_block_size": options.source_block_size,
                "runtime_block_size": options.runtime_block_size,
                "identity": TOKEN_IDENTITY,
                **checks.conclude(chain.ledger.audit()),
            },
        }
        window = options.window_seconds or (None if options.redact else layouts.DEFAULT_WINDOW_SECONDS)
        return writer.commit(source, eligibility, window, particulars)


def tokenizer_facts(tokenizer: Any, model: str | Path) -> dict[str, dict[str, Any]]:
    """For the manifest."""
    return {
        "execution": {"transformers": version("transformers"), "tokenizer": type(tokenizer).__name__},
        "source": {"model": str(Path(model).resolve()) if Path(model).is_dir() else str(model)},
    }


def _read(rows: Iterable[Row], eligibility: Eligibility, spool: Spool) -> dict[int, int]:
    """Check every row and spool the eligible ones. Returns the session of each chat."""
    sessions = Sessions()
    for index, row in enumerate(rows):
        if index == 0 and "chat_id" not in row.fields and "prompt" in row.fields:
            row.refuse("chat_id", "is missing; for a plain log of prompts, use `trace import --format prompts`")
        chat_id = sessions.add(row)
        input_length, output_length = row.length("input_length"), row.integer("output_length")
        if eligibility.admits(input_length, output_length):
            rest = row.integers("hash_ids"), row.fraction("sampling_u"), row.prompt()
            spool.append(Pending(row.line, index, chat_id, row.number("timestamp"), input_length, output_length, *rest))
    return sessions.roots()


def tokenised(rows: Spool, encode: Encoder, batch_size: int) -> Iterator[tuple[Pending, bytes]]:
    batch, characters = [], 0
    for number, row in enumerate(rows, 1):
        batch.append(row)
        characters += len(row.prompt)
        if len(batch) == batch_size or characters > _MAX_BATCH_CHARACTERS or number == len(rows):
            yield from zip(batch, encode([each.prompt for each in batch]), strict=True)
            batch, characters = [], 0
