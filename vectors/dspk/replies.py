"""Vectors for a client's validation: a session, a STEP, and a reply to accept or refuse."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from servecheck.spec.dspk.layouts import (
    ENTRY_RESULT,
    REPLY_HEADER,
    Capability,
    EntryFlag,
    EntryStatus,
    ReplyFlag,
    StepFlag,
)
from servecheck.spec.pp3q.layouts import SUPPORT
from servecheck.vectors.dspk import samples
from servecheck.vectors.dspk.forms import Form, build, changed, patched
from servecheck.vectors.dspk.messages import F32_MAX, F32_TINY, U16, U32, U64
from servecheck.vectors.dspk.outcomes import ACCEPT_VALID, CLEAN_ERROR, IGNORED
from servecheck.vectors.dspk.samples import VOCABULARY, consumed, entry, reply, step
from servecheck.vectors.store import Vector

OK, PARTIAL = EntryStatus.OK, EntryStatus.PARTIAL_WINDOW
_WORD = 4


@dataclass(frozen=True)
class ReplySample:
    session: Form
    step: Form
    reply: Form
    data: bytes | None = None
    """The reply's bytes, where they are not what `reply` builds."""

    @property
    def message(self) -> str:
        return "sampled_step_reply" if self.session["sampled"] else "step_reply"

    @property
    def body(self) -> bytes:
        return build(self.message, self.reply) if self.data is None else self.data

    @property
    def trailer_offset(self) -> int:
        per_entry = ENTRY_RESULT.sizeof() + 2 * _WORD * self.reply["num_spec"]
        return int(REPLY_HEADER.sizeof() + len(self.reply["entries"]) * per_entry)

    def consumed(self) -> list[int]:
        answered = zip(self.step["entries"], self.reply["entries"], strict=True)
        return [consumed(request, result["status"], self.session["num_spec"]) for request, result in answered]

    def but(self, changes: Form) -> "ReplySample":
        """A copy whose reply has other values, at paths such as `entries.0.status`."""
        return replace(self, reply=changed(self.reply, changes))

    def sent_as(self, data: bytes) -> "ReplySample":
        return replace(self, data=data)

    def reply_question(self) -> Form:
        """The input of an adapter's `validate_reply`."""
        return {"message": self.message, "session": self.session, "step": self.step, "hex": self.body.hex()}

    def trailer_context(self) -> Form:
        """The input of an adapter's `validate_q`, without the reply's bytes."""
        return {
            "offset": self.trailer_offset,
            "vocab_size": self.session["vocab_size"],
            "draft_ids": self.reply["draft_ids"],
            "drafted": [count > 0 for count in self.consumed()],
            "masks": [meta["mask"] for meta in self.step["metas"]],
        }

    def _vector(self, name: str, rules: tuple[str, ...], catches: str, expect: Form, in_trailer: bool) -> Vector:
        given = self.reply_question()
        if self.session["sampled"]:
            name = f"sampled-{name}"
            given |= {"trailer": self.trailer_context()} if in_trailer else {}
        return Vector(name, rules, catches, given, expect)

    def valid(self, name: str, catches: str) -> Vector:
        return self._vector(name, (ACCEPT_VALID,), catches, {"result": "valid"}, True)

    def either(self, name: str, catches: str, rule: str) -> Vector:
        return self._vector(name, (CLEAN_ERROR, rule), catches, {"result": "either"}, True)

    def invalid(self, name: str, catches: str, rule: str, field: str, *, in_trailer: bool = True) -> Vector:
        expect = {"result": "invalid", "rule": rule, "field": field}
        return self._vector(name, (CLEAN_ERROR, rule), catches, expect, in_trailer)


def _single(request: Form, status: int, window_rows: int) -> ReplySample:
    alone = step(request)
    return ReplySample(samples.SESSION, alone, reply(alone, (status, window_rows)))


# Four entries: a full draft, one without NEED_DRAFT, a refused one, and a partial window with an n_out of 3.
_STEP = step(
    *(entry(2, 1, 300), entry(0, 2, 2, EntryFlag.NEW_GEN), entry(3, 0, 40), entry(1, 1, 6, n_out=3)),
    flags=StepFlag.WANT_MARGIN,
)
_RESULTS = (OK, 8), (OK, 2), (EntryStatus.BAD_ENTRY, 0), (PARTIAL, 4)
MIXED = ReplySample(samples.SESSION, _STEP, reply(_STEP, *_RESULTS, margins=True))
_NO_MARGINS = {"reply_flags": 0, "margin": None}
_NOT_ASKED = replace(MIXED, step={**_STEP, "step_flags": 0})
_NOT_CAPABLE = replace(MIXED, session={**samples.SESSION, "capabilities": int(Capability.TAPS_BF16)})


def vectors() -> Iterator[Vector]:
    for section in (_valid, _wrong_shape, _wrong_entries, _wrong_values):
        yield from section()


def _valid() -> Iterator[Vector]:
    yield MIXED.valid("mixed-batch", "One entry's status applied to another.")
    yield _NOT_ASKED.but(_NO_MARGINS).valid("margins-not-asked", "Always expecting margins.")
    yield _NOT_CAPABLE.but(_NO_MARGINS).valid(
        "margins-not-offered", "Expecting margins from a worker that does not offer them."
    )
    for name, catches, changes in (
        ("token-zero", "Token 0 taken for no token.", {"draft_ids.0": [0] * 5}),
        ("token-last", "A vocabulary bound that is off by one.", {"draft_ids.3.2": VOCABULARY - 1}),
        ("confidence-ends", "An open interval.", {"confidence.0.0": 0, "confidence.0.4": 1}),
        ("confidence-rising", "Expecting confidence to fall.", {"confidence.0": [F32_TINY, 0.25, 0.5, 0.75, 1]}),
        ("margin-ends", "A margin bounded like a confidence.", {"margin.0.0": 0, "margin.0.4": F32_MAX}),
        ("minus-zero-consumed", "Testing the sign bit.", {"confidence.0.1": -0.0, "margin.0.1": -0.0}),
        ("any-timings", "Validating an informational field.", {"worker_us": U32, "recv_to_send_us": 0}),
        ("refused-with-rows", "Treating a SHOULD as a MUST.", {"entries.2.window_rows": 5}),
    ):
        yield MIXED.but(changes).valid(name, catches)
    for status in EntryStatus.STALE_GENERATION, EntryStatus.INTERNAL:
        name = f"status-{status.name.lower().replace('_', '-')}"
        yield _single(entry(0, 1, 9), status, 0).valid(name, "Refusing a defined status.")
    for name, n_out in ("one", 1), ("n", 5), ("above-n", 6), ("max", 255):
        yield _single(entry(0, 1, 9, n_out=n_out), OK, 8).valid(f"n-out-{name}", "Miscounting consumed positions.")
    yield _single(entry(0, 3, 3), OK, 3).valid("window-at-anchor", "A window bound that is off by one.")
    yield _single(entry(0, 1, (1 << 32) + 1), OK, 8).valid("anchor-past-32-bits", "anchor_pos held in 32 bits.")
    yield _single(entry(0, 1, -3), EntryStatus.BAD_ENTRY, 0).valid("anchor-negative", "A negative window bound.")
    yield _single(entry(0, 1, 9, 0), PARTIAL, 1).valid("partial-undrafted", "Expecting drafts without NEED_DRAFT.")
    yield _single(entry(0, 1, 9, 0), OK, 1).valid("ok-short-undrafted", "Expecting PARTIAL_WINDOW without NEED_DRAFT.")
    ends = {"step_id": str(U64), "entries.0.generation": U32}
    yield replace(MIXED.but(ends), step=changed(_STEP, ends)).valid("echo-max", "A signed echo.")
    shorter = ReplySample({**samples.SESSION, "num_spec": 4}, _STEP, reply(_STEP, *_RESULTS, num_spec=4, margins=True))
    yield shorter.valid("num-spec-4", "A fixed N.")

    for name, header in ("reserved-set", {"reserved": U64}), ("unknown-flags", {"reply_flags": U32 - 2}):
        yield MIXED.sent_as(patched(MIXED.body, REPLY_HEADER, **header)).either(
            name, "A crash on a value that may be ignored.", IGNORED
        )
    yield MIXED.but({"confidence.1.0": -0.0}).either(
        "minus-zero-unconsumed", "A crash on a value that may be ignored.", "dspk.reply.unconsumed-zero"
    )


def _wrong_shape() -> Iterator[Vector]:
    body = MIXED.body
    for name, data in ("empty", b""), ("short-header", body[:31]), ("short", body[:-1]), ("long", body + bytes(4)):
        yield MIXED.sent_as(data).invalid(name, "Not checking the length.", "dspk.reply.length", "body_len")
    echo, step_id = "dspk.reply.echo", int(samples.STEP_ID)
    for name, bit in ("low-bit", 0), ("bit-32", 32), ("high-bit", 63):
        other = MIXED.but({"step_id": str(step_id ^ 1 << bit)})
        yield other.invalid(f"step-id-{name}", "Comparing only part of step_id.", echo, "step_id")
    three = {**_STEP, "entries": _STEP["entries"][:3]}
    fewer = replace(MIXED, reply=reply(three, *_RESULTS[:3], margins=True))
    yield fewer.invalid("entry-missing", "Stopping at the shorter list.", echo, "n_req")
    yield replace(MIXED, step=step(*three["entries"], flags=StepFlag.WANT_MARGIN)).invalid(
        "entry-extra", "Stopping at the shorter list.", echo, "n_req"
    )
    short = step(entry(0, 1, 9, n_out=3))
    for name, num_spec in ("is-n-out", 3), ("above-n", 6):
        other = ReplySample(samples.SESSION, short, reply(short, (OK, 8), num_spec=num_spec))
        yield other.invalid(f"num-spec-{name}", "Taking N from the reply.", "dspk.reply.num-spec", "num_spec")

    single = _single(entry(0, 1, 9), OK, 8)
    trailer = {"mask": [0], "ids": [[[0] * SUPPORT] * 5], "q": [[[0] * SUPPORT] * 5]}
    for name, other in (
        ("margins-missing", MIXED.but(_NO_MARGINS)),
        ("margins-unasked", _NOT_ASKED),
        ("margins-without-capability", _NOT_CAPABLE),
    ):
        yield other.either(name, "A crash on margins that are missing or were not asked for.", "dspk.reply.sections")
    other, catches = single.but({"reply_flags": int(ReplyFlag.SAMPLED), "trailer": trailer}), "Accepting any trailer."
    yield other.invalid("trailer-in-greedy", catches, "dspk.reply.sections", "reply_flags")


def _wrong_entries() -> Iterator[Vector]:
    generations = [result["generation"] for result in MIXED.reply["entries"]]
    for name, changes in (
        ("first", {"entries.0.generation": generations[0] + 1}),
        ("last-high-bit", {"entries.3.generation": generations[3] ^ 1 << 31}),
        ("of-refused", {"entries.2.generation": generations[2] + 1}),
        ("swapped", {"entries.0.generation": generations[1], "entries.1.generation": generations[0]}),
    ):
        catches = "Not comparing every entry's generation, in order."
        yield MIXED.but(changes).invalid(f"generation-{name}", catches, "dspk.reply.echo", "generation")
    for name, status in ("five", 5), ("high-byte", 0x100), ("max", U16):
        other = MIXED.but({"entries.1.status": status})
        yield other.invalid(f"status-{name}", "Any status taken for a refusal.", "dspk.reply.known-status", "status")
    for name, other in (
        ("above-w", MIXED.but({"entries.0.window_rows": 9})),
        ("above-anchor", MIXED.but({"entries.1.window_rows": 3})),
        ("max", MIXED.but({"entries.0.window_rows": U16})),
        ("of-refused", MIXED.but({"entries.2.window_rows": 9})),
        ("negative-anchor", _single(entry(0, 1, -3), EntryStatus.BAD_ENTRY, 1)),
    ):
        catches = "A bound on window_rows that is missing or off by one."
        yield other.invalid(f"window-rows-{name}", catches, "dspk.reply.window-bound", "window_rows")
    for name, other in (
        ("ok-one-row-short", MIXED.but({"entries.0.window_rows": 7})),
        ("ok-without-rows", MIXED.but({"entries.0.window_rows": 0})),
        ("ok-short-below-w", MIXED.but({"entries.3.status": OK, "entries.3.window_rows": 5})),
        ("partial-with-w-rows", MIXED.but({"entries.0.status": PARTIAL})),
        ("partial-complete-below-w", MIXED.but({"entries.3.window_rows": 6})),
    ):
        yield other.invalid(
            name, "Not checking a drafted entry's status against its window_rows.", "dspk.window.partial", "status"
        )


def _wrong_values() -> Iterator[Vector]:
    not_finite = {"nan": math.nan, "infinite": math.inf, "minus-infinite": -math.inf}
    wrong_values: dict[str, tuple[str, dict[str, float]]] = {
        "token": ("draft_ids", {"negative": -1, "at-vocabulary": VOCABULARY, "min": -(1 << 31), "max": U32 >> 1}),
        "confidence": ("confidence", {"negative": -F32_TINY, "above-one": 1 + 2**-23, **not_finite}),
        "margin": ("margin", {"negative": -F32_TINY, **not_finite}),
    }
    for kind, (field, values) in wrong_values.items():
        rule, zero = f"dspk.reply.{kind}", "dspk.reply.unconsumed-zero"
        for name, value in values.items():
            other = MIXED.but({f"{field}.0.0": value})
            yield other.invalid(f"{kind}-{name}", f"A check of the {kind} that lets this value through.", rule, field)
        for name, place in ("last-position", "0.4"), ("partial-window", "3.2"):
            other = MIXED.but({f"{field}.{place}": -1})
            yield other.invalid(f"{kind}-{name}", "Not checking every consumed position.", rule, field)
        for name, place in ("undrafted", "1.0"), ("refused", "2.4"), ("at-n-out", "3.3"), ("past-n-out", "3.4"):
            other = MIXED.but({f"{field}.{place}": 1 if kind == "token" else F32_TINY})
            yield other.invalid(f"{kind}-{name}", "Not checking every unconsumed position.", zero, field)
        if kind != "token":
            other = MIXED.but({f"{field}.1.2": math.nan})
            yield other.invalid(f"{kind}-nan-unconsumed", "A test for zero that NaN passes.", zero, field)
