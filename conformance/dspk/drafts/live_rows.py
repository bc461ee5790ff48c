"""Checks that each row in a window affects the draft.

A row that shows no effect may be unread, or read so faintly that rounding hides it, as when attention fades with age.
It is reported as unread only if a similar row does show an effect in trial after trial: the same row of a window that
was sent in one piece, or the row next to it. Fading is gradual, so it cannot cause such a contrast.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import Violation, fail
from servecheck.conformance.dspk.drafts import LIVE_DATA
from servecheck.conformance.dspk.drafts.distance import draft_name, mask_of
from servecheck.conformance.dspk.drafts.history import EVERY_ROW, DataChange, DraftKey, in_one_piece, masks
from servecheck.conformance.dspk.drafts.noise import noise_of
from servecheck.conformance.dspk.drafts.paired_runs import EFFECT_SEEN, QUICK_LOOK, PairedRuns
from servecheck.conformance.dspk.driver.transcript import session_lines
from servecheck.conformance.dspk.session import Session, SuspectDraft, WorkerDraft
from servecheck.conformance.evidence.sequential import Bet
from servecheck.reference.findings import Finding

_FRESH_DATASETS = range(100, 340)
"""The seeds of the data for the deciding comparison. The screening that raised the suspicion used other seeds."""
_CLEAR_EFFECT = 1.5
"""With a noisy worker, a single trial counts as showing an effect from this many times the noise."""
_DATASETS_TRIED = 8
_ODDS_OF_READING = 1e5
"""The evidence that a drafter reads its rows. It cannot fail a worker, so it need not be as strong as for a fault."""


class RowProbe(NamedTuple):
    """One row in the window of one draft. The newest row has age 0."""

    runs: PairedRuns
    key: DraftKey
    age: int

    @property
    def draft(self) -> WorkerDraft:
        return self.runs.first.drafts[self.key]

    @property
    def change(self) -> DataChange:
        return DataChange((self.runs.first.window_of(self.key)[-1 - self.age],))

    @property
    def position(self) -> int:
        return self.draft.entry.anchor_pos - 1 - self.age

    def shows_effect(self, start: int = 0) -> bool:
        return not self.runs.unaffected(self.change, [self.key], start)

    def effect(self, dataset: int) -> float | None:
        return self.runs.effects(dataset, self.change).get(self.key)

    def is_too_faint(self) -> bool:
        return any(len(self.draft.window) >= rows and self.age >= age for rows, age in self.runs.noise.faint_rows)

    def __str__(self) -> str:
        return f"the row at position {self.position}"


def reads_rows(session: Session) -> bool:
    """Whether replacing all the rows of a window moves the draft more than noise does. Measured once per worker."""
    if (noise := noise_of(session)).reads_rows is None:
        noise.reads_rows = all(_any_row_counts(session, mask) for mask in masks(session))
        if noise.reads_rows and _single_rows_are_faint(PairedRuns(session, in_one_piece(session.window))):
            noise.faint_rows.append((session.window // 4, 0))
    return noise.reads_rows


def _any_row_counts(session: Session, mask: int) -> bool:
    change = DataChange(EVERY_ROW)
    for history in in_one_piece(1, 0), in_one_piece(4, 0), in_one_piece(session.window):
        runs = PairedRuns(session, history, mask)
        for dataset in range(_DATASETS_TRIED):
            moved = runs.effects(dataset, change).get(key := runs.first.last_key())
            if moved and (runs.noise.is_hash or runs.tell_apart(dataset, change, key, _ODDS_OF_READING)[0].won):
                return True
    return False


def _single_rows_are_faint(runs: PairedRuns) -> bool:
    """Whether none of four rows in a full window moves the draft in most trials, as when only its tokens vary."""
    rows = len(runs.first.last_draft().window)
    probes = (RowProbe(runs, runs.first.last_key(), age) for age in (0, rows // 3, rows // 2, rows - 1))
    counts = (
        sum((probe.effect(dataset) or 0) > _CLEAR_EFFECT for dataset in range(_DATASETS_TRIED)) for probe in probes
    )
    return not runs.noise.is_hash and not any(count > _DATASETS_TRIED / 2 for count in counts)


def require_a_drafter_that_reads_rows(session: Session) -> None:
    if not reads_rows(session):
        actual = f"no effect when every row was replaced, in windows of 1, 4 and {session.window} rows"
        advice = 'If the worker is a test double, put "test_double": true into its --profile'
        fail("a draft to depend on its rows", f"{actual}. {advice}", rule=LIVE_DATA, field="entries[0].draft_ids")


def require_rows(runs: PairedRuns, rows: Mapping[int, int]) -> list[RowProbe]:
    """Check that a row, given by its index for each slot, affects every draft whose window holds it.

    Returns the probes that stay undecided because rounding hides their effect.
    """
    probes = []
    for key in runs.first.drafts:
        if rows.get(key[1]) in (window := runs.first.window_of(key)):
            probes.append(RowProbe(runs, key, len(window) - 1 - window.index(rows[key[1]])))
    tried = [probe.key for probe in probes if not probe.is_too_faint()]
    affected = set(tried).difference(runs.unaffected(DataChange(set(rows.values())), tried))
    return [probe for probe in probes if probe.key not in affected and (probe.is_too_faint() or not _counts(probe))]


def _counts(probe: RowProbe) -> bool:
    """Look closer at a row that showed no effect. False if rounding hides it; ends the case if it is unread."""
    if probe.shows_effect(start=QUICK_LOOK):
        return True
    if probe.runs.noise.is_hash:
        return probe.shows_effect(start=2 * QUICK_LOOK) or _fail_as_unread(probe, "no effect in any trial")
    for quiet, control, control_name in _contrasts(probe):
        if _shows_effect_beside(quiet, control, control_name) and quiet == probe:
            return True
    probe.runs.noise.faint_rows.append((len(probe.draft.window), probe.age))
    return False


def _contrasts(probe: RowProbe) -> Iterator[tuple[RowProbe, RowProbe, str]]:
    """Look for a row without an effect and a similar row that has one. Yields that pair, with a name for the second."""
    rows, n_out, margin = len(probe.draft.window), probe.draft.entry.n_out, bool(probe.draft.margin)
    # Request no more draft positions or margins than the suspect draft has, so that the comparison is fair.
    plain = PairedRuns(probe.runs.session, lambda s: s.send(rows, n_out=n_out, margin=margin), mask_of(probe.draft))
    if (control := RowProbe(plain, plain.first.last_key(), probe.age)).shows_effect():
        yield probe, control, "the same row of a window that is sent in one piece from position 0"
        return
    for age in dict.fromkeys((probe.age - 1, probe.age + 1, 0, rows // 2, rows - 1)):
        if 0 <= age < rows and age != probe.age and (control := probe._replace(age=age)).shows_effect():
            while abs(control.age - probe.age) > 1:  # bisect until the two rows are neighbours
                between = probe._replace(age=(control.age + probe.age) // 2)
                probe, control = (probe, between) if between.shows_effect() else (between, control)
            yield probe, control, f"{control} next to it"
            return


def _shows_effect_beside(probe: RowProbe, control: RowProbe, control_name: str) -> bool:
    """Whether the row shows an effect after all. Ends the case if only the control keeps showing one."""
    # Without noise any change counts as an effect. We then allow a row to cause one half as often as its control.
    bet, score, strongest = Bet(chance=2 / 3 if probe.runs.noise.repeats_exactly else 1 / 2), 0.0, (0.0, 0)
    for tried, dataset in enumerate(_FRESH_DATASETS):
        if not bet.is_open or tried > 2 * QUICK_LOOK + 4 * bet.trials:  # give up if few trials show anything at all
            break
        own, other = probe.effect(dataset), control.effect(dataset)
        if own is None or other is None:
            continue
        if (score := max(0.0, score + probe.runs.score(own))) >= 2.5 * EFFECT_SEEN:  # a higher bar for a long series
            return True
        if own or other:
            bet.add(other > max(2 * own, _CLEAR_EFFECT))
            strongest = max(strongest, (other, dataset))
    if bet.won and control.runs.tell_apart(strongest[1], control.change, control.key)[0].won:
        _fail_as_unread(probe, f"no effect beyond the noise, while {control_name} had one in {bet} trials")
    return False


def _fail_as_unread(probe: RowProbe, seen: str) -> NoReturn:
    draft, noise = probe.draft, probe.runs.noise
    probe.runs.session.suspect_draft = SuspectDraft(LIVE_DATA, draft, position=probe.position)
    actual = seen if noise.is_exact else f"{seen}. With this worker {noise.near(draft)}"
    evidence = tuple(session_lines(draft.exchange, draft.entry.slot))
    raise Violation(Finding(LIVE_DATA, f"{probe} to affect {draft_name(probe.key, draft)}", actual, exchange=evidence))
