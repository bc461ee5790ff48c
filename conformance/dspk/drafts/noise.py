"""Measures, once for each worker, how far rounding moves its drafts, and derives the differences to tolerate."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np

from servecheck.conformance.dspk.drafts import history as histories
from servecheck.conformance.dspk.drafts.amplified_rows import amplified_rows
from servecheck.conformance.dspk.drafts.distance import DraftField, Sizes, gaps, in_words, mask_of, widest
from servecheck.conformance.dspk.drafts.history import BASE, EVERY_ROW, UNCHANGED, DataChange, History, HistoryRun
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.entries import Row, with_bits_flipped
from servecheck.conformance.dspk.session import Session, WorkerDraft
from servecheck.conformance.evidence.noise import HEADROOM, bounded_noise, typical
from servecheck.reference.dspk.profile import Profile

CONFIDENCE, MARGIN, Q, TOKENS = DraftField
DATASETS, FEW_DATASETS = 12, 4
"""How many windows of each size are measured, and after how many a worker without any rounding is recognised."""
_LEAST_NOISE = {CONFIDENCE: 1 / 256, MARGIN: 1 / 32, Q: 1 / 64, TOKENS: 0.0}
"""The least noise to assume, as a share of the distance between unrelated drafts: about a bfloat16's last bit."""
_MOST_NOISE = {CONFIDENCE: 0.15, MARGIN: 0.4, Q: 0.3, TOKENS: 1.0}
"""The most noise to accept as rounding, as a share of the distance between unrelated drafts."""
_WEIGHTS = {CONFIDENCE: 1.0, MARGIN: 0.15, Q: 0.15, TOKENS: 0.02}
"""Each field's weight in a distance. Logits are rounded more coarsely than a confidence, so they count for less."""
_HASH_SHARE = 0.7
"""A drafter counts as a hash if flipping last bits moves a draft by this share of what unrelated rows do."""
_NEGLIGIBLE = 1e-5

Pair = tuple[WorkerDraft, WorkerDraft]


def _typical_gaps(pairs: Iterable[Pair]) -> Sizes:
    found = [widest(*pair) for pair in pairs]
    return {value: typical(each[value] for each in found if value in each) for value in DraftField}


@dataclass
class NoiseSample:
    """Pairs of drafts from windows of one size, grouped by what differed between the two."""

    profile: Profile
    repeats: list[Pair] = field(default_factory=list)
    """Nothing differed."""
    shapes: dict[int, list[Pair]] = field(default_factory=lambda: defaultdict(list))
    """The same rows came in other pieces or in another batch. The key tells these ways apart."""
    last_bits: list[Pair] = field(default_factory=list)
    """The last bit of every value differed. That changes each later rounding, as another GPU kernel would."""
    amplified_last_bits: list[Pair] = field(default_factory=list)
    one_row: list[Pair] = field(default_factory=list)
    unrelated: list[Pair] = field(default_factory=list)

    @cached_property
    def spread(self) -> Sizes:
        """The typical distance between unrelated drafts."""
        apart = (np.abs(np.subtract(one.confidence, other.confidence)).max() for one, other in self.unrelated)
        return _typical_gaps(self.unrelated) | {CONFIDENCE: typical(map(float, apart))}

    @cached_property
    def is_hash(self) -> bool:
        """Whether flipping last bits changes a draft about as much as other rows do. No neural network is like that."""
        for value in (Q, TOKENS, CONFIDENCE):
            if (unrelated := sum(widest(*pair).get(value, 0) for pair in self.unrelated)) > _NEGLIGIBLE:
                return sum(widest(*pair).get(value, 0) for pair in self.last_bits) > _HASH_SHARE * unrelated
        return False

    @cached_property
    def by_shape(self) -> Sizes:
        each = [_typical_gaps(pairs) for pairs in self.shapes.values()]
        return {value: max(sizes[value] for sizes in each) for value in DraftField}

    @cached_property
    def confidence_precedes_draw(self) -> bool:
        """Whether the confidence at a position stays the same when another token is drawn there."""
        drawn_apart = (pair for pair in self.repeats if pair[0].tokens != pair[1].tokens)
        return (
            typical(gaps(*pair, True)[CONFIDENCE][-1] for pair in drawn_apart) <= HEADROOM * self.rounding[CONFIDENCE]
        )

    @cached_property
    def by_repeat(self) -> float:
        """The typical distance between two identical runs, among those that differ at all."""
        return typical(filter(None, (self.distance(*pair) for pair in self.repeats)))

    @property
    def is_exact(self) -> bool:
        return self.is_hash and not self.by_repeat and not any(self.by_shape.values())

    @cached_property
    def rounding(self) -> Sizes:
        """The typical size of rounding in each field. It takes the median over shapes, as one shape may be faulty."""
        kinds = [self.repeats] if self.is_hash else [self.last_bits, self.amplified_last_bits]
        same_shape = [_typical_gaps(pairs) for pairs in kinds]
        shapes, found = [_typical_gaps(pairs) for pairs in self.shapes.values()], {}
        for value, spread in self.spread.items():
            measured = max(*(each[value] for each in same_shape), statistics.median_low(each[value] for each in shapes))
            found[value] = max(bounded_noise(measured, spread, _LEAST_NOISE[value], _MOST_NOISE[value]), _NEGLIGIBLE)
        return found

    @cached_property
    def allowed(self) -> Sizes:
        """The largest difference to tolerate in each field, from the measured rounding and the profile's tolerances."""
        allowed, profile = {value: HEADROOM * size for value, size in self.rounding.items()}, self.profile
        if self.is_hash or profile.states_tolerance:
            measured = 0 if profile.states_tolerance else allowed[CONFIDENCE]
            allowed[CONFIDENCE] = max(measured, profile.confidence_tolerance + 1e-6)  # plus float32's own rounding
            allowed[MARGIN] = max(allowed[MARGIN], 2 * profile.margin_tolerance)
            allowed[Q] = max(allowed[Q], profile.margin_tolerance)
        return allowed

    def distance(self, one: WorkerDraft, other: WorkerDraft) -> float:
        """All fields in one number: the weighted mean square of the differences, each in units of its own rounding."""
        found, units = gaps(one, other, self.confidence_precedes_draw), self.rounding | {TOKENS: 1.0}
        squares = {
            value: sum(gap * gap for gap in each) / len(each) / units[value] ** 2 for value, each in found.items()
        }
        return sum(_WEIGHTS[value] * squares[value] for value in found) / sum(_WEIGHTS[value] for value in found)

    def __str__(self) -> str:
        repeat = in_words(_typical_gaps(self.repeats))
        repeat = "nothing in most trials" if self.by_repeat and repeat == "nothing" else repeat
        return f"repeating a request changes a draft by {repeat}, and another batch shape by {in_words(self.by_shape)}"


def _in_a_batch(index: int, entries: int, rows: int, s: HistoryRun) -> None:
    mine = s.entry(rows, BASE)
    others = [s.entry(1, slot=slot) for slot in range(1, min(entries, s.session.batch, s.session.step_rows - rows + 1))]
    s.step(*others[:index], mine, *others[index:])


def _in_two_pieces(rows: int, last: int, s: HistoryRun) -> None:
    s.send(rows - last, BASE, draft=bool(last))
    s.send(last, BASE + rows - last)


def _measure(
    session: Session, rows: int, mask: int, datasets: int, amplified: Callable[[int], Row] | None = None
) -> NoiseSample:
    sample, whole = NoiseSample(session.facts.profile), histories.in_one_piece(rows)
    shapes: list[History] = [partial(_in_two_pieces, rows, last) for last in sorted({0, min(1, rows - 1)})]
    if rows <= session.step_rows:
        shapes += [partial(_in_a_batch, 1, 2, rows), partial(_in_a_batch, 0, 4, rows)]
    last_bits = partial(with_bits_flipped, 1, session.terms.limits.row_bytes)

    def draft(history: History, dataset: int, change: DataChange = UNCHANGED) -> WorkerDraft:
        return histories.run_history(session, history, dataset, change, mask).last_draft()

    for dataset in range(datasets):
        # The unrelated draft goes first, since a kernel may round differently the first time that it meets a shape.
        other = draft(whole, dataset, DataChange(EVERY_ROW, anchors=(0,)))
        first = draft(whole, dataset)
        sample.unrelated.append((first, other))
        sample.repeats.append((first, draft(whole, dataset)))
        sample.last_bits.append((first, draft(whole, dataset, DataChange(EVERY_ROW, last_bits))))
        if dataset % 2:
            sample.one_row.append((first, draft(whole, dataset, DataChange((rows - 1,)))))
        for kind, history in enumerate(shapes):
            sample.shapes[kind].append((first, draft(history, dataset)))
            if kind == dataset % len(shapes):
                sample.repeats.append((sample.shapes[kind][-1][1], draft(history, dataset)))
        if amplified:
            changes = DataChange(EVERY_ROW, amplified), DataChange(EVERY_ROW, lambda row: last_bits(amplified(row)))
            sample.amplified_last_bits.append((draft(whole, dataset, changes[0]), draft(whole, dataset, changes[1])))
    return sample


class Noise:
    """What is known about one worker's rounding: a NoiseSample for each of a few window sizes and kinds of entry."""

    def __init__(self, session: Session) -> None:
        short, masks = min(6, session.window), histories.masks(session)
        self._samples = {(short, mask): _measure(session, short, mask, FEW_DATASETS) for mask in masks}
        amplified = None if all(sample.is_hash for sample in self._samples.values()) else amplified_rows(session)
        self.amplified: Callable[[int], Row] = amplified or histories.other_row
        """Gives a replacement for a row that changes this worker's draft as much as possible."""
        if not all(sample.is_exact for sample in self._samples.values()):
            kinds = itertools.product({1, short, session.window}, masks)
            self._samples = {kind: _measure(session, *kind, DATASETS, amplified) for kind in kinds}
        self.is_hash = all(sample.is_hash for sample in self._samples.values())
        self.is_exact = all(sample.is_exact for sample in self._samples.values())
        """Whether the worker does not round at all."""
        self.repeats_exactly = not any(sample.by_repeat for sample in self._samples.values())
        self.reads_rows: bool | None = None
        """Whether the rows' effect stands out from the noise. None until a case has found that out."""
        self.faint_rows: list[tuple[int, int]] = []
        """Pairs of a window size and a row's age at which a case found that rounding hides the row's effect.

        The same is then assumed for larger windows and older rows.
        """

    def _around(self, draft: WorkerDraft) -> list[NoiseSample]:
        """The samples whose window sizes are nearest to the draft's, from above and from below."""
        mask, rows = mask_of(draft), len(draft.window)
        sizes = sorted(size for size, kind in self._samples if kind == mask)
        nearest = [size for size in sizes if size >= rows][:1] + [size for size in sizes if size <= rows][-1:]
        return [self._samples[size, mask] for size in nearest]

    def near(self, draft: WorkerDraft) -> NoiseSample:
        return self._around(draft)[0]

    def allowed(self, draft: WorkerDraft) -> Sizes:
        """How far rounding may move each field of this draft. With margins, a changed token is judged by those."""
        values = (value for value in DraftField if not (value is TOKENS and draft.margin))
        return {value: max(sample.allowed[value] for sample in self._around(draft)) for value in values}

    def by_repeat(self, draft: WorkerDraft) -> float:
        """The noise between identical runs. If this window size showed none, it may be rare: use another size's."""
        return self.near(draft).by_repeat or max(sample.by_repeat for sample in self._samples.values())

    def figure(self) -> dict[str, float | str]:
        """The measurements for the report, from the longest window that was measured."""
        rows, mask = max(self._samples)
        sample = self._samples[rows, mask]
        repeat, one_row = _typical_gaps(sample.repeats), _typical_gaps(sample.one_row)
        allowed: Sizes = {v: size for v, size in sample.allowed.items() if sample.spread[v] and v is not TOKENS}
        least = "any effect" if self.repeats_exactly else "an effect above that of a repeat"
        summary = (
            f"With a window of {rows} rows, {sample}. Replacing one row changes it by {in_words(one_row)}. So this run "
            f"detects {least} of data outside the window, and a difference above {in_words(allowed)} between two ways "
            "of sending the same window."
        )
        measured = {"repeat": repeat, "shape": sample.by_shape, "one_row": one_row, "allowed": allowed}
        numbers = {f"{name}_{value}": sizes[value] for name, sizes in measured.items() for value in allowed}
        return {"summary": summary, "window_rows": rows, **numbers}


_measured: WeakKeyDictionary[WorkerTarget, Noise] = WeakKeyDictionary()


def noise_of(session: Session) -> Noise:
    """The worker's noise. The first case that asks for it measures it, and adds it to the report."""
    if session.target not in _measured:
        _measured[session.target] = Noise(session)
        session.case.figures["noise"] = _measured[session.target].figure()
    return _measured[session.target]
