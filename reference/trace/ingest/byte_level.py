"""Sets up the C tokenizer for a byte-level BPE model, such as those of GPT-2, Qwen, Llama 3 and SmolLM.

It is many times as fast as the `tokenizers` library, because it tracks no offsets. It is used only where the
tokenizer's configuration shows that both give the same tokens, and it hands any doubtful text to the library.
"""

import json
import re
import sys
import unicodedata
from array import array
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

from servecheck.native.traces import bpe
from servecheck.reference.trace.store.identity import pack_tokens

_NO_TOKEN = 0xFFFFFFFF
_CACHED_PIECES, _LONGEST_CACHED_PIECE = 1 << 16, 64
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PATTERNS = {
    _CONTRACTIONS
    + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+": most
    for digits, most in ((r"\p{N}", 1), (r"\p{N}{1,3}", 3))
}
"""The word patterns of Qwen and of Llama 3, each with the most digits that it puts in one word."""


class _Class(IntEnum):
    """What the word patterns take a character for. The values are those of `Class` in bpe.c."""

    UNKNOWN, LETTER, NUMBER, SPACE, OTHER = range(1, 6)


def byte_characters() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    substitutes = iter(range(256, 512))
    return [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(substitutes)) for b in range(256)]


def native_encoder(backend: Any) -> Callable[[str], bytes] | None:
    """A function that gives a text the packed tokens of `backend`, or None if C cannot stand in for this tokenizer."""
    normalizers = [step["type"] for step in _steps(backend.normalizer, "normalizers")]
    splitting = _word_splitting(_steps(backend.pre_tokenizer, "pretokenizers"))
    if not splitting or set(normalizers) - {"NFC"} or type(backend.model).__name__ != "BPE":
        return None
    if backend.model.continuing_subword_prefix or backend.model.end_of_word_suffix:
        return None
    plain, intricate = {}, []
    for token_id, token in backend.get_added_tokens_decoder().items():
        looks_around = token.lstrip or token.rstrip or token.single_word
        if token.normalized and normalizers and (looks_around or not re.fullmatch("[!-~]*", token.content)):
            return None  # the token could match a text that spells it differently
        if looks_around or token.normalized or (token.special and backend.encode_special_tokens):
            intricate.append(token.content)
        else:
            plain[token.content] = pack_tokens([token_id])

    def by_library(text: str) -> bytes:
        return pack_tokens(backend.encode(text, add_special_tokens=False).ids)

    cached = lru_cache(_CACHED_PIECES)(by_library)
    encode_words = bpe.Encoder(
        **splitting,
        **_tables(json.loads(backend.model.__getstate__())),
        classify=partial(_classify, is_normalised=bool(normalizers)),
        fallback=lambda piece: cached(piece) if len(piece) <= _LONGEST_CACHED_PIECE else by_library(piece),
    ).encode
    split_at_plain, find_intricate = any_of(list(plain)).split, any_of(intricate).search

    def encode(text: str) -> bytes:
        if intricate and find_intricate(text):
            return by_library(text)
        return b"".join([plain.get(part) or encode_words(part) for part in split_at_plain(text)])

    return encode


def any_of(texts: list[str]) -> re.Pattern[str]:
    """A pattern with one group that finds these texts as a tokenizer finds added tokens: leftmost, then longest."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or '(?!)'})")


def _word_splitting(steps: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The C encoder's arguments for these pre-tokenizer steps, or None if it does not implement them."""
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return {"is_gpt2": True, "digits": 0}
        case [{"type": "Digits"} as digits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return {"is_gpt2": True, "digits": 1 if digits["individual_digits"] else sys.maxsize}
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if pattern in _WORD_PATTERNS:
            return {"is_gpt2": False, "digits": _WORD_PATTERNS[pattern]}
    return None


def _tables(model: dict[str, Any]) -> dict[str, Any]:
    """The token of each byte, each merge as (left, right, result) by rank, and the words that skip merging."""
    vocabulary, characters = model["vocab"], byte_characters()
    merges = array("I")
    for left, right in model["merges"]:
        merges.extend((vocabulary[left], vocabulary[right], vocabulary[left + right]))
    whole_words = {}
    if model.get("ignore_merges"):  # a word that is in the vocabulary is one token, whatever the merges would give
        alphabet, to_bytes = set(characters), {ord(character): byte for byte, character in enumerate(characters)}
        words = filter(alphabet.issuperset, vocabulary)
        whole_words = {word.translate(to_bytes).encode("latin-1"): vocabulary[word] for word in words}
    byte_ids = array("I", [vocabulary.get(character, _NO_TOKEN) for character in characters])
    return {"byte_ids": byte_ids, "merges": merges, "whole_words": whole_words}


def _classify(character: str, is_normalised: bool) -> _Class:
    """The character's class, if it is the same in every version of Unicode that the library may be built with."""
    if character in " \t\n\r":
        return _Class.SPACE
    category, old_category = unicodedata.category(character), unicodedata.ucd_3_2_0.category(character)
    classes = [{"L": _Class.LETTER, "N": _Class.NUMBER}.get(each[0], _Class.OTHER) for each in (category, old_category)]
    # Libraries differ on rare white space, and a pattern that ignores case takes the long s (U+017F) for an s.
    if classes[0] != classes[1] or category in ("Cn", "Cs") or character.isspace() or character in "\u180e\u017f":
        return _Class.UNKNOWN
    # NFC may replace a character, or join a mark or a Hangul vowel or final consonant to the character before it.
    may_join = category[0] == "M" or "\u1160" <= character <= "\u11ff"
    if is_normalised and (may_join or not unicodedata.is_normalized("NFC", character)):
        return _Class.UNKNOWN
    return classes[0]


def _steps(component: Any, members: str) -> list[dict[str, Any]]:
    """The configuration of each step of a normalizer or pre-tokenizer, which may be one step or a sequence."""
    if component is None:
        return []
    try:
        state = json.loads(component.__getstate__())
    except Exception:  # noqa: BLE001  # a step that is written in Python raises a plain Exception
        return [{"type": "custom"}]
    return list(state[members]) if state["type"] == "Sequence" else [state]
