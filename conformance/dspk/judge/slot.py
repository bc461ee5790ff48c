"""What the rules permit of one slot. Where they leave freedom, every state that a worker may be in is kept."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from servecheck.reference.dspk.messages import (
    APPLIED,
    NEED_DRAFT,
    NEW_GEN,
    Entry,
    EntryResult,
    Terms,
    generation_distance,
)
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted
from servecheck.spec.dspk.layouts import EntryStatus
from servecheck.spec.rules import Level, find_rule

OK, PARTIAL_WINDOW, STALE_GENERATION, BAD_ENTRY, INTERNAL = EntryStatus
HALF_CYCLE = 1 << 31
MAX_STATES = 64


class SlotState(NamedTuple):
    """The window is the positions from `lo` up to but without `end`."""

    generation: int | None = None
    lo: int = 0
    end: int = 0

    @property
    def rows(self) -> int:
        return self.end - self.lo

    def emptied(self) -> "SlotState":
        return SlotState(self.generation)


class Outcome(NamedTuple):
    status: EntryStatus
    after: SlotState
    rule: str
    """The rule that leads here."""
    lapse: str = ""
    """The SHOULD that a worker breaks by going this way."""

    def fits(self, result: EntryResult) -> bool:
        return result.status == self.status and (self.status not in APPLIED or result.window_rows == self.after.rows)

    def __str__(self) -> str:
        return _in_words(self.status, self.after.rows)


def _in_words(status: int, rows: int) -> str:
    return EntryStatus(status).name + f" with {counted(rows, 'row')}" * (status in APPLIED)


def shape_fault(entry: Entry, window: int) -> str:
    """The rule by which an entry is bad in any slot, if there is one."""
    if entry.n_rows > window:
        return "dspk.entry.too-many-rows"
    if entry.n_rows and entry.first_pos < 0:
        return "dspk.entry.negative-position"
    if entry.n_rows and entry.anchor_pos != entry.first_pos + entry.n_rows:
        return "dspk.entry.anchor"
    return ""


def _range_lapse(entry: Entry, terms: Terms) -> str:
    if entry.anchor_pos > terms.max_model_len:
        return "dspk.entry.max-position"
    if entry.req_flags & NEED_DRAFT and not 0 <= entry.anchor_token < terms.vocab_size:
        return "dspk.entry.anchor-token"
    return ""


def outcomes(state: SlotState, entry: Entry, terms: Terms) -> Iterator[Outcome]:
    """Every way in which a slot in this state may take an entry."""
    ahead = 1 if state.generation is None else generation_distance(entry.generation, state.generation)
    wrapped = state.generation is not None and ahead != entry.generation - state.generation
    if ahead < 0:
        stale = "dspk.generation.stale-beats-new-gen" if entry.req_flags & NEW_GEN else "dspk.generation.stale"
        yield Outcome(STALE_GENERATION, state, "dspk.generation.serial" if wrapped else stale)
        if shape_fault(entry, terms.window) or _range_lapse(entry, terms) or entry.anchor_pos < 0:
            for after in (state, state.emptied()):
                yield Outcome(BAD_ENTRY, after, stale, "dspk.generation.stale-beats-bad-entry")
        if ahead != -HALF_CYCLE:
            return
        # Neither older nor newer, so it may also count as the same generation or as a newer one.
        for generation in (state.generation, entry.generation):
            yield from _admitted(state, state._replace(generation=generation), entry, terms, "")
    if ahead:
        cause = "dspk.generation.serial" if wrapped else "dspk.generation.newer" * (state.generation is not None)
        yield from _admitted(state, SlotState(entry.generation), entry, terms, cause)
    else:
        yield from _admitted(state, state, entry, terms, "")


def _admitted(state: SlotState, start: SlotState, entry: Entry, terms: Terms, cause: str) -> Iterator[Outcome]:
    """The outcomes of an entry that is not stale. `start` is the slot once the generation is settled."""

    def refused(rule: str) -> Iterator[Outcome]:
        for generation in (state.generation, entry.generation):
            yield Outcome(BAD_ENTRY, state._replace(generation=generation), rule)
            yield Outcome(BAD_ENTRY, SlotState(generation), rule)

    if fault := shape_fault(entry, terms.window):
        yield from refused(fault)
        return
    if lapse := _range_lapse(entry, terms):
        yield from refused(lapse)
    if entry.req_flags & NEW_GEN and start.end > start.lo:
        start, cause = start.emptied(), "dspk.generation.new-gen"
    anchor, empty = entry.anchor_pos, start.lo == start.end
    if entry.n_rows:
        lo, rule = _lowest_position(start, entry, terms.window)
    elif (empty and anchor) or anchor > start.end:
        yield from refused(cause or "dspk.window.bad-rollback")
        return
    elif anchor <= start.lo:  # nothing would be left, and the rules leave the status open
        yield from refused("dspk.window.rollback")
        yield from (Outcome(status, start.emptied(), "dspk.window.rollback", lapse) for status in APPLIED)
        return
    else:
        lo, rule = start.lo, "dspk.window.rollback"
    after, rule = SlotState(start.generation, lo, anchor), cause or rule
    if anchor - lo >= min(terms.window, anchor):
        yield Outcome(OK, after, rule, lapse)
    elif entry.req_flags & NEED_DRAFT:
        yield Outcome(PARTIAL_WINDOW, after, rule, lapse)
    else:
        yield Outcome(OK, after, rule, lapse)
        yield Outcome(PARTIAL_WINDOW, after, rule, lapse or "dspk.window.partial-undrafted")


def _lowest_position(start: SlotState, entry: Entry, window: int) -> tuple[int, str]:
    if start.lo == start.end:
        return entry.first_pos, "dspk.window.append"
    if entry.first_pos > start.end:
        return entry.first_pos, "dspk.window.gap"
    lo = min(start.lo, entry.first_pos)
    if lo < entry.anchor_pos - window:
        return entry.anchor_pos - window, "dspk.window.slide"
    return lo, "dspk.window.append" if entry.first_pos == start.end else "dspk.window.replace"


@dataclass
class SlotModel:
    states: dict[SlotState, str] | None = field(default_factory=lambda: {SlotState(): ""})
    """Each state that the slot may be in, with the SHOULD broken to get there. None if it may be in any."""
    suspect: str = ""
    """The rule behind the last event that only a later entry can show to have gone wrong."""
    last_known: tuple[SlotState, ...] = ()
    """The states that it may have been in before the last result that fitted none."""

    def reset(self) -> None:
        if self.states is not None:
            remembered = {state.emptied(): "dspk.reset.forgets-generation" for state in self.states}
            self.states = remembered | {SlotState(): ""}

    def maybe_apply(self, entry: Entry, terms: Terms) -> None:
        """An entry whose fate nobody saw."""
        if self.states is not None:
            reached = {o.after: "" for state in self.states for o in outcomes(state, entry, terms)}
            self._become(self.states | reached)

    def judge(self, entry: Entry, result: EntryResult, terms: Terms, exercised: set[str]) -> Finding | None:
        """Move on by an entry and its result. The finding's field is relative to the entry."""
        if result.status == INTERNAL:
            self.states = None
            return Finding("dspk.frame.internal", "any other status", "INTERNAL", field="status")
        if self.states is None and result.status not in APPLIED:
            return None
        states = self.states if self.states is not None else _could_have_been(entry, result)
        options = [
            outcome._replace(lapse=debt or outcome.lapse)
            for state, debt in sorted(states.items(), key=lambda each: bool(each[1]))  # the simpler explanation first
            for outcome in outcomes(state, entry, terms)
        ]
        proper = [outcome for outcome in options if not outcome.lapse] or options
        fitting = [outcome for outcome in options if outcome.fits(result)]
        rule = self._blame(proper, result)
        if fitting:
            exercised.update((proper[0].rule, self.suspect or rule))
            rule = "" if any(not outcome.lapse for outcome in fitting) else fitting[0].lapse
            # A lapse is reported once; and a state that can be reached without one owes nothing.
            self._become({o.after: "" if rule else o.lapse for o in sorted(fitting, key=lambda o: not o.lapse)})
        else:
            self.last_known, self.states = tuple(self.states or ()), None
        self.suspect = _AFTER_STATUS.get(result.status, "") if fitting else ""
        if not rule:
            return None
        expected = " or ".join(dict.fromkeys(map(str, proper)))
        rows = {outcome.after.rows for outcome in proper if outcome.status in APPLIED}
        wrong_rows = result.status in APPLIED and rows and result.window_rows not in rows
        field = "window_rows" if wrong_rows else "status"
        return Finding(rule, expected, _in_words(result.status, result.window_rows), field=field)

    def _blame(self, proper: list[Outcome], result: EntryResult) -> str:
        """The MUST that most likely explains a result that is not permitted."""
        right_rows = any(o.status in APPLIED and o.fits(result._replace(status=o.status)) for o in proper)
        if right_rows and result.status in APPLIED:
            return "dspk.window.partial"
        rule = next((o.rule for o in proper if find_rule(o.rule).level is Level.MUST), "dspk.window.append")
        # BAD_ENTRY may change the window, but is no reason for a wrong verdict on a generation.
        suspect = "" if self.suspect == _AFTER_STATUS[BAD_ENTRY] and "generation" in rule else self.suspect
        if result.status == STALE_GENERATION:
            return suspect or "dspk.generation.newer"
        return rule if rule.startswith(_SELF_EVIDENT) else suspect or rule

    def _become(self, states: dict[SlotState, str]) -> None:
        self.states = states if len(states) <= MAX_STATES else None


_SELF_EVIDENT = "dspk.entry.", "dspk.generation.new", "dspk.generation.stale-beats", "dspk.generation.serial"
"""Rules whose outcome hardly depends on what went before."""
_AFTER_STATUS: dict[int, str] = {
    STALE_GENERATION: "dspk.generation.stale",
    BAD_ENTRY: "dspk.entry.bad-rows-not-applied",
}


def _could_have_been(entry: Entry, result: EntryResult) -> dict[SlotState, str]:
    """For a slot of which nothing is known, the states before an entry that best explain its result."""
    lo = max(0, entry.anchor_pos - result.window_rows)
    return {SlotState(): "", SlotState(entry.generation, lo, max(entry.anchor_pos, lo + 1)): ""}
