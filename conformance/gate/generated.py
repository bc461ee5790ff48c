"""Generates valid bundles with random sizes and times, to catch a checker that only handles the stored vectors."""

from random import Random

from servecheck.vectors.gate.packing import SCHEMAS, valid
from servecheck.vectors.store import Vector


def valid_bundle(random: Random, index: int) -> tuple[Vector, str]:
    """A random valid bundle and its description. Consecutive values of `index` cycle through the gate schemas."""
    prompt, appended, limit = random.randint(100, 200_000), random.randint(1, 500), random.randint(1, 300)
    shape = {
        "schema": SCHEMAS[index % len(SCHEMAS)],
        "prompt_tokens": prompt,
        "appended": appended,
        "max_tokens": limit,
        "context": prompt + appended + limit + random.randint(0, 50_000),
        "cold_seconds": tuple(round(random.uniform(5, 400), 6) for _ in range(3)),
        "prefix_seconds": tuple(round(random.uniform(0.1, 3), 6) for _ in range(3)),
    }
    vector = valid(
        "generated", "valid", "hard-coding the figures of the stored vectors", binary=index % 2 == 1, **shape
    )
    return vector, f"a generated bundle with {shape}"
