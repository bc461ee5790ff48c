"""The API key, and quotations of a server's error messages with the key and the prompt removed."""

import json
import os
from itertools import groupby

from servecheck.reference.errors import UsageError
from servecheck.reference.text import printable

KEY_VARIABLE = "SERVECHECK_API_KEY"
"""The only key that is sent. OPENAI_API_KEY is usually a billing key, which a server under test must not get."""
WITHHELD = "[withheld]"
MAX_QUOTED, MIN_KEY_LENGTH = 300, 6
ECHO_LENGTH = 12
"""This many consecutive characters of a message are withheld if they also occur in the prompt or the key."""


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} has a character that no HTTP header can carry")
    return key


def without_key(data: bytes) -> bytes:
    """A short key is a placeholder such as EMPTY, and replacing it would damage other words."""
    key = api_key()
    return data.replace(key.encode(), WITHHELD.encode()) if len(key) >= MIN_KEY_LENGTH else data


def quoted(text: str, prompt: str = "") -> str:
    """The message in an error's JSON, or else the text, on one line and without any part of the prompt or the key."""
    message = _message_in(text).strip()
    head = message[: MAX_QUOTED + ECHO_LENGTH]
    echoed = [False] * len(head)
    for secret in filter(None, (prompt.strip(), api_key())):
        for form in {secret, *(json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False))}:
            length = min(ECHO_LENGTH, len(form))
            for start in range(len(head) - length + 1):
                if head[start : start + length] in form:
                    echoed[start : start + length] = [True] * length
    runs = groupby(zip(head[:MAX_QUOTED], echoed, strict=False), key=lambda pair: pair[1])
    safe = "".join(WITHHELD if is_echo else "".join(char for char, _ in run) for is_echo, run in runs)
    return printable(" ".join(safe.split())) + ("..." if len(message) > MAX_QUOTED else "")


def _message_in(text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    for key in ("error", "detail", "message"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return value if isinstance(value, str) else text
