"""Plays of one history that differ in some data and in no shape, so that only a repeat's noise lies between them.

If a worker repeats exactly, any difference is an effect. If not, an effect must stand out from the noise.
"""

import math
import statistics
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from servecheck.conformance.cases import fail
from servecheck.conformance.dspk.drafts.comparison import DEAD_DATA_RULE, require_agreement
from servecheck.conformance.dspk.drafts.distance import in_words, shown, whereabouts, widest
from servecheck.conformance.dspk.drafts.noise import Noise, Pair, noise_of
from servecheck.conformance.dspk.drafts.script import UNCHANGED, Change, History, Place, Script, other_row, play
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.conformance.evidence.sequential import ODDS, Bet

_SUSPICIOUS = 2.5
"""A distance that repeats reach about once in ten, as a multiple of their typical one."""
SEEN, _SILENT = 1.0, -2.4
"""The scores at which `silent` has its answer."""


@dataclass
class Learnt:
    """What one case finds out about a drafter, for the others."""

    reads_rows: bool | None = None
    blind_spots: list[tuple[int, int]] = field(default_factory=list)
    """Sizes of window and ages of row, from which on a row's effect is lost in rounding."""


_learnt: WeakKeyDictionary[Noise, Learnt] = WeakKeyDictionary()


def learnt_of(session: Session) -> Learnt:
    return _learnt.setdefault(noise_of(session), Learnt())


class Twins:
    def __init__(self, session: Session, history: History, mask: int = 0) -> None:
        self.session, self.noise, self.learnt = session, noise_of(session), learnt_of(session)
        self._history, self._mask = history, mask
        self.first = self._play(0, UNCHANGED)
        self._unchanged = {0: self.first}

    def _play(self, number: int, change: Change) -> Script:
        return play(self.session, self._history, number, change, self._mask, alike=not self.noise.is_exact)

    def _louder(self, change: Change) -> Change:
        return change._replace(edit=self.noise.loud) if change.edit is other_row else change

    def pairs(self, number: int, change: Change) -> dict[Place, Pair]:
        if number not in self._unchanged:
            self._unchanged[number] = self._play(number, UNCHANGED)
        one, other = self._unchanged[number].drafts, self._play(number, self._louder(change)).drafts
        return {place: (draft, other[place]) for place, draft in one.items() if _alike(draft, other.get(place))}

    def distance(self, pair: Pair) -> float:
        return self.noise.near(pair[0]).distance(*pair)

    def effects(self, number: int, change: Change) -> dict[Place, float]:
        """As multiples of a repeat's distance; infinite or 0 if repeats are exact."""
        found = {}
        for place, pair in self.pairs(number, change).items():
            distance, repeat = self.distance(pair), self.noise.by_repeat(pair[0])
            found[place] = distance / repeat if repeat else math.inf if distance else 0.0
        return found

    def score(self, effect: float) -> float:
        """What one trial says for an effect, or against it. A drafter may round one away in several windows."""
        if self.noise.repeats_exactly:
            return math.inf if effect else -0.3
        return max(math.log(effect or 1e-9) - 0.5, -1.0)

    def silent(self, change: Change, places: Collection[Place], start: int = 0) -> list[Place]:
        """The drafts on which a change shows no effect. A quick look, which is no ground for a verdict."""
        scores = dict.fromkeys(places, 0.0)
        for number in range(start, start + 12):
            if not (unsettled := [place for place, score in scores.items() if _SILENT < score < SEEN]):
                break
            effects = self.effects(number, change)
            for place in unsettled:
                scores[place] += self.score(effects[place]) if place in effects else 0
        return [place for place, score in scores.items() if score < SEEN]

    def tell_apart(self, number: int, change: Change, place: Place, odds: float = ODDS) -> tuple[Bet, Pair | None]:
        """Toss a coin for which twin to play, and guess it from the draft. Without an effect half the guesses fail."""
        sides, bet, seen = (UNCHANGED, self._louder(change)), Bet(odds=odds), (list[Draft](), list[Draft]())
        while bet.is_open:
            coin = self.session.random.getrandbits(1) if all(seen) else int(bool(seen[0]))
            draft = self._play(number, sides[coin]).drafts.get(place)
            if draft is None or not _alike(draft, self._unchanged.get(number, self.first).drafts.get(place)):
                bet.add(False)
                continue
            if all(seen):
                far = [statistics.fmean(self.distance((draft, each)) for each in side[-4:]) for side in seen]
                bet.add(far[coin] < far[1 - coin])
            seen[coin].append(draft)
        return bet, (seen[0][-1], seen[1][-1]) if bet.won else None

    def require_no_effect(self, slots: Container[int] = (0,), windows: int = 1) -> None:
        """The last draft of each of these slots must stay as it is when all that is not in its window changes."""
        places = list({place[1]: place for place in sorted(self.first.drafts) if place[1] in slots}.values())
        live = {row for place in places for row in self.first.held(place)}
        others = {slot for slot in range(self.session.slots) if slot not in slots}
        change = Change(set(self.first.sent.values()) - live, anchors=others, dead=True)
        for number in range(windows):
            if suspects := self._moved(number, change, places):
                del self._unchanged[number]  # the outlier may have been that play
            for place in self._moved(number, change, suspects):
                self._accuse(number, change, place)

    def _moved(self, number: int, change: Change, places: list[Place]) -> list[Place]:
        effects = self.effects(number, change) if places else {}
        return [place for place in places if effects.get(place, 0) > _SUSPICIOUS]

    def _accuse(self, number: int, change: Change, place: Place) -> None:
        bet, pair = self.tell_apart(number, change, place)
        if pair:
            actual = (
                f"a difference of {in_words(widest(*pair))}: {shown(pair[0])} against {shown(pair[1])}. The draft "
                f"told which dead data was sent in {bet} tries. With this worker {self.noise.near(pair[0])}"
            )
            field = f"entries[0].{next((value for value, gap in widest(*pair).items() if gap), 'confidence')}"
            expected = f"{whereabouts(place, pair[0])} to stay the same when only dead data changes"
            fail(expected, actual, rule=DEAD_DATA_RULE, field=field)

        def trial(window: int, _: object) -> dict[Place, Pair]:
            pairs = self.pairs(number + window, change)
            return {place: pairs[place]} if place in pairs else {}

        # The difference does not follow what this history sends. It may still be far too large for rounding.
        require_agreement(self.session, trial, "in a later session, with other dead data", rule=DEAD_DATA_RULE)


def _alike(draft: Draft, other: Draft | None) -> bool:
    """Whether a slot outlasts BAD_ENTRY is free, and may differ from one play to the next."""
    return bool(other and len(draft.window) == len(other.window) and draft.entry.anchor_pos == other.entry.anchor_pos)
