"""The reference codecs behind the adapter protocol of `servecheck run codec` (docs/adapter.md)."""

import json
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import Limits, Step, StepReply, Terms
from servecheck.reference.dspk.validation import validate_step_reply
from servecheck.reference.pp3q import Trailer, decode_trailer, validate_trailer
from servecheck.reference.wire import CodecError, Packer, R
from servecheck.spec.layout import Field

Json: TypeAlias = dict[str, Any]
_BLOCKS = "draft_ids", "confidence", "margin"


def _to_json(packer: Packer[R], record: R) -> Json:
    def shown(field: Field, value: Any) -> Any:
        if field.code == "s":
            return value.rstrip(b"\0").decode("ascii", "replace") if field.name.endswith("_name") else value.hex()
        return str(value) if field.code in "qQ" else list(value) if field.length > 1 else value

    return {field.name: shown(field, value) for field, value in zip(packer.fields, record, strict=True)}


def _from_json(packer: Packer[R], form: Json, **implied: int) -> R:
    def read(field: Field, value: Any) -> Any:
        if field.code == "s":
            return value.encode() if field.name.endswith("_name") else bytes.fromhex(value)
        return tuple(value) if field.length > 1 else int(value)

    make: Callable[..., R] = packer.record
    return make(**{f.name: read(f, form[f.name]) for f in packer.fields if f.name in form} | implied)


def _limits(form: Json) -> Limits:
    return Limits(form["row_bytes"], form["max_slots"], form["max_rows_per_step"])


def _step(form: Json) -> Step:
    header = _from_json(codec.STEP_HEADER, form)
    entries = [_from_json(codec.ENTRY, entry) for entry in form["entries"]]
    metas = [_from_json(codec.META, meta) for meta in form["metas"]]
    step = codec.make_step(header.step_id, entries, bytes.fromhex(form["rows"]), header.row_bytes, metas=metas)
    made = step.header
    return step._replace(header=header._replace(n_req=made.n_req, n_rows=made.n_rows, rows_offset=made.rows_offset))


def decode(request: Json) -> Json:
    data = bytes.fromhex(request["hex"])
    match request["message"].removeprefix("sampled_"):
        case "frame":
            header, body = codec.decode_frame(data)
            return {**_to_json(codec.HEADER, header), "body": body.hex()}
        case "hello":
            return _to_json(codec.HELLO, codec.decode_hello(data))
        case "hello_reply":
            return _to_json(codec.HELLO_REPLY, codec.decode_hello_reply(data))
        case "reset":
            return _to_json(codec.RESET, codec.decode_whole(codec.RESET, data, "dspk.reset.length"))
        case "stats":
            return {"stats": codec.decode_stats(data)}
        case "step":
            step = codec.decode_step(data, _limits(request["limits"]))
            return {
                **_to_json(codec.STEP_HEADER, step.header),
                "entries": [_to_json(codec.ENTRY, entry) for entry in step.entries],
                "metas": [_to_json(codec.META, meta) for meta in step.metas],
                "rows": step.rows.hex(),
            }
    reply = codec.decode_step_reply(data)
    return {
        **_to_json(codec.REPLY_HEADER, reply.header),
        "entries": [_to_json(codec.ENTRY_RESULT, result) for result in reply.entries],
        **{name: None if (block := getattr(reply, name)) is None else block.tolist() for name in _BLOCKS},
        "trailer": reply.trailer and {name: array.tolist() for name, array in reply.trailer._asdict().items()},
    }


def encode(request: Json) -> str:
    form = request["fields"]
    match request["message"].removeprefix("sampled_"):
        case "frame":
            body = bytes.fromhex(form["body"])
            return (codec.HEADER.pack(_from_json(codec.HEADER, form, body_len=len(body))) + body).hex()
        case "hello":
            return codec.encode_hello(_from_json(codec.HELLO, form)).hex()
        case "hello_reply":
            return codec.encode_hello_reply(_from_json(codec.HELLO_REPLY, form)).hex()
        case "reset":
            return codec.RESET.pack(_from_json(codec.RESET, form)).hex()
        case "stats":
            return codec.encode_stats(form["stats"]).hex()
        case "step":
            return codec.encode_step(_step(form)).hex()
    reply = StepReply(
        _from_json(codec.REPLY_HEADER, form, n_req=len(form["entries"])),
        [_from_json(codec.ENTRY_RESULT, result) for result in form["entries"]],
        **{name: form[name] for name in _BLOCKS},
        trailer=form["trailer"] and Trailer(**form["trailer"]),
    )
    return codec.encode_step_reply(reply).hex()


def validate_reply(request: Json) -> bool:
    session = request["session"]
    agreed = {name: session[name] for name in ("num_spec", "window", "vocab_size", "capabilities", "sampled")}
    terms = Terms(_limits(session), max_model_len=sys.maxsize, **agreed)
    validate_step_reply(_step(request["step"]), codec.decode_step_reply(bytes.fromhex(request["hex"])), terms)
    return True


def validate_q(request: Json) -> bool:
    tokens = np.array(request["draft_ids"], np.int32)
    trailer = decode_trailer(bytes.fromhex(request["hex"]), request["offset"], *tokens.shape)
    validate_trailer(trailer, tokens, request["drafted"], request["vocab_size"], request["masks"])
    return True


OPERATIONS: dict[str, Callable[[Json], object]] = {
    operation.__name__: operation for operation in (decode, encode, validate_reply, validate_q)
}


def answer(request: Json) -> Json:
    try:
        return {"ok": list(OPERATIONS) if request["op"] == "describe" else OPERATIONS[request["op"]](request)}
    except CodecError as error:
        return {"refused": str(error)}


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps({"id": request["id"], **answer(request)}), flush=True)
