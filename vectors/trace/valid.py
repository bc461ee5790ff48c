"""Valid traces. There are few, each with many edge cases, because a preparer takes seconds to start."""

import math
from collections.abc import Iterator
from typing import Any

from servecheck.vectors.store import Vector
from servecheck.vectors.trace.builder import TraceBuilder, words
from servecheck.vectors.trace.tokenizer import CONFIG_ONLY_TOKEN

AWKWARD_TEXTS = (
    "a\n\n",
    "a\n\nb",
    "  Spaces at Both Ends \t\n",
    " ",
    'a "quote", a \\ and a / \\n \\u0041 {0} %s',
    "line\r\nends\r\u2028\u2029\x85\x0b\x0c\x1c",
    "\x00\x1b\x7f",
    "\ufeffcaf\u00e9 cafe\u0301 \ufb01 \u00a0\u4f60\u597d \U0001f642",
    "<s>starts as the tokenizer would<pad>",
    "<|im_start|>user\nstill 12 in<|im_end|>\n<|im_start|>assistant\n",
    "<|im_start|>user\nstill 12 in<|im_end|>\n<|im_start|>assistant\n\nfiller<|im_end|>",
    "left  <|gap|>  right <|im_end",
)


def _add_block_edges(trace: TraceBuilder, runtime: int, source: int) -> None:
    for length in (source + 1, 1, runtime - 1, runtime, runtime + 1, source - 1, source, 2 * source, 3 * source + 2):
        trace.add(words(length, "shared"))
    trace.add(words(source + 1, "shared"))
    trace.add(words(source - 1, "shared") + "." + words(source, "forks"))
    trace.add("." + words(2 * source, "shared")[2:])
    trace.add(words(runtime, "repeated") * (2 * source // runtime))


def _add_length_limit(trace: TraceBuilder, limit: int) -> None:
    for total in (limit + 1, limit, limit - 1):
        trace.add(words(9, total), output_length=total - 9)
    trace.add(words(8, "one token out"), output_length=1)
    trace.add(words(8, "no output"), output_length=0)
    # A row is dropped by its stated lengths, and the contract checks must then ignore its other faults.
    trace.add(words(8, "too long"), input_length=limit, output_length=1, hash_ids=[0, 0, 0])
    trace.add(words(8, "wrong"), input_length=3, output_length=0, hash_ids=[0, 0])


def _add_sessions(trace: TraceBuilder) -> None:
    chat = trace.add(words(6, "chat"), chat_id=0)
    other = trace.add(words(6, "other"), chat_id=2**53 + 1, output_length=0)
    turns: list[dict[str, Any]] = [{}, {"output_length": 0}, {"sampling_u": 0.99}, {"output_length": 10**6}, {}, {}]
    for turn, fields in enumerate(turns):
        parent, chat = chat, trace.add(words(8 + turn, "chat"), parent_chat_id=chat, without="type", **fields)
    trace.add(words(7, "branch"), parent_chat_id=parent)
    trace.add(words(7, "other"), parent_chat_id=other)
    for absent in (1, 1, -2):
        orphan = trace.add(words(6, "orphan"), parent_chat_id=absent, session_id=99, turn=1)
    trace.add(words(7, "orphan"), parent_chat_id=orphan)


def _defaults() -> Vector:
    trace = TraceBuilder("0.5")
    _add_block_edges(trace, 16, 64)
    _add_length_limit(trace, 40960)
    _add_sessions(trace)
    for sampling_u in (math.nextafter(0.5, 1), 0.5, math.nextafter(0.5, 0), 0, 1):
        trace.add(words(18, sampling_u), sampling_u=sampling_u)
    for time in (10, 10, 0, 1e-07, 0.1 + 0.2, 599.1234567890126, 600, 1766664000.123456, 1e16, -1.5, 5e-13):
        trace.add(words(6, "time"), timestamp=time)
    for text in AWKWARD_TEXTS:
        trace.add(text)
    trace.add(words(17, "last"))
    catches = "a wrong default, or an off-by-one error at a block edge, the length limit or a threshold"
    return trace.bundle("defaults", ["trace.command.succeeds"], catches)


def _options() -> Vector:
    fine = 0.1234567890126543
    trace = TraceBuilder(
        *("1", "0.5", "0", repr(fine), "0.50", "1e-5", "0.75", "0.7500001"),
        served_model_name='Org/Mod\u00e8le "7B"',
        max_model_len=60,
        source_block_size=15,
        runtime_block_size=5,
        batch_size=3,
    )
    for sampling_u in (1, 0, 5e-324, 1e-5, fine, math.nextafter(fine, 1), 0.5, 0.75, 0.75000005, 0.999999):
        trace.add(words(7, sampling_u), sampling_u=sampling_u)
    _add_length_limit(trace, 60)
    _add_block_edges(trace, 5, 15)
    trace.add(words(59, "longest"), output_length=1, sampling_u=0.9)
    trace.add(words(60, "longest"), output_length=1)
    trace.add(words(6, "last"), sampling_u=0.8)
    catches = "an ignored option, a lost last batch, or thresholds that are misnamed, repeated or out of order"
    return trace.bundle("options", ["trace.command.succeeds"], catches)


def _smallest() -> Vector:
    trace = TraceBuilder("0.5", "0.125", "1", max_model_len=9, source_block_size=1, runtime_block_size=1, batch_size=1)
    trace.add(words(7, "smallest"), output_length=2)
    trace.add("")
    trace.add(words(2, "negative"), hash_ids=[-1, -(2**63)], sampling_u=0.75)
    catches = "a refusal of sizes of 1, of an empty prompt, or of a threshold that selects nothing"
    return trace.bundle("smallest", ["trace.command.succeeds"], catches)


def _nothing_eligible() -> Vector:
    trace = TraceBuilder("1", max_model_len=1)
    trace.add(words(6, "dropped"), output_length=1)
    catches = "a crash when no prompt is left to tokenise; a preparer should refuse, but may write this empty bundle"
    return trace.bundle("nothing-eligible", ["trace.input.nothing-eligible"], catches)


def bundles() -> list[Vector]:
    return [_defaults(), _options(), _smallest(), _nothing_eligible()]


def special_bundles() -> Iterator[Vector]:
    """Traces that each test one rule, so that a failure points to that rule."""
    trace = TraceBuilder("0.5", "1")
    chat = trace.add(AWKWARD_TEXTS[7] + words(20, "plain"))
    trace.add(words(6, "plain"), output_length=0)
    trace.add(words(70, "plain"), parent_chat_id=chat, sampling_u=0.75)
    trace.add(AWKWARD_TEXTS[5])
    yield trace.bundle("plain", ["trace.input.saved-forms"], "rows that change with the way the file is saved or read")

    trace = TraceBuilder("1")
    for chat, parent in ((5, 4), (3, 2), (4, 3), (6, 5), (2, 1), (1, -1), (13, 12), (12, 11)):
        trace.add(words(6, chat), chat_id=chat, parent_chat_id=parent, output_length=int(chat != 2))
    yield trace.bundle("child-first", ["trace.session.any-order"], "sessions that are resolved in one pass")

    trace = TraceBuilder("0.5", "1")
    chat = trace.add(words(40, "dated"), timestamp=1_766_664_010.5, sampling_u=0.75)
    trace.add(words(20, "undated"), timestamp=1_766_664_000.25)
    trace.add(words(50, "dated"), timestamp=1_766_664_030, parent_chat_id=chat)
    rules = ["trace.privacy.opaque-ids", "trace.privacy.anonymous"]
    yield trace.bundle("dated", rules, "hashes, chat ids or dates in the public half")

    trace = TraceBuilder("1")
    trace.add(f"call{CONFIG_ONLY_TOKEN} now")
    yield trace.bundle("config-token", ["trace.identity.tokens"], "tokenizer.json used without tokenizer_config.json")

    trace = TraceBuilder("1", max_model_len=20)
    trace.add(words(6, "whole"), chat_id=4.0, parent_chat_id=-1.0, input_length=6.0, output_length=3.0)
    trace.add(words(7, "whole"), chat_id=5, parent_chat_id=4.0)
    trace.add(words(9, "whole"), parent_chat_id=3.0)
    trace.add(words(8, "negative"), output_length=-1)
    catches = "6.0 copied into the files, or a request for -1 tokens; refusing this trace is right too"
    yield trace.bundle("tolerated", ["trace.input.fields"], catches)
