"""A worker's own noise, measured once a run, and what follows from it: how far rounding may move its drafts."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np

from servecheck.conformance.dspk.drafts.distance import Sizes, Value, gaps, in_words, mask_of, widest
from servecheck.conformance.dspk.drafts.loud_rows import loud_rows
from servecheck.conformance.dspk.drafts.script import (
    BASE,
    EVERY_ROW,
    UNCHANGED,
    Change,
    History,
    Script,
    in_one_piece,
    masks,
    other_row,
    play,
)
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.entries import Row, with_bits_flipped
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.conformance.evidence.noise import HEADROOM, bounded_noise, typical
from servecheck.reference.dspk.profile import Profile

WINDOWS, FEW_WINDOWS = 12, 4
"""How many windows of each size are measured; and how many for a first look, which is all that an exact hash gets."""
_LEAST_NOISE = {Value.CONFIDENCE: 1 / 256, Value.MARGIN: 1 / 32, Value.Q: 1 / 64, Value.TOKENS: 0.0}
"""As a share of the distance between unrelated drafts: the last bit of a bfloat16, which any route may round."""
_MOST_NOISE = {Value.CONFIDENCE: 0.15, Value.MARGIN: 0.4, Value.Q: 0.3, Value.TOKENS: 1.0}
"""The share above which it is not rounding any more."""
_WEIGHTS = {Value.CONFIDENCE: 1.0, Value.MARGIN: 0.15, Value.Q: 0.15, Value.TOKENS: 0.02}
"""Scores are rounded more coarsely than a confidence, so they say less about a small change."""
_NEGLIGIBLE = 1e-5

Pair = tuple[Draft, Draft]


def _typical_gaps(pairs: Iterable[Pair]) -> Sizes:
    found = [widest(*pair) for pair in pairs]
    return {value: typical(each[value] for each in found if value in each) for value in Value}


@dataclass
class Sample:
    """Pairs of drafts from windows of one size."""

    profile: Profile
    repeats: list[Pair] = field(default_factory=list)
    shapes: dict[int, list[Pair]] = field(default_factory=lambda: defaultdict(list))
    last_bits: list[Pair] = field(default_factory=list)
    """The rows' last bits differ. That unsettles every rounding after them, as another kernel would."""
    loud_last_bits: list[Pair] = field(default_factory=list)
    one_row: list[Pair] = field(default_factory=list)
    unrelated: list[Pair] = field(default_factory=list)

    @cached_property
    def spread(self) -> Sizes:
        apart = (np.abs(np.subtract(one.confidence, other.confidence)).max() for one, other in self.unrelated)
        return _typical_gaps(self.unrelated) | {Value.CONFIDENCE: typical(map(float, apart))}

    @cached_property
    def is_hash(self) -> bool:
        """Whether a last bit changes as much as other rows do, as with a test double."""
        for value in (Value.Q, Value.TOKENS, Value.CONFIDENCE):
            last_bits, unrelated = (
                sum(widest(*pair).get(value, 0) for pair in pairs) for pairs in (self.last_bits, self.unrelated)
            )
            if unrelated > _NEGLIGIBLE:
                return last_bits > 0.7 * unrelated
        return False

    @cached_property
    def by_shape(self) -> Sizes:
        each = [_typical_gaps(pairs) for pairs in self.shapes.values()]
        return {value: max(sizes[value] for sizes in each) for value in Value}

    @cached_property
    def confidence_precedes_draw(self) -> bool:
        """Whether a confidence stays as it is when another token is drawn at its position."""
        drawn_apart = (pair for pair in self.repeats if pair[0].tokens != pair[1].tokens)
        at_the_flip = typical(gaps(*pair, True)[Value.CONFIDENCE][-1] for pair in drawn_apart)
        return at_the_flip <= HEADROOM * self.rounding[Value.CONFIDENCE]

    @cached_property
    def by_repeat(self) -> float:
        """The distance between two repeats, when they differ at all."""
        return typical(filter(None, (self.distance(*pair) for pair in self.repeats)))

    @property
    def is_exact(self) -> bool:
        return self.is_hash and not self.by_repeat and not any(self.by_shape.values())

    @cached_property
    def rounding(self) -> Sizes:
        kinds = [self.repeats] if self.is_hash else [self.last_bits, self.loud_last_bits]
        same_shape = [_typical_gaps(pairs) for pairs in kinds]
        shapes, found = [_typical_gaps(pairs) for pairs in self.shapes.values()], {}
        for value, spread in self.spread.items():
            measured = max(*(each[value] for each in same_shape), statistics.median_low(each[value] for each in shapes))
            found[value] = max(bounded_noise(measured, spread, _LEAST_NOISE[value], _MOST_NOISE[value]), _NEGLIGIBLE)
        return found

    @cached_property
    def allowed(self) -> Sizes:
        allowed, profile = {value: HEADROOM * size for value, size in self.rounding.items()}, self.profile
        if self.is_hash or profile.states_tolerance:
            measured = 0 if profile.states_tolerance else allowed[Value.CONFIDENCE]
            allowed[Value.CONFIDENCE] = max(measured, profile.confidence_tolerance + 1e-6)
            allowed[Value.MARGIN] = max(allowed[Value.MARGIN], 2 * profile.margin_tolerance)
            allowed[Value.Q] = max(allowed[Value.Q], profile.margin_tolerance)
        return allowed

    def distance(self, one: Draft, other: Draft) -> float:
        """All values in one number: the mean square of the differences, each in units of its own rounding."""
        found, units = gaps(one, other, self.confidence_precedes_draw), self.rounding | {Value.TOKENS: 1.0}
        squares = (
            _WEIGHTS[v] * sum(gap * gap for gap in each) / len(each) / units[v] ** 2 for v, each in found.items()
        )
        return sum(squares) / sum(_WEIGHTS[value] for value in found)

    def __str__(self) -> str:
        repeat = in_words(_typical_gaps(self.repeats))
        repeat = "nothing as a rule" if self.by_repeat and repeat == "nothing" else repeat
        return f"a repeat moves a draft by {repeat}, and another batch shape by {in_words(self.by_shape)}"


def _beside(place: int, entries: int, rows: int, s: Script) -> None:
    mine = s.entry(rows, BASE)
    others = [s.entry(1, slot=slot) for slot in range(1, min(entries, s.session.batch, s.session.step_rows - rows + 1))]
    s.step(*others[:place], mine, *others[place:])


def _in_two(rows: int, last: int, s: Script) -> None:
    s.send(rows - last, BASE, draft=bool(last))
    s.send(last, BASE + rows - last)


def _other_shapes(session: Session, rows: int) -> list[History]:
    """Unlike each other, so that a fault in one kind leaves their median alone."""
    in_two: list[History] = [partial(_in_two, rows, last) for last in sorted({0, min(1, rows - 1)})]
    batches: list[History] = [partial(_beside, place, entries, rows) for place, entries in ((1, 2), (0, 4))]
    return in_two + batches * (rows <= session.step_rows)


def _measure(session: Session, rows: int, mask: int, windows: int, loud: Callable[[int], Row] | None = None) -> Sample:
    sample, whole, shapes = Sample(session.facts.profile), in_one_piece(rows), _other_shapes(session, rows)
    last_bits = partial(with_bits_flipped, 1, session.terms.limits.row_bytes)

    def draft(history: History, number: int, change: Change = UNCHANGED) -> Draft:
        return play(session, history, number, change, mask).last_draft()

    for number in range(windows):
        other = draft(whole, number, Change(EVERY_ROW, anchors=(0,)))  # first: a shape's first launch may round apart
        first = draft(whole, number)
        sample.unrelated.append((first, other))
        sample.repeats.append((first, draft(whole, number)))
        sample.last_bits.append((first, draft(whole, number, Change(EVERY_ROW, last_bits))))
        if number % 2:
            sample.one_row.append((first, draft(whole, number, Change((rows - 1,)))))
        for kind, history in enumerate(shapes):
            sample.shapes[kind].append((first, draft(history, number)))
            if kind == number % len(shapes):
                sample.repeats.append((sample.shapes[kind][-1][1], draft(history, number)))
        if loud:
            changes = Change(EVERY_ROW, loud), Change(EVERY_ROW, lambda row: last_bits(loud(row)))
            sample.loud_last_bits.append((draft(whole, number, changes[0]), draft(whole, number, changes[1])))
    return sample


class Noise:
    def __init__(self, session: Session) -> None:
        short = min(6, session.window)
        self._samples = {(short, mask): _measure(session, short, mask, FEW_WINDOWS) for mask in masks(session)}
        loud = None if all(sample.is_hash for sample in self._samples.values()) else loud_rows(session)
        self.loud: Callable[[int], Row] = loud or other_row
        """Gives the row to send in place of another, where an effect is to show."""
        if not all(sample.is_exact for sample in self._samples.values()):
            kinds = itertools.product({1, short, session.window}, masks(session))
            self._samples = {kind: _measure(session, *kind, WINDOWS, loud) for kind in kinds}
        self.is_hash = all(sample.is_hash for sample in self._samples.values())
        self.is_exact = all(sample.is_exact for sample in self._samples.values())
        """Whether there is no rounding to allow for at all."""
        self.repeats_exactly = not any(sample.by_repeat for sample in self._samples.values())

    def _around(self, draft: Draft) -> list[Sample]:
        """The samples of the nearest sizes, from above and from below."""
        mask, rows = mask_of(draft), len(draft.window)
        sizes = sorted(size for size, kind in self._samples if kind == mask)
        nearest = [size for size in sizes if size >= rows][:1] + [size for size in sizes if size <= rows][-1:]
        return [self._samples[size, mask] for size in nearest]

    def near(self, draft: Draft) -> Sample:
        return self._around(draft)[0]

    def allowed(self, draft: Draft) -> Sizes:
        """How far another route may move each value of this draft. Where there are margins, they speak for tokens."""
        values = (value for value in Value if not (value is Value.TOKENS and draft.margin))
        return {value: max(sample.allowed[value] for sample in self._around(draft)) for value in values}

    def by_repeat(self, draft: Draft) -> float:
        """Noise that is rare may have spared the windows of this size."""
        return self.near(draft).by_repeat or max(sample.by_repeat for sample in self._samples.values())

    def figure(self) -> dict[str, float | str]:
        """For the longest window that was measured."""
        rows, mask = max(self._samples)
        sample = self._samples[rows, mask]
        repeat, one_row = _typical_gaps(sample.repeats), _typical_gaps(sample.one_row)
        allowed: Sizes = {v: size for v, size in sample.allowed.items() if sample.spread[v] and v is not Value.TOKENS}
        same_shape = "however little it does" if self.repeats_exactly else "if it does more than a repeat"
        summary = (
            f"In a window of {rows} rows, {sample}. One wrong row moves it by {in_words(one_row)}. This run could see "
            f"a dead row {same_shape}, and two routes that differ by more than {in_words(allowed)}."
        )
        measured: dict[str, Sizes] = {
            "repeat": repeat,
            "shape": sample.by_shape,
            "one_row": one_row,
            "allowed": allowed,
        }
        numbers = {f"{name}_{value}": sizes[value] for name, sizes in measured.items() for value in allowed}
        return {"summary": summary, "window_rows": rows, **numbers}


_measured: WeakKeyDictionary[WorkerTarget, Noise] = WeakKeyDictionary()


def noise_of(session: Session) -> Noise:
    if session.target not in _measured:
        _measured[session.target] = Noise(session)
        session.case.figures["noise"] = _measured[session.target].figure()
    return _measured[session.target]
