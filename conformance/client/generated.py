"""A made-up engine, which knows the true rows of its requests; and the shapes and batches that it is tried with."""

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
"""Rows are small, so that a round is quick. The second differs in every number that a client could take for fixed."""
ODD_SHAPES = {
    "one-slot": replace(_SMALL, max_slots=1, max_rows_per_step=8, tap_layer_ids=(3,), hidden=1),
    "many-slots": replace(_SMALL, max_slots=36, max_rows_per_step=288, tap_layer_ids=(0, 1, 2, 3)),
    "long-window": replace(_SMALL, window=300, max_rows_per_step=1200),
    "large-vocabulary": replace(_SMALL, vocab_size=(1 << 31) - 2),
    "wide-rows": replace(_SMALL, hidden=5120),
}
DEPLOYED_SHAPE = replace(_SMALL, hidden=5120, window=128)
_SEEDS = 0, 1, -1, (1 << 63) - 1, -(1 << 63), (1 << 53) + 1, 1 << 32
_LANDMARKS = 1 << 8, 1 << 15, 1 << 16, 1 << 24, 1 << 31
_FINITE = bytes(byte & 0xBF for byte in range(256))
"""Without the top bit of its exponent, a bfloat16 is finite."""


class Kind(Enum):
    """Where a round's rows lie. From NEW on, they are another request's."""

    GROW = auto()
    REDO = auto()
    """The same anchor again, with other rows before it."""
    ROLLBACK = auto()
    REWIND = auto()
    """A rollback to the window's start, or beyond it."""
    GAP = auto()
    PREFILL = auto()
    """W rows or more."""
    NEW = auto()
    """A prompt of W rows or more."""
    SHORT = auto()
    """A prompt of fewer."""
    HEIR = auto()
    """A hit in the prefix cache whose rows would fit onto the last request's."""
    FAR = auto()
    """A hit in the prefix cache at a large position."""


class Move(NamedTuple):
    kind: Kind = Kind.GROW
    draft: bool = True
    draw: bool = True
    """It counts only for a draft in a sampled session."""


Batch: TypeAlias = Mapping[int, Move]
"""A round's moves by slot, in the order of its requests."""


class Ask(NamedTuple):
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
    """Every row that is still true, by position. A client may keep more of them than it has to."""
    lo: int = 0
    end: int = 0
    """Had nothing failed, the worker would hold the positions [lo, end)."""


class Engine:
    def __init__(self, profile: Profile, sampled: bool, rng: random.Random) -> None:
        self.profile, self.random, self._sampled = profile, rng, sampled
        self._noise = random.Random(rng.random())
        """For the rows, which stay fresh when `random` is wound back."""
        self.requests: dict[int, Request] = {}
        self.asks: dict[int, Ask] = {}
        """Each slot's latest."""
        self._turns = [0] * profile.max_slots

    def ask(self, slot: int, move: Move) -> Ask:
        profile, rng, old = self.profile, self.random, self.requests.get(slot)
        first, count = self._place(move.kind, old or Request(""))
        is_new = move.kind.value >= Kind.NEW.value
        if first + count > profile.max_model_len:
            first, is_new = profile.max_model_len - 3 * profile.window - count, True
        if old is None or is_new:
            self._turns[slot] += 1  # a name comes back, as that of a request that was preempted does
            self.requests[slot] = Request(f"request-{slot}-{self._turns[slot] % 3}")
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
        self.asks[slot] = Ask(slot, request.name, rows, request.end, token, move.draft, seed)
        return self.asks[slot]

    def _row(self) -> bytes:
        size = self.profile.row_bytes
        return self._noise.randbytes(size).translate(_FINITE) if self._noise.random() > 0.02 else bytes(size)

    def _place(self, kind: Kind, old: Request) -> tuple[int, int]:
        """The first position, and the count of rows."""
        rng, window, longest = self.random, self.profile.window, self.profile.max_model_len
        few, many = rng.choice((1, 1, 2, 3, self.profile.num_spec + 1)), window + rng.choice((0, 1, 2, window + 3))
        some = many if rng.random() < 0.15 else few
        inside = rng.randint(min(old.lo + 1, old.end), max(old.end - 1, min(old.lo + 1, old.end)))
        match kind:
            case Kind.GROW:
                first, count = old.end, few
            case Kind.REDO:
                first, count = old.end - few, few
            case Kind.ROLLBACK:
                first, count = min(inside, old.end - 1), some
            case Kind.REWIND:
                first, count = old.lo - rng.choice((0, 1, 2, window + 1)), few
            case Kind.GAP:
                first, count = old.end + rng.choice((1, 1, 2, window, 1 << 16)), some
            case Kind.PREFILL:
                first, count = old.end, many
            case Kind.NEW:
                first, count = 0, many
            case Kind.SHORT:
                first, count = 0, min(few, window - 1)
            case Kind.HEIR:
                first, count = rng.choice((old.end, old.end, inside)), few
            case Kind.FAR:
                count = rng.choice((few, many))
                ends = [mark + rng.randint(-2, count) for mark in _LANDMARKS if mark < longest]
                first = rng.choice((*ends[-3:], longest - 2 * window, longest)) - count
        return max(0, first), count


def alike(slots: Sequence[int], kind: Kind = Kind.GROW, *, draft: bool = True) -> dict[int, Move]:
    """The same for each slot. Every other request wants a draw."""
    return {slot: Move(kind, draft, draw=index % 2 == 0) for index, slot in enumerate(slots)}


def deck(rng: random.Random, cards: Sequence[T]) -> Iterator[T]:
    """Without end, and each card once before any comes again."""
    return itertools.chain.from_iterable(rng.sample(cards, len(cards)) for _ in itertools.count())


def mixed(rng: random.Random, slots: Sequence[int]) -> dict[int, Move]:
    """Any move for each slot, though half of them only grow."""
    kinds = [*Kind, *[Kind.GROW] * (len(Kind) - 2)]
    return {slot: Move(rng.choice(kinds), rng.random() < 0.8, rng.random() < 0.3) for slot in slots}
