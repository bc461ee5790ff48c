"""Gives the same tokens as `AutoTokenizer`, but tokenises repeated text only once."""

import os
from collections.abc import Callable
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

from servecheck.reference.errors import UsageError
from servecheck.reference.text import printable
from servecheck.reference.trace.ingest.split_points import Splitter, before_added_tokens, before_words
from servecheck.reference.trace.store.identity import pack_tokens
from servecheck.reference.trace.store.memo import BoundedCache

Encoder = Callable[[list[str]], list[bytes]]
"""Gives each text its tokens, packed by `pack_tokens`."""

_MEMO_BYTES = 64 << 20
_CALL_PATH = ("__call__", "_call_one", "_encode_plus", "batch_encode_plus", "_batch_encode_plus", "_convert_encoding")


def load_tokenizer(model: str | Path, trust_remote_code: bool = False) -> Any:
    """Load a tokenizer from a folder, or by its name on a hub. Raises UsageError if that fails."""
    path = Path(model)
    if not path.is_dir() and (path.exists() or path.is_absolute() or str(model).startswith((".", "~"))):
        raise UsageError(f"{model}: not a folder; the model is a tokenizer's folder or its name on a hub")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # otherwise it warns that torch is missing

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(str(model), trust_remote_code=trust_remote_code)
    except MemoryError:
        raise
    except Exception as error:  # noqa: BLE001  # the libraries raise many types, including plain Exception
        cause = printable(" ".join(str(error).split()), 400)
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own, which runs only with --trust-remote-code"
        raise UsageError(f"cannot load the tokenizer {model}: {cause}") from None
    if not tokenizer.vocab_size or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"cannot load the tokenizer {model}: it has no vocabulary file")
    return tokenizer


def encoder_for(tokenizer: Any) -> Encoder:
    """Return a faster equivalent of `tokenizer(texts, add_special_tokens=False)` without padding or truncation."""

    def through_transformers(texts: list[str]) -> list[bytes]:
        encoded = tokenizer(texts, add_special_tokens=False, padding=False, truncation=False, verbose=False)
        return list(map(pack_tokens, encoded["input_ids"]))

    if not _only_calls_its_backend(tokenizer):
        return through_transformers
    through_transformers([""])  # this call turns off the backend's padding and truncation
    backend = tokenizer.backend_tokenizer

    def through_backend(texts: list[str]) -> list[bytes]:
        return [pack_tokens(each.ids) for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    encoder: Encoder = through_backend
    for cutter in (before_words(backend), before_added_tokens(backend)):
        if cutter:
            encoder = _piecewise(cutter, encoder)
    return encoder


def _only_calls_its_backend(tokenizer: Any) -> bool:
    """Whether the tokenizer's class adds no step of its own to the Rust backend, and always gives the same tokens."""
    from transformers import PreTrainedTokenizerFast

    return (
        isinstance(tokenizer, PreTrainedTokenizerFast)
        and all(getattr(type(tokenizer), name, 0) is getattr(PreTrainedTokenizerFast, name, 0) for name in _CALL_PATH)
        and not getattr(tokenizer.backend_tokenizer.model, "dropout", None)
    )


def _piecewise(cut: Splitter, encode_pieces: Encoder) -> Encoder:
    memo: BoundedCache[str, bytes] = BoundedCache(_MEMO_BYTES)

    def encode(texts: list[str]) -> list[bytes]:
        known, older = memo.recent, memo.older
        pieces = list(map(cut, texts))
        absent = dict.fromkeys(filterfalse(known.__contains__, chain.from_iterable(pieces)))
        known.update({piece: older[piece] for piece in absent.keys() & older.keys()})
        if unseen := list(filterfalse(known.__contains__, absent)):
            known.update(zip(unseen, encode_pieces(unseen), strict=True))
        memo.charge(len(absent), 2 * sum(map(len, absent)) + sum(map(len, map(known.__getitem__, absent))))
        return [b"".join(map(known.__getitem__, each)) for each in pieces]

    return encode
