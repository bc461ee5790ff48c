"""A small DSPK and PP3Q codec that shares no code with servecheck. Messages are the adapter protocol's JSON forms."""

import itertools
import json
import math
import struct
import zlib

MAGIC, NEED_DRAFT, WANT_MARGIN, HAS_MARGIN, SAMPLED, CAN_MARGIN = 0x31505344, 2, 1, 1, 2, 4


class Malformed(Exception):
    """The only error that a decoder or a validator raises."""


def require(holds, field):
    if not holds:
        raise Malformed(f"wrong {field}")


class Record:
    """A fixed layout: a `struct` format, and a name for each of its values."""

    def __init__(self, codes, names):
        self.struct, self.names = struct.Struct("<" + codes), names.split()
        self.size = self.struct.size

    def read(self, data, at=0):
        require(len(data) >= at + self.size, "length")
        return {name: shown(name, v) for name, v in zip(self.names, self.struct.unpack_from(data, at), strict=True)}

    def read_all(self, data, at, count):
        return [self.read(data, at + index * self.size) for index in range(count)]

    def read_whole(self, data):
        require(len(data) == self.size, "length")
        return self.read(data)

    def write(self, fields, **more):
        return self.struct.pack(*(packable(name, (fields | more)[name]) for name in self.names))


def shown(name, value):
    if name.endswith("_name"):
        return value.rstrip(b"\0").decode("ascii", "replace")
    if name.endswith("_identity"):
        return value.hex()
    return str(value) if name in ("seq", "step_id", "first_pos", "anchor_pos", "seed") else value


def packable(name, value):
    if name.endswith("_name"):
        return value.encode()
    return bytes.fromhex(value) if name.endswith("_identity") else int(value)


TAPS = ["tap0", "tap1", "tap2", "tap3"]
HEADER = Record("IHHQIIi4x", "magic version op seq session body_len status")
HELLO = Record(
    "19I4x32s32s48s",
    "proto_min proto_max num_spec window hidden n_taps tap0 tap1 tap2 tap3 payload_kind row_bytes noise_token_id "
    "vocab_size max_model_len max_slots max_rows_per_step sample_mode tp_size "
    "drafter_identity markov_identity client_name",
)
HELLO_REPLY = Record(
    "6I32s32s40s",
    "proto max_slots max_rows_per_step capabilities window num_spec drafter_identity markov_identity worker_name",
)
RESET = Record("I", "slot_mask")
STEP = Record("QHHIII8x", "step_id n_req step_flags n_rows row_bytes rows_offset")
ENTRY = Record("BBBBIqIiq", "slot req_flags k_window n_out generation first_pos n_rows anchor_token anchor_pos")
META = Record("qI4x", "seed mask")
REPLY = Record("QHHIII8x", "step_id n_req num_spec reply_flags worker_us recv_to_send_us")
RESULT = Record("HHI", "status window_rows generation")


def read_array(code, data, at, *shape):
    if len(shape) == 1:
        return list(struct.unpack_from(f"<{shape[0]}{code}", data, at))
    return [read_array(code, data, at + 4 * index * math.prod(shape[1:]), *shape[1:]) for index in range(shape[0])]


def write_array(code, values):
    if isinstance(values, list):
        return b"".join(write_array(code, each) for each in values)
    return struct.pack("<" + code, values)


def decode_frame(data):
    header = HEADER.read(data)
    require(header["magic"] == MAGIC, "magic")
    require(header["version"] == 1, "version")
    require(header["body_len"] == len(data) - 32, "body_len")
    return header | {"body": data[32:].hex()}


def encode_frame(frame):
    body = bytes.fromhex(frame["body"])
    return HEADER.write(frame, magic=MAGIC, version=1, body_len=len(body)) + body


def decode_hello(data):
    hello = HELLO.read_whole(data)
    return hello | {"tap_layer_ids": [hello[tap] for tap in TAPS]}


def encode_hello(hello):
    return HELLO.write(hello, **dict(zip(TAPS, hello["tap_layer_ids"], strict=True)))


def decode_stats(data):
    try:
        stats = json.loads(data.decode(), parse_constant=lambda word: require(False, "JSON"))
    except (ValueError, RecursionError):
        raise Malformed("wrong JSON") from None
    require(isinstance(stats, dict), "JSON type")
    return {"stats": stats}


def decode_step(data, row_bytes, max_slots, max_rows_per_step):
    step = STEP.read(data)
    n_req, n_rows, offset = step["n_req"], step["n_rows"], step["rows_offset"]
    n_metas = n_req if step["step_flags"] & SAMPLED else 0
    require(n_req > 0, "n_req")
    require(n_rows <= max_rows_per_step, "n_rows")
    require(step["row_bytes"] == row_bytes, "row_bytes")
    require(offset % 64 == 0 and offset >= 32 + 32 * n_req + 16 * n_metas, "rows_offset")
    require(len(data) == offset + n_rows * step["row_bytes"], "body length")
    entries, metas = ENTRY.read_all(data, 32, n_req), META.read_all(data, 32 + 32 * n_req, n_metas)
    slots = {entry["slot"] for entry in entries}
    require(len(slots) == n_req, "repeated slot")
    require(all(slot < max_slots for slot in slots), "slot")
    require(sum(entry["n_rows"] for entry in entries) == n_rows, "sum of rows")
    require(all(meta["mask"] in (0, 1) for meta in metas), "meta mask")
    return step | {"entries": entries, "metas": metas, "rows": data[offset:].hex()}


def encode_step(step):
    tables = b"".join([*map(ENTRY.write, step["entries"]), *map(META.write, step["metas"])])
    tables += bytes(-(32 + len(tables)) % 64)
    n_rows = sum(entry["n_rows"] for entry in step["entries"])
    header = STEP.write(step, n_req=len(step["entries"]), n_rows=n_rows, rows_offset=32 + len(tables))
    return header + tables + bytes.fromhex(step["rows"])


def decode_reply(data):
    reply = REPLY.read(data)
    n, depth, flags = reply["n_req"], reply["num_spec"], reply["reply_flags"]
    blocks = {"draft_ids": "i", "confidence": "f"} | ({"margin": "f"} if flags & HAS_MARGIN else {})
    start, size = 32 + 8 * n, 4 * n * depth
    end = start + size * len(blocks)
    if flags & SAMPLED:
        reply["trailer"] = decode_trailer(data, end, n, depth)
    else:
        require(len(data) == end, "reply length")
    for index, (name, code) in enumerate(blocks.items()):
        reply[name] = read_array(code, data, start + index * size, n, depth)
    return reply | {"entries": RESULT.read_all(data, 32, n)}


def decode_trailer(data, at, n, depth):
    ids_at, size = at + 16 + 4 * n, 4 * n * depth * 32
    require(len(data) == ids_at + 2 * size + 4, "trailer length")
    require(struct.unpack_from("<4sIII", data, at) == (b"PP3Q", 1, n, depth), "trailer header")
    require(data[-4:] == struct.pack("<I", zlib.crc32(data[:-4])), "CRC")
    return {
        "mask": read_array("i", data, at + 16, n),
        "ids": read_array("i", data, ids_at, n, depth, 32),
        "q": read_array("f", data, ids_at + size, n, depth, 32),
    }


def encode_reply(reply):
    n = len(reply["entries"])
    body = REPLY.write(reply, n_req=n) + b"".join(map(RESULT.write, reply["entries"]))
    body += write_array("i", reply["draft_ids"]) + write_array("f", [reply["confidence"], reply["margin"] or []])
    if trailer := reply["trailer"]:
        body += struct.pack("<4sIII", b"PP3Q", 1, n, reply["num_spec"])
        body += write_array("i", [trailer["mask"], trailer["ids"]]) + write_array("f", trailer["q"])
        body += struct.pack("<I", zlib.crc32(body))
    return body


def validate_reply(reply, step, session):
    depth, vocab_size = reply["num_spec"], session["vocab_size"]
    require(reply["step_id"] == step["step_id"], "step_id")
    require(reply["n_req"] == len(step["entries"]), "number of entries")
    require(depth == session["num_spec"], "num_spec")
    require(
        ("margin" in reply) == bool(step["step_flags"] & WANT_MARGIN and session["capabilities"] & CAN_MARGIN),
        "margins",
    )
    require(("trailer" in reply) == session["sampled"], "mode")
    highest = {"draft_ids": vocab_size - 1, "confidence": 1, "margin": 3.5e38}
    drafted = []
    for index, (entry, result) in enumerate(zip(step["entries"], reply["entries"], strict=False)):
        require(result["generation"] == entry["generation"], "generation")
        require(result["status"] <= 4, "status")
        complete = min(session["window"], max(0, int(entry["anchor_pos"])))
        require(result["window_rows"] <= complete, "window_rows")
        drafted.append(bool(entry["req_flags"] & NEED_DRAFT) and result["status"] <= 1)
        require(not drafted[-1] or result["status"] == (result["window_rows"] < complete), "partial or complete")
        consumed = (entry["n_out"] or depth) if drafted[-1] else 0
        for name in highest.keys() & reply.keys():
            require(all(0 <= value <= highest[name] for value in reply[name][index][:consumed]), name)
            require(not any(reply[name][index][consumed:]), f"unconsumed {name}")
    if "trailer" in reply:
        validate_q(reply["trailer"], reply["draft_ids"], drafted, [meta["mask"] for meta in step["metas"]], vocab_size)


def validate_q(trailer, tokens, drafted, masks, vocab_size):
    for index, mask in enumerate(trailer["mask"]):
        require(mask == masks[index] if drafted[index] else mask in (0, 1), "mask")
        for token, ids, q in zip(tokens[index], trailer["ids"][index], trailer["q"][index], strict=True):
            require(all(0 <= each < vocab_size for each in ids), "ids")
            if not (mask and drafted[index]):
                require(not any(q), "unused q")
                continue
            require(all(low < high for low, high in itertools.pairwise(ids)), "order of ids")
            require(all(share >= 0 and (share * 2**24).is_integer() for share in q), "q")
            require(sum(q) == 1, "sum of q")
            require(token in ids and q[ids.index(token)] > 0, "token")


DECODERS = {
    "frame": decode_frame,
    "hello": decode_hello,
    "hello_reply": HELLO_REPLY.read_whole,
    "reset": RESET.read_whole,
    "stats": decode_stats,
    "step": decode_step,
    "step_reply": decode_reply,
}
ENCODERS = {
    "frame": encode_frame,
    "hello": encode_hello,
    "hello_reply": HELLO_REPLY.write,
    "reset": RESET.write,
    "stats": lambda fields: json.dumps(fields["stats"]).encode(),
    "step": encode_step,
    "step_reply": encode_reply,
}
