"""Measures how far a server's own rounding moves an answer on each route, and derives the limits for a difference."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from servecheck.conformance.evidence.noise import HEADROOM, bounded_noise, typical
from servecheck.conformance.server.routes.distance import gaps
from servecheck.conformance.server.routes.forms import Form
from servecheck.conformance.server.routes.history import History, Words, again, check, rescore, send
from servecheck.conformance.server.routes.trial import WINDOW, Trial
from servecheck.conformance.server.session import ServerSession

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROUNDS, MORE_ROUNDS = 4, 8
"""How often each route is measured at first, and how often more before a small difference is held against a server."""
_BF16_TYPICAL, _BF16_LARGEST = 0.12, 0.3
"""A little more than bfloat16 gives. Any one route may have this much noise, even if the others have none."""
_ABOVE_OTHER_SECTIONS = 2
"""Beyond that, a section's noise may be this many times the next noisiest section's. Rounding is not that selective."""
_LEAST_SHARE, _LEAST_NATS, _MOST_SHARE = 0.03, 0.024, 0.3
"""Typical noise is taken to be at least 3% of the signal (or 0.024, if that is less), and at most 30% of it."""
_OUTLIER_HEADROOM = 1.5
_GROSS_FACTOR, _GROSS_NATS = 2.5, 0.4
_LEAST_FLIP_RATE, _MOST_FLIP_RATE = 0.12, 0.3
"""Without logprobs: bounds on the assumed share of positions at which rounding changes the greedy token."""
OUTLIER_CHANCE, GROSS_CHANCE = 0.25, 0.03
"""The shares of trials in which rounding is allowed to exceed a limit, and the gross limit."""
_SMALLEST_PLOTTED = 1e-5


class Route(NamedTuple):
    section: str
    name: str


REPEAT = Route("", "repeat")
"""The same short request twice. It belongs to no section."""


def _routes(form: Form, room: int, number: int) -> Iterator[tuple[Route, History]]:
    """The histories of one round of measuring. The costly ones are left out of some rounds."""
    first, shared = send("first", Words("a", 130 + number), tokens=WINDOW + 2), Words("a", 130)
    yield REPEAT, (check("first", Words("a", 12), tokens=WINDOW + 2),)
    yield Route("cache", "full hit"), (first, again(first))
    yield Route("cache", "partial hit"), (send("first", shared, Words("b", 9)), check("next", shared, Words("c", 5)))
    if number % 2 == 0:
        width = 12 if number % 4 == 2 else 4
        kinds = [check if index % (width // 4) == 0 else send for index in range(width)]
        batch = (kind(f"{at}", Words(f"{at}", 12 + at), tokens=2 * WINDOW).together for at, kind in enumerate(kinds))
        yield Route("batch", f"batch of {width}"), tuple(batch)
    if form.can_continue:
        yield Route("decode", "decoding"), (rescore("a", Words("a", 20), tokens=6, at=range(1, 6)),)
        if number % 4 == 0:
            long = Words("a", min(400, room - 8))
            yield Route("decode", "long decoding"), (rescore("a", long, tokens=4, at=range(1, 4)),)


class Noise:
    """The noise of some forms that all have logprobs, or all lack them."""

    def __init__(self, server: ServerSession, forms: Sequence[Form], room: int) -> None:
        self._forms, self._room, self._rounds = forms, room, 0
        self.has_logprobs = forms[0].has_logprobs
        self.measured: dict[Route, list[float]] = defaultdict(list)
        """The gap at every position that was compared for the measurement."""
        self.tested: dict[str, list[float]] = defaultdict(list)
        """For each section, the largest gap of every window that its cases have compared."""
        self._unrelated: dict[Form, list[float]] = defaultdict(list)
        self.baselines_hit = False
        """Whether a request that was meant to be cold has reported cached tokens."""
        self._measure(server, ROUNDS)

    def refine(self, server: ServerSession) -> bool:
        """Measures again and more, once in a run, to meet rare outliers. Returns whether it has done so now."""
        if self._rounds > ROUNDS:
            return False
        self._measure(server, MORE_ROUNDS)
        return True

    def _measure(self, server: ServerSession, rounds: int) -> None:
        for number in range(self._rounds, self._rounds + rounds):
            form = self._forms[-1] if number % 4 == 3 else self._forms[0]
            answers = []
            for route, history in _routes(form, self._room, number):
                trial = Trial(server, form).play(history)
                for comparison in trial.compare(history):
                    self.measured[route] += comparison.gaps
                    if route.name == "partial hit" and (usage := comparison.baseline.usage):
                        self.baselines_hit |= (usage.cached_tokens or 0) > usage.prompt_tokens / 2
                answers.append(trial.reading(trial.answers[history[0].name]))
            for other in answers[1:]:
                # Without logprobs, any token that differs counts, since a chat model opens many replies alike.
                found = gaps(answers[0], other, greedy=not self.has_logprobs, same_limit=False)
                self._unrelated[form] += found[:1] if self.has_logprobs else found[-1:]
        self._rounds += rounds
        self._derive_limits()

    def _derive_limits(self) -> None:
        self.signal = max(map(typical, self._unrelated.values()), default=0.0)
        """The gap between the answers to two unrelated prompts."""
        if not self.has_logprobs:
            self.level = self._credible(lambda found: fmean(min(each, 1) for each in found), _LEAST_FLIP_RATE / 2)
            self.limit = self.outlier_limit = self.gross_limit = 0.0
            return
        least = min(_LEAST_SHARE, _LEAST_NATS / self.signal) if self.signal else 0.0
        self.usual = self._credible(typical, _BF16_TYPICAL)
        """The typical gap on the noisiest route, as measured."""
        self.level = bounded_noise(self.usual, self.signal, least, _MOST_SHARE)
        """The typical gap that rounding is taken to give."""
        self.limit = HEADROOM * self.level
        """For one window that was named beforehand."""
        outlier = min(self._credible(max, _BF16_LARGEST), self.signal)
        self.outlier_limit = max(self.limit, _OUTLIER_HEADROOM * outlier)
        """For the worst of all the windows of a trial."""
        self.gross_limit = max(_GROSS_FACTOR * self.outlier_limit, _GROSS_NATS)
        """For a fault that shows in only a few of the trials."""

    def _credible(self, size_of: Callable[[list[float]], float], always_credible: float) -> float:
        """The largest noise of any route, unless it stands out so far that a fault is the likelier cause.

        Such a route counts only up to the bound, and not at all if it is more than twice as noisy as that.
        """
        sizes = {route: size_of(found) for route, found in self.measured.items() if found}
        credible = [0.0]
        for route, size in sizes.items():
            others = (each for other, each in sizes.items() if other.section != route.section)
            bound = max(always_credible, _ABOVE_OTHER_SECTIONS * max(others, default=0))
            credible.append(min(size, bound) if size <= 2 * bound else 0)
        return max(credible)

    def outside(self, section: str) -> float:
        """The typical noise of the routes that a fault in this section would leave alone."""
        return max((typical(found) for route, found in self.measured.items() if route.section != section), default=0)

    def chance(self, positions: int) -> float:
        """An upper bound on the chance that rounding takes a window of so many positions over the limit."""
        if self.has_logprobs:
            return OUTLIER_CHANCE
        flip_rate = min(max(2 * self.level, _LEAST_FLIP_RATE), _MOST_FLIP_RATE)
        return max(OUTLIER_CHANCE, 1 - (1 - flip_rate) ** positions)

    def by_route(self) -> dict[str, float]:
        """The typical gap or, without logprobs, the share of positions with another token."""
        size_of = typical if self.has_logprobs else fmean
        return {route.name: size_of(found) for route, found in self.measured.items() if found}

    def __str__(self) -> str:
        if not self.has_logprobs:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in self.by_route().items())
            return (
                f"Share of greedy tokens that differ from the cold, lone answer: {shares}. Without logprobs, the run "
                "could not see a fault that leaves most greedy tokens as they are."
            )
        sizes = ", ".join(f"{name} {size:.2g}" for name, size in self.by_route().items())
        return (
            f"Typical gap from the cold, lone answer, in nats: {sizes}. An unrelated prompt gives {self.signal:.2g}. "
            f"The run could see a fault that moves logprobs by more than {self.limit:.2g}."
        )

    def plot(self, axes: "Axes") -> None:
        """One row of points for each measured route and each tested section, with the limits as lines."""
        rows = {f"noise: {route.name}": found for route, found in self.measured.items()}
        rows |= {f"cases: {section}": found for section, found in self.tested.items()}
        for row, (name, found) in enumerate(rows.items()):
            # Thinning a sorted list from its end keeps the largest gap.
            shown = [max(size, _SMALLEST_PLOTTED) for size in sorted(found, reverse=True)[:: len(found) // 100 + 1]]
            heights = [row + (index * 7 % 10 - 4.5) / 20 for index in range(len(shown))]
            axes.scatter(shown, heights, s=6, linewidths=0, color="C0" if name.startswith("noise") else "C1")
        for size, label, colour in (self.limit, "limit", "C3"), (self.signal, "unrelated prompt", "C5"):
            axes.axvline(max(size, _SMALLEST_PLOTTED), color=colour, linestyle="--", linewidth=1, label=label)
        axes.set(xscale="log", xlabel=f"gap in nats; 0 is drawn at {_SMALLEST_PLOTTED:g}")
        axes.set_yticks(range(len(rows)), list(rows))
        axes.invert_yaxis()
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
