"""Untrusted text, made safe to show."""

from servecheck.reference.secrets import masked


def printable(text: str, limit: int | None = None) -> str:
    """The text on one line, with secrets masked and unprintable characters escaped, cut after `limit` characters."""
    text = masked(text)
    if limit is not None and len(text) > limit:
        text = f"{text[:limit]}... ({len(text) - limit} more characters)"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode("ascii") for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
