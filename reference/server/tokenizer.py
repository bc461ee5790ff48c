"""The vocabulary: single bytes, common English words with their leading space, a few fragments and special tokens."""

import re
from collections.abc import Iterable

WORDS = """
time year day night week hour morning water fire air light sun moon star rain snow wind sea river lake hill road
house room door window wall floor table bed book page word name letter story paper line number point part place
city town country world land field farm garden tree stone gold iron food fish bird dog horse boat ship train car
man child friend king people hand head eye face mother father school music money game bread milk glass box key
red blue green black white old new good great small large long short high low cold dark fast slow early late
run walk read write give take make find keep hold open close turn move help ask tell call see hear know think
work play live grow fall stand bring carry follow learn leave start stop show look watch want need come go
the a and of to in is it that for on with as at by from or but not we you they he she was are be this one two three
""".split()  # noqa: SIM905
"""Each is one token in the common tokenizers too, so the suite builds its prompts from them."""

_FRAGMENTS = ["s", "ed", "ing", "er", "ly", ".", ",", "\n", "\n\n", " déjà", " 日本"]
# The beginnings of characters that UTF-8 writes with several bytes, and how many bytes each still lacks.
_UNFINISHED = {b"\xc3": 1, b"\xd0": 1, b"\xe4": 2, b"\xe6": 2, b" \xe5": 2, b"\xf0\x9f": 2}
_SPECIAL = [b"<|start|>", b"<|end|>"]
_TEXTS = [text.encode() for text in (*(f" {word}" for word in WORDS), *_FRAGMENTS)]

PIECES = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *_TEXTS, *_UNFINISHED, *_SPECIAL]))
"""The bytes of each token, by id."""
VOCAB_SIZE = len(PIECES)
_IDS = {piece: token for token, piece in enumerate(PIECES)}
START, END = (_IDS[piece] for piece in _SPECIAL)
OPENING_TOKENS = [*(_IDS[piece] for piece in (*_TEXTS, *_UNFINISHED)), END]
"""The tokens that the model likes to write between characters."""
CONTINUING_TOKENS = list(range(0x80, 0xC0))
"""Those that it likes to write inside a character."""
_LACKING = {_IDS[piece]: count for piece, count in _UNFINISHED.items()}
_WORD = re.compile(r" ?\w+|\n\n|.", re.DOTALL)


def encode(text: str) -> list[int]:
    """A word of the vocabulary becomes one token, and anything else becomes its bytes."""
    tokens: list[int] = []
    for word in _WORD.findall(text):
        piece = word.encode()
        tokens += [_IDS[piece]] if piece in _IDS else piece
    return tokens


def encode_chat(messages: Iterable[tuple[str, str]]) -> list[int]:
    """Applies the chat template to pairs of role and content, and opens the assistant's turn."""
    tokens = []
    for role, content in messages:
        tokens += [START, *encode(f"{role}\n{content}"), END]
    return [*tokens, START, *encode("assistant\n")]


def text_bytes(token: int) -> bytes:
    """What a token adds to the reply's text. A special token adds nothing."""
    return b"" if token >= START else PIECES[token]


def label(token: int) -> str:
    """A token's name in the logprobs. A token that is no text by itself is named by its bytes, as OpenAI does it."""
    try:
        return PIECES[token].decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in PIECES[token])


def is_inside_character(tokens: list[int], end: int) -> bool:
    """Whether `tokens[:end]` stops before the last byte of a character."""
    for distance, token in enumerate(reversed(tokens[max(0, end - 2) : end])):
        if not 0x80 <= token < 0xC0:
            return _LACKING.get(token, 0) > distance
    return False
