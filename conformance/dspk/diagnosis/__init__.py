"""Turns a failed case into a finding that says where to look. docs/failures.md explains the method.

The logged requests become a `conversation` that can be edited. `symptoms` test whether an edited one still fails,
`shrinking` removes all that the failure does not need, and `factors` and `positions` word what it does need.
"""

import contextlib
import re
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from servecheck.conformance.cases import Case, Violation
from servecheck.conformance.dspk.diagnosis import symptoms
from servecheck.conformance.dspk.diagnosis.conversation import Conversation, requests_of
from servecheck.conformance.dspk.diagnosis.factors import Factors
from servecheck.conformance.dspk.diagnosis.shrinking import shrink
from servecheck.conformance.dspk.diagnosis.symptoms import Symptom
from servecheck.conformance.dspk.drafts import DEAD_DATA, DRAFT_RULES, LIVE_DATA
from servecheck.conformance.dspk.driver.link import is_must
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.dspk.driver.transcript import LoggedExchange, valid_step
from servecheck.conformance.dspk.session import Session, SuspectDraft
from servecheck.conformance.evidence.conditions import Search, StopSearchError
from servecheck.reference.findings import Finding

MAX_DIAGNOSES = 8
"""The most failures that are diagnosed in one run. Only the first failure of each rule is diagnosed."""
SMALL_CONVERSATION = 4
"""If a failing conversation has at most this many entries and rows, no simpler symptom is looked for."""
SUFFIX_LENGTHS = 1, 2, 4, 16, 64, 512
"""How many of the latest requests are replayed, until the failure recurs."""


class Diagnosis(NamedTuple):
    finding: Finding
    """The finding, restated for the shortest conversation. Its rule is the one that this conversation breaks."""
    conditions: str


_diagnosed: WeakKeyDictionary[WorkerTarget, dict[str, Diagnosis | None]] = WeakKeyDictionary()
"""For each worker, the rules whose first failure has been looked into, with the result."""


def explain_failure(session: Session) -> None:
    """After a case has ended: rewrite its main finding with the shortest conversation and the conditions it needs."""
    case, earlier = session.case, _diagnosed.setdefault(session.target, {})
    new = [each for each in case.findings if each.rule not in case.broken]
    if not new or session.target.gone or session.target.timeouts or len(earlier) >= MAX_DIAGNOSES:
        return
    finding, found = min(new, key=lambda each: not is_must(each.rule)), None
    trials = Session(session.target, session.facts, Case(case.id, case.suite, case.rules, case.seed))
    with contextlib.suppress(StopSearchError, Violation), contextlib.ExitStack() as stack:
        stack.callback(trials.disconnect)
        if (suspect := session.suspect_draft) and finding.rule.startswith(DRAFT_RULES):
            start = _draft_failure(trials, suspect)
        else:
            start = _reply_failure(trials, session, finding)
        found = start and _diagnose(finding, *start)
    if found:
        rule, simplest = finding.rule, found.finding.rule
        first = earlier.get(simplest) if case.broken.get(simplest) else None
        if first and first.conditions == found.conditions != "" and rule != case.rules[0]:
            rule = simplest  # it has shrunk to the failure that an earlier case has reported
            case.in_passing.add(rule)
        where = "; ".join(filter(None, [found.finding.where, found.conditions]))
        case.findings[case.findings.index(finding)] = replace(found.finding, rule=rule, where=where)
    if any(each.rule == finding.rule for each in case.findings):
        earlier[finding.rule] = found


def _diagnose(finding: Finding, symptom: Symptom, start: Conversation) -> Diagnosis | None:
    if not (shortest := _shrunk(symptom, start)):
        return None
    finding, lead_in = symptom.restate(finding, shortest), ""
    if isinstance(symptom, symptoms.DeadDataRead | symptoms.RouteMatters) and shortest.size > SMALL_CONVERSATION:
        # A row that lands in the wrong cell also leaves a row unread, which a much shorter conversation may show.
        unread = symptoms.UnreadRow(symptom.session)
        if (other := unread.find_in(shortest)) and (other := _shrunk(unread, other)) and other.size < shortest.size:
            finding = replace(finding, exchange=finding.exchange + unread.restate(finding, other).exchange)
            symptom, shortest, lead_in = unread, other, f"more simply, the row at position {other.position} is unread"
    with Search(shortest, symptom.shows_in) as search:
        Factors(search, symptom.session, symptom.needs_margins).run()
    return Diagnosis(finding, ", ".join(filter(None, [lead_in, search.summary()])))


def _shrunk(symptom: Symptom, start: Conversation) -> Conversation | None:
    """Shrink the conversation while it still fails, and send the result last. None if the failure is not repeatable."""
    with Search(start, symptom.shows_in) as search:
        if not search.is_repeatable():
            return None
        shrink(search, symptom.session.terms, symptom.needs_margins)
    # A trial may have failed by chance during shrinking, so check that the result fails every time.
    with Search(search.failing, symptom.shows_in) as check:
        return search.failing if check.is_repeatable() else None
    return None


def _failing_suffix(
    symptom: Symptom, last: LoggedExchange, slot: int, position: int | None = None
) -> Conversation | None:
    """A conversation of the latest requests, as few as will do, that shows the failure in a new session."""
    logs = {len(log): log for log in map(last.latest, SUFFIX_LENGTHS)}.values()
    candidates = (Conversation(tuple(requests_of(log)), slot, position) for log in logs)
    return next(filter(symptom.shows_in, candidates), None)


def _reply_failure(trials: Session, session: Session, finding: Finding) -> tuple[Symptom, Conversation] | None:
    """The symptom and the conversation to start shrinking from, for a finding about a single reply.

    It starts from the judge's own finding on that reply, since the case may have reported it under another rule.
    """
    request = finding.where.partition(", slot")[0]
    about_it = (each for each in session.judge_findings.values() if each[0].where.partition(", slot")[0] == request)
    original, exchange = session.judge_findings.get(finding.rule) or next(about_it, (None, None))
    if original is None or exchange is None or (step := valid_step(exchange.request)) is None:
        return None
    is_status = original.rule not in session.format_rules and is_must(original.rule) and bool(original.field)
    symptom, named = symptoms.WrongReply(trials, original, is_status), re.search(r", slot (\d+)$", original.where)
    start = _failing_suffix(symptom, exchange, int(named[1]) if named else step.entries[-1].slot)
    # The finding names no slot, so remove entries until only those that the failure needs are left.
    if start and not named:
        with Search(start, symptom.shows_in) as search:
            search.drop_parts(
                lambda each: each.last.entries,
                lambda each, kept: (
                    each.with_last(entries=tuple(kept))._replace(slot=kept[-1].wire.slot) if kept else None
                ),
            )
        start = search.failing
    return (symptom, start) if start else None


def _draft_failure(trials: Session, suspect: SuspectDraft) -> tuple[Symptom, Conversation] | None:
    draft, slot = suspect.draft, suspect.draft.entry.slot
    assert draft.exchange
    if suspect.rule in (DEAD_DATA, LIVE_DATA):
        symptom = symptoms.DeadDataRead(trials) if suspect.rule == DEAD_DATA else symptoms.UnreadRow(trials)
        start = _failing_suffix(symptom, draft.exchange, slot, suspect.position)
        return (symptom, start) if start else None
    # First compare the draft with one from the same slot. If they agree, the fault depends on the slot. Comparing each
    # of the two drafts with one from a third slot then shows which of them is wrong.
    route, plain = symptoms.RouteMatters(trials), suspect.other or draft
    other_slot = plain.entry.slot
    third = next((each for each in range(trials.slots) if each not in (slot, other_slot)), other_slot)
    for route.slot, wrong in (None, draft), (third, draft), (third, plain), (other_slot, draft):
        if wrong.exchange and (start := _failing_suffix(route, wrong.exchange, wrong.entry.slot)):
            return route, start
    return None
