"""Traces on which an error in the last bit of a score changes the number of misses.

Each trace holds many near-ties between two experts. The first expert gets a single credit. The second is picked about a
dozen times during the 4,000 tokens before, at moments chosen so that its score is equal, or differs only in the last
bits. Both are then cached, one has to be evicted, and the next token picks the one that the spec says stays. A correct
simulator hits every time, so rounding errors can only add misses, and never cancel out.
"""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby
from random import Random

from servecheck.reference.cache import Options, Policy, Record
from servecheck.reference.cache.model import LayerCache
from servecheck.spec.cache.layouts import DEFAULT_TOP_K
from servecheck.vectors.cache.traces import LOGITS, below, shuffled, trace_bytes

CAPACITY = DEFAULT_TOP_K + 2
# Experts 0 to 9 are picked so often that they stay cached, and expert 10 is picked to force an eviction. The next ids
# fill the records as runners-up, and the ids after those form the tied pairs.
_EVICTOR = DEFAULT_TOP_K
_TOKENS_PER_TIE = 6
_GAP_TOKENS = 30
"""Tokens between the second expert's last pick and the first one's credit, so that errors in the weight add up."""


def near_tie_trace(
    policy: Policy, start: int, ties: int, top_m: int, logits: str = "smooth", stagger: bool = False
) -> tuple[bytes, list[list[int]]]:
    """A trace file and its `repeat`. With `stagger`, the single credit comes after both experts are picked at once."""
    random, options = Random(f"duels {policy.value} {start} {logits}"), Options(CAPACITY, policy)
    end, first_tied_id = start + ties * _TOKENS_PER_TIE, top_m + 1
    weights = _exact_weights(options, end)
    extra_picks: dict[int, list[int]] = defaultdict(list)
    credit_records: dict[int, Record] = {}
    pair_to_check: dict[int, Sequence[int]] = {}
    for tie, token in enumerate(range(start, end, _TOKENS_PER_TIE)):
        pair = first, second = shuffled(random, (first_tied_id + 2 * tie, first_tied_id + 2 * tie + 1))
        credited_at, together_at = (token + 1, token) if stagger else (token, token + 1)
        ids = list(_record((), top_m).ids)
        ids[DEFAULT_TOP_K - 1 + below(random, top_m - DEFAULT_TOP_K)] = first
        credit_records[credited_at] = Record(ids, sorted(LOGITS[logits](random, top_m), reverse=True))
        credit = dict(LayerCache(options).credits(credit_records[credited_at], ids[:DEFAULT_TOP_K])).get(first, 0.0)
        missing_score = Fraction(credit) * weights[credited_at]
        for early in range(start - 1 if stagger else start - _GAP_TOKENS, start - 4000, -1):
            if weights[early] <= missing_score and len(extra_picks[early]) < DEFAULT_TOP_K - 2:
                extra_picks[early].append(second)
                missing_score -= weights[early]
        extra_picks[together_at], extra_picks[token + 2], pair_to_check[token + 3] = pair, [_EVICTOR], pair

    cache, records = LayerCache(options), []
    for token in range(end):
        still_cached = [each for each in pair_to_check.get(token, ()) if each in cache.cached]
        records.append(credit_records.get(token) or _record(still_cached or extra_picks[token], top_m))
        cache.step(records[-1])
    return _compressed(records, first_tied_id + 2 * ties)


def _record(extra_picks: Sequence[int], top_m: int) -> Record:
    """A record that picks these experts and the lowest ids. Its logits are equal, so each pick's credit is 1."""
    usual_picks, runners_up = range(DEFAULT_TOP_K - len(extra_picks)), range(_EVICTOR + 1, top_m + 1)
    return Record((*usual_picks, *extra_picks, *runners_up), (0.0,) * top_m)


def _exact_weights(options: Options, tokens: int) -> list[Fraction]:
    """The weight of a credit at each token, as an exact fraction, with the simulator's rescaling undone."""
    cache, unit, weights = LayerCache(options), Fraction(1), []
    for _ in range(tokens):
        grown = cache.weight * (1.0 / options.decay)
        cache.grow_weight()
        if cache.weight != grown:
            unit /= Fraction(1.0 / grown)
        weights.append(Fraction(cache.weight) * unit)
    return weights


def _compressed(records: Sequence[Record], experts: int) -> tuple[bytes, list[list[int]]]:
    """A file with each distinct record once, and the `repeat` that expands it to `records`."""
    places: dict[tuple[tuple[int, ...], tuple[float, ...]], int] = {}
    repeat: list[list[int]] = []
    for (ids, logits), run in groupby(records):
        place, times = places.setdefault((tuple(ids), tuple(logits)), len(places)), len(list(run))
        if repeat and times == repeat[-1][2] == 1 and place == sum(repeat[-1][:2]):
            repeat[-1][1] += 1
        else:
            repeat.append([place, 1, times])
    return trace_bytes([[Record(*each)] for each in places], experts, tokens=len(records)), repeat
