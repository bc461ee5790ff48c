"""Says what a shrunk conversation needs in order to fail, by changing one factor of it at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from servecheck.conformance.dspk.diagnosis import shrinking
from servecheck.conformance.dspk.diagnosis.conversation import Conversation, EntryKey, ResetRequest, StepRequest, span
from servecheck.conformance.dspk.diagnosis.positions import PositionSearch
from servecheck.conformance.dspk.entries import GENERATION, entry
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.evidence.conditions import Search, numbers_in_words
from servecheck.reference.dspk.messages import NEED_DRAFT
from servecheck.reference.text import counted
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus
from servecheck.spec.layout import name_of

MAX_SLOTS_TRIED = 8
MAX_REQUESTS_NAMED = 4
Maker = Callable[[int], Conversation | None]
_SLOT_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "a higher slot": lambda own, other: other > own,
    "a lower slot": lambda own, other: other < own,
    "the next higher slot": lambda own, other: other == own + 1,
    "the next lower slot": lambda own, other: other == own - 1,
    "a neighbouring slot": lambda own, other: abs(other - own) == 1,
}


class Factors:
    """Finds the conditions that a failure needs, and adds them to a search whose conversation is fully shrunk."""

    def __init__(self, search: Search[Conversation], session: Session, needs_margins: bool) -> None:
        self._search, self._session, self._needs_margins = search, session, needs_margins
        self._conversation, self._note = search.failing, search.conditions.append
        self._outcomes = shrinking.expected_outcomes(search.failing, session.terms)

    def run(self) -> None:
        conversation = self._conversation
        if len(conversation.entries()) > shrinking.MAX_ENTRIES_EDITED:
            self._note(f"after about {counted(len(conversation.requests) - 1, 'earlier request')} in the session")
            self._slots()
            return
        if features := self._features(conversation.target_key, is_target=True):
            self._note(f"for an entry that {features}")
        self._earlier_requests()
        self._batch()
        self._slots()
        self._values()
        (positions := PositionSearch(self._search, self._session.terms)).run()
        self._row_count(positions.crosses_boundary)

    def _failing(self, values: Iterable[int], *makers: Maker) -> tuple[list[int], list[int]]:
        """Try each value with each of `makers`, which build a conversation from it.

        Returns the values for which some conversation fails, and all the values for which one could be built.
        """
        made = {value: list(dict.fromkeys(filter(None, (make(value) for make in makers)))) for value in values}
        tried = [value for value, candidates in made.items() if candidates]
        return [value for value in tried if any(map(self._search.fails, made[value]))], tried

    def _features(self, key: EntryKey, *, is_target: bool = False) -> str:
        """What makes an entry other than an ordinary append with a draft, such as "is undrafted and has NEW_GEN"."""
        planned, (before, outcome) = self._conversation.entries()[key], self._outcomes[key]
        wire, found = planned.wire, []
        if not wire.req_flags & NEED_DRAFT:
            found.append("is undrafted")
        if outcome.status is EntryStatus.STALE_GENERATION:
            found.append("has a stale generation")
        elif outcome.status is EntryStatus.BAD_ENTRY:
            found.append(f"is refused as BAD_ENTRY ({outcome.rule})")
        elif before.generation not in (None, wire.generation):
            found.append("has a newer generation")
        elif not wire.n_rows:
            dropped = before.end - wire.anchor_pos
            found.append(f"is a rollback{_least(dropped, 'row')}" if dropped else "has no rows")
        elif before.rows and wire.first_pos != before.end and not wire.req_flags & EntryFlag.NEW_GEN:
            gap = wire.first_pos - before.end
            found.append(("follows a gap" if gap > 0 else "replaces rows") + _least(abs(gap), "position"))
        elif outcome.rule == "dspk.window.slide":
            found.append("makes rows expire from a full window")
        elif before.rows and is_target and not wire.req_flags & EntryFlag.NEW_GEN:
            found.append("appends to an existing window")
        if flags := wire.req_flags & ~NEED_DRAFT:
            found.append(f"has {name_of(EntryFlag, flags)}")
        found += [f"has {name} {getattr(wire, name)}" for name in ("k_window", "n_out") if getattr(wire, name)]
        if self._session.sampled and not planned.mask:
            found.append("is greedy (mask 0)")
        # Mention the entry's row count only above the minimum: one row, or two if the failing entry rolls one back.
        if wire.n_rows > (1 if self._conversation.target.n_rows else 2) and not is_target:
            found.append(f"has several rows{_least(wire.n_rows, 'row')}")
        return " and ".join(found)

    def _other_entry(self, key: EntryKey) -> str:
        features = self._features(key)
        return "an undrafted entry" if features == "is undrafted" else f"an entry that {features}" if features else ""

    def _earlier_requests(self) -> None:
        conversation = self._conversation
        if len(earlier := conversation.requests[:-1]) > MAX_REQUESTS_NAMED:
            self._note(f"after {len(earlier)} earlier requests")
            return
        only_steps = all(isinstance(request, StepRequest) for request in earlier)
        for index, request in enumerate(earlier):
            if isinstance(request, ResetRequest):
                self._note(f"after a RESET of {'this' if request.mask >> conversation.slot & 1 else 'another'} slot")
            elif not isinstance(request, StepRequest):
                self._note(f"after {request.name}")
            else:
                size = f" of {len(request.entries)} entries" if len(request.entries) > 1 else ""
                for slot in (each.wire.slot for each in request.entries):
                    named, is_own = self._other_entry((index, slot)), slot == conversation.slot
                    if named or size or not is_own or (len(earlier) > 1 and only_steps):
                        whose = "the same slot" if is_own else "another slot"
                        self._note(f"after an earlier STEP{size} in which {whose} has {named or 'an entry'}")

    def _batch(self) -> None:
        """Note whether the failure depends on the last STEP's other entries, on their number, or on their order."""
        conversation = self._conversation
        entries, (last, _) = conversation.last.entries, conversation.target_key
        own = next(index for index, each in enumerate(entries) if each.wire.slot == conversation.slot)
        others = entries[:own] + entries[own + 1 :]

        def at_index(index: int) -> Conversation:
            return conversation.with_last(entries=(*others[:index], entries[own], *others[index:]))

        places, _ = self._failing(range(len(entries)) if others else (), at_index)
        for index, other in enumerate(entries):
            named = self._other_entry((last, other.wire.slot)) if index != own else ""
            if named or (index != own and len(entries) == 2):
                side = "beside" if len(places) == len(entries) else "after" if index < own else "before"
                self._note(f"{side} {named or 'another entry'} in the same STEP")
        if len(entries) > 2 and 0 < len(places) < len(entries):
            self._note(f"at index {numbers_in_words(places, range(len(entries)))} of the STEP's entries")

        start = max(0, min(span(conversation.target)[0], self._session.terms.max_model_len - 1))
        free = (slot for slot in range(self._session.slots) if slot not in conversation.slots())
        mask = int(self._session.sampled)
        spare = [
            entry(slot=slot, first_pos=start, mask=mask, seed=slot) for slot in itertools.islice(free, MAX_SLOTS_TRIED)
        ]
        sizes = range(len(entries), min(len(entries) + len(spare), self._session.batch) + 1)
        behind, _ = self._failing(sizes, lambda n: conversation.with_last(entries=(*entries, *spare[: n - sizes[0]])))
        ahead, _ = self._failing(sizes, lambda n: conversation.with_last(entries=(*spare[: n - sizes[0]], *entries)))
        if len(failing := {*behind, *ahead}) < len(sizes) and failing:
            self._note(f"when the batch size is {numbers_in_words(failing, sizes)}")
        elif len(entries) > 2:
            self._note(f"when the batch size is {len(entries)} or more")
        elif len(sizes) > 1 and len(entries) == 1 and min(len(behind), len(ahead)) == 1:
            self._note(f"for the {'first' if len(ahead) == 1 else 'last'} entry of a STEP")

    def _slots(self) -> None:
        conversation, count = self._conversation, self._session.slots
        used = sorted(conversation.slots(), key=lambda slot: slot != conversation.slot)
        tried = sorted({*range(min(count, MAX_SLOTS_TRIED - 1)), count - 1, *used})

        def starting_with(*slots: int) -> Conversation:
            rest = dict.fromkeys(slot for slot in (*used[len(slots) :], *used, *tried) if slot not in slots)
            return conversation.in_slots(dict(zip(used, (*slots, *rest), strict=False)))

        def rotated(slot: int) -> Conversation:
            return conversation.in_slots({each: (each + slot - conversation.slot) % count for each in used})

        if len(used) != 2:
            if 0 < len(failing := self._failing(tried, starting_with, rotated)[0]) < len(tried):
                self._note(f"in slot {numbers_in_words(failing, tried)}")
            return
        every = set(itertools.permutations(tried, 2))
        pairs = {pair for pair in sorted(every) if self._search.fails(starting_with(*pair))}
        for name, holds in _SLOT_RELATIONS.items():
            if pairs == {pair for pair in every if holds(*pair)} != every:
                self._note(f"when that other entry is for {name}")
                return
        for side, wording in enumerate(("in slot {}", "when that other entry is for slot {}")):
            failing = sorted({pair[side] for pair in pairs})
            by_one_side = {pair for pair in every if pair[1 - side] in {each[1 - side] for each in pairs}}
            if 0 < len(failing) < len(tried) and pairs != by_one_side:
                self._note(wording.format(numbers_in_words(failing, tried)))

    def _values(self) -> None:
        """Note the STEP options and field values that the failure needs, which shrinking could not reset."""
        conversation, search = self._conversation, self._search
        target, key = conversation.target, conversation.target_key
        if conversation.last.margin and not self._needs_margins:
            self._note("with WANT_MARGIN")
        elif self._session.has_margin and not conversation.last.margin:
            search.needs("without WANT_MARGIN", conversation.with_last(margin=True))
        if conversation.last.extra_padding:
            self._note(f"with extra padding before the rows ({conversation.last.extra_padding} bytes here)")
        if conversation.last.step_id != len(conversation.requests):
            self._note(f"with some step ids, such as {conversation.last.step_id}")
        if conversation.entries()[key].mask:
            search.needs("for a sampled entry (mask 1)", conversation.with_fields(key, mask=0))
        if shrinking.PLAIN_TOKEN != target.anchor_token in range(vocabulary := self._session.terms.vocab_size):
            tokens = _around_powers_of_two(vocabulary, target.anchor_token)
            search.vary("when anchor_token is {}", tokens, lambda n: conversation.with_fields(key, anchor_token=n))
        if not 0 <= target.generation - GENERATION < len(conversation.entries()):
            generations = _around_powers_of_two(1 << 32, target.generation)
            search.vary("when the generation is {}", generations, partial(shrinking.with_generation, conversation))

    def _row_count(self, crosses_boundary: bool) -> None:
        """Note for which numbers of rows the failure shows, and whether the entry's rows count or the whole window's.

        Only larger numbers are tried, since shrinking has already shown that smaller ones pass.
        """
        conversation, session = self._conversation, self._session
        target, rows = conversation.target, conversation.target.n_rows
        if not 0 < rows <= (most := min(session.window, session.step_rows)):
            return
        if conversation.position == target.anchor_pos - 1 and rows == 1 < most and self._is_about_the_newest_row():
            self._note("for the newest row of the window")
            return
        grown = (
            partial(shrinking.resized, conversation, target.slot, span(target)[1], front, session.terms.max_model_len)
            for front in (False, True)
        )
        makers: list[Maker] = [partial(lambda grow, count: grow(count - rows), grow) for grow in grown]
        makers.append(self._with_rows_ahead)
        counts = sorted({rows, rows + 1, *_around_powers_of_two(most + 1, most), *range(9)} & {*range(rows, most + 1)})
        failing, tried = self._failing(counts, *makers)
        if len(failing) == len(tried) and rows <= (2 if crosses_boundary else 1):
            return
        amount = numbers_in_words(failing or [rows], tried)
        if len(failing) == len(tried):
            amount = f"W ({rows})" if rows == session.window else f"{rows} or more"
        by_window = any(map(self._search.fails, self._in_two_pieces())) if rows > 1 else False
        if rows == 1 and target.first_pos >= 1 and len(conversation.requests) == 1:
            by_window = not self._search.fails(self._after_more_rows())
        self._note(f"when the number of rows in the {'window' if by_window else 'entry'} is {amount}")

    def _with_rows_ahead(self, count: int) -> Conversation | None:
        """A copy in which the failing entry has `count` rows, with the extra ones before its own.

        None if the conversation has more than one STEP, or if there is no room for them.
        """
        conversation = self._conversation
        first_pos = conversation.target.anchor_pos - count
        if len(conversation.requests) > 1 or first_pos < 0:
            return None
        return conversation.with_fields(conversation.target_key, first_pos=first_pos, n_rows=count)

    def _is_about_the_newest_row(self) -> bool:
        """Whether the worker ignores only the newest row: with a second row put before it, that one is read."""
        ahead = self._with_rows_ahead(2)
        if not ahead or not self._search.fails(ahead):
            return False
        return not self._search.fails(ahead._replace(position=ahead.target.first_pos))

    def _in_two_pieces(self) -> Iterator[Conversation | None]:
        """A copy in which the first half of the failing entry's rows is sent in a separate, earlier STEP."""
        conversation = self._conversation
        planned = conversation.entries()[conversation.target_key]
        wire, half = planned.wire, planned.wire.n_rows // 2
        first = planned._replace(wire=wire._replace(n_rows=half, anchor_pos=wire.first_pos + half))
        fields = {"first_pos": wire.first_pos + half, "n_rows": wire.n_rows - half}
        if rest := conversation.with_fields(conversation.target_key, **fields):
            yield rest.with_requests([*rest.requests[:-1], rest.last._replace(entries=(first,)), rest.last])

    def _after_more_rows(self) -> Conversation | None:
        """A copy with an earlier STEP that sends one row, just before the first position of the failing entry."""
        conversation = self._conversation
        planned = conversation.entries()[conversation.target_key]
        start = planned.wire.first_pos
        below = planned._replace(wire=planned.wire._replace(first_pos=start - 1, anchor_pos=start))
        return conversation.with_requests([conversation.last._replace(entries=(below,)), conversation.last])


def _least(count: int, noun: str) -> str:
    return f" ({counted(count, noun)} here; fewer pass)" if count > 1 else ""


def _around_powers_of_two(limit: int, also: int) -> list[int]:
    near = ((1 << bits) + offset for bits in range(limit.bit_length()) for offset in (-1, 0, 1))
    return sorted({also, limit - 1, *(value for value in near if value < limit)})
