"""A simulated engine that knows the true rows of its requests, and the model shapes and rounds that the cases use."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias, TypeVar

from servecheck.reference.dspk.profile import Profile

T = TypeVar("T")

_SMALL = Profile(
    hidden=4, tap_layer_ids=(37, 38, 39), noise_token_id=128799, vocab_size=129280, max_model_len=327680, window=8
)
SHAPES = (
    replace(_SMALL, max_rows_per_step=32),
    replace(
        _SMALL,
        hidden=5,
        tap_layer_ids=(9, 2),
        noise_token_id=7,
        vocab_size=1000,
        max_model_len=(1 << 32) - 2,
        num_spec=4,
        window=13,
        max_slots=5,
        max_rows_per_step=65,
        drafter_identity=bytes(range(32)),
        markov_identity=bytes(range(255, 223, -1)),
    ),
)
"""Two model shapes with small rows, for speed. They differ in every number that a client might hard-code."""
ODD_SHAPES = {
    "one-slot": replace(_SMALL, max_slots=1, max_rows_per_step=8, tap_layer_ids=(3,), hidden=1),
    "many-slots": replace(_SMALL, max_slots=36, max_rows_per_step=288, tap_layer_ids=(0, 1, 2, 3)),
    "long-window": replace(_SMALL, window=300, max_rows_per_step=1200),
    "large-vocabulary": replace(_SMALL, vocab_size=(1 << 31) - 2),
    "wide-rows": replace(_SMALL, hidden=5120),
}
DEPLOYED_SHAPE = replace(_SMALL, hidden=5120, window=128)
_SEEDS = 0, 1, -1, (1 << 63) - 1, -(1 << 63), (1 << 53) + 1, 1 << 32
_INTEGER_BOUNDARIES = 1 << 8, 1 << 15, 1 << 16, 1 << 24, 1 << 31
_FINITE = bytes(byte & 0xBF for byte in range(256))
"""A byte table that clears the top exponent bit of a bfloat16, so that random bytes become finite numbers."""


class RowPattern(Enum):
    """Where a round's rows lie relative to the slot's window. NEW and the patterns after it start a new request."""

    GROW = auto()
    REDO = auto()
    """The anchor position stays, and the last few rows before it are replaced."""
    ROLLBACK = auto()
    REWIND = auto()
    """A rollback to the start of the window, or to before it."""
    GAP = auto()
    PREFILL = auto()
    """At least W rows, which continue the window."""
    NEW = auto()
    """A prompt of W rows or more."""
    SHORT = auto()
    """A prompt of fewer than W rows."""
    HEIR = auto()
    """A prefix-cache hit whose rows start where the slot's previous request had rows, or where they ended."""
    FAR = auto()
    """A prefix-cache hit at a large position, such as just around a power of two."""


class RequestPlan(NamedTuple):
    kind: RowPattern = RowPattern.GROW
    draft: bool = True
    draw: bool = True
    """Whether the draft is to be sampled. Ignored in a greedy session, and if no draft is wanted."""


RoundPlan: TypeAlias = Mapping[int, RequestPlan]
"""What each slot does in one round, in the order of the round's requests."""


class RoundRequest(NamedTuple):
    """One request in one round."""

    slot: int
    request: str
    rows: list[bytes]
    anchor_pos: int
    anchor_token: int
    draft: bool
    seed: int | None

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "rows": b"".join(self.rows).hex(),
            "seed": None if self.seed is None else str(self.seed),
        }


@dataclass
class Request:
    name: str
    rows: dict[int, bytes] = field(default_factory=dict)
    """All rows of the request that were not rolled back, by position. A client may keep more than the last W."""
    lo: int = 0
    end: int = 0
    """If no STEP had failed, the worker would hold the positions from `lo` up to but excluding `end`."""


class SimulatedEngine:
    def __init__(self, profile: Profile, sampled: bool, rng: random.Random) -> None:
        self.profile, self.random, self._sampled = profile, rng, sampled
        self._row_random = random.Random(rng.random())
        """Generates the rows' bytes, which must differ even when a round is repeated by resetting `random`."""
        self.requests: dict[int, Request] = {}
        self.asks: dict[int, RoundRequest] = {}
        """The latest request of each slot."""
        self._requests_started = [0] * profile.max_slots

    def ask(self, slot: int, move: RequestPlan) -> RoundRequest:
        """Advance the slot by one round, and return the request to hand to the client."""
        profile, rng, old = self.profile, self.random, self.requests.get(slot)
        first, count = self._place(move.kind, old or Request(""))
        is_new = move.kind.value >= RowPattern.NEW.value
        if first + count > profile.max_model_len:
            first, is_new = profile.max_model_len - 3 * profile.window - count, True
        if old is None or is_new:
            self._requests_started[slot] += 1  # names are reused, as when a preempted request returns
            self.requests[slot] = Request(f"request-{slot}-{self._requests_started[slot] % 3}")
        request, rows = self.requests[slot], [self._row() for _ in range(count)]
        joins = bool(request.rows) and first <= request.end
        if first < request.end:
            request.rows = {position: row for position, row in request.rows.items() if position < first}
        request.rows.update(enumerate(rows, first))
        request.end = first + count
        request.lo = max(min(request.lo, first) if joins else first, request.end - profile.window)
        token = rng.randrange(profile.vocab_size) if rng.random() < 0.8 else rng.choice((0, profile.vocab_size - 1))
        seed = None
        if self._sampled and move.draft and move.draw:
            seed = rng.choice(_SEEDS) if rng.random() < 0.5 else rng.getrandbits(64) - (1 << 63)
        self.asks[slot] = RoundRequest(slot, request.name, rows, request.end, token, move.draft, seed)
        return self.asks[slot]

    def _row(self) -> bytes:
        size = self.profile.row_bytes
        return self._row_random.randbytes(size).translate(_FINITE) if self._row_random.random() > 0.02 else bytes(size)

    def _place(self, kind: RowPattern, old: Request) -> tuple[int, int]:
        """Choose the position of the first row and the number of rows."""
        rng, window, longest = self.random, self.profile.window, self.profile.max_model_len
        few, many = rng.choice((1, 1, 2, 3, self.profile.num_spec + 1)), window + rng.choice((0, 1, 2, window + 3))
        some = many if rng.random() < 0.15 else few
        inside = rng.randint(min(old.lo + 1, old.end), max(old.end - 1, min(old.lo + 1, old.end)))
        match kind:
            case RowPattern.GROW:
                first, count = old.end, few
            case RowPattern.REDO:
                first, count = old.end - few, few
            case RowPattern.ROLLBACK:
                first, count = min(inside, old.end - 1), some
            case RowPattern.REWIND:
                first, count = old.lo - rng.choice((0, 1, 2, window + 1)), few
            case RowPattern.GAP:
                first, count = old.end + rng.choice((1, 1, 2, window, 1 << 16)), some
            case RowPattern.PREFILL:
                first, count = old.end, many
            case RowPattern.NEW:
                first, count = 0, many
            case RowPattern.SHORT:
                first, count = 0, min(few, window - 1)
            case RowPattern.HEIR:
                first, count = rng.choice((old.end, old.end, inside)), few
            case RowPattern.FAR:
                count = rng.choice((few, many))
                ends = [mark + rng.randint(-2, count) for mark in _INTEGER_BOUNDARIES if mark < longest]
                first = rng.choice((*ends[-3:], longest - 2 * window, longest)) - count
        return max(0, first), count


def same_for(slots: Sequence[int], kind: RowPattern = RowPattern.GROW, *, draft: bool = True) -> dict[int, RequestPlan]:
    """A round with the same pattern in each slot. Every second request wants a sampled draft."""
    return {slot: RequestPlan(kind, draft, draw=index % 2 == 0) for index, slot in enumerate(slots)}


def shuffled_forever(rng: random.Random, items: Sequence[T]) -> Iterator[T]:
    """Yield the items in random order, again and again."""
    return itertools.chain.from_iterable(rng.sample(items, len(items)) for _ in itertools.count())
