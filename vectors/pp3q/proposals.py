"""Vectors from logits to q. The counts come from decimal arithmetic, which is the same on every machine."""

import decimal
import math
import struct
from collections.abc import Iterator, Sequence
from fractions import Fraction

from servecheck.spec.pp3q.layouts import MASS, SUPPORT, TEMPERATURE
from servecheck.vectors.store import Vector

_RULES = "pp3q.q.dyadic", "pp3q.q.sum", "pp3q.q.ascending"
_DIGITS = decimal.Context(prec=40)


def _f32(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<f", value))[0])


def proposal(logits: Sequence[float]) -> dict[int, int]:
    """The probability of each of the 32 likeliest ids, in tickets: whole multiples of 2^-24."""
    best = sorted(range(len(logits)), key=lambda token: (-logits[token], token))[:SUPPORT]
    scaled = [_f32(_f32(logits[token] - logits[best[0]]) / _f32(TEMPERATURE)) for token in best]
    weights = [Fraction(_f32(float(_DIGITS.exp(decimal.Decimal(value))))) for value in scaled]
    total = Fraction(float(sum(weights)))  # the sum and each share are rounded to f64
    counts = [math.floor(float(weight / total) * MASS) for weight in weights]
    counts[0] += MASS - sum(counts)
    return dict(sorted(zip(best, counts, strict=True)))


def vectors() -> Iterator[Vector]:
    out, far = -math.inf, -1000.0
    # In a case marked exact, each exp is exactly 0 or 1, so the result does not depend on how exp is rounded.
    cases: tuple[tuple[str, str, bool, list[float]], ...] = (
        ("all-equal", "Ties given to the higher id.", True, [1.5] * 40),
        ("certain", "Dropping ids whose probability rounds to 0.", True, [far] * 35 + [0.0] + [far] * 4),
        (
            "three-way-tie",
            "Rounding to nearest, or a remainder not given to the best id.",
            True,
            [far, 2, far, 2, 2] + [far] * 35,
        ),
        ("ruled-out", "NaN from a logit of minus infinity.", True, [out] * 33 + [3.0, out, 3.0]),
        (
            "large-logits",
            "Overflow from not subtracting the largest logit before exp.",
            True,
            [0.0] * 33 + [30000.0] * 7,
        ),
        ("temperature", "Another temperature, or one that multiplies.", False, [0.0, 1.0] + [far] * 30),
        ("rising", "Giving the rounding remainder to the lowest id.", False, [token / 8 for token in range(48)]),
        ("scattered", "Ids in the order of their logits.", False, [(token * 37 % 64) / 4 - 9 for token in range(64)]),
        ("tie-at-the-edge", "A tie for the last place given to the higher id.", False, [0.0] * 9 + [1.0] * 31),
        ("flat-tail", "A softmax over the whole vocabulary.", False, [0.0] * 100 + [0.25] * 32),
    )
    for name, catches, exact, logits in cases:
        tickets = proposal(logits)
        given = {"logits": [None if logit == out else logit for logit in logits]}
        yield Vector(name, _RULES, catches, given, {"ids": [*tickets], "tickets": [*tickets.values()], "exact": exact})
