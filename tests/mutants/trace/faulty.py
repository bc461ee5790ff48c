"""Faulty preparers: `plain_preparer.py` with one piece of its text changed."""

import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from tests.mutants.patching import write_patched

PLAIN = Path(__file__).with_name("plain_preparer.py")


class Fault(NamedTuple):
    rule: str
    old: str
    new: str


def command(folder, fault=None):
    write_patched(folder, {"preparer.py": PLAIN}, [fault] if fault else [])
    return shlex.join([sys.executable, str(folder / "preparer.py")])


_OWN_CODE = "[exec(p.read_text().split('\\n')[1]) for p in folder.glob('*.py')]; return tokenizer"
_LAST_WINS = "(by_id.get(source_id, blocks), by_id.update({source_id: blocks}))[0]"
_REMOVAL = '    (root / "public" / "manifest.json").unlink(missing_ok=True)\n'
_STALE = 'root.glob("public/u*/frontier.csv")'
_KEY = "KEY = os.urandom(16)"
_KEYED = 'int.from_bytes(hmac.digest(KEY, str(value).encode(), "sha256"))'
_SHUFFLED = (
    "globals().setdefault('SEEN', {}).get(value) or SEEN.setdefault(value, (globals().get('POOL') or globals()"
    ".setdefault('POOL', __import__('random').sample(range(1, 1000), 999))).pop())"
)
_STATUS = 'return int(status == "fail")'

_BY_RULE = {
    "command.succeeds": {"always-exit-1": (_STATUS, "return 1")},
    "command.no-crash": {
        "raises-to-refuse": ("sys.exit(3)", "raise ValueError(message)"),
        "aborts-at-the-end": (_STATUS, "os.kill(os.getpid(), 9)"),
    },
    "command.bad-options": {
        "nan-threshold": ("not all(0 <= each <= 1 for", "any(each < 0 or each > 1 for"),
        "block-65536": ("> 65535", "> 65536"),
        "shared-folder": ('refuse("thresholds too close")', "pass"),
    },
    "command.remote-code": {"runs-code": ("return tokenizer", _OWN_CODE)},
    "command.window": {"ignores-window": ("1 / args.window_seconds", "1 / 600")},
    "command.no-redact": {"always-redacts": ('"store_false", dest', '"store_true", dest')},
    "command.extra-options": {"other-flag": ('"--redact", action', '"--hide", dest="redact", action')},
    "command.summary": {"silent": ('print(json.dumps({"status"', 'str(json.dumps({"status"')},
    "input.fields": {
        "boolean-is-int": ("type(row.get(name)) not in kinds", "not isinstance(row.get(name), kinds)"),
        "infinite-time": ('math.isfinite(row["timestamp"])', 'not math.isnan(row["timestamp"])'),
        "skips-cut-line": ('refuse(f"input:{number}: no object")', "continue"),
    },
    "input.chats": {
        "repeated-id": ('row["chat_id"] != other["chat_id"]', "True"),
        "cycle": ('refuse("cycle")', "break"),
    },
    "input.not-empty": {"empty": ('refuse("empty")', "sys.exit(0)")},
    "input.nothing-eligible": {"empty-bundle": ('refuse("all dropped")', "pass")},
    "input.saved-forms": {
        "keeps-bom": ('"utf-8-sig"', '"utf-8"'),
        "counts-blank-lines": ('"index": len(rows)', '"index": number - 1'),
        "no-gzip": ('== ".gz"', '== ".zip"'),
    },
    "input.any-locale": {
        "locale": ('decode("utf-8-sig")', 'removeprefix(b"\\xef\\xbb\\xbf").decode(sys.getfilesystemencoding())')
    },
    "input.pipe": {"reads-twice": ("sha256(data)", "sha256(args.trace.read_bytes())")},
    "input.names-place": {"no-place": ("print(message)", "print('refused')")},
    "selection.length-limit": {
        "limit-excluded": ("<= args.max_model_len", "< args.max_model_len"),
        "limit-on-input": ('row["input_length"] + row["output_length"] <=', 'row["input_length"] <='),
        "default-limit": ("40960", "40961"),
    },
    "selection.output": {"one-token-dropped": ('row["output_length"] > 0', 'row["output_length"] > 1')},
    "selection.threshold": {"threshold-excluded": ("<= threshold", "< threshold")},
    "selection.order": {"by-time": ("in selected:", 'in sorted(selected, key=lambda row: row["timestamp"]):')},
    "session.root": {
        "shallow": ("while parents.get(chat, -1) != -1:", "while parents.get(chat, -1) != -1 and steps < 50:"),
        "parent-0": ("parents.get(chat, -1) != -1", "parents.get(chat, -1) > 0"),
        "orphan-is-root": ("parents.get(chat, -1) != -1", "parents[chat] in parents"),
    },
    "session.any-order": {
        "one-pass": ('        row["session"] = chat', '        row["session"] = max(chat, row["parent_chat_id"])')
    },
    "identity.tokens": {
        "special-tokens": ("add_special_tokens=False", "add_special_tokens=True"),
        "stripped": ('encode(row["prompt"]', 'encode(row["prompt"].rstrip()'),
        "raw-tokenizer": ('config["additional_special_tokens"]', "[]"),
    },
    "identity.blocks": {"extra-empty-block": ("range(0, len(tokens), size)", "range(0, len(tokens) + 1, size)")},
    "identity.hash": {
        "little-endian": ('parent, "big"', 'parent, "little"'),
        "16-bit-tokens": ("len(block), *block)", "len(block), *(t % 65536 for t in block))"),
        "8-bit-count": ("len(block), *block)", "len(block) % 256, *block)"),
    },
    "checks.lengths": {"only-longer": ('len(tokens) != row["input_length"]', 'len(tokens) > row["input_length"]')},
    "checks.hash-counts": {
        "only-fewer": ("!= math.ceil", "< math.ceil"),
        "by-stated-length": ("ceil(len(tokens) /", 'ceil(row["input_length"] /'),
    },
    "checks.source-to-runtime": {"latest-place": ("by_id.setdefault(source_id, blocks)", _LAST_WINS)},
    "checks.runtime-to-source": {
        "one-direction-a-place": ("if by_blocks.setdefault", "elif by_blocks.setdefault"),
        "per-row": ('conflicts": backward', 'conflicts": list(set(backward))'),
    },
    "checks.verdict": {
        "exit-0": (_STATUS, "return 0"),
        "forgives-one": ("any(failures.values())", "sum(failures.values()) > 1"),
    },
    "checks.names-lines": {"no-lines": ('"offenders": offenders,', "")},
    "files.layout": {"short-names": (":.12g}", ":.11g}")},
    "files.frontier": {
        "one-session": ("-len(sessions)", "0"),
        "colliding-public-ids": (_KEYED, _KEYED + " % 251"),
        "fresh-id-each-time": ("hmac.digest(KEY,", "hmac.digest(os.urandom(8),"),
        "nine-decimals": ("{offset:.12f}", "{offset:.9f}"),
    },
    "files.requests": {
        "raw-unicode": ('separators=(",", ":")', 'separators=(",", ":"), ensure_ascii=False'),
        "whole-times": ('float(row["timestamp"]), row', 'row["timestamp"], row'),
    },
    "manifest.keys": {"no-privacy-key": ('"privacy": "",', "")},
    "manifest.facts": {"all-eligible": ('"eligible_requests": len(eligible)', '"eligible_requests": len(rows)')},
    "manifest.digests": {"first-megabyte": ("sha256(text.encode())", "sha256(text.encode()[: 1 << 20])")},
    "manifest.absolute-paths": {"as-given": ("str(path.absolute())", "str(path)")},
    "manifest.dropped": {"uncounted": ('"dropped_requests"', '"skipped"')},
    "privacy.no-public-text": {"sample": ('"privacy": "",', '"privacy": "", "sample": rows[0]["prompt"][:16],')},
    "privacy.opaque-ids": {
        "plain-identities": (_KEYED, "value"),
        "truncated-identities": (_KEYED, "value % 2**40"),
        "hashed-again": (_KEYED, "int(hashlib.md5(str(value).encode()).hexdigest(), 16)"),
        "fixed-key": (_KEY, 'KEY = b"built in"'),
        "key-from-the-path": (_KEY, "KEY = ' '.join(sys.argv).encode()"),
        "key-from-the-trace": (
            "    data = gzip",
            "    globals()['KEY'] = hashlib.sha256(data).digest()\n    data = gzip",
        ),
        "published-salt": ('"privacy": "",', '"privacy": "", "salt": KEY[::-1].hex(),'),
        "published-as-run-id": ('"privacy": "",', '"privacy": "", "run": KEY.hex(),'),
        "random-xor-mask": (_KEYED, "value ^ int.from_bytes(KEY)"),
        "random-offset": (_KEYED, "(value + int.from_bytes(KEY)) % 2**128"),
        "hashed-last-block": (
            "for each in ids]",
            "for each in ids[: row['input_length'] // args.runtime_block_size]]"
            " + [each % 2**64 for each in ids[row['input_length'] // args.runtime_block_size :]]",
        ),
        "rank-of-the-hash": (
            "[public_id(each) for each in ids]",
            "[sum(other < each for other in {i for r in selected[:200] for i in r['ids']}) for each in ids]",
        ),
        "hashed-sessions": ("-len(sessions)", "ids[-1] % 2**60 if ids else 0"),
        "identities-in-the-manifest": (
            '"privacy": "",',
            '"privacy": "", "first": [f"{i:032x}" for i in eligible[0]["ids"]],',
        ),
    },
    "privacy.no-private-digests": {
        "trace-digest": ('del manifest["source"]["trace_sha256"]', "pass"),
        "row-vector-digest": (' = entry["row_vector_sha256"] = None', " = None"),
    },
    "privacy.anonymous": {"dates": ("time - start", "time"), "chat-ids": ("-len(sessions)", "session")},
    "privacy.permissions": {"open-file": ("(requests), 0o600", "(requests), 0o640"), "open-folder": ("0o700", "0o755")},
    "privacy.redact": {"keeps-host": ("None if args.redact else os", "os")},
    "privacy.quiet": {
        "debug-print": ("    find_sessions(rows)\n", "    find_sessions(rows)\n    print(ascii(rows))\n")
    },
    "replace.whole": {"keeps-old-files": (_REMOVAL, '    if (root / "public" / "manifest.json").exists(): return 0\n')},
    "replace.never-stale": {"keeps-old-manifest": (_REMOVAL, "")},
    "replace.keeps-others": {"empties-folders": (_STALE, 'root.glob("public/u*/*")')},
    "replace.removes-stale": {"keeps-stale": (_STALE, "()")},
}
# Other ways to number blocks that the spec allows.
LEGAL = {
    "serial-numbers": Fault("", _KEYED, "globals().setdefault('SEEN', {}).setdefault(value, len(SEEN))"),
    "shuffled-numbers": Fault("", _KEYED, _SHUFFLED),
    "short-keyed-hash": Fault("", _KEYED, _KEYED + " % 2**63"),
}
FAULTS = {name: Fault(f"trace.{rule}", *edit) for rule, faults in _BY_RULE.items() for name, edit in faults.items()}
