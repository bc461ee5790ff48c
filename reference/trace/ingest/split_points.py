"""Where a prompt can be cut so that its pieces, tokenised one by one, give the tokens of the whole.

No other cut is safe: `"a\\n\\n"` and `"a\\n\\nb"` split differently. Each function here reads the configuration
of a `tokenizers.Tokenizer`, and returns None unless that configuration proves the cut exact.
"""

import json
import re
import string
from collections.abc import Callable
from itertools import pairwise
from typing import Any

Splitter = Callable[[str], list[str]]

# Like GPT-2's, these patterns never look behind, and no match of theirs goes on from a visible character to a space,
# or from a letter to anything but a letter.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PATTERNS = {
    _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen 2 and 3; Llama 3
}


def before_added_tokens(backend: Any) -> Splitter | None:
    """Cuts before added tokens, such as chat markers.

    The tokenizer finds the added tokens that are not normalised before it does anything else, leftmost and longest
    first, and then treats each stretch between them alone. A piece keeps the token that opens it, so what that token
    strips after itself, and whether the stretch counts as the start of the text, stay as they were.
    """
    added = list(backend.get_added_tokens_decoder().values())
    if any(token.single_word for token in added):  # these look at their neighbours
        return None
    verbatim = [token for token in added if token.content and not token.normalized]
    openers = {
        token.content
        for token in verbatim
        if not (token.lstrip or token.content[0].isspace() or (token.special and backend.encode_special_tokens))
    }
    if not openers:
        return None
    longest_first = sorted((token.content for token in verbatim), key=len, reverse=True)
    find = re.compile("|".join(map(re.escape, longest_first))).finditer

    def cut(text: str) -> list[str]:
        starts = [match.start() for match in find(text) if match[0] in openers]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)]) if start < end]

    return cut


def before_words(backend: Any) -> Splitter | None:
    """Cuts where byte-level tokenizers split anyway: before a space after a visible character, and after a word."""
    added = backend.get_added_tokens_decoder().values()
    for token in added:
        if token.lstrip or token.rstrip or token.single_word or any(map(str.isspace, token.content)):
            return None
        if token.normalized and not token.content.isascii():  # it is matched in another spelling
            return None
    # NFC joins no ASCII character to the one before it, and neither makes nor removes white space.
    if any(step["type"] != "NFC" for step in _steps(backend.normalizer, "normalizers")):
        return None
    splits_words = False
    for step in _steps(backend.pre_tokenizer, "pretokenizers"):
        match step:
            case {"type": "Digits"} if not splits_words:
                pass
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False} if (
                pattern in _WORD_PATTERNS
            ):
                splits_words = True
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex} if splits_words or use_regex:
                splits_words = True
            case _:
                return None
    if not splits_words:
        return None
    within_tokens = {after for token in added for before, after in pairwise(token.content) if before.isalpha()}
    ends = re.escape("".join(sorted(set(string.punctuation + "\t\r\n") - within_tokens)))
    # A piece goes on over a space after white space (as U+180E once was), and over an end that no letter precedes.
    return re.compile(rf"(?s).[^ {ends}]*(?:(?:(?<=[\s\u180e]) |(?<![A-Za-z])[{ends}])[^ {ends}]*)*+").findall


def _steps(component: Any, members: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    try:
        state = json.loads(component.__getstate__())
    except Exception:  # noqa: BLE001  # a step written in Python raises a bare Exception
        return [{"type": "custom"}]
    return list(state[members]) if state["type"] == "Sequence" else [state]
