"""Makes a failing conversation as short and plain as it can be while it still fails.

Whatever is left afterwards is needed for the failure, so `factors` can report it as a condition.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from servecheck.conformance.dspk.diagnosis.conversation import Conversation, EntryKey, ResetRequest, StepRequest, span
from servecheck.conformance.dspk.entries import GENERATION, U32_MAX
from servecheck.conformance.dspk.judge.slot import Outcome, SlotState, outcomes
from servecheck.conformance.evidence.conditions import Search
from servecheck.reference.dspk.messages import APPLIED, NEED_DRAFT, Entry, Terms

PLAIN_TOKEN = 7
MAX_PASSES = 3
MAX_ENTRIES_EDITED = 12
"""If more entries than this are needed, the fault depends on their number. Editing each would use up the budget."""


def shrink(search: Search[Conversation], terms: Terms, needs_margins: bool) -> None:
    for _ in range(MAX_PASSES):
        before = search.failing
        search.simplify(before.with_each_entry(lambda wire: wire._replace(req_flags=wire.req_flags | NEED_DRAFT)))
        search.drop_parts(lambda each: each.requests, Conversation.with_requests)
        _drop_entries(search)
        _merge_appends(search, terms)
        if len(search.failing.entries()) > MAX_ENTRIES_EDITED:
            return
        _simplify_fields(search, terms, needs_margins)
        for slot in search.failing.slots():
            _remove_positions(search, slot, terms.max_model_len)
        if search.failing == before:
            return


def expected_outcomes(conversation: Conversation, terms: Terms) -> dict[EntryKey, tuple[SlotState, Outcome]]:
    """For each entry, the state of its slot before it and what a correct worker makes of it."""
    states, found = dict[int, SlotState](), {}
    for index, request in enumerate(conversation.requests):
        if isinstance(request, StepRequest):
            for wire in (each.wire for each in request.entries):
                before = states.get(wire.slot, SlotState())
                found[index, wire.slot] = before, (outcome := next(outcomes(before, wire, terms)))
                states[wire.slot] = outcome.after
        elif isinstance(request, ResetRequest):
            states = {slot: state for slot, state in states.items() if not request.mask >> slot & 1}
        elif request.opens_session:
            states = {}
    return found


def _drop_entries(search: Search[Conversation]) -> None:
    whole = search.failing
    search.drop_parts(lambda _: list(whole.entries().items()), lambda _, kept: whole.with_entries(dict(kept)))


def _merge_appends(search: Search[Conversation], terms: Terms) -> None:
    """Try to replace all requests before the failing entry with one entry that builds the same window.

    Then try to send that window in the failing entry itself.
    """
    conversation = search.failing
    before, outcome = expected_outcomes(conversation, terms)[conversation.target_key]
    target = conversation.entries()[conversation.target_key]
    if before.rows and len(conversation.requests) > 2:
        window = {"first_pos": before.lo, "n_rows": before.rows, "anchor_pos": before.end}
        wire = target.wire._replace(generation=before.generation or 0, req_flags=NEED_DRAFT, **window)
        load = conversation.last._replace(entries=(target._replace(wire=wire),))
        search.simplify(conversation.with_requests([load, conversation.last]))
    if outcome.status in APPLIED and outcome.after.rows:
        alone = conversation._replace(requests=(conversation.last,))
        search.simplify(alone.with_fields(alone.target_key, first_pos=outcome.after.lo, n_rows=outcome.after.rows))


def _simplify_fields(search: Search[Conversation], terms: Terms, needs_margins: bool) -> None:
    for key in search.failing.entries():
        for fields in _plainer_fields(search, key, terms):
            search.simplify(search.failing.with_fields(key, **fields))
    for index in range(len(search.failing.requests)):
        for options in {"extra_padding": 0}, {"margin": needs_margins and not terms.sampled}, {"step_id": index + 1}:
            requests = list(search.failing.requests)
            if isinstance(step := requests[index], StepRequest):
                requests[index] = step._replace(**options)
                search.simplify(search.failing.with_requests(requests))
    search.simplify(search.failing.with_each_entry(partial(_with_plain_token, terms)))
    search.simplify(with_generation(search.failing, GENERATION))
    ranks = sorted({each.wire.generation for each in search.failing.entries().values()})
    search.simplify(
        search.failing.with_each_entry(lambda e: e._replace(generation=GENERATION + ranks.index(e.generation)))
    )
    # Move the other slots to the target's positions, so that all can shift together.
    for slot in search.failing.slots():
        first = next(each.wire for (_, own), each in search.failing.entries().items() if own == slot)
        if slot != search.failing.slot:
            distance = span(search.failing.target)[0] - span(first)[0]
            search.simplify(search.failing.at_positions(distance.__add__, [slot], terms.max_model_len))


def _plainer_fields(search: Search[Conversation], key: EntryKey, terms: Terms) -> Iterator[dict[str, Any]]:
    """Yield changes that each reset one field of an entry to its ordinary value.

    The caller applies each change before the next one is computed.
    """

    def wire() -> Entry:
        return search.failing.entries()[key].wire

    yield {"k_window": 0}
    yield {"n_out": 0}
    yield {"req_flags": wire().req_flags | NEED_DRAFT}
    for bit in range(8):
        yield {"req_flags": wire().req_flags & ~(1 << bit & ~NEED_DRAFT)}
    yield {"mask": int(terms.sampled)}
    if not 0 <= wire().anchor_token < terms.vocab_size:
        yield {"anchor_token": PLAIN_TOKEN}
    before, _ = expected_outcomes(search.failing, terms)[key]
    if before.generation is not None:
        yield {"generation": before.generation}
    start = before.end if before.rows else max(0, min(span(wire())[0], terms.max_model_len - terms.window))
    rows = max(1, min(wire().n_rows, terms.window))
    if before.rows or span(wire()) != (wire().anchor_pos - rows, wire().anchor_pos) or wire().first_pos < 0:
        yield {"first_pos": start, "n_rows": rows, "anchor_pos": start + rows}  # an ordinary append


def _with_plain_token(terms: Terms, wire: Entry) -> Entry:
    return wire._replace(anchor_token=PLAIN_TOKEN) if 0 <= wire.anchor_token < terms.vocab_size else wire


def with_generation(conversation: Conversation, generation: int) -> Conversation:
    """Add the same number to every generation, so that the target gets this one."""
    offset = generation - conversation.target.generation
    return conversation.with_each_entry(lambda wire: wire._replace(generation=(wire.generation + offset) & U32_MAX))


def _remove_positions(search: Search[Conversation], slot: int, longest: int) -> None:
    """Remove as many of the slot's positions as the failure allows, between each two neighbouring entry boundaries.

    The gap is closed by moving the later positions down, or else the earlier ones up.
    """

    def stretches() -> list[tuple[int, int]]:
        conversation = search.failing
        ends = {end for (_, own), each in conversation.entries().items() if own == slot for end in span(each.wire)}
        if conversation.position is not None and slot == conversation.slot:
            ends |= {conversation.position, conversation.position + 1}
        return list(itertools.pairwise(sorted(end for end in ends if 0 <= end <= longest)))

    for from_front in True, False:
        for index in reversed(range(len(stretches()))):
            if index < len(found := stretches()) and found[index][0] != search.failing.position:
                start, end = found[index]
                shorter = partial(resized, search.failing, slot, end, from_front, longest)
                search.simplify(shorter(search.last_failing(0, start - end, shorter)))


def resized(
    conversation: Conversation, slot: int, end: int, from_front: bool, longest: int, change: int
) -> Conversation | None:
    """Insert `change` positions before `end` in one slot, or remove some if it is negative.

    With `from_front` the positions from `end` on stay where they are; otherwise the earlier ones do.
    """
    if from_front:
        return conversation.at_positions(lambda at: at - change if at < end else at, [slot], longest)
    return conversation.at_positions(lambda at: at + change if at >= end else at, [slot], longest)
