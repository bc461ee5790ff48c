"""Builds router traces, and keep maps, which list the experts that are left in a pruned model.

It uses only `Random.random`, the one method that gives the same numbers in every Python version.
"""

from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import Any, TypeAlias

from servecheck.reference.cache import Record
from servecheck.reference.cache.q4rt.records import record_struct
from servecheck.spec.cache.layouts import BASIC_LAYERS, DEFAULT_TOP_K, FOOTER, HEADER, MIN_SPREAD

Tokens: TypeAlias = list[list[Record]]
Logits: TypeAlias = Callable[[Random, int], list[float]]
FP16_STEP = 1 / (1 << 24)
"""The step between subnormal fp16 values."""


def below(random: Random, limit: int) -> int:
    return int(random.random() * limit)


def shuffled(random: Random, values: Iterable[int]) -> list[int]:
    return sorted(values, key=lambda _: random.random())


def _grid(step: float, low: int, high: int) -> Logits:
    """Logits that are random multiples of `step`, from `low` to `high` steps."""
    return lambda random, count: [(low + below(random, high - low + 1)) * step for _ in range(count)]


def _wide(random: Random, count: int) -> list[float]:
    top = below(random, 40)
    return [(below(random, 4095) - 2047) * FP16_STEP * (1 << min(29, below(random, top + 1))) for _ in range(count)]


def _tiny(random: Random, count: int) -> list[float]:
    reach = 1 << below(random, 13)
    return _grid(FP16_STEP, -reach, reach)(random, count)


def _at_bonus_floor(random: Random, count: int) -> list[float]:
    """Ten equal logits, then others that lie just within, or just outside, the smallest bonus at λ = 1."""
    edge = int(MIN_SPREAD / FP16_STEP)
    return [0.0] * DEFAULT_TOP_K + _grid(FP16_STEP, -edge - 1, -edge)(random, count - DEFAULT_TOP_K)


def _tenths(random: Random, count: int) -> list[float]:
    """The best logit is 10 above the tenth, so with λ = 0.1 only rounding decides whether a runner-up beats a pick."""
    kth = below(random, 5) - 1
    spares = _grid(1.0, kth - 8, kth)(random, count - DEFAULT_TOP_K)
    return [kth + 10.0, *_grid(1.0, kth, kth + 3)(random, DEFAULT_TOP_K - 2), kth, *spares]


LOGITS: dict[str, Logits] = {
    "smooth": _grid(1 / 256, 1, 2047),
    "ties": _grid(0.5, -2, 2),
    "negative": _grid(1 / 64, -2047, -1),
    "mixed": _grid(1 / 512, -2047, 1023),
    "close": _grid(1 / 1024, 1024, 1036),
    "huge": _grid(32.0, -2047, 2047),
    "subnormal": _grid(FP16_STEP, -1023, 1023),
    "faint": _grid(FP16_STEP, -800, 800),
    "tiny": _tiny,
    "wide": _wide,
    "zeros": lambda random, count: [(0.0, -0.0, FP16_STEP, -FP16_STEP)[below(random, 4)] for _ in range(count)],
    "brink": _at_bonus_floor,
    "tenths": _tenths,
}


def random_tokens(
    random: Random, layers: int, experts: int, top_m: int, tokens: int, logits: str = "smooth", skew: float = 0.5
) -> Tokens:
    """Random records. Experts are ranked by a fixed popularity (weighted by `skew`) plus slowly changing noise."""
    columns = []
    for _ in range(layers):
        popularity, score = [skew * random.random() for _ in range(experts)], [0.0] * experts
        column = []
        for _ in range(tokens):
            score = [0.3 * old + base + random.random() for old, base in zip(score, popularity, strict=True)]
            ids = sorted(range(experts), key=score.__getitem__, reverse=True)[:top_m]
            column.append(Record(ids, sorted(LOGITS[logits](random, top_m), reverse=True)))
        columns.append(column)
    return [list(token) for token in zip(*columns, strict=True)]


def trace_bytes(records: Tokens, experts: int, /, top_k: int | None = None, **header: Any) -> bytes:
    """A file of these records, valid or not. `header` overrides its fields, and `top_k` adds a footer."""
    layers, top_m = len(records[0]), len(records[0][0].ids)
    shape = {"layers": layers, "experts": experts, "top_m": top_m, "tokens": len(records)}
    pack = record_struct(top_m).pack
    body = b"".join(pack(*ids, *logits) for token in records for ids, logits in token)
    return bytes(HEADER.build(shape | header) + body + (b"" if top_k is None else FOOTER.build({"top_k": top_k})))


def expanded(asset: bytes, repeat: Sequence[Sequence[int]] | None) -> bytes:
    """A vector's full trace. Each [first, count, times] in `repeat` repeats those tokens of the stored file."""
    if repeat is None:
        return asset
    header = HEADER.parse(asset)
    size, body = header.layers * record_struct(header.top_m).size, asset[HEADER.sizeof() :]
    runs = (body[first * size : (first + count) * size] * times for first, count, times in repeat)
    return asset[: HEADER.sizeof()] + b"".join(runs)


def keep_text(groups: Sequence[Sequence[int]], at_least: int = BASIC_LAYERS) -> str:
    """A keep map's text. It is padded to `at_least` groups, because some simulators always read 48 of them."""
    lines = [" ".join(map(str, [len(group), *group])) for group in groups]
    return "\n".join(lines + ["0"] * (at_least - len(groups))) + "\n"
