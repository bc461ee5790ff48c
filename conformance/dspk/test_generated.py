"""Generated conversations. They assert nothing themselves: the judge checks every reply against the rules."""

import itertools
from typing import Any

from servecheck.conformance.cases import Violation, each, rule
from servecheck.conformance.dspk.entries import FILLED, GENERATION, PlannedEntry, destructive_entry, entry
from servecheck.conformance.dspk.scenarios.events import EVENTS, Event
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.dspk.state_machine import Campaign, RandomConversation, compares_drafts
from servecheck.conformance.evidence.machines import run_machine
from servecheck.conformance.settings import Settings
from servecheck.spec.dspk.layouts import EntryFlag

CONVERSATIONS, ACTIONS = 16, 25
MODELLED = rule("dspk.window.append", "dspk.window.replace", "dspk.window.rollback", "dspk.generation.newer")


def shapes(lo: int, end: int) -> list[dict[str, Any]]:
    """An entry at each kind of place in and around the window [lo, end)."""
    with_rows = [{"first_pos": at} for at in sorted({end, end + 1, end - 1, lo, lo - 1})]
    without = [{"rows": 0, "anchor_pos": at} for at in sorted({end, end + 1, end - 1, lo})]
    return [*with_rows, *without, {"first_pos": end, "anchor_pos": end + 2}]


@MODELLED
@each("lo,held", {"empty": (0, 0), "from-0": (0, FILLED), "partial": (300, FILLED), "full": (300, None)})
def test_every_kind_of_entry(session: Session, lo: int, held: int | None) -> None:
    """Send each shape of entry with each generation and flag, then two more entries that reveal the slot's state."""
    session.needs(window=FILLED + 1)
    session.judge_decides = True
    end = lo + (session.window if held is None else held)
    flags = (0, EntryFlag.NEW_GEN, EntryFlag.NEED_DRAFT, EntryFlag.NEW_GEN | EntryFlag.NEED_DRAFT)
    plan = list(itertools.product(shapes(lo, end), (0, 1, -1), flags))
    session.random.shuffle(plan)
    if held is None:  # a full window is slow to set up
        plan = [kind for kind in plan if kind[1] == 0 and not kind[2] & EntryFlag.NEW_GEN]
    width = max(1, min(session.batch, 4, session.step_rows // max(end - lo, 1)))
    for start in range(0, len(plan), width):
        generation, batch = 10 + 3 * start, list[PlannedEntry]()
        for slot, (shape, ahead, flag) in enumerate(plan[start : start + width]):
            flag |= session.random.choice((0, EntryFlag.RESYNC))
            batch.append(entry(slot=slot, generation=generation + ahead, draft=False, flags=flag, **shape))
        slots = range(len(batch))
        if held == 0:
            session.restart()
        elif width == 1:
            session.load(end - lo, lo, generation=generation, draft=False)
        else:
            session.step(
                *(entry(slot=s, generation=generation, first_pos=lo, rows=end - lo, draft=False) for s in slots)
            )
        session.step(*batch)
        session.step(*(entry(slot=s, generation=generation, rows=0, anchor_pos=max(1, session.ends[s])) for s in slots))
        session.step(
            *(entry(slot=e.wire.slot, generation=e.wire.generation, first_pos=max(0, e.wire.anchor_pos)) for e in batch)
        )


@MODELLED
@each("event", EVENTS)
def test_every_kind_of_slot_outlasts(session: Session, event: Event) -> None:
    session.judge_decides = True
    for slot in sorted({0, session.slots - 1}):
        for first_pos, kept in ((0, FILLED), (300, FILLED), (0, 0)):
            session.fill(first_pos=first_pos, slot=slot, new_gen=True)
            session.step(entry(slot=slot, rows=0, anchor_pos=first_pos + kept))
            event(session, destructive_entry(slot))
            session.step(entry(slot=slot, generation=GENERATION - 1))
            session.step(entry(slot=slot, first_pos=first_pos + FILLED))


@MODELLED
def test_random_conversations(session: Session, servecheck_settings: Settings) -> None:
    compares_drafts(session)  # this measures the noise in sessions of its own, which must not happen in a conversation
    campaign, session.judge_decides = Campaign(session), True
    examples = CONVERSATIONS * servecheck_settings.effort
    run_machine(lambda: RandomConversation(campaign), servecheck_settings.seed, examples, ACTIONS)
    if campaign.finding:
        campaign.shrink()
        raise Violation(campaign.finding)
