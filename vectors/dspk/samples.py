"""The valid messages that the vectors are derived from. Neighbouring fields differ, so that a swap is noticed."""

from servecheck.spec.dspk import layouts
from servecheck.spec.dspk.layouts import ENTRY_RESULT, Capability, EntryFlag, EntryStatus, Op, ReplyFlag, StepFlag
from servecheck.vectors.dspk.forms import Form, completed

VOCABULARY = 129280
LIMITS: Form = {"row_bytes": 6, "max_slots": 4, "max_rows_per_step": 16}
SESSION: Form = {
    **LIMITS,
    "num_spec": 5,
    "window": 8,
    "vocab_size": VOCABULARY,
    "capabilities": int(Capability.TAPS_BF16 | Capability.HAS_MARGIN),
    "sampled": False,
}
STEP_ID = str(0x0102030405060708)
_IDENTITIES = {"drafter_identity": bytes(range(1, 33)).hex(), "markov_identity": bytes(range(129, 161)).hex()}

FRAME: Form = {"op": int(Op.PING), "seq": str(0x1112131415161718), "session": 0x21222324, "status": 0, "body": ""}
HELLO: Form = {
    "proto_min": 1,
    "proto_max": 7,
    "num_spec": 5,
    "window": 128,
    "hidden": 5120,
    "n_taps": 3,
    "tap_layer_ids": [37, 38, 39, 0],
    "payload_kind": 1,
    "row_bytes": 30720,
    "noise_token_id": 128799,
    "vocab_size": VOCABULARY,
    "max_model_len": 327680,
    "max_slots": 4,
    "max_rows_per_step": 512,
    "sample_mode": 1,
    "tp_size": 2,
    **_IDENTITIES,
    "client_name": "an engine",
}
HELLO_REPLY: Form = {
    "proto": 1,
    "max_slots": 4,
    "max_rows_per_step": 512,
    "capabilities": int(Capability.TAPS_BF16 | Capability.HAS_MARGIN | Capability.TOP32),
    "window": 128,
    "num_spec": 5,
    **_IDENTITIES,
    "worker_name": "a worker",
}
RESET: Form = completed(layouts.RESET_REQUEST, {"slot_mask": 0x01020305})
FRAME = completed(layouts.HEADER, FRAME)
HELLO, HELLO_REPLY = completed(layouts.HELLO_REQUEST, HELLO), completed(layouts.HELLO_REPLY, HELLO_REPLY)


def entry(slot: int, n_rows: int, anchor_pos: int, flags: int = EntryFlag.NEED_DRAFT, n_out: int = 0) -> Form:
    form = {
        "slot": slot,
        "req_flags": int(flags),
        "k_window": 4,
        "n_out": n_out,
        "generation": 0x31323330 + slot,
        "first_pos": str(anchor_pos - n_rows),
        "n_rows": n_rows,
        "anchor_token": 70000 + slot,
        "anchor_pos": str(anchor_pos),
    }
    return completed(layouts.STEP_ENTRY, form)


def step(*entries: Form, flags: int = 0) -> Form:
    size = LIMITS["row_bytes"] * sum(each["n_rows"] for each in entries)
    form = {
        "step_id": STEP_ID,
        "step_flags": int(flags),
        "row_bytes": LIMITS["row_bytes"],
        "entries": list(entries),
        "metas": [],
        "rows": bytes(1 + at % 63 for at in range(size)).hex(),
    }
    return completed(layouts.STEP_HEADER, form)


def consumed(request: Form, status: int, num_spec: int) -> int:
    """How many draft tokens an entry gets if its result has this status."""
    drafted = request["req_flags"] & EntryFlag.NEED_DRAFT and status in (EntryStatus.OK, EntryStatus.PARTIAL_WINDOW)
    return min(request["n_out"] or num_spec, num_spec) if drafted else 0


def reply(request: Form, *results: tuple[int, int], num_spec: int = 5, margins: bool = False) -> Form:
    """The greedy reply to a STEP, given each entry's status and window_rows."""
    answered = list(zip(request["entries"], results, strict=True))
    counts = [consumed(each, status, num_spec) for each, (status, _) in answered]

    def block(first: float, stride: float) -> list[list[float]]:
        return [
            [first + stride * (index * num_spec + at) if at < count else 0 for at in range(num_spec)]
            for index, count in enumerate(counts)
        ]

    form = {
        "step_id": request["step_id"],
        "num_spec": num_spec,
        "reply_flags": int(ReplyFlag.HAS_MARGIN) if margins else 0,
        "worker_us": 0x414243,
        "recv_to_send_us": 0x515253,
        "entries": [
            completed(ENTRY_RESULT, {"status": int(status), "window_rows": rows, "generation": each["generation"]})
            for each, (status, rows) in answered
        ],
        "draft_ids": block(66051, 257),
        "confidence": block(31 / 32, -1 / 32),
        "margin": block(1.5, 0.25) if margins else None,
        "trailer": None,
    }
    return completed(layouts.REPLY_HEADER, form)


STEP = step(entry(2, 1, 300, n_out=3), entry(0, 2, 70002, EntryFlag.NEW_GEN), flags=StepFlag.WANT_MARGIN)
STEP_REPLY = reply(STEP, (EntryStatus.OK, 8), (EntryStatus.OK, 2), margins=True)
