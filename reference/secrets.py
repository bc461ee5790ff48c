"""Keeps keys, tokens and passwords out of reports, logs and messages.

A secret is the value of an environment variable, option, header or URL part that is named like one. Every command
line that servecheck gets or runs goes through `remember_secrets`, and `masked` then hides those values in any text.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from functools import cache

MASK = "***"
MIN_DISTINCTIVE_LENGTH = 6
"""A shorter value, such as `EMPTY`, could be part of other text, so it is masked only right after its name."""

_SECRET_NAME = re.compile(r"(?i)(keys?|token|secrets?|passw(or)?d|passphrase|credentials?|authorization)(?![a-z])")
_HARMLESS_ENDING = re.compile(r"(?i)[-_](ids?|file|path|dir|env|limit|budget|count|size|length)$")
_NAME_AND_VALUE = re.compile(r"""([\w.-]+)(?:=|"?:\s*(?!//)"?)(?:(?:Bearer|Basic) )?""")
_QUOTING = r"""['"\\]*"""
_patterns: dict[str, None] = {}
"""A regular expression for each secret. Its group `name` is kept, and the rest is masked."""


def remember_secrets(words: Iterable[str]) -> None:
    """Note the secrets in a command line. A word may itself be a command, a URL, a header or JSON."""
    for name, value in _named_values(list(words)):
        if value and _SECRET_NAME.search(name) and not _HARMLESS_ENDING.search(name):
            _remember(name, value)


def masked(text: str) -> str:
    """The text with `***` in place of each secret of the environment or of a remembered command line."""
    _remember_environment()
    # The longest go first, in case one secret is part of another.
    for pattern in sorted(_patterns, key=len, reverse=True):
        text = re.sub(pattern, rf"\g<name>{MASK}", text)
    return text


@cache
def _remember_environment() -> None:
    # A value that names a file, as SSH_KEY may, is a path that messages have to show.
    for name, value in os.environ.items():
        if len(value) >= MIN_DISTINCTIVE_LENGTH and not os.path.exists(value):  # noqa: PTH110
            remember_secrets([f"--{name}", value])


def _named_values(words: list[str]) -> Iterator[tuple[str, str]]:
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        if re.fullmatch(r"--?[\w.-]+", word) and not next_word.startswith("--"):
            yield word, next_word.rstrip(";")  # In a shell script, a semicolon ends the command.
        for found in re.finditer(r"://([^/\s:@]*):([^/\s]+)@", word):
            _remember(found[1], found[2])
        for found in _NAME_AND_VALUE.finditer(word):
            rest = word[found.end() :]
            # A value may have spaces, unless the word is a command of its own, as after `sh -c`.
            yield found[1], re.split(r"""[\s&;"']""", rest)[0]
            if found.start() == 0:
                yield found[1], rest
        try:
            inner_words = shlex.split(word)
        except ValueError:
            inner_words = word.split()
        if inner_words != [word]:
            yield from _named_values(inner_words)


def _remember(name: str, value: str) -> None:
    # Shells, JSON and Python's repr add quotes and backslashes, so the pattern allows them anywhere in the value.
    characters = [re.escape(char) for char in value if char not in "'\"\\"]
    if not characters:
        return
    spelling = _QUOTING.join(characters)
    if len(characters) >= MIN_DISTINCTIVE_LENGTH:
        _patterns[f"(?P<name>){spelling}"] = None
    else:
        _patterns[rf"""(?P<name>{re.escape(name)}['"\\=:,\s]+(?:Bearer |Basic )?){spelling}(?!\w)"""] = None
