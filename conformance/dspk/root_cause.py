"""Works out which rule is really broken after a case has got a wrong status. docs/failures.md explains the method.

A case depends on more rules than it tests: to test stale generations it must first append rows. So the suite sends
control conversations, which leave out parts of the failing one. The simplest control that fails in the same way names
the broken rule. Controls run only after a failure.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pytest

from servecheck.conformance.cases import Case, Violation, require
from servecheck.conformance.dspk.drafts import CONSEQUENCES
from servecheck.conformance.dspk.driver.link import WrongStatus, is_must
from servecheck.conformance.dspk.entries import FILLED, GENERATION, entry
from servecheck.conformance.dspk.judge.slot import SlotState
from servecheck.conformance.dspk.judge.worker import WorkerJudge
from servecheck.conformance.dspk.session import Session
from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry, EntryResult, generation_distance
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryStatus, FrameStatus

Action = Callable[[Session], object]
HARMLESS_EVENTS: dict[str, Action] = {
    "dspk.generation.stale": lambda s: s.step(entry(generation=GENERATION - 1)),
    "dspk.session.same-id": lambda s: s.hello(),
    "dspk.hello.refusal-changes-nothing": lambda s: s.hello(session=s.other_id(), markov_identity=b"other"),
    "dspk.session.outlives-connection": lambda s: s.reconnect(),
}
"""Requests that many cases send along the way, each under the rule which says that it leaves the slots unchanged."""
MAX_STATES_TRIED = 4


class Control(NamedTuple):
    """A conversation that is simpler than the failing one."""

    send: Action
    rule: str = ""
    """The rule that it tests after its set-up. If empty, the judge names the rule."""
    any_failure: bool = False
    """Whether any wrong status counts as the cause, and not only the one that the case got."""


def require_state_kept(session: Session, last_seq: int | None, slot: int = 0) -> None:
    """Check that a filled slot still has its generation and rows, and the session its `last_seq` if one is given."""
    try:
        _check_state(session, last_seq, slot)
    except Violation as violation:
        if session.lost:
            raise
        finding = replace(session.case.locate(violation.finding), exchange=tuple(session.evidence()))
        # Repeat the check without the request under test. If it fails then too, that request was not the cause.
        session.deferred = None
        with session.setting_up():
            session.restart()
            session.fill(slot=slot)
            _check_state(session, None if last_seq is None else session.seq, slot)
        raise Violation(finding) from None


def _check_state(session: Session, last_seq: int | None, slot: int) -> None:
    if last_seq is not None:
        status = session.reset(seq=last_seq).status
        require(status == FrameStatus.STALE_SEQ, "STALE_SEQ", status.name, field="status")
    older = EntryStatus(session.step(entry(slot=slot, generation=GENERATION - 1)).entries[0].status)
    require(older == EntryStatus.STALE_GENERATION, "STALE_GENERATION", older.name, field="entries[0].status")
    rows = session.window_rows(slot)
    require(rows == FILLED, f"window_rows {FILLED + 1}", rows + 1, field="entries[0].window_rows")


def find_root_cause(session: Session) -> None:
    """After a case has ended: if a control reproduces its wrong status, report the control's rule instead."""
    case, wrong = session.case, session.wrong_status
    if wrong and not (session.lost or session.target.gone):
        control = Session(session.target, session.facts, Case(case.id, case.suite, case.rules, case.seed + 1))
        with contextlib.suppress(Violation, pytest.skip.Exception):
            if found := _leaked_state(control, wrong) or _first_failing_control(control, wrong):
                case.findings[wrong.earlier_findings :] = _unexplained_findings(session, wrong, found)
                case.note(found.finding)
        if control.lost:
            control.conclude()
            case.findings += filter(None, [control.crash])
            session.crash, session.worker_log = control.crash, control.worker_log
        control.disconnect()
    case.in_passing = {each.rule for each in case.findings} - session.rules_under_test()
    _merge_consequences(case)


def _merge_consequences(case: Case) -> None:
    """Count a finding as a repeat of an earlier failure if that one's rule explains it."""
    if first := next((rule for rule, fails in case.broken.items() if fails and rule in CONSEQUENCES), ""):
        for index, finding in enumerate(case.findings):
            if finding.rule in CONSEQUENCES[first]:
                case.findings[index] = replace(finding, rule=first)
                case.in_passing.add(first)


def _unexplained_findings(session: Session, wrong: WrongStatus, cause: WrongStatus) -> Iterator[Finding]:
    """Those of the case's findings, from the wrong status on, that do not follow from the cause."""
    for finding in session.case.findings[wrong.earlier_findings :]:
        if finding.rule in (cause.finding.rule, *session.format_rules):
            yield finding
        elif cause.slot and cause.slot.window_was_right:  # then the fault cannot have spoiled any later request
            yield from [finding] if finding.where != wrong.finding.where else []
        elif is_must(finding.rule) and not session.must_violation:  # a broken SHOULD never explains a broken MUST
            yield finding


def _first_failing_control(session: Session, wrong: WrongStatus) -> WrongStatus | None:
    for control in _entry_controls(wrong) if wrong.slot else _frame_controls(wrong):
        session.transcript.clear()
        session.judge, session.judge_decides = WorkerJudge(), True
        session.restart()
        session.wrong_status = None
        with contextlib.suppress(Violation):
            control.send(session)
        if session.lost:
            return None
        if (found := session.must_violation) and (control.any_failure or found.actual == wrong.finding.actual):
            rule = control.rule if control.rule and not session.judge_decides else found.rule
            where = f"{found.where}, in a simpler conversation that fails in the same way as the case"
            return (session.wrong_status or wrong)._replace(finding=replace(found, rule=rule, where=where))
    return None


def _entry_controls(wrong: WrongStatus) -> Iterator[Control]:
    """The controls for an entry's wrong result, simplest first."""
    assert wrong.step and wrong.slot and wrong.entry_index is not None
    wire = wrong.step.entries[wrong.entry_index]
    if not wire.req_flags & NEED_DRAFT:  # if the simplest undrafted entry fails, no other one can be judged
        yield Control(lambda s: s.step(entry(draft=False)), any_failure=True)
    for state in wrong.slot.last_known[:MAX_STATES_TRIED]:
        ahead = 0 if state.generation is None else generation_distance(wire.generation, state.generation)
        empties = ahead > 0 or bool(wire.req_flags & NEW_GEN)
        alone = partial(_send_alone, wire=wire, state=state)
        if not (ahead or empties) and state.rows > 1 and wire.first_pos == state.end:
            yield Control(partial(alone, state=state._replace(lo=state.end - 1)))  # an append to a single row
        if ahead >= 0:  # the same positions, without a change of generation
            yield Control(partial(alone, state=state.emptied() if empties else state))
        if ahead < 0 or (empties and wire.n_rows):  # with that change; a rollback could fail for reasons of its own
            yield Control(partial(alone, ahead=max(-1, min(ahead, 1)), new_gen=not ahead))
        if state.generation is not None and (ahead < 0 or not empties):
            for rule_id in filter(wrong.events.__contains__, HARMLESS_EVENTS):
                yield Control(partial(alone, ahead=-1 if ahead < 0 else 0, event=HARMLESS_EVENTS[rule_id]), rule_id)


def _frame_controls(wrong: WrongStatus) -> Iterator[Control]:
    """The controls for a wrong status of a whole frame, simplest first."""
    if {wrong.finding.expected, wrong.finding.actual} & {"STALE_SEQ", "NO_SESSION"}:
        yield Control(_send_used_and_fresh_seq)
        for rule_id in filter(wrong.events.__contains__, HARMLESS_EVENTS):
            yield Control(partial(_send_used_and_fresh_seq, event=HARMLESS_EVENTS[rule_id]), rule_id)
    elif wrong.step and wrong.finding.expected == "OK":
        entries = [entry(slot=each.slot, rows=each.n_rows) for each in wrong.step.entries]
        yield Control(lambda s: s.send(s.build(*entries)))
        if extra := len(wrong.step.padding) // ROWS_ALIGNMENT * ROWS_ALIGNMENT:
            yield Control(lambda s: s.send(s.build(entry(), extra_padding=extra)))


def _send_used_and_fresh_seq(session: Session, event: Action | None = None) -> None:
    session.step(entry())
    used = session.seq
    if event:
        event(session)
    session.judge_decides = False
    session.send(entry(), seq=used)
    session.send(entry())


def _send_alone(
    session: Session, state: SlotState, wire: Entry, ahead: int = 0, new_gen: bool = False, event: Action | None = None
) -> None:
    """Rebuild the window `state` in slot 0, send the request `event` if there is one, and then the failing entry.

    That entry keeps the positions of `wire`, and has default values in its other fields.
    """
    if state.rows:
        session.load(state.rows, state.lo)
    elif ahead or event:  # an empty slot that has a generation
        session.step(entry())
        session.step(entry(rows=0, anchor_pos=0))
    if event:
        event(session)
    session.judge_decides = False  # set-up is over, so a failure from here on belongs to the control's rule
    where: dict[str, Any] = {"first_pos": wire.first_pos, "rows": wire.n_rows, "anchor_pos": wire.anchor_pos}
    session.step(
        entry(generation=GENERATION + ahead, draft=bool(wire.req_flags & NEED_DRAFT), new_gen=new_gen, **where)
    )


def _leaked_state(session: Session, wrong: WrongStatus) -> WrongStatus | None:
    """The first control: whether a new session starts empty. If not, an earlier case may have failed this one."""
    slot = wrong.step.entries[wrong.entry_index].slot if wrong.step and wrong.entry_index is not None else 0
    with contextlib.suppress(Violation):
        if is_must(wrong.finding.rule) and _new_session_keeps_state(session, wrong.finding, slot):
            where = f"{wrong.finding.where}; the worker kept this state from an earlier case's session"
            return wrong._replace(finding=replace(wrong.finding, rule="dspk.session.new-id", where=where), slot=None)
    return None


def _new_session_keeps_state(session: Session, wrong: Finding, slot: int) -> bool:
    """Whether the last seq, the generation or the window survives into a new session, whichever explains `wrong`."""
    if wrong.actual == "STALE_SEQ":
        session.restart()
        if session.send(entry()).status != FrameStatus.STALE_SEQ:
            return False
        if not session.target.has_applied:  # this raises if the worker refuses every seq, which is another fault
            session.seq = 1 << 20
            session.step(entry())
            session.step(entry())
        return True
    if not wrong.field.startswith("entries["):
        return False

    def in_a_new_session(first_pos: int, generation: int = GENERATION) -> EntryResult:
        session.restart()
        return session.step(entry(slot=slot, generation=generation, first_pos=first_pos)).entries[0]

    in_a_new_session(10)
    if wrong.actual == "STALE_GENERATION":
        return in_a_new_session(0, GENERATION - 1).status == EntryStatus.STALE_GENERATION and session.target.has_applied
    after_position_10 = in_a_new_session(11)
    in_a_new_session(50)
    return after_position_10.window_rows > in_a_new_session(11).window_rows
