"""The edits that definitions are written with. A place is a file's name, then `/` and a key for each level."""

import json
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from servecheck.vectors.gate.draft import Draft, compact

Edit = Callable[[Draft], object]

# Where the events of a stream with four pieces of content stand.
ROLE, FINISH, USAGE, END = 0, 5, 6, 7


def _names(draft: Draft, pattern: str) -> list[str]:
    names = [name for name in draft.files if fnmatchcase(name, pattern)]
    if not names:
        raise KeyError(pattern)
    return names


def _at(place: str, change: Callable[[Any, Any], object]) -> Edit:
    """Calls `change` with the container and the key, in each file that the place's name matches."""
    pattern, *keys = place.split("/")

    def edit(draft: Draft) -> None:
        for name in _names(draft, pattern):
            container: Any = draft.files
            key: Any = name
            for word in keys:
                container = container[key]
                key = int(word) if isinstance(container, list) else word
            change(container, key)

    return edit


def put(place: str, value: Any) -> Edit:
    return _at(place, lambda container, key: container.__setitem__(key, value))


def drop(place: str) -> Edit:
    return _at(place, lambda container, key: container.pop(key))


def insert(place: str, value: Any) -> Edit:
    return _at(place, lambda container, key: container.insert(key, value))


def change(place: str, function: Callable[[Any], Any]) -> Edit:
    """The function gets a copy of the value, which no other file shares."""
    return _at(place, lambda container, key: container.__setitem__(key, function(json.loads(compact(container[key])))))


def detach(place: str) -> Edit:
    """From here on, an edit of this value reaches no other file, and no other file's edit reaches it."""
    return change(place, lambda value: value)


def move(place: str, index: int) -> Edit:
    return _at(place, lambda container, key: container.insert(index, container.pop(key)))


def copy(place: str, index: int) -> Edit:
    return _at(place, lambda container, key: container.insert(index, json.loads(compact(container[key]))))


def retext(pattern: str, function: Callable[[str], str]) -> Edit:
    def edit(draft: Draft) -> None:
        for name in _names(draft, pattern):
            draft.files[name] = function(draft.text(name))

    return edit


def replace(pattern: str, old: str, new: str, count: int = -1) -> Edit:
    return retext(pattern, lambda text: text.replace(old, new, count))


def write(name: str, text: str) -> Edit:
    return lambda draft: draft.files.__setitem__(name, text)


def copy_file(source: str, name: str) -> Edit:
    return lambda draft: draft.files.__setitem__(name, draft.text(source))


def special(name: str, **kind: Any) -> Edit:
    """A file that is no plain text, in the words of a vector's edit."""
    return lambda draft: draft.special.__setitem__(name, kind)


def remove(name: str) -> Edit:
    return special(name, becomes="absent")
