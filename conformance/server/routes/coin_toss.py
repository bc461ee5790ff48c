"""Tests that an answer does not depend on words that must not matter, with every length and the order kept.

A history is played with two versions of those words, and then a third time with the version that a coin chooses. If the
words have no effect, the third answer cannot tell which way the coin fell. This finds a leak that is smaller than the
noise between routes, as long as it is larger than the noise of the routes that it leaves alone.
"""

from collections.abc import Iterable

from servecheck.conformance.evidence.sequential import Bet
from servecheck.conformance.server.evidence import side_by_side
from servecheck.conformance.server.routes.agreement import Agreement
from servecheck.conformance.server.routes.distance import gaps, mean_gap
from servecheck.conformance.server.routes.history import Check, History
from servecheck.conformance.server.routes.trial import Trial
from servecheck.reference.findings import Message

OTHER = "other"
"""The name of the text that must not matter."""
_NEARER = 0.5
"""The coin counts as told if the third answer is at most this share as far from its own version as from the other."""
_ABOVE_NOISE = 1.6
"""The words of other requests may change the rounding, for instance through how many of their drafts are accepted. So
the two versions must also lie this many times the typical noise apart."""
_LEAST_GAP = 0.01


def require_no_effect(agreement: Agreement, histories: Iterable[History], what: str) -> None:
    """Fails the case if the text OTHER changes the answer to a history's checked call. `what` describes it."""
    for history in agreement.chosen(histories):
        _CoinToss(agreement, history).require_no_effect(what)
    agreement.require_evidence()


class _CoinToss:
    def __init__(self, agreement: Agreement, history: History) -> None:
        self._agreement, self._history, self._server = agreement, history, agreement.server
        self._checked = next(call.name for call in history if call.check is not Check.NONE)
        noise = agreement.noise
        # Where the other routes have no rounding at all, they say nothing about this one's.
        elsewhere = noise.outside(agreement.sections[0]) or noise.level
        self._least_gap = max(_ABOVE_NOISE * elsewhere, _LEAST_GAP) if noise.has_logprobs else 0.0

    def require_no_effect(self, what: str) -> None:
        bet = Bet()
        while bet.is_open:
            seed = self._server.fresh.getrandbits(64)
            versions = [self._play(seed, version) for version in (0, 1)]
            size = self._gap(*versions)
            self._agreement.compared += 1
            if size <= self._least_gap and not bet.trials:
                return
            coin = self._server.fresh.getrandbits(1)
            third = self._play(seed, coin)
            own, other = (self._gap(third, versions[version]) for version in (coin, 1 - coin))
            bet.add(other > self._least_gap and own <= _NEARER * other)
            if bet.wins > 2:
                self._server.case.rests_on(*self._agreement.broken_in_section())
        if bet.won:
            self._fail(versions, f"an answer that does not depend on {what}", size, bet)

    def _play(self, seed: int, version: int) -> Trial:
        trial = self._agreement.trial(seed)
        trial.variants, trial.salt = {OTHER: version}, f"{self._server.fresh.getrandbits(64):x}"
        return trial.play(self._history)

    def _gap(self, one: Trial, other: Trial) -> float:
        readings = (trial.reading(trial.answers[self._checked]) for trial in (one, other))
        return mean_gap(gaps(*readings, greedy=True, same_limit=False))

    def _fail(self, versions: list[Trial], expected: str, size: float, bet: Bet) -> None:
        answers = [trial.answers[call.name] for trial in versions for call in self._history]
        calls = tuple((call.name, str(call)) for call in self._history)
        texts = [trial.answers[self._checked].text for trial in versions]
        notes = [
            Message(f"These requests were sent twice, with other words for {OTHER!r}", calls),
            side_by_side(texts[0], texts[1], ("first", "second")),
            Message(f"The server's noise. {self._agreement.noise}"),
        ]
        actual = f"a gap of {size:.2g} in the answer to {self._checked!r}, which told the words apart in {bet} trials"
        self._server.fail(self._server.case.rules[0], expected, actual, *answers, notes=notes)
