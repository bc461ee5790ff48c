"""A Hypothesis state machine that mixes shared prefixes, overlap, cancels, evictions and settings.

Its rules add calls to a history. Each group of overlapping calls is played as soon as it is complete, and its answers
are compared with their baselines. A suspicion is confirmed as in every other case, by repeating the history so far.
"""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from servecheck.conformance.cases import fail
from servecheck.conformance.server.routes.agreement import Agreement, Failure
from servecheck.conformance.server.routes.history import Call, Check, History, Part, Reply, Start, Turn, Words, send

_SHRINK_SECONDS = 15.0
_MOST_CONFIRMATIONS = 6
"""How many suspicions a search follows up. On a very noisy server they would otherwise take most of its time."""
_EVICTING_PROMPTS, _EVICTING_LENGTH = 4, 250

# Hypothesis shrinks towards the first value of each list, so that is the plainest.
_LENGTHS = st.sampled_from([3, 1, 2, 7, 15, 16, 17, 31, 32, 33, 47, 64, 65, 129, 257])
_SETTINGS = st.sampled_from(
    [
        {},
        {},
        {},
        {"stream": True},
        {"temperature": 1},
        {"temperature": 1, "n": 2},
        {"temperature": 1, "top_p": 0.8, "seed": 1},
        {"logprobs": None},
        {"adapter": True},
        {"salt": "tenant"},
        {"cancel_after_events": 1},
        {"cancel_after_events": 5},
    ]
)


class Plan(NamedTuple):
    """A call, relative to the earlier ones."""

    source: int | None
    """The earlier call whose prompt this one starts with, counted from the latest."""
    how: str
    length: int
    tokens: int
    start: Start
    settings: dict[str, Any]


_PLANS = st.builds(
    Plan,
    source=st.sampled_from([None, 0, 0, 1, 2, 4]),
    how=st.sampled_from(["repeat", "extend", "fork", "fork", "continue"]),
    length=_LENGTHS,
    tokens=st.sampled_from([4, 1, 4, 8, 14]),
    start=st.sampled_from([Start.WITH, Start.DURING]),
    settings=_SETTINGS,
)


@dataclass
class MachineSearch:
    """The state that all runs of the state machine share."""

    agreement: Agreement
    failure: Failure | None = None
    """The first confirmed failure."""
    shrunk: list[History] = field(default_factory=list)
    """Histories that showed its symptom while Hypothesis was shrinking."""
    confirmations: int = 0
    deadline: float = float("inf")


class Traffic(RuleBasedStateMachine):
    def __init__(self, search: MachineSearch) -> None:
        super().__init__()
        self.search, self.agreement = search, search.agreement
        self.history: History = ()
        self.trial = self.agreement.trial()

    @rule(plan=_PLANS)
    def one_request(self, plan: Plan) -> None:
        self._play([plan])

    @rule(plans=st.lists(_PLANS, min_size=2, max_size=4))
    def overlapping_requests(self, plans: list[Plan]) -> None:
        self._play(plans)

    @precondition(lambda self: self.history and not any(call.name.startswith("filler") for call in self.history))
    @rule()
    def evict(self) -> None:
        """Enough other prompts to take over every slot of a server that caches by slot, or to fill a small pool."""
        length = min(round(_EVICTING_LENGTH * min(1, self.agreement.share)), self.agreement.room // _EVICTING_PROMPTS)
        first, *others = (send(f"filler {at}", Words(f"filler {at}", length)) for at in range(_EVICTING_PROMPTS))
        self._play_calls((first, *(call.together for call in others)))

    def _play(self, plans: list[Plan]) -> None:
        wave: History = ()
        for plan in plans:
            name = f"call {len(self.history) + len(wave) + 1}"
            is_comparable = not plan.settings.keys() & {"logprobs", "cancel_after_events"}
            check = Check.BASELINE if is_comparable else Check.NONE
            start = plan.start if wave else Start.ALONE
            call = Call(name, self._prompt(name, plan, wave), plan.tokens, check, start, plan.settings)
            if "temperature" in plan.settings:  # a baseline would soon draw other tokens
                call = call.but(check=Check.AS_PROMPT, positions=(plan.tokens - 1,))
            if self.agreement.can_send(call, self.history):
                wave += (call,)
        self._play_calls(wave)

    def _prompt(self, name: str, plan: Plan, wave: History) -> tuple[Part, ...]:
        earlier = [call for call in (*self.history, *wave) if not call.name.startswith("filler")]
        if plan.source is None or not earlier:
            return (Words(name, plan.length + 16),)
        source, own = earlier[-1 - plan.source % len(earlier)], Words(name, min(plan.length, 33))
        if plan.how == "continue" and source not in wave:
            return *source.prompt, Turn("assistant"), Reply(source.name), Turn("user"), own
        if plan.how == "fork" and isinstance(first := source.prompt[0], Words):
            return first._replace(length=max(1, first.length - plan.length % 19)), own
        return source.prompt if plan.how == "repeat" else (*source.prompt, own)

    def _play_calls(self, wave: History) -> None:
        search = self.search
        if not wave or time.monotonic() > search.deadline:  # past the deadline every run passes, which ends shrinking
            return
        self.history += wave
        suspect = self.agreement.screen(self.trial.play(wave), wave)
        if not suspect:
            return
        if not search.failure and search.confirmations < _MOST_CONFIRMATIONS:
            search.confirmations += 1
            search.failure = self.agreement.confirm(self.history, suspect)
            search.deadline = time.monotonic() + _SHRINK_SECONDS if search.failure else search.deadline
        if search.failure and suspect.size >= min(search.failure.comparison.size, 1) / 3:
            search.shrunk.append(self.history)
            fail("answers that agree with their baselines", "a difference")


def smallest_failure(search: MachineSearch) -> Failure | None:
    """The failure of the shortest history that Hypothesis has found, if that is confirmed too, or else the first."""
    if not search.failure:
        return None
    shortest = min(search.shrunk, key=len, default=search.failure.history)
    smaller = search.agreement.search([shortest]) if len(shortest) < len(search.failure.history) else None
    return smaller or search.failure
