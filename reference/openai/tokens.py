"""Reads the tokens of a choice's `logprobs`, in either of the two shapes that servers use."""

import re
from itertools import zip_longest
from typing import Any, NamedTuple

_ESCAPED_BYTES = re.compile(r"bytes:((?:\\x[0-9a-fA-F]{2})+)")


class Token(NamedTuple):
    label: str
    """The token's text. One that holds only part of a character is written `bytes:\\xe6`, if its bytes are known."""
    logprob: float | None
    top: dict[str, float]
    """The logprobs of the likeliest candidates by label, the likeliest first."""
    id: int | None = None

    @property
    def partial_bytes(self) -> bytes:
        """The bytes of a token that is not valid UTF-8 by itself. Empty for any other token."""
        found = _ESCAPED_BYTES.fullmatch(self.label)
        return bytes.fromhex(found[1].replace("\\x", "")) if found else b""


def read_tokens(logprobs: Any) -> list[Token]:
    """Takes `content`, one object for each token, or the legacy parallel lists. Skips whatever is malformed."""
    if not isinstance(logprobs, dict):
        return []
    if entries := objects(logprobs.get("content")):
        return [_content_token(entry) for entry in entries]
    columns = (as_list(logprobs.get(name)) for name in ("tokens", "token_logprobs", "top_logprobs"))
    return [
        Token(label, _number(logprob), _ranked(list(top.items()) if isinstance(top, dict) else []))
        for label, logprob, top in zip_longest(*columns)
        if isinstance(label, str)
    ]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def objects(value: Any) -> list[dict[str, Any]]:
    """The JSON objects in a value that should be a list of them."""
    return [each for each in as_list(value) if isinstance(each, dict)]


def _content_token(entry: dict[str, Any]) -> Token:
    top = _ranked([(_label(each), each.get("logprob")) for each in objects(entry.get("top_logprobs"))])
    return Token(
        _label(entry), _number(entry.get("logprob")), top, entry["id"] if type(entry.get("id")) is int else None
    )


def _label(entry: dict[str, Any]) -> str:
    try:
        data = bytes(as_list(entry.get("bytes")))
        text = data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    except (TypeError, ValueError):
        text = ""
    return text or str(entry.get("token") or "")


def _number(value: Any) -> float | None:
    return float(value) if type(value) is float or (type(value) is int and value.bit_length() < 1024) else None


def _ranked(candidates: list[tuple[str, Any]]) -> dict[str, float]:
    """Of several candidates with one label, the likeliest is kept."""
    ranked: dict[str, float] = {}
    scored = [(label, number) for label, value in candidates if (number := _number(value)) is not None]
    for label, logprob in sorted(scored, key=lambda pair: -pair[1]):
        ranked.setdefault(label, logprob)
    return ranked
