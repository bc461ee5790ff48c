"""Gives the same tokens as `AutoTokenizer`, but tokenises repeated text only once."""

import os
import sys
from collections.abc import Callable
from itertools import chain, filterfalse, pairwise
from pathlib import Path
from typing import Any

from servecheck.reference.errors import UsageError
from servecheck.reference.text import printable
from servecheck.reference.trace.ingest.byte_level import any_of, native_encoder
from servecheck.reference.trace.store.identity import pack_tokens

Encoder = Callable[[list[str]], list[bytes]]
"""Gives each text its tokens, packed by `pack_tokens`."""

Splitter = Callable[[str], list[str]]

_CACHE_BYTES = 32 << 20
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

    native = native_encoder(backend)
    encoder: Encoder = (lambda texts: list(map(native, texts))) if native else through_backend
    split = message_splitter(backend)
    return _with_cached_pieces(split, encoder) if split else encoder


def message_splitter(backend: Any) -> Splitter | None:
    """A function that cuts a prompt before added tokens, such as chat markers, or None if that could change a token.

    The tokenizer finds the added tokens that are not normalised before it does anything else, and then handles each
    stretch between them on its own. So the pieces, tokenised one by one, give the tokens of the whole prompt. Each
    piece starts with its added token, which can then still strip the white space after it.
    """
    added = list(backend.get_added_tokens_decoder().values())
    verbatim = [token for token in added if token.content and not token.normalized]
    openers = {
        token.content
        for token in verbatim
        if not (token.lstrip or token.content[0].isspace() or (token.special and backend.encode_special_tokens))
    }
    if not openers or any(token.single_word for token in added):  # a single_word token depends on its neighbours
        return None
    find = any_of([token.content for token in verbatim]).finditer

    def split(text: str) -> list[str]:
        starts = [match.start() for match in find(text) if match[0] in openers]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)]) if start < end]

    return split


def _only_calls_its_backend(tokenizer: Any) -> bool:
    """Whether the tokenizer's class adds no step of its own to the Rust backend, and always gives the same tokens."""
    from transformers import PreTrainedTokenizerFast

    return (
        isinstance(tokenizer, PreTrainedTokenizerFast)
        and all(getattr(type(tokenizer), name, 0) is getattr(PreTrainedTokenizerFast, name, 0) for name in _CALL_PATH)
        and not getattr(tokenizer.backend_tokenizer.model, "dropout", None)
    )


def _with_cached_pieces(split: Splitter, encode_pieces: Encoder) -> Encoder:
    """An encoder that splits each text, and tokenises only the pieces that it has not seen lately."""
    recent: dict[str, bytes] = {}
    older: dict[str, bytes] = {}
    used_bytes = 0

    def encode(texts: list[str]) -> list[bytes]:
        nonlocal recent, older, used_bytes
        if used_bytes > _CACHE_BYTES // 2:  # forget the pieces that were not used while `recent` filled up
            recent, older, used_bytes = {}, recent, 0
        pieces = list(map(split, texts))
        absent = dict.fromkeys(filterfalse(recent.__contains__, chain.from_iterable(pieces)))
        recent.update({piece: older[piece] for piece in absent if piece in older})
        if unseen := list(filterfalse(recent.__contains__, absent)):
            recent.update(zip(unseen, encode_pieces(unseen), strict=True))
        used_bytes += sum(sys.getsizeof(piece) + sys.getsizeof(recent[piece]) for piece in absent)
        return [b"".join(map(recent.__getitem__, each)) for each in pieces]

    return encode
