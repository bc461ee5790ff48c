"""The edits that turn a valid bundle into a vector.

A `place` is a file name, which may have wildcards, followed by `/KEY` for each level: `measurement-?.json/usage`.
"""

import json
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from servecheck.vectors.gate.builder import BundleBuilder, compact

Edit = Callable[[BundleBuilder], object]


def _names(builder: BundleBuilder, pattern: str) -> list[str]:
    names = [name for name in builder.files if fnmatchcase(name, pattern)]
    if not names:
        raise KeyError(pattern)
    return names


def _at(place: str, change: Callable[[Any, Any], object]) -> Edit:
    """An edit that calls `change(container, key)` on the value at `place`, in every file that matches."""
    pattern, *keys = place.split("/")

    def edit(builder: BundleBuilder) -> None:
        for name in _names(builder, pattern):
            container: Any = builder.files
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
    """Replace the value with `function(a copy of it)`. Other files that shared the value keep the old one."""
    return _at(place, lambda container, key: container.__setitem__(key, function(json.loads(compact(container[key])))))


def detach(place: str) -> Edit:
    """Replace a value that several files share with a copy, so that later edits can make the files disagree."""
    return change(place, lambda value: value)


def move(place: str, index: int) -> Edit:
    return _at(place, lambda container, key: container.insert(index, container.pop(key)))


def copy(place: str, index: int) -> Edit:
    return _at(place, lambda container, key: container.insert(index, json.loads(compact(container[key]))))


def rewrite(pattern: str, function: Callable[[str], str]) -> Edit:
    def edit(builder: BundleBuilder) -> None:
        for name in _names(builder, pattern):
            builder.files[name] = function(builder.text(name))

    return edit


def replace(pattern: str, old: str, new: str, count: int = -1) -> Edit:
    return rewrite(pattern, lambda text: text.replace(old, new, count))


def write(name: str, text: str) -> Edit:
    return lambda builder: builder.files.__setitem__(name, text)


def copy_file(source: str, name: str) -> Edit:
    return lambda builder: builder.files.__setitem__(name, builder.text(source))


def special(name: str, **kind: Any) -> Edit:
    """Make a file something other than plain text. `kind` is the stored edit, such as `becomes="pipe"`."""
    return lambda builder: builder.special.__setitem__(name, kind)


def remove(name: str) -> Edit:
    return special(name, becomes="absent")
