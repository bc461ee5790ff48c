"""Vectors of a sampled session: its STEPs, its replies, and the rules on q."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from servecheck.spec.dspk.layouts import (
    REPLY_HEADER,
    ROWS_ALIGNMENT,
    STEP_HEADER,
    Capability,
    EntryFlag,
    EntryStatus,
    ReplyFlag,
    StepFlag,
)
from servecheck.spec.pp3q.layouts import MASS, SAMPLE_META, SUPPORT, TRAILER_HEADER
from servecheck.vectors.dspk import samples
from servecheck.vectors.dspk.forms import Form, build, completed, entry_offset, patched, resealed, sealed
from servecheck.vectors.dspk.messages import F32_TINY, U32
from servecheck.vectors.dspk.outcomes import MessageVectors
from servecheck.vectors.dspk.replies import ReplySample
from servecheck.vectors.dspk.samples import VOCABULARY, entry
from servecheck.vectors.store import Vector

TICKET = 1 / MASS
_CRC = 4
_DRAFTED, _PARTIAL = (EntryFlag.NEED_DRAFT, EntryStatus.OK, 8), (EntryFlag.NEED_DRAFT, EntryStatus.PARTIAL_WINDOW, 3)
_UNDRAFTED, _REFUSED = (0, EntryStatus.OK, 8), (EntryFlag.NEED_DRAFT, EntryStatus.BAD_ENTRY, 0)
# The token is always the id at index 1. The ids from index 4 to 30 have no tickets.
_Q = [0.5, 0.25, 0.125 - TICKET, TICKET, *[0] * (SUPPORT - 5), 0.125]


def sampled_step(*entries: Form, masks: Sequence[int]) -> Form:
    metas = [{"seed": str(0x6162636465666760 + index), "mask": mask} for index, mask in enumerate(masks)]
    return samples.step(*entries, flags=StepFlag.SAMPLED) | {"metas": [completed(SAMPLE_META, meta) for meta in metas]}


def exchange(*parts: tuple[tuple[int, int, int], int], depth: int = 4) -> ReplySample:
    """A valid exchange. Each entry is given as its flags, status and window_rows, and the mask that it asks for."""
    entries = [entry(slot, 1, 9, flags) for slot, ((flags, _, _), _) in enumerate(parts)]
    step = sampled_step(*entries, masks=[mask for _, mask in parts])
    capabilities = int(Capability.TAPS_BF16 | Capability.TOP32)
    session = {**samples.SESSION, "num_spec": depth, "capabilities": capabilities, "sampled": True}
    greedy = ReplySample(session, step, samples.reply(step, *(kind[1:] for kind, _ in parts), num_spec=depth))
    masks = [mask if count else 0 for (_, mask), count in zip(parts, greedy.consumed(), strict=True)]
    ids = [
        [[token + 3 * (at - 1) if mask else 0 for at in range(SUPPORT)] for token in tokens]
        for tokens, mask in zip(greedy.reply["draft_ids"], masks, strict=True)
    ]
    q = [[list(_Q) if mask else [0] * SUPPORT for _ in range(depth)] for mask in masks]
    return greedy.but({"reply_flags": int(ReplyFlag.SAMPLED), "trailer": {"mask": masks, "ids": ids, "q": q}})


ONE = exchange((_DRAFTED, 1))
GREEDY, UNDRAFTED, REFUSED = exchange((_DRAFTED, 0)), exchange((_UNDRAFTED, 1)), exchange((_REFUSED, 1))
MIXED = exchange((_UNDRAFTED, 1), (_DRAFTED, 0), (_PARTIAL, 1), depth=5)


def messages() -> Iterator[Vector]:
    yield from _steps()
    made = MessageVectors("sampled_step_reply", ONE.reply)
    yield made.valid("typical", "Trailer fields in the wrong order, or a CRC over the wrong bytes.")
    yield made.valid("mixed-batch", "A fixed depth, or arrays stored entry by entry.", MIXED.reply)
    yield made.valid("id-max", "An id held in a float or in 16 bits.", {"trailer.ids.0.3.31": U32 >> 1})
    margins = {**ONE.reply, "reply_flags": sum(ReplyFlag), "margin": [[1.5, 2, 2.5, 3]]}
    data = build(made.message, margins)
    yield made.either("with-margins", "A trailer at a fixed offset.", data, "pp3q.mode.sampled-only")
    for name, catches, data, rule, field in _broken_trailers():
        yield made.invalid(name, catches, data, rule, field)


def _steps() -> Iterator[Vector]:
    base = sampled_step(entry(2, 1, 300), entry(0, 2, 70002, EntryFlag.NEW_GEN), masks=(1, 0))
    made = MessageVectors("sampled_step", base, samples.LIMITS)
    yield made.valid("typical", "Sample metadata placed between the entries, or with swapped fields.")
    yield made.valid(
        "one-entry", "A rows_offset that leaves out the sample metadata.", sampled_step(entry(0, 1, 1), masks=[1])
    )
    four = sampled_step(*(entry(slot, 4, 9) for slot in (1, 3, 0, 2)), masks=(0, 1, 1, 0))
    yield made.valid("at-the-limits", "Sample metadata matched to entries by slot instead of by order.", four)
    yield from made.integer_ends(SAMPLE_META, ["seed"], "metas.1.")
    data = build(made.message, base, rows_offset=256)
    yield made.unusual("offset-256", "Finding the metas from rows_offset.", data, "dspk.step.larger-offset")
    last = entry_offset(2) + SAMPLE_META.sizeof()
    yield made.either("meta-reserved-set", "A 64-bit mask.", patched(made.data, SAMPLE_META, last, reserved=U32))
    for name, mask in ("two", 2), ("high-byte", 0x101), ("max", U32):
        data = patched(made.data, SAMPLE_META, last, mask=mask)
        yield made.invalid(f"mask-{name}", "A mask read as true or false.", data, "pp3q.mode.meta-mask", "mask")
    yield from made.wrong_lengths("dspk.step.length", cut_in_metas=last + 3)
    # The rows are zero, so they would also be valid sample metadata.
    data = patched(build("step", {**samples.step(entry(0, 3, 9)), "rows": "00" * 18}), STEP_HEADER, step_flags=2)
    inside = (entry_offset(1) + SAMPLE_META.sizeof() - 1) // ROWS_ALIGNMENT * ROWS_ALIGNMENT
    data = patched(data, STEP_HEADER, rows_offset=inside)[: inside + 18]
    yield made.invalid(
        "offset-inside-metas", "Leaving no room for the sample metadata.", data, "dspk.step.offset", "rows_offset"
    )


def _broken_trailers() -> Iterator[tuple[str, str, bytes, str, str]]:
    """Name, the bug caught, bytes, rule and field."""
    body, at = ONE.body, ONE.trailer_offset
    covered = body[:-_CRC]
    for name, data in (
        ("trailer-missing", body[:at]),
        ("cut-in-trailer-header", body[: at + 9]),
        ("crc-missing", covered),
        ("trailer-short", sealed(covered[:-4])),
        ("trailer-long", sealed(covered + bytes(4))),
        ("byte-after-crc", body + b"\0"),
    ):
        yield name, "Not checking the length.", data, "dspk.reply.length", "body_len"
    for name, field, value in (
        ("magic", "magic", b"PP3R"),
        ("semantic-zero", "semantic", 0),
        ("semantic-two", "semantic", 2),
        ("n-two", "n", 2),
        ("n-max", "n", U32),
        ("depth-five", "depth", 5),
        ("depth-high-half", "depth", 4 + (1 << 16)),
    ):
        data = resealed(patched(body, TRAILER_HEADER, at, **{field: value}))
        yield f"trailer-{name}", f"Trusting or ignoring the trailer's {field}.", data, "pp3q.trailer.header", field
    for name, catches, data in (
        ("high-bit", "Comparing only part of the CRC.", body[:-1] + bytes([body[-1] ^ 0x80])),
        ("zero", "A CRC of 0 taken for none.", covered + bytes(_CRC)),
        ("big-endian", "A CRC in either byte order.", covered + body[-_CRC:][::-1]),
        ("of-trailer-only", "A CRC of the trailer.", covered + zlib.crc32(covered[at:]).to_bytes(_CRC, "little")),
        ("header-damaged", "A CRC that skips the reply header.", patched(body, REPLY_HEADER, worker_us=1)),
    ):
        yield f"crc-{name}", catches, data, "pp3q.trailer.crc", "crc"


def replies() -> Iterator[Vector]:
    yield from _valid_replies()
    for name, catches, data, rule, field in _broken_trailers():
        yield ONE.sent_as(data).invalid(name, catches, rule, field)
    absent = ONE.but({"reply_flags": 0, "trailer": None})
    yield absent.invalid(
        "greedy-reply", "Trusting the reply's flags for the session's mode.", "pp3q.trailer.present", "reply_flags"
    )
    for name, changes, rule, field in (
        ("step-id", {"step_id": "1"}, "dspk.reply.echo", "step_id"),
        ("confidence-nan", {"confidence.0.3": math.nan}, "dspk.reply.confidence", "confidence"),
    ):
        yield ONE.but(changes).invalid(name, "Checking only the trailer.", rule, field, in_trailer=False)
    yield from _wrong_masks_and_ids()
    yield from _wrong_q()


def _valid_replies() -> Iterator[Vector]:
    token = ONE.reply["draft_ids"][0][3]
    ids = ONE.reply["trailer"]["ids"][0][3]
    for name, catches, valid in (
        ("typical", "Refusing ids without tickets.", ONE),
        ("mixed-batch", "One entry's mask or status applied to another.", MIXED),
        ("greedy-entry", "Expecting q of an entry with mask 0.", GREEDY),
        ("greedy-any-ids", "Ordering ids that are free.", GREEDY.but({"trailer.ids.0.1": [9, 4] * (SUPPORT // 2)})),
        ("undrafted", "Comparing the mask of an entry that was not drafted.", UNDRAFTED),
        ("undrafted-mask-one", "Treating a SHOULD as a MUST.", UNDRAFTED.but({"trailer.mask.0": 1})),
        ("refused", "Expecting q of a refused entry.", REFUSED),
        ("certain", "A q of 1 out of range.", ONE.but({"trailer.q.0.3": [0, 1, *[0] * (SUPPORT - 2)]})),
        ("uniform", "Expecting a single largest q.", ONE.but({"trailer.q.0.3": [1 / SUPPORT] * SUPPORT})),
        ("token-one-ticket", "A threshold on q.", ONE.but({"draft_ids.0.3": ids[3]})),
        ("token-last-id", "A search that stops short.", ONE.but({"draft_ids.0.3": ids[-1]})),
        ("token-zero", "Token 0 taken for no token.", ONE.but({"draft_ids.0.3": 0, "trailer.ids.0.3.0": 0})),
        ("id-last", "A vocabulary bound that is off by one.", ONE.but({"trailer.ids.0.3.31": VOCABULARY - 1})),
        ("ids-adjacent", "Expecting gaps between ids.", ONE.but({"trailer.ids.0.3.0": token - 1})),
    ):
        yield valid.valid(name, catches)
    yield ONE.but({"trailer.q.0.0.9": -0.0}).either(
        "q-minus-zero", "A crash on a value that may be ignored.", "pp3q.q.dyadic"
    )


def _wrong_masks_and_ids() -> Iterator[Vector]:
    asked_greedy = replace(ONE, step=GREEDY.step)
    for name, wrong in (
        ("two", UNDRAFTED.but({"trailer.mask.0": 2})),
        ("negative", UNDRAFTED.but({"trailer.mask.0": -1})),
        ("high-byte", ONE.but({"trailer.mask.0": 0x101})),
        ("not-asked", asked_greedy),
        ("not-kept", replace(GREEDY, step=ONE.step)),
    ):
        yield wrong.invalid(f"mask-{name}", "Not checking the mask against the request.", "pp3q.trailer.mask", "mask")
    for name, wrong in (
        ("at-vocabulary", ONE.but({"trailer.ids.0.3.31": VOCABULARY})),
        ("negative", ONE.but({"trailer.ids.0.0.0": -1})),
        ("of-greedy-entry", GREEDY.but({"trailer.ids.0.2.7": VOCABULARY})),
        ("of-undrafted-entry", UNDRAFTED.but({"trailer.ids.0.2.7": -1})),
    ):
        yield wrong.invalid(f"id-{name}", "Not checking every id's range.", "pp3q.trailer.ids", "ids")
    ids = ONE.reply["trailer"]["ids"][0][3]
    for name, changes in (
        ("repeated", {"trailer.ids.0.3.0": ids[1]}),
        ("swapped-at-end", {"trailer.ids.0.3.30": ids[31], "trailer.ids.0.3.31": ids[30]}),
        ("repeated-without-tickets", {"trailer.ids.0.3.10": ids[9]}),
    ):
        yield ONE.but(changes).invalid(
            f"ids-{name}", "An incomplete check that the ids ascend.", "pp3q.q.ascending", "ids"
        )
    for name, token in ("absent", ids[1] + 1), ("without-tickets", ids[4]), ("of-other-position", ids[1] - 257):
        wrong = ONE.but({"draft_ids.0.3": token})
        yield wrong.invalid(f"token-{name}", "A token that q could not give.", "pp3q.q.token", "draft_ids")


def _wrong_q() -> Iterator[Vector]:
    for name, wrong in (
        ("greedy", GREEDY.but({"trailer.q.0.3.31": F32_TINY})),
        ("undrafted", UNDRAFTED.but({"trailer.q.0.0.0": 1})),
        ("refused", REFUSED.but({"trailer.q.0.1.0": 1})),
        ("negative", GREEDY.but({"trailer.q.0.0.0": -1, "trailer.q.0.0.1": 1})),
        ("nan", GREEDY.but({"trailer.q.0.2.5": math.nan})),
    ):
        yield wrong.invalid(f"unused-q-{name}", "Skipping an entry that is not sampled.", "pp3q.q.unused-zero", "q")
    dyadic, total = "pp3q.q.dyadic", "pp3q.q.sum"
    cases: tuple[tuple[str, str, str, dict[int, float]], ...] = (
        ("half-tickets", "Checking only the sum.", dyadic, {3: TICKET / 2, 4: TICKET / 2}),
        ("subnormal", "Rounding q to a multiple of 2^-24 before checking it.", dyadic, {9: F32_TINY}),
        ("negative", "Checking only the sum.", dyadic, {0: 0.75, 9: -0.25}),
        ("nan", "Comparisons that NaN passes.", dyadic, {9: math.nan}),
        ("infinite", "Converting an infinite q to an integer.", dyadic, {9: math.inf}),
        ("count-wraps", "Counts held in 32 bits.", total, {9: 256}),
        ("one-ticket-over", "A sum in f32, or with a tolerance.", total, {9: TICKET}),
        ("one-ticket-short", "A sum with a tolerance.", total, {3: 0}),
        ("sum-two", "Normalising q.", total, {9: 1}),
    )
    for name, catches, rule, values in cases:
        wrong = ONE.but({f"trailer.q.0.3.{at}": value for at, value in values.items()})
        yield wrong.invalid(f"q-{name}", catches, rule, "q")
    wrong = ONE.but({"trailer.q.0.0.3": 0, "trailer.q.0.1.9": TICKET})
    yield wrong.invalid("q-ticket-moved", "One sum over all positions.", total, "q")
    wrong = MIXED.but({"trailer.q.2.4.3": 0})
    yield wrong.invalid("q-of-last-entry", "Stopping at an entry that is not sampled.", total, "q")
