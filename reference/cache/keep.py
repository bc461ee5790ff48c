"""Keep maps: the experts that survive pruning in each layer."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from servecheck.reference.cache.q4rt.records import Trace
from servecheck.reference.errors import InputError
from servecheck.reference.files import read_text
from servecheck.reference.text import counted, printable

KeepMap: TypeAlias = Sequence[Sequence[int]]
"""For each layer, the ids of the experts that it keeps. Their order breaks eviction ties. An empty list keeps all."""


def read_keep_map(path: str | os.PathLike[str], trace: Trace) -> KeepMap:
    """Read the keep map file at `path`, and return the ids that each of the trace's layers keeps.

    Raises OSError if the file cannot be read, and InputError if it is malformed or does not fit the trace.
    """
    return parse_keep_map(read_text(Path(path)), trace, str(path))


def parse_keep_map(text: str, trace: Trace, name: str = "keep map") -> KeepMap:
    """Parse one group (a count, then that many ids) for each of the trace's layers, and ignore any text after that."""
    words = re.finditer(r"\S+", text)

    def number(word: re.Match[str], layer: int) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,18}", word[0]):
            line = text.count("\n", 0, word.start()) + 1
            raise InputError(
                f"{name}, line {line}: layer {layer}: '{printable(word[0], 40)}' is not a count or an expert id; "
                "expected whole numbers from 0 up, separated by white space"
            )
        return int(word[0])

    groups = []
    for layer in range(trace.layers):
        if (word := next(words, None)) is None:
            break
        count = number(word, layer)
        if count > trace.experts:
            raise InputError(f"{name}: layer {layer}: count {count} is above the trace's {trace.experts} experts")
        groups.append(tuple(number(word, layer) for word in islice(words, count)))
        if len(groups[-1]) < count:
            raise InputError(f"{name}: layer {layer}: the count is {count}, but the file ends after {len(groups[-1])}")
    check_keep_map(groups, trace, name)
    return tuple(groups)


def check_keep_map(keep: KeepMap, trace: Trace, name: str = "keep map") -> None:
    if len(keep) < trace.layers:
        raise InputError(f"{name}: has groups for {counted(len(keep), 'layer')}, but the trace has {trace.layers}")
    for layer in range(trace.layers):
        seen = set()
        for expert in keep[layer]:
            if not 0 <= expert < trace.experts:
                raise InputError(
                    f"{name}: layer {layer}: expert id {expert} is out of range: there are {trace.experts} experts"
                )
            if expert in seen:
                raise InputError(f"{name}: layer {layer}: expert id {expert} appears twice")
            seen.add(expert)


def kept_experts(keep: KeepMap | None, trace: Trace, layer: int) -> Sequence[int]:
    return keep[layer] if keep is not None and len(keep[layer]) else range(trace.experts)
