"""Turns a trace with prompts into a bundle."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from servecheck.reference.errors import UsageError
from servecheck.reference.progress import Progress, no_progress
from servecheck.reference.trace.ingest.options import PrepareOptions
from servecheck.reference.trace.ingest.sessions import Sessions
from servecheck.reference.trace.ingest.source import Row
from servecheck.reference.trace.ingest.spool import SpooledRow
from servecheck.reference.trace.ingest.tokenising import encoder_for, load_tokenizer
from servecheck.reference.trace.ingest.writing import BundleWriter, new_bundle
from servecheck.reference.trace.store.identity import TOKEN_BYTES, BlockHasher
from servecheck.spec.trace.layouts import DEFAULT_WINDOW_SECONDS, IDENTITY_BYTES

_MAX_BATCH_CHARACTERS = 1 << 20


def prepare(
    trace: str | Path,
    model: str | Path,
    output_root: str | Path,
    options: PrepareOptions | None = None,
    *,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Make a bundle in the folder `output_root` from the JSON Lines file `trace`.

    `model` is a tokenizer's folder or its name on a hub. Returns the public manifest, whose `status` says whether the
    contract checks passed. Raises InputError if the trace is malformed or all its rows are dropped, and UsageError if
    an option is wrong or a file would be lost. After an error, an earlier bundle in the folder is unchanged.
    """
    options = options or PrepareOptions()
    options.check(options.source_block_size)
    if options.batch_size <= 0:
        raise UsageError(f"--batch-size must be positive, not {options.batch_size}")
    with new_bundle(Path(trace), Path(output_root), options, has_prompts=True) as writer:
        roots = _read(writer.source.rows(progress), writer)
        hasher = BlockHasher(options.runtime_block_size)
        step = options.source_block_size // options.runtime_block_size * IDENTITY_BYTES
        for row, length, identities in hashed_prompts(writer, model, hasher, options.batch_size, progress):
            # An identity stands for its whole prefix, so the last one in a source block stands for all of that block's.
            prefixes = [identities[at : at + step][-IDENTITY_BYTES:] for at in range(0, len(identities), step)]
            writer.checks.check(row.line, row.input_length, row.hash_ids, length, prefixes)
            writer.add(row, roots[row.chat_id], identities, are_hashes=True)
        window = options.window_seconds or (None if options.redact else DEFAULT_WINDOW_SECONDS)
        return writer.commit(options.source_block_size, hasher.collisions.result(), window)


def _read(rows: Iterable[Row], writer: BundleWriter) -> dict[int, int]:
    """Check every row, and spool the eligible ones. Returns the session of each chat."""
    sessions = Sessions()
    for index, row in enumerate(rows):
        if index == 0 and "chat_id" not in row.fields and "prompt" in row.fields:
            row.refuse("chat_id", "is missing; for a plain log of prompts, use `trace import --format prompts`")
        chat_id, lengths = sessions.add(row), (row.length("input_length"), row.integer("output_length"))
        if writer.eligibility.admits(*lengths):
            hash_ids, sampling_u, prompt = row.integers("hash_ids"), row.fraction("sampling_u"), row.prompt()
            arrival = row.number("timestamp")
            writer.spool.append(SpooledRow(row.line, index, chat_id, arrival, *lengths, hash_ids, sampling_u, prompt))
    return sessions.roots()


def hashed_prompts(
    writer: BundleWriter, model: str | Path, hasher: BlockHasher, batch_size: int, progress: Progress
) -> Iterator[tuple[SpooledRow, int, bytes]]:
    """Yield each spooled row with its number of tokens and its blocks' identities. The manifest gets the tokenizer."""
    tokenizer = load_tokenizer(model, writer.options.trust_remote_code)
    writer.details["execution"] |= {"transformers": version("transformers"), "tokenizer": type(tokenizer).__name__}
    writer.details["source"]["model"] = str(Path(model).resolve() if Path(model).is_dir() else model)
    writer.details["block_contract"]["identity"] = "BLAKE2b-128 of the parent's identity and the block's token ids"
    encode, batch, characters = encoder_for(tokenizer), [], 0
    with progress("Tokenising", len(writer.spool)) as advance:
        for number, row in enumerate(writer.spool, 1):
            batch.append(row)
            characters += len(row.prompt)
            if len(batch) == batch_size or characters > _MAX_BATCH_CHARACTERS or number == len(writer.spool):
                for each, tokens in zip(batch, encode([each.prompt for each in batch]), strict=True):
                    yield each, len(tokens) // TOKEN_BYTES, hasher.of_tokens(tokens, each.line)
                advance(len(batch))
                batch, characters = [], 0
