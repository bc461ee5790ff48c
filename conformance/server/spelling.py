"""Compares a choice's text with the tokens that its logprobs list.

Servers label a token that holds part of a character in many ways, and some leave it out. Special tokens have a label
but no text. So the comparison is exact only for ASCII, and for characters whose bytes the server gives.
"""

import re

from servecheck.reference.openai.answer import Choice

REPLACEMENT = "\ufffd"
_SPECIAL = re.compile(r"</?[^<>\s]+>|\[/?[A-Z_]+\]|token_id:\d+")
"""The label of a special token, of a byte (`<0xE6>`), or of a token that is given only by its id."""
_VISIBLE_ASCII = re.compile(r"[!-~]")


def plain_tokens(choice: Choice) -> list[str] | None:
    """The labels of a choice's tokens if they are ordinary ASCII and add up to exactly its text, or else None."""
    labels = [token.label for token in choice.tokens]
    return labels if labels and all(labels) and choice.text.isascii() and "".join(labels) == choice.text else None


def spelling_of(choice: Choice) -> str:
    """The text that the tokens spell, without special tokens and bytes that form no character."""
    ordinary = (token for token in choice.tokens if not _SPECIAL.fullmatch(token.label))
    data = b"".join(token.partial_bytes or token.label.encode(errors="replace") for token in ordinary)
    return data.decode(errors="ignore")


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
