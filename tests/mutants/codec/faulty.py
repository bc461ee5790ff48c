"""Adapters that differ from the example in examples/codec by one edit of its source.

Each of FAULTS breaks one rule. Each of LEGAL uses a freedom that the rules or the protocol leave.
"""

import shlex
import sys
from typing import NamedTuple

from tests.mutants.patching import write_patched
from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "codec"
DECODE, ENCODE = "dspk.codec.decode", "dspk.codec.encode"
CLEAN_ERROR, ACCEPT_VALID = "dspk.codec.clean-error", "dspk.codec.accept-valid"
ANSWER = 'print(json.dumps({"id": request["id"], **answer}), flush=True)'
DECLARED = '["decode", "encode", "validate_reply", "validate_q"]'


class Variant(NamedTuple):
    rule: str
    old: str
    new: str


def command(folder, *variants):
    """Write the edited example into the folder, and return the command that runs it."""
    write_patched(folder, {name: EXAMPLE / name for name in ("adapter.py", "codec.py")}, variants)
    return shlex.join([sys.executable, "-S", "-B", str(folder / "adapter.py")])


def answering(statement, when="True", rule=""):
    """Runs the statement in place of printing an answer, but for the answer to `describe`."""
    lines = ["import os, signal, time", f'if request["op"] != "describe" and {when}:', f"    {statement}", "else:"]
    return Variant(rule, ANSWER, "\n    ".join([*lines, f"    {ANSWER}"]))


def declaring(*names):
    return Variant("", DECLARED, repr(list(names)))


def without_check(field):
    return Variant(CLEAN_ERROR, "    if not holds:", f"    if not holds and field != {field!r}:")


CHECKS = (
    "length|magic|version|body_len|JSON|JSON type|n_req|n_rows|row_bytes|rows_offset|body length|repeated slot|slot|"
    "sum of rows|meta mask|reply length|trailer length|trailer header|CRC|step_id|number of entries|num_spec|"
    "mode|generation|status|window_rows|draft_ids|confidence|margin|unconsumed draft_ids|unconsumed confidence|"
    "unconsumed margin|mask|ids|unused q|order of ids|q|sum of q|token|partial or complete"
)
REFUSING = '"refused" in answer'

FAULTS = {
    **{f"no-check-of-{field.lower().replace(' ', '-')}": without_check(field) for field in CHECKS.split("|")},
    "signed-generation": Variant(DECODE, '"BBBBIqIiq"', '"BBBBiqIiq"'),
    "signed-slot": Variant(DECODE, '"BBBBIqIiq"', '"bBBBIqIiq"'),
    "unsigned-anchor": Variant(DECODE, '"BBBBIqIiq"', '"BBBBIqIiQ"'),
    "unsigned-seed": Variant(DECODE, '"qI4x"', '"QI4x"'),
    "n-out-and-k-window-swapped": Variant(DECODE, "k_window n_out", "n_out k_window"),
    "wide-numbers-in-doubles": Variant(DECODE, "return str(value) if", "return str(int(float(value))) if"),
    "identity-as-c-string": Variant(DECODE, "return value.hex()", 'return value.partition(b"\\0")[0].hex()'),
    "name-keeps-padding": Variant(DECODE, 'value.rstrip(b"\\0")', "value"),
    "only-smallest-offset": Variant(
        DECODE, "offset % 64 == 0 and", "offset < 96 + 48 * n_req and offset % 64 == 0 and"
    ),
    "row-limit-off-by-one": Variant(DECODE, "n_rows <= max_rows_per_step", "n_rows < max_rows_per_step"),
    "slots-in-a-64-bit-mask": Variant(DECODE, 'slots = {entry["slot"] for', 'slots = {entry["slot"] % 64 for'),
    "rows-cut-at-8-mib": Variant(DECODE, "data[offset:].hex()", "data[offset : 1 << 23].hex()"),
    "metas-reversed": Variant(DECODE, '"metas": metas,', '"metas": metas[::-1],'),
    "floats-to-six-digits": Variant(
        DECODE,
        'list(struct.unpack_from(f"<{shape[0]}{code}", data, at))',
        '[float(f"{v:.6g}") if code == "f" else v for v in struct.unpack_from(f"<{shape[0]}{code}", data, at)]',
    ),
    "dirty-padding": Variant(
        ENCODE, "tables += bytes(-(32 + len(tables)) % 64)", 'tables += b"?" * (-(32 + len(tables)) % 64)'
    ),
    "aligned-to-32": Variant(ENCODE, "len(tables)) % 64)", "len(tables)) % 32)"),
    "body-len-counts-header": Variant(ENCODE, "body_len=len(body))", "body_len=len(body) + 32)"),
    "name-loses-last-byte": Variant(ENCODE, "return value.encode()", "return value.encode()[:47]"),
    "crc-skips-reply-header": Variant(ENCODE, "zlib.crc32(body)", "zlib.crc32(body[32:])"),
    "n-req-in-a-byte": Variant(ENCODE, "REPLY.write(reply, n_req=n)", "REPLY.write(reply, n_req=n % 256)"),
    "stats-with-nul": Variant(ENCODE, '["stats"]).encode()', '["stats"]).encode() + bytes(1)'),
    "trailing-bytes-pass": Variant(CLEAN_ERROR, "len(data) == end", "len(data) >= end"),
    "length-in-32-bits": Variant(CLEAN_ERROR, 'n_rows * step["row_bytes"],', 'n_rows * step["row_bytes"] % 2**32,'),
    "row-sum-in-32-bits": Variant(CLEAN_ERROR, "in entries) == n_rows", "in entries) % 2**32 == n_rows"),
    "no-room-for-metas": Variant(CLEAN_ERROR, " + 16 * n_metas", ""),
    "strict-name-decoding": Variant(CLEAN_ERROR, '"ascii", "replace"', '"ascii"'),
    "nesting-overflows": Variant(CLEAN_ERROR, "(ValueError, RecursionError)", "ValueError"),
    "nan-passes": Variant(CLEAN_ERROR, "0 <= value <= highest[name]", "not (value < 0 or value > highest[name])"),
    "q-sum-with-tolerance": Variant(CLEAN_ERROR, "sum(q) == 1", "abs(sum(q) - 1) < 1e-6"),
    "ids-may-repeat": Variant(CLEAN_ERROR, "low < high", "low <= high"),
    "token-needs-no-tickets": Variant(CLEAN_ERROR, " and q[ids.index(token)] > 0", ""),
    "wrong-error-type": Variant(CLEAN_ERROR, 'raise Malformed(f"', 'raise ValueError(f"'),
    "aborts-on-bad-input": answering("os.kill(os.getpid(), signal.SIGKILL)", REFUSING, CLEAN_ERROR),
    "confidence-below-one": Variant(ACCEPT_VALID, '"confidence": 1,', '"confidence": 0.9999999,'),
    "margin-at-most-one": Variant(ACCEPT_VALID, "3.5e38", "1"),
    "last-token-refused": Variant(ACCEPT_VALID, "vocab_size - 1", "vocab_size - 2"),
    "internal-is-unknown": Variant(ACCEPT_VALID, '["status"] <= 4', '["status"] <= 3'),
    "partial-is-undrafted": Variant(ACCEPT_VALID, '["status"] <= 1', '["status"] == 0'),
    "negative-window-bound": Variant(ACCEPT_VALID, "max(0, int(", "max(-9, int("),
    "margins-whenever-asked": Variant(ACCEPT_VALID, ' and session["capabilities"] & CAN_MARGIN', ""),
    "undrafted-mask-must-be-0": Variant(ACCEPT_VALID, "else mask in (0, 1)", "else mask == 0"),
    "every-id-needs-tickets": Variant(ACCEPT_VALID, "share >= 0", "share > 0"),
}

LEGAL = {
    "any-margins": without_check("margins")._replace(rule=""),
    "pads-to-256": Variant("", "len(tables)) % 64)", "len(tables)) % 256)"),
    "wide-numbers-as-integers": Variant(
        "",
        '{"ok": perform(request)}',
        '{"ok": json.loads(__import__("re").sub(r\'(?<=_pos": )"(-?\\d+)"\', r"\\1", json.dumps(perform(request))))}',
    ),
    "upper-case-hex": Variant("", "data[offset:].hex()", "data[offset:].hex().upper()"),
    "drops-undefined-flags": Variant(
        "", 'return step | {"entries"', 'return step | {"step_flags": step["step_flags"] & 3, "entries"'
    ),
    "refuses-reserved-bits": Variant(
        "", "    step = STEP.read(data)\n", '    step = STEP.read(data)\n    require(not any(data[24:32]), "")\n'
    ),
    "refuses-unknown-ops": Variant("", 'header["version"] == 1,', 'header["version"] == 1 and 1 <= header["op"] <= 5,'),
    "shortest-floats": Variant(
        "",
        "reply[name] = read_array(code, data, start + index * size, n, depth)",
        'reply[name] = [[float(f"{v:.9g}") if code == "f" else v for v in row] '
        "for row in read_array(code, data, start + index * size, n, depth)]",
    ),
    "indented-stats": Variant(
        "", 'json.dumps(fields["stats"])', 'json.dumps(fields["stats"], indent=1, sort_keys=True)'
    ),
    "crlf-blank-lines-and-logs": answering(
        'print("log " * 100, file=sys.stderr); '
        'print("\\r\\n" + json.dumps({"crashed": None, "id": request["id"], **answer}), end="\\r\\n", flush=True)'
    ),
}
