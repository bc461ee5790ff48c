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
    "input.not-empty": {"empty": ('refuse("empty")', "pass")},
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
    "files.frontier": {"nine-decimals": ("{time:.12f}", "{time:.9f}000")},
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
    "privacy.permissions": {"open-file": ("0o600", "0o640"), "open-folder": ("0o700", "0o755")},
    "privacy.redact": {"keeps-host": ("None if args.redact else os", "os")},
    "privacy.quiet": {
        "debug-print": ("    find_sessions(rows)\n", "    find_sessions(rows)\n    print(ascii(rows))\n")
    },
    "replace.whole": {"keeps-old-files": (_REMOVAL, '    if (root / "public" / "manifest.json").exists(): return 0\n')},
    "replace.never-stale": {"keeps-old-manifest": (_REMOVAL, "")},
    "replace.keeps-others": {"empties-folders": (_STALE, 'root.glob("public/u*/*")')},
    "replace.removes-stale": {"keeps-stale": (_STALE, "()")},
}
FAULTS = {name: Fault(f"trace.{rule}", *edit) for rule, faults in _BY_RULE.items() for name, edit in faults.items()}
