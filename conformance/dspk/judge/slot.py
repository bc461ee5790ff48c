"""The judge's model of one slot. Where the rules leave a worker free, it keeps every state that the slot may be in."""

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
"""Generations are 32-bit serial numbers, so of two that are this far apart neither is the newer."""
MAX_STATES = 64
"""With more possible states than this, a slot counts as unknown."""


class SlotState(NamedTuple):
    """A slot's generation and window. The window holds the positions from `lo` up to, but not including, `end`."""

    generation: int | None = None
    lo: int = 0
    end: int = 0

    @property
    def rows(self) -> int:
        return self.end - self.lo

    def emptied(self) -> "SlotState":
        return SlotState(self.generation)


class Outcome(NamedTuple):
    """One permitted result of an entry: its status, and the slot's state afterwards."""

    status: EntryStatus
    after: SlotState
    rule: str
    """The rule that calls for this outcome."""
    should: str = ""
    """The SHOULD rule that this outcome breaks, if any."""

    def fits(self, result: EntryResult) -> bool:
        return result.status == self.status and (self.status not in APPLIED or result.window_rows == self.after.rows)

    def __str__(self) -> str:
        return _in_words(self.status, self.after.rows)


def _in_words(status: int, rows: int) -> str:
    return EntryStatus(status).name + (f" with {counted(rows, 'row')}" if status in APPLIED else "")


def shape_fault(entry: Entry, window: int) -> str:
    """The rule that makes this entry a BAD_ENTRY whatever its slot holds; empty if there is none."""
    if entry.n_rows > window:
        return "dspk.entry.too-many-rows"
    if entry.n_rows and entry.first_pos < 0:
        return "dspk.entry.negative-position"
    if entry.n_rows and entry.anchor_pos != entry.first_pos + entry.n_rows:
        return "dspk.entry.anchor"
    return ""


def _range_should(entry: Entry, terms: Terms) -> str:
    """The SHOULD rule that asks for BAD_ENTRY because the anchor is out of range; empty if there is none."""
    if entry.anchor_pos > terms.max_model_len:
        return "dspk.entry.max-position"
    if entry.req_flags & NEED_DRAFT and not 0 <= entry.anchor_token < terms.vocab_size:
        return "dspk.entry.anchor-token"
    return ""


def outcomes(state: SlotState, entry: Entry, terms: Terms) -> Iterator[Outcome]:
    """Every result that the rules permit for this entry in a slot with this state."""
    ahead = 1 if state.generation is None else generation_distance(entry.generation, state.generation)
    wrapped = state.generation is not None and ahead != entry.generation - state.generation
    serial = "dspk.generation.serial" if wrapped else ""
    if ahead < 0:
        stale = "dspk.generation.stale-beats-new-gen" if entry.req_flags & NEW_GEN else "dspk.generation.stale"
        yield Outcome(STALE_GENERATION, state, serial or stale)
        if shape_fault(entry, terms.window) or _range_should(entry, terms) or entry.anchor_pos < 0:
            for after in (state, state.emptied()):
                yield Outcome(BAD_ENTRY, after, stale, "dspk.generation.stale-beats-bad-entry")
        if ahead != -HALF_CYCLE:
            return
        # Neither older nor newer, so it may also count as the same generation or as a newer one.
        for generation in (state.generation, entry.generation):
            yield from _admitted(state, state._replace(generation=generation), entry, terms, "")
    if ahead:
        newer = "" if state.generation is None else "dspk.generation.newer"
        yield from _admitted(state, SlotState(entry.generation), entry, terms, serial or newer)
    else:
        yield from _admitted(state, state, entry, terms, "")


def _admitted(state: SlotState, start: SlotState, entry: Entry, terms: Terms, cause: str) -> Iterator[Outcome]:
    """The outcomes of an entry that is not stale.

    `start` is the state after the entry's generation has been adopted. `cause` is the rule that emptied it, if any did.
    """

    def refused(rule: str) -> Iterator[Outcome]:
        for generation in (state.generation, entry.generation):
            yield Outcome(BAD_ENTRY, state._replace(generation=generation), rule)
            yield Outcome(BAD_ENTRY, SlotState(generation), rule)

    if fault := shape_fault(entry, terms.window):
        yield from refused(fault)
        return
    if should := _range_should(entry, terms):
        yield from refused(should)
    if entry.req_flags & NEW_GEN and start.end > start.lo:
        start, cause = start.emptied(), "dspk.generation.new-gen"
    anchor, empty = entry.anchor_pos, start.lo == start.end
    if entry.n_rows:
        lo, rule = _lowest_position(start, entry, terms.window)
    elif (empty and anchor) or anchor > start.end:
        yield from refused(cause or "dspk.window.bad-rollback")
        return
    elif anchor <= start.lo:  # a rollback of the whole window, for which the rules permit any of these statuses
        yield from refused("dspk.window.rollback")
        yield from (Outcome(status, start.emptied(), "dspk.window.rollback", should) for status in APPLIED)
        return
    else:
        lo, rule = start.lo, "dspk.window.rollback"
    after, rule = SlotState(start.generation, lo, anchor), cause or rule
    if anchor - lo >= min(terms.window, anchor):
        yield Outcome(OK, after, rule, should)
    elif entry.req_flags & NEED_DRAFT:
        yield Outcome(PARTIAL_WINDOW, after, rule, should)
    else:
        yield Outcome(OK, after, rule, should)
        yield Outcome(PARTIAL_WINDOW, after, rule, should or "dspk.window.partial-undrafted")


def _lowest_position(start: SlotState, entry: Entry, window: int) -> tuple[int, str]:
    """The first position of the window after an entry with rows, and the rule that says so."""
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
    """Each state that the slot may be in, with the SHOULD rule that it implies was broken. None if it is unknown."""
    suspect: str = ""
    """The rule for the last request that should have left the slot unchanged, to blame if the next result is wrong."""
    last_known: tuple[SlotState, ...] = ()
    """The possible states just before the latest wrong result."""
    window_was_right: bool = False
    """Whether the latest result had the right row count, and so at most mixed up OK and PARTIAL_WINDOW."""

    def reset(self) -> None:
        if self.states is not None:
            remembered = {state.emptied(): "dspk.reset.forgets-generation" for state in self.states}
            self.states = remembered | {SlotState(): ""}

    def maybe_apply(self, entry: Entry, terms: Terms) -> None:
        """For an entry whose reply was lost: add the states that it may have led to."""
        if self.states is not None:
            reached = {o.after: "" for state in self.states for o in outcomes(state, entry, terms)}
            self._become(self.states | reached)

    def judge(self, entry: Entry, result: EntryResult, terms: Terms, exercised: set[str]) -> Finding | None:
        """Check an entry's result and update the states. The finding's `field` lacks the `entries[i].` prefix."""
        if result.status == INTERNAL:
            self.states = None
            return Finding("dspk.frame.internal", "any other status", "INTERNAL", field="status")
        if self.states is None and result.status not in APPLIED:
            return None
        states = self.states if self.states is not None else _could_have_been(entry, result)
        options = [
            outcome._replace(should=earlier_should or outcome.should)
            for state, earlier_should in sorted(
                states.items(), key=lambda each: bool(each[1])
            )  # states that break nothing first
            for outcome in outcomes(state, entry, terms)
        ]
        recommended = [outcome for outcome in options if not outcome.should] or options
        fitting = [outcome for outcome in options if outcome.fits(result)]
        right_rows = any(o.status in APPLIED and o.fits(result._replace(status=o.status)) for o in recommended)
        self.window_was_right = right_rows and result.status in APPLIED
        rule = "dspk.window.partial" if self.window_was_right else self._likeliest_rule(recommended, result)
        if fitting:
            exercised.update((recommended[0].rule, self.suspect or rule))
            rule = "" if any(not outcome.should for outcome in fitting) else fitting[0].should
            # Report a broken SHOULD only once, and not at all for a state that can be reached without breaking it.
            self._become({o.after: "" if rule else o.should for o in sorted(fitting, key=lambda o: not o.should)})
        else:
            self.last_known, self.states = tuple(self.states or ()), None
        self.suspect = _REFUSALS.get(result.status, "") if fitting else ""
        if not rule:
            return None
        expected = " or ".join(dict.fromkeys(map(str, recommended)))
        rows = {outcome.after.rows for outcome in recommended if outcome.status in APPLIED}
        wrong_rows = result.status in APPLIED and rows and result.window_rows not in rows
        field = "window_rows" if wrong_rows else "status"
        return Finding(rule, expected, _in_words(result.status, result.window_rows), field=field)

    def _likeliest_rule(self, recommended: list[Outcome], result: EntryResult) -> str:
        """The MUST that most likely explains a result that is not permitted."""
        rule = next((o.rule for o in recommended if find_rule(o.rule).level is Level.MUST), "dspk.window.append")
        # An earlier BAD_ENTRY may have changed the window, but cannot explain a wrong comparison of generations.
        suspect = "" if self.suspect == _REFUSALS[BAD_ENTRY] and "generation" in rule else self.suspect
        if result.status == STALE_GENERATION:
            return suspect or "dspk.generation.newer"
        return rule if rule.startswith(_INDEPENDENT_OF_HISTORY) else suspect or rule

    def _become(self, states: dict[SlotState, str]) -> None:
        self.states = states if len(states) <= MAX_STATES else None


_INDEPENDENT_OF_HISTORY = "dspk.entry.", "dspk.generation.new", "dspk.generation.stale-beats", "dspk.generation.serial"
"""The prefixes of rules whose outcome hardly depends on earlier requests, so that those are not blamed instead."""
_REFUSALS: dict[int, str] = {STALE_GENERATION: "dspk.generation.stale", BAD_ENTRY: "dspk.entry.bad-rows-not-applied"}
"""For each way of refusing an entry, the rule which says that the refused entry must not be applied."""


def _could_have_been(entry: Entry, result: EntryResult) -> dict[SlotState, str]:
    """For an unknown slot: the states in which it may have been, judging by the result of this entry."""
    lo = max(0, entry.anchor_pos - result.window_rows)
    return {SlotState(): "", SlotState(entry.generation, lo, max(entry.anchor_pos, lo + 1)): ""}
