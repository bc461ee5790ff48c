"""Traces that fail a contract check, and traces and options that are refused."""

import math
from collections.abc import Iterator
from typing import Any

from servecheck.reference.trace.store.checks import HASH_COUNTS, LENGTHS, RUNTIME_TO_SOURCE, SOURCE_TO_RUNTIME
from servecheck.vectors.store import Vector
from servecheck.vectors.trace.builder import TraceBuilder, words

CHECK_RULES = {
    LENGTHS: "trace.checks.lengths",
    HASH_COUNTS: "trace.checks.hash-counts",
    SOURCE_TO_RUNTIME: "trace.checks.source-to-runtime",
    RUNTIME_TO_SOURCE: "trace.checks.runtime-to-source",
}
_VERDICT = "trace.checks.verdict"
_BASE = words(24, "base")


def _start_failing() -> tuple[TraceBuilder, list[int]]:
    """A trace with valid rows, then blank lines up to the marked line; and the three source ids of `_BASE`."""
    trace = TraceBuilder("0.5", source_block_size=8, runtime_block_size=2, batch_size=2)
    for text in (_BASE, words(6, "second"), words(9, "third")):
        trace.add(text)
    trace.skip_to_marked_line()
    return trace, trace.hash_ids(_BASE)


def failures() -> Iterator[Vector]:
    _, (first, second, third) = _start_failing()
    faults: dict[str, tuple[str, str, dict[str, Any]]] = {
        "length": (LENGTHS, _BASE, {"input_length": 25}),
        "hash-count": (HASH_COUNTS, _BASE, {"hash_ids": [first, second], "sampling_u": 0.75}),
        "source-to-runtime": (SOURCE_TO_RUNTIME, _BASE[:-2] + ".", {"hash_ids": [first, second, third]}),
        "runtime-to-source": (RUNTIME_TO_SOURCE, _BASE, {"hash_ids": [first, 77, third]}),
    }
    for id_, (check, text, fields) in faults.items():
        trace, _ = _start_failing()
        trace.add(text, **fields)
        trace.add(words(7, "after"))
        catches = "a check that is missing, or that does not fail the run by itself"
        yield trace.bundle(id_, [CHECK_RULES[check], _VERDICT], catches, **{check: 1})
    yield _many_failures()


def _many_failures() -> Vector:
    """Each comment says how many failures of which check its row adds."""
    trace, (first, second, third) = _start_failing()
    for stated in (23, 25, 1, 100, 16, 17, 18, 19, 20, 21):  # 10 lengths
        trace.add(_BASE, input_length=stated, sampling_u=0.75 if stated == 1 else 0.25)
    trace.add(_BASE, hash_ids=[first, second, third, 70])  # 1 hash count
    trace.add(_BASE, hash_ids=[])  # 1 hash count
    trace.add(_BASE, hash_ids=[first], input_length=8)  # 1 length, 1 hash count
    for _ in range(3):  # 2 source to runtime each time, since an id's first use defines it
        trace.add(words(16, "reused"), hash_ids=[first, second], sampling_u=0.75)
    trace.add(_BASE)
    trace.add(words(22, "base"), hash_ids=[first, second, third], input_length=21)  # 1 length, 1 source to runtime
    trace.add(words(8, "twice") * 2, hash_ids=[71, 71])  # 1 source to runtime
    for _ in range(3):  # 3 runtime to source each time
        trace.add(_BASE, hash_ids=[72, 73, 74], sampling_u=0.75)
    trace.add(_BASE)
    trace.add(words(9, "third"), hash_ids=[trace.hash_ids(words(8, "third"))[0], 75])  # 1 runtime to source
    trace.add(words(6, "second"), hash_ids=[third])  # 1 of each
    counts = {LENGTHS: 12, HASH_COUNTS: 3, SOURCE_TO_RUNTIME: 9, RUNTIME_TO_SOURCE: 11}
    catches = "failure counts that are swapped, capped, or taken over the wrong rows or blocks"
    return trace.bundle("many", [*CHECK_RULES.values(), _VERDICT], catches, **counts)


def _start_refused() -> TraceBuilder:
    trace = TraceBuilder("1")
    trace.add(words(6, "sound"), chat_id=1)
    trace.skip_to_marked_line()
    return trace


def _bad_rows() -> Iterator[Vector]:
    text = words(1, "bad")
    names = ("chat_id", "parent_chat_id", "timestamp", "input_length", "output_length", "hash_ids", "sampling_u")
    for field in (*names, "prompt"):
        trace = _start_refused()
        trace.add(text if field not in ("input_length", "hash_ids", "prompt") else "", without=field)
        yield trace.refused(
            f"no-{field.replace('_', '-')}",
            "trace.input.fields",
            "a missing field that is given a default value",
            field,
        )
    wrong: dict[str, tuple[str, Any]] = {
        "nan-time": ("timestamp", math.nan),
        "infinite-time": ("timestamp", math.inf),
        "nan-sampling-u": ("sampling_u", math.nan),
        "sampling-u-above-1": ("sampling_u", 1.001),
        "sampling-u-below-0": ("sampling_u", -0.001),
        "fractional-length": ("input_length", 1.9),
        "boolean-length": ("output_length", True),
        "string-chat-id": ("chat_id", "7"),
        "string-hash-ids": ("hash_ids", "5"),
        "null-prompt": ("prompt", None),
        "lone-surrogate": ("prompt", "\ud800"),
    }
    for id_, (field, value) in wrong.items():
        trace = _start_refused()
        trace.add(text, **{field: value})
        yield trace.refused(
            id_, "trace.input.fields", "a wrong value that is converted, copied to the output, or causes a crash", field
        )
    for id_, line in {"cut-line": '{"chat_id": 2, "parent_chat_id": -1, "timest', "not-an-object": "[2, -1]"}.items():
        trace = _start_refused()
        trace.add_line(line)
        yield trace.refused(id_, "trace.input.fields", "a bad line that is skipped or causes a crash", "")


def _bad_chats() -> Iterator[Vector]:
    trace = _start_refused()
    trace.add(words(6, "again"), chat_id=1, output_length=0)
    yield trace.refused(
        "repeated-chat-id",
        "trace.input.chats",
        "a repeated id that goes unnoticed because its row is dropped",
        "chat_id",
    )
    for id_, links in {"own-parent": [(2, 2)], "parent-cycle": [(5, 2), (2, 3), (3, 4), (4, 2)]}.items():
        trace = _start_refused()
        for chat, parent in links:
            trace.add(words(6, "cycle"), chat_id=chat, parent_chat_id=parent)
        yield trace.refused(id_, "trace.input.chats", "a cycle of parents that causes a hang or an arbitrary session")
    trace = TraceBuilder("1")
    trace.add_line("")
    yield trace.refused("no-rows", "trace.input.not-empty", "an empty bundle that passes")


def _bad_options() -> Iterator[Vector]:
    builders = {
        "no-threshold": TraceBuilder(),
        "threshold-above-1": TraceBuilder("1.001", "0.5"),
        "threshold-below-0": TraceBuilder("0.5", "-0.001"),
        "threshold-nan": TraceBuilder("nan"),
        "thresholds-share-a-name": TraceBuilder("0.1", "0.1000000000001"),
        "block-sizes-do-not-divide": TraceBuilder("1", source_block_size=24),
        "source-block-smaller": TraceBuilder("1", source_block_size=8),
        "source-block-0": TraceBuilder("1", source_block_size=0),
        "runtime-block-0": TraceBuilder("1", runtime_block_size=0),
        "runtime-block-negative": TraceBuilder("1", runtime_block_size=-16),
        "runtime-block-65536": TraceBuilder("1", source_block_size=65536, runtime_block_size=65536),
        "max-model-len-0": TraceBuilder("1", max_model_len=0),
        "batch-negative": TraceBuilder("1", batch_size=-1),
    }
    for id_, trace in builders.items():
        # An empty prompt is valid with any block size, so only the check of the option can stop the run.
        trace.add("", output_length=1, hash_ids=[])
        yield trace.refused(id_, "trace.command.bad-options", "an option that is not checked")


def refusals() -> list[Vector]:
    return [*_bad_rows(), *_bad_chats(), *_bad_options()]
