"""Reads the rows of each format that `trace import` takes, and turns them into one common form."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from servecheck.reference.errors import InputError
from servecheck.reference.lines import MAX_VALUES
from servecheck.reference.trace.ingest.clock import Clock
from servecheck.reference.trace.ingest.schedule import Timing
from servecheck.reference.trace.ingest.sessions import session_name
from servecheck.reference.trace.ingest.source import Eligibility, Row
from servecheck.reference.trace.ingest.spool import KnownPrefix
from servecheck.reference.trace.store.records import block_count

MAX_LENGTH = 1 << 24
NOT_STATED = -1
_MAX_DELAY_SECONDS = 1e9
_MAX_SUBAGENT_DEPTH = 16
_SCOPE_SHIFT = 96
_BOTH_READINGS = (
    "--format mooncake takes each row for a whole prompt, and --format aiperf for only the new tokens of a turn"
)


class Turn(NamedTuple):
    """One request of the trace."""

    row: Row
    timing: Timing
    fields: dict[str, Any] | None
    """The fields of its SpooledRow, or None if it is dropped."""


class Dialect:
    """Qwen-Bailian's format, which the others extend: each row is a whole prompt, with an id for each block."""

    block_size, ticks_per_second = 16, 1
    has_parents = True
    """Whether every row has a `chat_id`, so that the parents alone decide the sessions."""
    is_sorted_on_import = False
    """Whether the bundle has the rows in order of time, because the format lists them session by session."""

    def __init__(self, eligibility: Eligibility, clock: Clock, block_size: int, runtime_block_size: int) -> None:
        self.block_size, self.warnings = block_size, list[str]()
        self._eligibility, self._clock, self._runtime_block_size = eligibility, clock, runtime_block_size

    def turns(self, rows: Iterable[Row]) -> Iterator[Turn]:
        for row in rows:
            fields = self._fields(row)
            yield Turn(row, self._timing(row) if fields else self._timing_of_dropped(row), fields)
        self.warnings += self._clock.warnings()

    def _timing(self, row: Row) -> Timing:
        return Timing(self._clock.arrival(row))

    def _timing_of_dropped(self, row: Row) -> Timing:
        """A dropped row need not have a valid time. If it has one, a later turn's delay may count from it."""
        with contextlib.suppress(InputError):
            return self._timing(row)
        return Timing(None)

    def _fields(self, row: Row) -> dict[str, Any] | None:
        if "prompt" in row.fields and "hash_ids" not in row.fields:
            row.refuse("hash_ids", "is missing; for a log of prompts, use --format prompts")
        if "requests" in row.fields and "input_length" not in row.fields:
            row.refuse("input_length", "is missing; for conversations with a list of requests, use --format weka")
        input_length, output_length = row.length("input_length"), row.integer("output_length")
        if not self._admits(row, input_length, output_length):
            return None
        hash_ids = row.integers("hash_ids")
        self._require_id_count(row, hash_ids, input_length, may_be_fewer=False)
        return self._spooled(input_length, output_length, hash_ids, KnownPrefix(input_length, self.block_size, 0))

    def _admits(self, row: Row, input_length: int, output_length: int) -> bool:
        if not self._eligibility.admits(input_length, output_length):
            return False
        if input_length + output_length > MAX_LENGTH:
            row.refuse("input_length", f"plus output_length is above the limit of {MAX_LENGTH} tokens")
        if block_count(input_length, self._runtime_block_size) > MAX_VALUES:
            row.refuse("input_length", f"is above the limit of {MAX_VALUES} blocks; raise --runtime-block-size")
        return True

    def _require_id_count(self, row: Row, hash_ids: list[int], length: int, may_be_fewer: bool) -> None:
        blocks = block_count(length, self.block_size)
        if len(hash_ids) > blocks or (len(hash_ids) < blocks and not may_be_fewer):
            need = f"{length} tokens in blocks of {self.block_size} need {blocks}"
            row.refuse("hash_ids", f"has {len(hash_ids)} ids, but {need}; check --format and --source-block-size")

    @staticmethod
    def _spooled(input_length: int, output_length: int, hash_ids: list[int], known: KnownPrefix) -> dict[str, Any]:
        return {"input_length": input_length, "output_length": output_length, "hash_ids": hash_ids, "known": known}


class Prompts(Dialect):
    """A plain log of prompts. Their lengths are known only after tokenising."""

    has_parents = False

    def _fields(self, row: Row) -> dict[str, Any] | None:
        if not self._eligibility.admits(0, output_length := row.integer("output_length")):
            return None
        stated = row.length("input_length") if row.has("input_length") else NOT_STATED
        return {"input_length": stated, "output_length": output_length, "hash_ids": [], "prompt": row.prompt()}


class _Continuity:
    """Counts the turns of named sessions that do, and that cannot, begin with the prompt of the turn before them."""

    def __init__(self, block_size: int) -> None:
        self.continuing, self.separate, self.first_separate = 0, 0, ""
        self._block_size = block_size
        self._last_turns: dict[str, tuple[int, int, int]] = {}

    def add(self, row: Row, hash_ids: list[int], input_length: int, output_length: int) -> None:
        if not (hash_ids and (name := session_name(row))):
            return
        if name in self._last_turns:
            first_id, earlier_input, earlier_output = self._last_turns[name]
            if first_id == hash_ids[0]:
                self.continuing += 1
            # A first block that was not full gets a new id when it grows, so then only the lengths are evidence.
            elif earlier_input >= self._block_size or input_length < earlier_input + earlier_output:
                self.separate += 1
                self.first_separate = self.first_separate or f"{row.file}, line {row.line}"
        self._last_turns[name] = hash_ids[0], input_length, output_length


class Mooncake(Dialect):
    """Whole prompts as in Bailian's format, with optional sessions. A turn may have a `delay` in place of a time."""

    block_size, ticks_per_second, has_parents = 512, 1000, False

    def turns(self, rows: Iterable[Row]) -> Iterator[Turn]:
        self._continuity = _Continuity(self.block_size)
        yield from super().turns(rows)
        self._check_reading(self._continuity.continuing, self._continuity.separate)

    def _check_reading(self, continuing: int, separate: int) -> None:
        if separate and not continuing:
            raise InputError(
                f"{self._continuity.first_separate}: no turn of any session begins with the prompt of the turn before"
                f" it; {_BOTH_READINGS}. If these rows are unrelated whole prompts, remove their session's name"
            )
        if separate > continuing:
            self.warnings.append(f"most turns do not begin with the prompt of the turn before them; {_BOTH_READINGS}")

    def _timing(self, row: Row) -> Timing:
        delay = _delay(row, "delay", ticks_per_second=1000)
        return Timing(self._clock.arrival(row) if row.has("timestamp") or delay is None else None, delay)

    def _fields(self, row: Row) -> dict[str, Any] | None:
        if fields := super()._fields(row):
            self._continuity.add(row, fields["hash_ids"], fields["input_length"], fields["output_length"])
        return fields


class Aiperf(Mooncake):
    """Mooncake's fields as aiperf reads them: a turn's prompt is its session's earlier turns and replies, then the row.

    A reply belongs to one session, so nothing after it can be shared with another session. Only the ids of a session's
    first turn therefore matter, and they may cover just the start of it.
    """

    is_sorted_on_import = True

    def turns(self, rows: Iterable[Row]) -> Iterator[Turn]:
        self._histories: dict[str | int, tuple[int, list[int], KnownPrefix]] = {}
        """For each session: the tokens so far, and the ids of its first turn with what they cover."""
        return super().turns(rows)

    def _check_reading(self, continuing: int, separate: int) -> None:
        if continuing > separate:
            self.warnings.append(f"most turns repeat the ids of the turn before them; {_BOTH_READINGS}")

    def _timing(self, row: Row) -> Timing:
        return super()._timing(row) if row.has("timestamp") or row.has("delay") else Timing(None)

    def _fields(self, row: Row) -> dict[str, Any] | None:
        if not row.has("input_length") and any(map(row.has, ("text_input", "messages", "payload"))):
            row.refuse("input_length", "is missing; rows with text cannot be imported as aiperf, see --format prompts")
        new_tokens, output_length = row.length("input_length"), row.integer("output_length")
        hash_ids = row.integers("hash_ids") if row.has("hash_ids") else []
        self._require_id_count(row, hash_ids, new_tokens, may_be_fewer=True)
        self._continuity.add(row, hash_ids, new_tokens, output_length)
        known = KnownPrefix(min(new_tokens, len(hash_ids) * self.block_size), self.block_size, owner=row.line)
        session = session_name(row) or row.line
        earlier_tokens, hash_ids, known = self._histories.get(session, (0, hash_ids, known))
        input_length = earlier_tokens + new_tokens
        self._histories[session] = input_length + max(output_length, 0), hash_ids, known
        if not self._admits(row, input_length, output_length):
            return None
        return self._spooled(input_length, output_length, hash_ids, known)


class Weka(Dialect):
    """WEKA's agent traces. Each record is a conversation, whose requests may be nested in subagents."""

    block_size, has_parents, is_sorted_on_import = 64, False, True

    def turns(self, rows: Iterable[Row]) -> Iterator[Turn]:
        self._agents = self._requests = 0
        for number, conversation in enumerate(rows):
            size = conversation.integer("block_size") if conversation.has("block_size") else self.block_size
            if size <= 0 or size % self._runtime_block_size:
                wanted = f"a positive multiple of --runtime-block-size ({self._runtime_block_size})"
                conversation.refuse("block_size", f"must be {wanted}, not {size}")
            self.block_size = size
            if (scope := conversation.label("hash_id_scope").lower() or "local") not in ("local", "global"):
                conversation.refuse("hash_id_scope", 'must be "local" or "global"')
            # Local ids mean nothing in another conversation, so the conversation's number is mixed into their top bits.
            self._id_mask = (number + 1) << _SCOPE_SHIFT if scope == "local" else 0
            for row, timing in self._requests_in(conversation, spawned=0.0, depth=0):
                yield Turn(Row(row.file, row.line, {"session_id": number}), timing, self._fields(row))

    def _requests_in(self, agent: Row, spawned: float, depth: int) -> Iterator[tuple[Row, Timing]]:
        """The requests of a conversation or of a subagent, with those of its own subagents."""
        if depth > _MAX_SUBAGENT_DEPTH:
            agent.refuse("requests", f"is nested deeper than the limit of {_MAX_SUBAGENT_DEPTH} subagents")
        self._agents = number = self._agents + 1
        for row in agent.objects("requests"):
            time = row.number("t") / self._clock.ticks_per_second
            # As in aiperf, a time before the subagent's start counts from that start, and not from the conversation's.
            time += spawned if depth and time < spawned - 1e-6 else 0
            if (kind := row.text("type").lower()) == "subagent":
                yield from self._requests_in(row, time, depth + 1)
            elif kind in ("n", "s"):
                yield row, Timing(time, _delay(row, "think_time", ticks_per_second=1), number)
            else:
                row.refuse("type", 'must be "n", "s" or "subagent"')

    def _fields(self, row: Row) -> dict[str, Any] | None:
        input_length = row.length("input_length" if row.has("input_length") else "in")
        output_length = row.integer("output_length" if row.has("output_length") else "out")
        self._requests += 1
        if not self._admits(row, input_length, output_length):
            return None
        hash_ids = row.integers("hash_ids") if row.has("hash_ids") else []
        hash_ids = [each ^ self._id_mask for each in hash_ids[: block_count(input_length, self.block_size)]]
        known = KnownPrefix(min(input_length, len(hash_ids) * self.block_size), self.block_size, self._requests)
        return self._spooled(input_length, output_length, hash_ids, known)


def _delay(row: Row, name: str, ticks_per_second: int) -> float | None:
    """The field in seconds, or None if the row lacks it. A negative delay, from skewed clocks, counts as 0."""
    if not row.has(name):
        return None
    if (seconds := row.number(name) / ticks_per_second) > _MAX_DELAY_SECONDS:
        row.refuse(name, f"is above the limit of {_MAX_DELAY_SECONDS:.0f} seconds")
    return max(0.0, seconds)


FORMATS: dict[str, type[Dialect]] = {
    "bailian": Dialect,
    "mooncake": Mooncake,
    "aiperf": Aiperf,
    "weka": Weka,
    "prompts": Prompts,
}
