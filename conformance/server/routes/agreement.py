"""Decides whether the answers of a history agree with their baselines.

Each history is first played once. A gap above the noise's limit only raises a suspicion. The history is then played
again with fresh words, until a sequential test has either ruled out chance or given up.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from servecheck.conformance.cases import undecided
from servecheck.conformance.evidence.sequential import Bet
from servecheck.conformance.results import Plot
from servecheck.conformance.server.routes.history import Call, Check, History, Reply, Words, has_overlap
from servecheck.conformance.server.routes.noise import GROSS_CHANCE, OUTLIER_CHANCE
from servecheck.conformance.server.routes.setup import setup_of
from servecheck.conformance.server.routes.trial import WINDOW, Comparison, Place, Trial
from servecheck.conformance.server.session import ServerSession

WHOLE_PROMPT = "server.cache.whole-prompt"
_MOST_SUSPECTS = 4
"""How many suspicions a case follows up, the largest gaps first."""
_TWIN_CHANCE = 0.5
"""An answer that does not depend on the twin is no likelier to lie near the twin's baseline than near its own."""
_MOST_UNREACHED = 12
"""Trials in which the reply ends or diverges before the suspected place. They count neither way."""
_REFINE_AT_ODDS, _BEYOND_OUTLIERS = 100, 1.5
"""Once the evidence reaches these odds the noise is measured again, unless the gap is more than this many nats."""
_RECURRENCES_OF_A_KNOWN_FAULT = 2
_THOROUGH_SHARE = 0.5
_LEAST_SIGNAL = 1e-4
_PLOT_TITLE = "Each route's gaps from the cold answer"


class Failure(NamedTuple):
    """A history whose answers differ from their baselines by more than chance explains."""

    history: History
    place: Place | None
    """None if the difference is not always at one place."""
    trial: Trial
    comparison: Comparison
    bet: Bet


class Agreement:
    """The experiments of one case on one endpoint."""

    def __init__(self, server: ServerSession, chat: bool | None = None, *, as_text: bool = False) -> None:
        """By default the endpoint is the one on which most can be seen."""
        server.endpoint(chat)
        self.server, self.setup = server, setup_of(server)
        self.form = self.setup.text if as_text else self.setup.main if chat is None else self.setup.forms[chat]
        self.setup.require_time_for(self.form)
        self.room, self.share = self.setup.room(self.form), self.setup.share(self.form)
        self.noise = self.setup.noise(server, self.form)
        self.sections = [rule.split(".")[1] for rule in server.case.rules]
        self.is_thorough = self.share >= _THOROUGH_SHARE
        """Whether the server is fast enough for the longest experiments."""
        self.compared = 0
        self._report()

    def trial(self, seed: int | None = None) -> Trial:
        return Trial(self.server, self.form, seed)

    def chosen(self, histories: Iterable[History]) -> list[History]:
        """The histories that this server can take, thinned to its share. The first is always among them."""
        possible = [history for history in histories if all(self.can_send(call, history) for call in history)]
        others = self.server.case.random().sample(possible[1:], len(possible[1:]))
        ordered = possible[:1] + others if self.share < 1 else possible
        return (ordered * math.ceil(self.share))[: math.ceil(len(possible) * self.share)]

    def can_send(self, call: Call, history: History) -> bool:
        replies = {each.name: each.tokens for each in history}
        length = sum(part.length for part in call.prompt if isinstance(part, Words))
        # As text, a reply may be read back as several times as many tokens.
        length += sum(replies.get(part.call, 0) for part in call.prompt if isinstance(part, Reply)) * (
            1 if self.form.as_ids else 4
        )
        endpoint, settings = self.form.endpoint, call.settings
        needs: dict[str, Callable[[], object]] = {
            "adapter": lambda: self.server.discovery.adapters,
            "n": lambda: endpoint.choices,
            "salt": lambda: self.form.takes_salt,
            "top_k": lambda: "top_k" in endpoint.neutral_sampling,
            "seed": lambda: endpoint.accepts(seed=1),
            "min_tokens": lambda: endpoint.accepts(min_tokens=1),
            "logprobs": lambda: (settings["logprobs"] or -1) <= (endpoint.logprobs or -1),
            "extra": lambda: endpoint.accepts(**settings["extra"]),
        }
        return length + call.tokens <= self.room and all(needs[name]() for name in needs.keys() & settings.keys())

    def search(self, histories: Iterable[History]) -> Failure | None:
        """Plays each history once, and follows up the suspicious ones."""
        suspects = []
        for history in histories:
            if suspect := self.screen(self.trial().play(history), history):
                suspects.append((suspect, history))
        suspects.sort(key=lambda each: (each[0].twin_gap is not None, each[0].size, -len(each[0].gaps)), reverse=True)
        failures = (self.confirm(history, suspect) for suspect, history in suspects[:_MOST_SUSPECTS])
        return next(filter(None, failures), None)

    def screen(self, trial: Trial, calls: History) -> Comparison | None:
        """The most suspicious comparison among these calls of a trial, if any is suspicious."""
        found = trial.compare(calls)
        self.compared += len(found)
        self.noise.tested[" and ".join(self.sections)] += [each.size for each in found]
        suspicious = [each for each in found if each.size > self.noise.limit or each.twin_gap is not None]
        return max(suspicious, key=lambda each: (each.size, -each.place.position), default=None)

    def confirm(self, history: History, suspect: Comparison) -> Failure | None:
        """Repeats a history until one of four sequential tests finds the fault again, or all have given up.

        - The gap at the suspected place exceeds the limit. This finds the smallest faults.
        - The answer lies nearer to its twin's. This needs no limit at all.
        - The gap at any place exceeds the outlier limit. Among overlapping requests, timing decides which one suffers.
        - The gap at any place is gross. This finds a fault that timing lets happen only now and then.
        """
        noise, place = self.noise, suspect.place
        is_one_position = any(call.name == place.call and call.check is Check.AS_PROMPT for call in history)
        here, twin = Bet(noise.chance(1 if is_one_position else WINDOW)), Bet(_TWIN_CHANCE)
        anywhere, gross = Bet(OUTLIER_CHANCE), Bet(GROSS_CHANCE)
        bets = [here] if suspect.size > noise.limit else []
        if suspect.twin_gap is not None:
            bets.append(twin)
        if noise.has_logprobs and has_overlap(history) and suspect.size > noise.outlier_limit:
            bets.append(anywhere)
        if noise.has_logprobs and suspect.size > noise.gross_limit:
            # The trial that raised the suspicion counts as a success, so that a few clean trials do not end this test.
            # That is fair, because the false-alarm rate is worked out as if this test ran for every history.
            gross.add(True)
            bets.append(gross)
        only, unreached, ties = None if anywhere in bets else place, 0, set[frozenset[str]]()
        while (open_bets := [bet for bet in bets if bet.is_open]) and unreached < _MOST_UNREACHED:
            trial = self.trial().play(history)
            found = trial.compare(history, only)
            worst = max(found, key=lambda each: each.size, default=None)
            there = next((each for each in found if each.place == place), None)
            unreached += not there
            outcomes = {
                here: (there, there and there.size > noise.limit and self._is_new_difference(there, ties)),
                twin: (there, there and there.twin_gap is not None),
                anywhere: (worst, worst and worst.size > noise.outlier_limit),
                gross: (worst, worst and worst.size > noise.gross_limit),
            }
            for bet in open_bets:
                comparison, recurs = outcomes[bet]
                if comparison:
                    bet.add(bool(recurs))
                    if bet.won:
                        return Failure(history, place if bet in (here, twin) else only, trial, comparison, bet)
            if max(bet.wins for bet in bets) > _RECURRENCES_OF_A_KNOWN_FAULT:
                self.server.case.rests_on(*self.broken_in_section())
            # The first measurement is small, and may have missed rare outliers, as of a mixture of experts.
            is_doubtful = suspect.size < _BEYOND_OUTLIERS or not noise.has_logprobs
            if is_doubtful and max(bet.ratio for bet in bets) > _REFINE_AT_ODDS and noise.refine(self.server):
                self._report()
                return self.confirm(history, suspect)
        return None

    def _is_new_difference(self, comparison: Comparison, seen: set[frozenset[str]]) -> bool:
        """Without logprobs, two tokens may be nearly tied whatever the prompt. So each pair of rivals counts once."""
        rivals = frozenset(token.label for pair in comparison.tokens[-1:] for token in pair)
        if self.noise.has_logprobs or len(rivals) < 2:
            return True
        is_new = rivals not in seen
        seen.add(rivals)
        return is_new

    def broken_in_section(self) -> Sequence[str]:
        """The failed rules of this section, and of greedy decoding. Their fault is not proved a second time."""
        starts = "server.sampling.greedy", *(f"server.{section}." for section in self.sections)
        return [rule for rule, fails in self.server.case.broken.items() if fails and rule.startswith(starts)]

    def require_evidence(self) -> None:
        """Ends a case that has found nothing as undecided, if it could not have found anything."""
        if self.noise.signal < _LEAST_SIGNAL:
            self.server.case.rests_on(WHOLE_PROMPT)
            undecided("unrelated prompts get the same answer, so a wrong answer would not show")
        if not self.compared:
            undecided("no answer could be compared with a baseline")

    def _report(self) -> None:
        case, noise = self.server.case, self.noise
        summary = str(noise)
        if noise.baselines_hit:
            summary += " No field keeps a request from the cache, so some wrong cached blocks would look right."
        if (share := self.setup.share(self.setup.main)) < 1:
            summary += f" The server is slow, so it got {share:.0%} of the experiments"
            summary += (
                ", on one endpoint only; --effort raises that." if self.setup.is_slow else "; --effort raises that."
            )
        sizes = {name.replace(" ", "_"): size for name, size in noise.by_route().items()}
        name = "server_noise" if noise.has_logprobs else "server_token_noise"
        case.figures[name] = {"summary": summary, "limit": noise.limit, "signal": noise.signal, **sizes}
        if noise.has_logprobs:
            case.plots[_PLOT_TITLE] = Plot(_PLOT_TITLE, noise.plot)
