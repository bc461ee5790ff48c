"""Compares a choice's text with the tokens that its logprobs list.

Servers label a token that holds part of a character in many ways, and some leave it out. Special tokens have a label
but no text. So the comparison is exact only for ASCII, and for characters whose bytes the server gives.
"""

import codecs
import re
from itertools import accumulate

from servecheck.reference.openai.answer import Answer, Choice
from servecheck.reference.openai.tokens import Token

REPLACEMENT = "\ufffd"
_SPECIAL = re.compile(r"</?[^<>\s]+>|\[/?[A-Z_]+\]|token_id:\d+")
"""The label of a special token, of a byte (`<0xE6>`), or of a token that is given only by its id."""
_VISIBLE_ASCII = re.compile(r"[!-~]")


def token_ends(answer: Answer) -> list[int]:
    """For each token of an answer's one choice, how long the text is after it.

    Empty unless the answer lists every token that it counts, and they spell exactly its text.
    """
    choice, decoder = answer.first, codecs.getincrementaldecoder("utf-8")("ignore")
    pieces = [decoder.decode(_text_bytes(token)) for token in choice.tokens]
    is_complete = answer.usage and answer.usage.completion_tokens == len(pieces) and "".join(pieces) == choice.text
    return list(accumulate(map(len, pieces))) if is_complete and answer.request.n == 1 else []


def _text_bytes(token: Token) -> bytes:
    if _SPECIAL.fullmatch(token.label):
        return b""
    return token.partial_bytes or token.label.encode(errors="replace")


def spelling_of(choice: Choice) -> str:
    """The text that the tokens spell, without special tokens and bytes that form no character."""
    return b"".join(map(_text_bytes, choice.tokens)).decode(errors="ignore")


def tokens_spell_text(choice: Choice) -> bool:
    """Whether the listed tokens and the text agree, as far as that can be told."""
    labels = [token.label for token in choice.tokens]
    if any(label.startswith(("token_id:", "<0x")) or ("\\x" in label and label[:8] != "bytes:\\x") for label in labels):
        return True
    spelled, text = spelling_of(choice), choice.text
    if any(_SPECIAL.fullmatch(label) and label in text for label in labels):
        return True
    if spelled.isascii() and text.isascii() and not any(token.partial_bytes for token in choice.tokens):
        # SentencePiece drops the first token's space, and chat parsers trim both ends.
        return spelled.strip() == text.strip()
    return _VISIBLE_ASCII.findall(spelled) == _VISIBLE_ASCII.findall(text)


def lost_character(choice: Choice) -> str:
    """The first character that several tokens spell in bytes and that the text lacks, or an empty string."""
    data = b"".join(token.partial_bytes or b" " for token in choice.tokens)
    remaining = iter(choice.text)
    joined = (char for char in data.decode(errors="ignore") if not char.isascii() and char != REPLACEMENT)
    return next((char for char in joined if char not in remaining), "")
