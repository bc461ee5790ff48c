"""Runs one history twice with the same shapes but partly different data, to see whether that data affects a draft.

Equal shapes round equally. So if the worker repeats itself exactly, any difference is an effect of the data. If it does
not, an effect has to stand out from the difference between two identical runs.
"""

import math
import statistics
from collections.abc import Collection, Container

from servecheck.conformance.dspk.drafts import DEAD_DATA
from servecheck.conformance.dspk.drafts.comparison import fail_for_pair, require_agreement
from servecheck.conformance.dspk.drafts.distance import draft_name
from servecheck.conformance.dspk.drafts.history import UNCHANGED, DataChange, DraftKey, History, other_row, run_history
from servecheck.conformance.dspk.drafts.noise import Pair, noise_of
from servecheck.conformance.dspk.session import Session, WorkerDraft
from servecheck.conformance.evidence.sequential import ODDS, Bet

_SUSPICIOUS = 2.5
"""About one pair of identical runs in ten differs by this many times their typical distance."""
EFFECT_SEEN, _NO_EFFECT = 1.0, -2.4
"""A running total of `score` above the first counts as an effect, and one below the second as none."""
_EQUAL_SCORE = _NO_EFFECT / 8
"""The score of a trial in which the drafts are equal. Rounding can hide an effect, so it takes eight of these."""
_LOG_THRESHOLD, _LOWEST_SCORE = 0.5, -1.0
"""With a noisy worker, a trial counts in favour of an effect if it moves the draft by over e^0.5 times the noise.

No trial scores less than -1.
"""
QUICK_LOOK = 12
"""The most datasets that `unaffected` tries."""


class PairedRuns:
    def __init__(self, session: Session, history: History, mask: int = 0, *, own_sessions: bool = False) -> None:
        """Runs share a session if the worker does not round, unless `own_sessions` is set."""
        self.session, self.noise, self.history, self.mask = session, noise_of(session), history, mask
        self._shared = self.noise.is_exact and not own_sessions
        self.first = run_history(session, history, 0, UNCHANGED, mask, self._shared)
        self._unchanged = {0: self.first.drafts}

    def _drafts(self, dataset: int, change: DataChange) -> dict[DraftKey, WorkerDraft]:
        """Run the history. A row that is replaced by any other gets an amplified one, whose effect is easier to see."""
        if change.edit is other_row:
            change = change._replace(edit=self.noise.amplified)
        return run_history(self.session, self.history, dataset, change, self.mask, self._shared).drafts

    def pairs(self, dataset: int, change: DataChange) -> dict[DraftKey, Pair]:
        """Each draft of the history, without the change and with it."""
        if dataset not in self._unchanged:
            self._unchanged[dataset] = self._drafts(dataset, UNCHANGED)
        one, other = self._unchanged[dataset], self._drafts(dataset, change)
        return {key: (draft, other[key]) for key, draft in one.items() if _comparable(draft, other.get(key))}

    def distance(self, pair: Pair) -> float:
        return self.noise.near(pair[0]).distance(*pair)

    def effects(self, dataset: int, change: DataChange) -> dict[DraftKey, float]:
        """How far the change moves each draft, in multiples of the noise. Without noise that is 0 or infinite."""
        found = {}
        for key, pair in self.pairs(dataset, change).items():
            distance, repeat = self.distance(pair), self.noise.by_repeat(pair[0])
            found[key] = distance / repeat if repeat else math.inf if distance else 0.0
        return found

    def score(self, effect: float) -> float:
        """Turn one value of `effects` into evidence: positive if it suggests a real effect, and negative if not."""
        if self.noise.repeats_exactly:
            return math.inf if effect else _EQUAL_SCORE
        return max(math.log(effect) - _LOG_THRESHOLD, _LOWEST_SCORE) if effect else _LOWEST_SCORE

    def unaffected(self, change: DataChange, keys: Collection[DraftKey], start: int = 0) -> list[DraftKey]:
        """The drafts that the change does not seem to move, in datasets from `start` on. This is not yet proof."""
        scores = dict.fromkeys(keys, 0.0)
        for dataset in range(start, start + QUICK_LOOK):
            if not (unsettled := [key for key, score in scores.items() if _NO_EFFECT < score < EFFECT_SEEN]):
                break
            effects = self.effects(dataset, change)
            for key in unsettled:
                scores[key] += self.score(effects[key]) if key in effects else 0
        return [key for key, score in scores.items() if score < EFFECT_SEEN]

    def tell_apart(
        self, dataset: int, change: DataChange, key: DraftKey, odds: float = ODDS
    ) -> tuple[Bet, Pair | None]:
        """Prove an effect: toss a coin for whether to apply the change, and guess the coin from the draft.

        Without an effect, half of the guesses fail. Returns the tally and, if it beats chance, a draft of each kind.
        """
        bet, seen = Bet(odds=odds), (list[WorkerDraft](), list[WorkerDraft]())
        while bet.is_open:
            coin = self.session.random.getrandbits(1) if all(seen) else int(bool(seen[0]))
            draft = self._drafts(dataset, change if coin else UNCHANGED).get(key)
            if draft is None or not _comparable(draft, self._unchanged.get(dataset, self.first.drafts).get(key)):
                bet.add(False)
                continue
            if all(seen):  # guess the kind whose last four drafts are nearer to this one
                far = [statistics.fmean(self.distance((draft, each)) for each in side[-4:]) for side in seen]
                bet.add(far[coin] < far[1 - coin])
            seen[coin].append(draft)
        return bet, (seen[0][-1], seen[1][-1]) if bet.won else None

    def require_no_effect(self, slots: Container[int] = (0,), datasets: int = 1) -> None:
        """Check that the last draft of each of these slots stays the same when all data outside its window changes."""
        keys = list({key[1]: key for key in sorted(self.first.drafts) if key[1] in slots}.values())
        live = {row for key in keys for row in self.first.window_of(key)}
        others = {slot for slot in range(self.session.slots) if slot not in slots}
        change = DataChange(set(self.first.sent.values()) - live, anchors=others, dead=True)
        for dataset in range(datasets):
            if suspects := self._moved(dataset, change, keys):
                del self._unchanged[dataset]  # that run may have been the outlier, so repeat it too
            for key in self._moved(dataset, change, suspects):
                self._fail_if_confirmed(dataset, change, key)

    def _moved(self, dataset: int, change: DataChange, keys: list[DraftKey]) -> list[DraftKey]:
        effects = self.effects(dataset, change) if keys else {}
        return [key for key in keys if effects.get(key, 0) > _SUSPICIOUS]

    def _fail_if_confirmed(self, dataset: int, change: DataChange, key: DraftKey) -> None:
        bet, pair = self.tell_apart(dataset, change, key)
        if pair:
            expected = f"{draft_name(key, pair[0])} to stay the same when only data outside its window changes"
            fail_for_pair(self.session, pair, expected, DEAD_DATA, f"It showed which data was sent in {bet} trials")

        def experiment(offset: int, _: object) -> dict[DraftKey, Pair]:
            pairs = self.pairs(dataset + offset, change)
            return {key: pairs[key]} if key in pairs else {}

        # The difference does not follow this history's data. It still fails if it is far too large for rounding.
        require_agreement(self.session, experiment, "in a later session, with other dead data", rule=DEAD_DATA)


def _comparable(draft: WorkerDraft, other: WorkerDraft | None) -> bool:
    """Whether two drafts' windows cover the same positions. After BAD_ENTRY a worker may keep or drop its window."""
    return bool(other and len(draft.window) == len(other.window) and draft.entry.anchor_pos == other.entry.anchor_pos)
