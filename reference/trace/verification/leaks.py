"""Searches everything under `public/` for prompt text."""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from servecheck.reference.trace.store.bundle import BrokenRule

RULE = "privacy.no-public-text"
WINDOW = 32
SHORTEST = 16
MAX_CHARACTERS = 2 << 20
_NUMBERS = re.compile(rb"[0-9|,.\[\]\"\s-]{256,}")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{60,}+\r?\n){2,}|[A-Za-z0-9+/]{120,}")
_JSON_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))+')
_PHRASE_ENDS = re.compile(r'[\n"]')
_PROMPT_FIELD = re.compile(r'"prompt"\s*:\s*"')
_DESCRIPTIVE_KEYS = {
    *("schema", "identity", "selection_contract", "privacy", "host", "tokenizer", "format"),
    *("trace", "model", "frontier_csv", "real_requests_private"),
}


class _CannotSearch(Exception):
    """The message says what kind of file it is."""


class LeakSearch:
    """Collects the public text, and then looks for each prompt in it.

    Every WINDOW characters of the public text are indexed, and a prompt is cut into pieces of that length. So the
    search finds any excerpt of 2 * WINDOW - 1 characters. It also finds any whole prompt of SHORTEST or more. A
    shorter prompt, such as "continue", could occur by chance, so it counts only as a whole line or a quoted string.
    """

    def __init__(self) -> None:
        self.found: dict[Path, BrokenRule] = {}
        self._texts: list[tuple[Path, str]] = []
        self._windows: dict[str, Path] = {}
        self._phrases: dict[str, Path] = {}
        self._characters = 0

    def add_manifest(self, path: Path, manifest: Any) -> None:
        if _PROMPT_FIELD.search(json.dumps(manifest)):
            self.found[path] = BrokenRule(RULE, path, "no prompt text", "a prompt field")
        for key, text in _strings("", manifest):
            # A short prompt may occur by chance in a path, a name or a description, so only excerpts count there.
            self._add(path, text, whole_prompts=key not in _DESCRIPTIVE_KEYS)

    def add_file(self, path: Path) -> None:
        """Include a file that is not part of the bundle. A file that cannot be searched breaks the rule."""
        self._add(path, path.name, whole_prompts=True)
        try:
            text = self._read(path)
        except OSError as error:
            self.add_unreadable(error)
        except _CannotSearch as error:
            self._cannot_search(path, str(error))
        else:
            self._add_text(path, text)

    def add_unreadable(self, error: OSError) -> None:
        self._cannot_search(Path(error.filename), f"one that cannot be read ({error.strerror})")

    def _cannot_search(self, path: Path, what: str) -> None:
        self.found[path] = BrokenRule(
            RULE, path, "only files that can be searched for prompts", f"{what}; move it away"
        )

    def _read(self, path: Path) -> str:
        """The file's text, without long runs of numbers such as those of an export."""
        if not path.is_file():
            raise _CannotSearch("a link to a folder" if path.is_dir() else "a broken link, a pipe or a device")
        data = b""
        with path.open("rb") as stream:
            while chunk := stream.read(16 << 20):
                data += _NUMBERS.sub(b" ", chunk)
                if self._characters + len(data) > MAX_CHARACTERS:
                    raise _CannotSearch(f"more than {MAX_CHARACTERS >> 20} MiB of text that is not part of the bundle")
        self._characters += len(data)
        text = data.decode(errors="replace")
        if b"\0" in data or text.encode() != data:
            raise _CannotSearch("a file that is not UTF-8 text, such as an archive or a picture")
        if any(run != run.lower() and run != run.upper() for run in _BASE64.findall(text)):
            raise _CannotSearch("a file with data in Base64")
        return text

    def _add_text(self, path: Path, text: str) -> None:
        if _PROMPT_FIELD.search(text):
            self.found[path] = BrokenRule(RULE, path, "no prompt text", "a prompt field")
            return
        self._phrases.update(dict.fromkeys(filter(None, map(str.strip, _PHRASE_ENDS.split(text))), path))
        # The text may be plain, escaped as in JSON, quoted as in CSV, or escaped as in HTML.
        for variant in {text, _JSON_ESCAPES.sub(_unescape, text), text.replace('""', '"'), html.unescape(text)}:
            self._add(path, variant, whole_prompts=True)

    def _add(self, path: Path, text: str, whole_prompts: bool) -> None:
        if whole_prompts:
            self._texts.append((path, text))
        for start in range(min(len(text), 2 * MAX_CHARACTERS) - WINDOW + 1):
            self._windows[text[start : start + WINDOW]] = path

    def search(self, prompt: str, place: str) -> None:
        windows = (prompt[start : start + WINDOW] for start in range(0, len(prompt) - WINDOW + 1, WINDOW))
        # A run of dashes or spaces could occur in any text, so it does not count.
        paths = [self._windows[each] for each in self._windows.keys() & windows if len(set(each)) > 2]
        if SHORTEST <= len(prompt) < 2 * WINDOW:
            paths += [path for path, text in self._texts if prompt in text]
        elif len(prompt) < SHORTEST and prompt.strip() in self._phrases:
            paths.append(self._phrases[prompt.strip()])
        for path in paths:
            # If the text is in the file's name, the finding must not quote that name.
            in_name = any(path.name[at : at + SHORTEST] in prompt for at in range(len(path.name) - SHORTEST + 1))
            if in_name or path not in self.found:
                where = f"{path.parent}, a file's name" if in_name else path
                self.found[path] = BrokenRule(RULE, where, "no prompt text", f"text of the prompt in {place}")


def _unescape(escapes: re.Match[str]) -> str:
    return str(json.loads(f'"{escapes[0]}"'))


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, member in value.items():
            yield from _strings(name, member)
    elif isinstance(value, list):
        for member in value:
            yield from _strings(key, member)
