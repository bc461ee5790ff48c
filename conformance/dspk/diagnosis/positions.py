"""Moves a failing conversation to other positions, to find the range or the remainder that the failure needs."""

from functools import cache

from servecheck.conformance.dspk.diagnosis.conversation import Conversation, span
from servecheck.conformance.evidence.conditions import Search, numbers_in_words
from servecheck.reference.dspk.messages import Terms

MAX_PERIOD_SCANNED = 256
QUICK_OFFSETS = 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, -1, -2
"""If the failure survives all these shifts, taken modulo its period, then it does not depend on the remainder."""


class PositionSearch:
    """Shifts all positions of a failing conversation by the same amount, and notes which shifts still fail.

    The report gives one position for each shift. If the failure is that a row has no effect on the draft, it is that
    row's position. Otherwise it is the first position of the failing entry.
    """

    def __init__(self, search: Search[Conversation], terms: Terms) -> None:
        self._search, self._terms, conversation = search, terms, search.failing
        target, row = conversation.target, conversation.position
        self._origin = span(target)[0] if row is None else row
        self._name = "the row's position" if row is not None else "first_pos" if target.n_rows else "anchor_pos"
        self._rows = target.n_rows if row is None else 0
        spans = (span(each.wire) for each in conversation.entries().values())
        self._spans = [(start, end) for start, end in spans if 0 <= start <= end <= terms.max_model_len]
        self._fails_at = cache(lambda position: position == self._origin or search.fails(self._at(position)))
        self.crosses_boundary = False
        """Whether the failure needs an entry whose rows lie on both sides of a boundary."""

    def _at(self, position: int) -> Conversation | None:
        conversation = self._search.failing
        return conversation.at_positions(
            (position - self._origin).__add__, conversation.slots(), self._terms.max_model_len
        )

    def run(self) -> None:
        if span(self._search.failing.target) not in self._spans:
            return
        origin, window = self._origin, self._terms.window
        self._lowest = origin - min(start for start, _ in self._spans)
        self._highest = origin + self._terms.max_model_len - max(end for _, end in self._spans)
        periods = [window, *(1 << bits for bits in range(window.bit_length(), self._highest.bit_length() - 1))]
        for period in periods:
            for step in period, -period:
                # Beyond W, one more failure could be chance, so it must recur three periods away as well.
                if self._fails_at(origin + step) and (period == window or self._fails_at(origin + 3 * step)):
                    is_periodic = self._note_remainders(min(origin, origin + step), period)
                    self._note_range(period if is_periodic else 1)
                    return
        self._note_range(1, reach=window)

    def _note_remainders(self, base: int, period: int) -> bool:
        """Try each position from `base` to `base + period`. If only some fail, note them and return True."""
        offsets = [offset % period for offset in (*QUICK_OFFSETS, period // 2)]
        if all(self._fails_at(base + offset) for offset in offsets):
            return False
        if period <= MAX_PERIOD_SCANNED:
            failing = {at % period for at in range(base, base + period) if self._fails_at(at)}
        else:
            low, high = (self._edge(self._origin, 1, self._origin + side * period // 2) for side in (-1, 1))
            failing = {at % period for at in range(low, high + 1)}
        divisors = (size for size in range(2, period + 1) if period % size == 0)
        period = next(size for size in divisors if failing == {(each + size) % period for each in failing})
        remainders = {each % period for each in failing}
        modulus = f"W ({period})" if period == self._terms.window else str(period)
        text = f"when {self._name} modulo {modulus} is {numbers_in_words(remainders, range(period))}"
        if self._rows:
            anchors = {(each + self._rows) % period for each in remainders}
            text += f" (anchor_pos: {numbers_in_words(anchors, range(period))})"
        if crossing := self._crossing(remainders, period):
            text += f", so that {crossing} cross a multiple of {modulus}"
        self._search.conditions.append(text)
        return True

    def _crossing(self, remainders: set[int], period: int) -> str:
        """Name the rows, if any, that cross a multiple of `period` at exactly the failing positions."""
        whole = min(start for start, _ in self._spans), max(end for _, end in self._spans)
        for start, end in *self._spans, whole:
            if remainders == {(self._origin - inner) % period for inner in range(start + 1, end)}:
                self.crosses_boundary = True
                return "the rows of one entry" if (start, end) in self._spans else "the slot's rows"
        return ""

    def _note_range(self, step: int, reach: int = 0) -> None:
        """Note the range of positions in which the failure shows, trying only shifts that are multiples of `step`.

        `reach` is one more distance to try on either side, at which the failure is expected to be gone.
        """
        origin = self._origin
        lowest, highest = self._lowest + (origin - self._lowest) % step, self._highest - (self._highest - origin) % step
        # Probe each power-of-two range at a position with the same remainder, as the fault may also depend on that.
        middles = (3 << bits >> 1 for bits in range(highest.bit_length()))
        probes = {lowest, highest, *(at + (origin - at) % step for at in middles), *(origin - reach, origin + reach)}
        probes = {at for at in probes if lowest <= at <= highest}
        ends = []
        for side in (
            sorted((at for at in probes if at < origin), reverse=True),
            sorted(at for at in probes if at > origin),
        ):
            end = origin
            for probe in side:
                if not self._fails_at(probe):
                    end = self._edge(end, step, probe)
                    break
                end = probe
            ends.append(end)
        low, high = ends
        if (low, high) == (lowest, highest):
            return
        text = f"when {self._name} is {_range(low, high, highest)}"
        if self._rows:
            text += f" (anchor_pos: {_range(low + self._rows, high + self._rows, highest + self._rows)})"
        if others := [at for at in sorted(probes) if not low <= at <= high and self._fails_at(at)]:
            text += f", or at some other positions such as {others[0]}"
        self._search.conditions.append(text)

    def _edge(self, failing: int, step: int, limit: int) -> int:
        """The last position that still fails on the way from `failing` to `limit`, in multiples of `step`."""
        steps = self._search.last_failing(0, (limit - failing) // step, lambda count: self._at(failing + count * step))
        return failing + steps * step


def _range(low: int, high: int, highest: int) -> str:
    return f"{low} or above" if high == highest and low < high else f"{low} to {high}" if low < high else str(low)
