"""Traces that are too large to store, or that depend on the seed."""

import random
from functools import lru_cache

from servecheck.spec.trace.layouts import MAX_BLOCK_SIZE
from servecheck.vectors.store import Vector
from servecheck.vectors.trace.builder import TraceBuilder, words
from servecheck.vectors.trace.valid import AWKWARD_TEXTS

_DEEP_SESSION_TURNS = 1100  # more than Python's recursion limit


@lru_cache(maxsize=1)
def conversations(seed: int, effort: int) -> Vector:
    """Chats that grow and branch, one very deep session, and one prompt that takes every file past a megabyte."""
    rng = random.Random(f"{seed}:trace:conversations")
    runtime, thresholds = rng.choice((2, 3)), [rng.random() for _ in range(2)]
    trace = TraceBuilder(
        *map(repr, [*thresholds, 1]),
        max_model_len=100_000,
        runtime_block_size=runtime,
        source_block_size=runtime * rng.randint(5, 9),
        batch_size=rng.randint(20, 300),
    )
    chats = [(-1, words(rng.randint(6, 40), rng.random())) for _ in range(3)]
    for _ in range(120 * effort):
        parent, history = rng.choice(chats[:3] + chats[-20:])
        parts = (rng.choice((words(rng.randint(1, 9), rng.random()), rng.choice(AWKWARD_TEXTS))) for _ in range(2))
        prompt = history + "".join(parts)
        chat = trace.add(
            prompt,
            parent_chat_id=parent,
            timestamp=rng.uniform(0, 600),
            output_length=rng.choice((0, 1, 200, 5000, 70_000, 100_000)),
            sampling_u=rng.choice((rng.random(), rng.random(), *thresholds)),
        )
        if len(prompt) < 600:
            chats.append((chat, prompt))
    trace.add(words(82_000, "long"), sampling_u=1, padding="." * (1 << 20))
    chat = -1
    for _ in range(_DEEP_SESSION_TURNS):
        chat = trace.add(words(1, "deep"), parent_chat_id=chat, sampling_u=1)
    return trace.bundle("conversations", ["trace.command.succeeds"], "faults that show only on large or random input")


@lru_cache(maxsize=1)
def widest_blocks() -> Vector:
    trace = TraceBuilder("1", max_model_len=70_000, source_block_size=MAX_BLOCK_SIZE, runtime_block_size=MAX_BLOCK_SIZE)
    trace.add(words(MAX_BLOCK_SIZE + 258, "wide"))
    return trace.bundle(
        "widest-blocks", ["trace.command.succeeds"], "a block's token count that is signed, or kept in one byte"
    )


def dated_chats(wording: object) -> Vector:
    """Chats of two turns, with dates as their times. `wording` changes only the words and the source ids."""
    trace, id_offset = TraceBuilder("0.5", "1"), random.Random(f"{wording}").getrandbits(40)
    for chat in range(60):
        # Each chat's first block is its own, except that every other chat begins with the same system prompt.
        prompt, parent = words(32, f"{wording} system") if chat % 2 else "", -1
        for turn, length in enumerate((37, 43)):
            prompt += words(length, f"{wording} {chat} {turn}")
            parent = trace.add(
                prompt,
                parent_chat_id=parent,
                timestamp=1_766_664_000.25 + 7 * chat + turn,
                hash_ids=[source_id + id_offset for source_id in trace.hash_ids(prompt)],
                sampling_u=0.75 if chat % 3 == 2 else 0.25,
            )
    return trace.bundle("reworded", ["trace.privacy.opaque-ids"], "public ids that are computed from the text")
