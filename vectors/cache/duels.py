"""Traces that notice the last bit of a score.

In a duel, a challenger gets one credit. Its rival gets the same score, to the last bit or nearly, from a dozen picks
spread over the 4,000 tokens before. Both are then cached, one must go, and the next token asks for the one that
stayed. So the right simulator hits in every duel, and a wrong one can only lose: its errors never cancel.
"""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby
from random import Random

from servecheck.reference.cache import Options, Policy, Record
from servecheck.reference.cache.model import LayerCache
from servecheck.spec.cache.constants import DEFAULT_TOP_K
from servecheck.vectors.cache.traces import LOGITS, below, shuffled, trace_bytes

CAPACITY = DEFAULT_TOP_K + 2
# Ids: ten regulars, whose scores keep them cached; the intruder, who forces an eviction; spares; then the duellists.
_INTRUDER = DEFAULT_TOP_K
_SPACING = 6
_HEAD_START = 30
"""Tokens between the rival's last early pick and the challenger's credit, for roundings of the weight to add up."""


def duel_trace(
    policy: Policy, start: int, duels: int, top_m: int, logits: str = "smooth", stagger: bool = False
) -> tuple[bytes, list[list[int]]]:
    """An asset and its `repeat`. With `stagger`, the credit comes last, on top of a score that both share."""
    random, options = Random(f"duels {policy.value} {start} {logits}"), Options(CAPACITY, policy)
    end, first_duellist = start + duels * _SPACING, top_m + 1
    worth = _worths(options, end)
    guests: dict[int, list[int]] = defaultdict(list)
    challenges: dict[int, Record] = {}
    verdicts: dict[int, Sequence[int]] = {}
    for duel, token in enumerate(range(start, end, _SPACING)):
        pair = challenger, rival = shuffled(random, (first_duellist + 2 * duel, first_duellist + 2 * duel + 1))
        challenged, joined = (token + 1, token) if stagger else (token, token + 1)
        ids = list(_record((), top_m).ids)
        ids[DEFAULT_TOP_K - 1 + below(random, top_m - DEFAULT_TOP_K)] = challenger
        challenges[challenged] = Record(ids, sorted(LOGITS[logits](random, top_m), reverse=True))
        credit = dict(LayerCache(options).credits(challenges[challenged], ids[:DEFAULT_TOP_K])).get(challenger, 0.0)
        owed = Fraction(credit) * worth[challenged]
        for early in range(start - 1 if stagger else start - _HEAD_START, start - 4000, -1):
            if worth[early] <= owed and len(guests[early]) < DEFAULT_TOP_K - 2:
                guests[early].append(rival)
                owed -= worth[early]
        guests[joined], guests[token + 2], verdicts[token + 3] = pair, [_INTRUDER], pair

    cache, records = LayerCache(options), []
    for token in range(end):
        survivors = [each for each in verdicts.get(token, ()) if each in cache.cached]
        records.append(challenges.get(token) or _record(survivors or guests[token], top_m))
        cache.step(records[-1])
    return _compressed(records, first_duellist + 2 * duels)


def _record(guests: Sequence[int], top_m: int) -> Record:
    """Equal logits, so that every policy credits each pick with exactly 1."""
    regulars, spares = range(DEFAULT_TOP_K - len(guests)), range(_INTRUDER + 1, top_m + 1)
    return Record((*regulars, *guests, *spares), (0.0,) * top_m)


def _worths(options: Options, tokens: int) -> list[Fraction]:
    """What a credit of 1 is worth at each token, exactly, in the units of the first."""
    cache, unit, worths = LayerCache(options), Fraction(1), []
    for _ in range(tokens):
        grown = cache.weight * (1.0 / options.decay)
        cache.grow_weight()
        if cache.weight != grown:
            unit /= Fraction(1.0 / grown)
        worths.append(Fraction(cache.weight) * unit)
    return worths


def _compressed(records: Sequence[Record], experts: int) -> tuple[bytes, list[list[int]]]:
    places: dict[tuple[tuple[int, ...], tuple[float, ...]], int] = {}
    repeat: list[list[int]] = []
    for (ids, logits), run in groupby(records):
        place, times = places.setdefault((tuple(ids), tuple(logits)), len(places)), len(list(run))
        if repeat and times == repeat[-1][2] == 1 and place == sum(repeat[-1][:2]):
            repeat[-1][1] += 1
        else:
            repeat.append([place, 1, times])
    return trace_bytes([[Record(*each)] for each in places], experts, tokens=len(records)), repeat
