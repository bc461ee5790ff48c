"""Whether a row in a window counts.

A row that shows no effect may be unread, or read so faintly that rounding hides it, as when attention fades with age.
It is called unread only if a like row does show an effect, trial after trial: the same row of a window that was sent
in one piece, or the row next to it. Fading has no such cliff.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple, NoReturn

from servecheck.conformance.cases import fail
from servecheck.conformance.dspk.drafts.comparison import LIVE_DATA_RULE
from servecheck.conformance.dspk.drafts.distance import mask_of, whereabouts
from servecheck.conformance.dspk.drafts.script import EVERY_ROW, Change, Place, Script, in_one_piece, masks
from servecheck.conformance.dspk.drafts.twins import SEEN, Twins, learnt_of
from servecheck.conformance.dspk.session import Draft, Session
from servecheck.conformance.evidence.sequential import Bet

_CONTEST = range(100, 340)
"""Windows that no quick look has used."""
_NOISY_EFFECT = 1.5
_WINDOWS_TRIED = 8
"""In so many windows of each of three sizes all rows are replaced, before a drafter is said to ignore its rows."""


class Probe(NamedTuple):
    """One row of one draft's window. The newest has age 0."""

    twins: Twins
    place: Place
    age: int

    @property
    def draft(self) -> Draft:
        return self.twins.first.drafts[self.place]

    @property
    def change(self) -> Change:
        return Change((self.twins.first.held(self.place)[-1 - self.age],))

    def shows(self, start: int = 0) -> bool:
        return not self.twins.silent(self.change, [self.place], start)

    def effect(self, number: int) -> float | None:
        return self.twins.effects(number, self.change).get(self.place)

    def is_in_a_blind_spot(self) -> bool:
        return any(len(self.draft.window) >= rows and self.age >= age for rows, age in self.twins.learnt.blind_spots)

    def __str__(self) -> str:
        return f"the row at position {self.draft.entry.anchor_pos - 1 - self.age}"


def reads_rows(session: Session) -> bool:
    """Noise is no evidence, so the draft must tell other rows from the usual ones far beyond chance."""
    if (learnt := learnt_of(session)).reads_rows is None:
        learnt.reads_rows = all(_any_row_counts(session, mask) for mask in masks(session))
        if learnt.reads_rows and _is_faint(Twins(session, in_one_piece(session.window))):
            learnt.blind_spots.append((session.window // 4, 0))
    return learnt.reads_rows


def _any_row_counts(session: Session, mask: int) -> bool:
    change = Change(EVERY_ROW)
    for history in in_one_piece(1, 0), in_one_piece(4, 0), in_one_piece(session.window):
        twins = Twins(session, history, mask)
        for number in range(_WINDOWS_TRIED):
            moved = twins.effects(number, change).get(place := twins.first.last_place())
            if moved and (twins.noise.is_hash or twins.tell_apart(number, change, place, odds=1e5)[0].won):
                return True
    return False


def _is_faint(twins: Twins) -> bool:
    """Whether single rows of a full window show so seldom, as through tokens alone, that no contest could end."""
    rows = len(twins.first.last_draft().window)
    probes = (Probe(twins, twins.first.last_place(), age) for age in (0, rows // 3, rows // 2, rows - 1))
    return not twins.noise.is_hash and not any(
        sum((probe.effect(number) or 0) > _NOISY_EFFECT for number in range(8)) > 4 for probe in probes
    )


def require_a_drafter_that_reads_rows(session: Session) -> None:
    if not reads_rows(session):
        actual = (
            f"no effect when every row was replaced, in windows of 1, 4 and {session.window} rows. "
            'If the worker is a test double, put "test_double": true into its --profile'
        )
        fail("a draft to depend on the rows in its window", actual, rule=LIVE_DATA_RULE, field="entries[0].draft_ids")


def require_rows(twins: Twins, rows: Mapping[int, int]) -> list[Probe]:
    """Each slot's row must count in every draft that holds it. Gives the probes whose effect is lost in rounding."""
    probes = {}
    for place in twins.first.drafts:
        if rows.get(place[1]) in (held := twins.first.held(place)):
            probes[place] = Probe(twins, place, len(held) - 1 - held.index(rows[place[1]]))
    hopeful = [place for place, probe in probes.items() if not probe.is_in_a_blind_spot()]
    silent = twins.silent(Change(set(rows.values())), hopeful)
    return [
        probe
        for place, probe in probes.items()
        if place not in hopeful or (place in silent and (probe.is_in_a_blind_spot() or not _counts(probe)))
    ]


def _counts(probe: Probe) -> bool:
    """A closer look at a row that showed no effect. Ends the case if the row is unread."""
    if probe.shows(start=12):
        return True
    if probe.twins.noise.is_hash:
        return probe.shows(start=24) or _unread(probe, "no effect in any of the windows tried")
    for quiet, control, named in _contrasts(probe):
        if _holds_its_own(quiet, control, named) and quiet == probe:
            return True
    probe.twins.learnt.blind_spots.append((len(probe.draft.window), probe.age))
    return False


def _as_plainly_asked(draft: Draft, s: Script) -> None:
    """As many rows in one piece. A longer draft, or one with margins, would show an effect that this one cannot."""
    s.send(len(draft.window), n_out=draft.entry.n_out, margin=bool(draft.margin))


def _contrasts(probe: Probe) -> Iterator[tuple[Probe, Probe, str]]:
    """A row without an effect and a like one with, if there is such a pair."""
    rows = len(probe.draft.window)
    plain = Twins(probe.twins.session, partial(_as_plainly_asked, probe.draft), mask_of(probe.draft))
    if (control := Probe(plain, plain.first.last_place(), probe.age)).shows():
        yield probe, control, "the same row of a window that is sent in one piece from position 0"
        return
    for age in dict.fromkeys((probe.age - 1, probe.age + 1, 0, rows // 2, rows - 1)):
        if 0 <= age < rows and age != probe.age and (control := probe._replace(age=age)).shows():
            while abs(control.age - probe.age) > 1:
                between = probe._replace(age=(control.age + probe.age) // 2)
                probe, control = (probe, between) if between.shows() else (between, control)
            yield probe, control, f"{control} next to it"
            return


def _holds_its_own(probe: Probe, control: Probe, named: str) -> bool:
    """Whether the row shows an effect after all. Ends the case if the control keeps showing one and it never does."""
    twins, exact = probe.twins, probe.twins.noise.repeats_exactly
    # Where any change counts, the row may be half as likely to make one as its control.
    bet, score, loudest = Bet(chance=2 / 3 if exact else 1 / 2), 0.0, (0.0, 0)
    for tried, number in enumerate(_CONTEST):
        if not bet.is_open or tried > 24 + 4 * bet.trials:
            break
        own, other = probe.effect(number), control.effect(number)
        if own is None or other is None:
            continue
        if (score := max(0.0, score + twins.score(own))) >= 2.5 * SEEN:
            return True
        if own or other:
            bet.add(other > max(2 * own, _NOISY_EFFECT))
            loudest = max(loudest, (other, number))
    if bet.won and control.twins.tell_apart(loudest[1], control.change, control.place)[0].won:
        _unread(probe, f"no effect beyond a repeat's, while {named} had one in {bet} windows")
    return False


def _unread(probe: Probe, seen: str) -> NoReturn:
    twins = probe.twins
    twins.effects(0, probe.change)  # so that the exchange that is shown is this history's
    expected = f"{probe} to affect {whereabouts(probe.place, probe.draft)}"
    actual = f"{seen}. With this worker {twins.noise.near(probe.draft)}"
    fail(expected, actual, rule=LIVE_DATA_RULE, field="entries[0].confidence")
