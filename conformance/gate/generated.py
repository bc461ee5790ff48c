"""Bundles with sizes and times that no vector has."""

from random import Random

from servecheck.vectors.gate.packing import SCHEMAS, valid
from servecheck.vectors.store import Vector


def valid_bundle(random: Random, index: int) -> tuple[Vector, str]:
    """A bundle, and its shape in words. `index` takes the gate schemas in turn."""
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
    vector = valid("generated", "valid", "figures that fit the vectors only", binary=index % 2 == 1, **shape)
    return vector, f"a generated bundle with {shape}"
