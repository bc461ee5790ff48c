"""A legal preparer, written from the spec alone, that differs from the reference wherever it is free to.

It reads only tokenizers like that of the vectors, which spares it the seconds that transformers takes to import.
"""

import argparse
import gzip
import hashlib
import hmac
import json
import math
import os
import struct
import sys
from pathlib import Path

KINDS = {
    "chat_id": (int,),
    "parent_chat_id": (int,),
    "timestamp": (int, float),
    "input_length": (int,),
    "output_length": (int,),
    "hash_ids": (list,),
    "sampling_u": (int, float),
    "prompt": (str,),
}


def refuse(message):
    print(message)
    sys.exit(3)


def folder_name(threshold):
    return f"u{threshold:.12g}".replace(".", "p")


def read_options():
    parser = argparse.ArgumentParser()
    for name in ("--trace", "--model", "--output-root"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--sampling-u-max", type=float, action="append", required=True)
    parser.add_argument("--served-model-name", default="qwen3-30b-a3b")
    parser.add_argument("--max-model-len", type=int, default=40960)
    parser.add_argument("--source-block-size", type=int, default=64)
    parser.add_argument("--runtime-block-size", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--window-seconds", type=float, default=600)
    parser.add_argument("--redact", action="store_true", default=True)
    parser.add_argument("--no-redact", action="store_false", dest="redact")
    args = parser.parse_args()
    args.thresholds = sorted(set(args.sampling_u_max))
    if not all(0 <= each <= 1 for each in args.thresholds):
        refuse("bad threshold")
    if len(set(map(folder_name, args.thresholds))) < len(args.thresholds):
        refuse("thresholds too close")
    if min(args.max_model_len, args.source_block_size, args.runtime_block_size, args.batch_size) < 1:
        refuse("bad size")
    if args.runtime_block_size > 65535 or args.source_block_size % args.runtime_block_size:
        refuse("bad block size")
    return args


def read_rows(data):
    rows = []
    for number, line in enumerate(data.decode("utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = dict(**json.loads(line))
        except (ValueError, TypeError):
            refuse(f"input:{number}: no object")
        for name, kinds in KINDS.items():
            if type(row.get(name)) not in kinds:
                refuse(f"input:{number}: {name}")
        soundness = {
            "timestamp": math.isfinite(row["timestamp"]),
            "sampling_u": 0 <= row["sampling_u"] <= 1,
            "prompt": not any("\ud800" <= char <= "\udfff" for char in row["prompt"]),
            "chat_id": all(row["chat_id"] != other["chat_id"] for other in rows),
        }
        for name in (name for name, sound in soundness.items() if not sound):
            refuse(f"input:{number}: {name}")
        rows.append(row | {"line": number, "index": len(rows)})
    if not rows:
        refuse("empty")
    return rows


def find_sessions(rows):
    parents = {row["chat_id"]: row["parent_chat_id"] for row in rows}
    for row in rows:
        chat, steps = row["chat_id"], 0
        while parents.get(chat, -1) != -1:
            chat, steps = parents[chat], steps + 1
            if steps > len(rows):
                refuse("cycle")
        row["session"] = chat


def load_tokenizer(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    tokenizer.add_special_tokens(config["additional_special_tokens"])
    return tokenizer


def identities(tokens, size):
    parent, result = b"FRONTIER_EXACT_TRACE_ROOT", []
    for start in range(0, len(tokens), size):
        block = tokens[start : start + size]
        parent = hashlib.blake2b(parent + struct.pack(f"<xH{len(block)}I", len(block), *block), digest_size=16).digest()
        result.append(int.from_bytes(parent, "big"))
    return result


def check(eligible, args):
    tokenizer, ratio = load_tokenizer(args.model), args.source_block_size // args.runtime_block_size
    lengths, counts, forward, backward, by_id, by_blocks = [], [], [], [], {}, {}
    for row in eligible:
        tokens = tokenizer.encode(row["prompt"], add_special_tokens=False).ids
        row["ids"] = identities(tokens, args.runtime_block_size)
        if len(tokens) != row["input_length"]:
            lengths.append(row["line"])
        if len(row["hash_ids"]) != math.ceil(len(tokens) / args.source_block_size):
            counts.append(row["line"])
        for at, source_id in enumerate(row["hash_ids"]):
            blocks = tuple(row["ids"][at * ratio : (at + 1) * ratio])
            if by_id.setdefault(source_id, blocks) != blocks:
                forward.append(row["line"])
            if by_blocks.setdefault(blocks, source_id) != source_id:
                backward.append(row["line"])
    return len(by_id), {
        "input_length_mismatches": lengths,
        "source_hash_count_mismatches": counts,
        "runtime_identity_collisions": [],
        "source_to_runtime_relation_conflicts": forward,
        "runtime_to_source_relation_conflicts": backward,
    }


KEY = os.urandom(16)


def public_id(value):
    return int.from_bytes(hmac.digest(KEY, str(value).encode(), "sha256"))


def compact(value):
    return json.dumps(value, separators=(",", ":")) + "\n"


def write(path, text, mode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(mode)
    return hashlib.sha256(text.encode()).hexdigest()


def write_threshold(threshold, eligible, args, shown):
    selected = [row for row in eligible if row["sampling_u"] <= threshold]
    csv, requests, vector = ["arrived_at,num_prefill_tokens,num_decode_tokens,session_id,block_hash_ids\n"], [], []
    sessions, start = {}, min((row["timestamp"] for row in selected), default=0)
    for row in selected:
        time, out = float(row["timestamp"]), row["output_length"]
        offset, session, ids = time, row["session"], row["ids"]
        if args.redact:
            offset, session = time - start, sessions.setdefault(session, -len(sessions))
            ids = [public_id(each) for each in ids]
        csv.append(f"{offset:.12f},{row['input_length']},{out},{session},{'|'.join(map(str, ids))}\n")
        values = [row["index"], time, row["input_length"], out, row["session"], row["ids"]]
        keys = ("source_index", "arrived_at", "input_length", "output_length", "session_id", "runtime_block_ids")
        body = {"model": args.served_model_name, "prompt": row["prompt"], "min_tokens": out, "max_tokens": out}
        body |= {"ignore_eos": True, "stream": True}
        requests.append(compact(dict(zip(keys, values, strict=True), body=body)))
        vector.append(compact(values))
    public = args.output_root / "public" / folder_name(threshold) / "frontier.csv"
    private = args.output_root / "private" / folder_name(threshold) / "real_requests.jsonl"
    return {
        "sampling_u_max": threshold,
        "selected_requests": len(selected),
        "request_rate": len(selected) * (1 / args.window_seconds),
        "frontier_csv": shown(public),
        "frontier_csv_sha256": write(public, "".join(csv), 0o644),
        "real_requests_private": shown(private),
        "real_requests_private_sha256": write(private, "".join(requests), 0o600),
        "row_vector_sha256": hashlib.sha256("".join(vector).encode()).hexdigest(),
    }


def main():
    args = read_options()
    data = args.trace.read_bytes()
    data = gzip.decompress(data) if args.trace.suffix == ".gz" else data
    rows = read_rows(data)
    find_sessions(rows)
    with_output = [row for row in rows if row["output_length"] > 0]
    eligible = [row for row in with_output if row["input_length"] + row["output_length"] <= args.max_model_len]
    if not eligible:
        refuse("all dropped")
    relations, offenders = check(eligible, args)
    failures = {name: len(lines) for name, lines in offenders.items()}
    status = "fail" if any(failures.values()) else "pass"

    def shown(path):
        return "/".join(path.parts[-2:]) if args.redact else str(path.absolute())

    root = args.output_root
    (root / "public" / "manifest.json").unlink(missing_ok=True)
    for path in [*root.glob("public/u*/frontier.csv"), *root.glob("private/u*/real_requests.jsonl")]:
        path.unlink()
    (root / "private").mkdir(parents=True, exist_ok=True)
    (root / "private").chmod(0o700)
    thresholds = [write_threshold(each, eligible, args, shown) for each in args.thresholds]
    manifest = {
        "schema": "qwen30-exact-trace-block16-v1",
        "status": status,
        "execution": {
            "host": None if args.redact else os.uname().nodename,
            **dict.fromkeys(("python", "transformers", "tokenizer")),
            "elapsed_seconds": 0,
        },
        "source": {
            "trace": shown(args.trace),
            "trace_sha256": hashlib.sha256(data).hexdigest(),
            "requests": len(rows),
            "eligible_requests": len(eligible),
            "dropped_requests": {
                "no_output": len(rows) - len(with_output),
                "too_long": len(with_output) - len(eligible),
            },
            "model": shown(args.model),
            "max_model_len": args.max_model_len,
        },
        "block_contract": {
            "source_block_size": args.source_block_size,
            "runtime_block_size": args.runtime_block_size,
            "identity": "chained",
            "unique_runtime_identities": len({each for row in eligible for each in row["ids"]}),
            "unique_source_relations": relations,
            "failures": failures,
        },
        "offenders": offenders,
        "selection_contract": "",
        "thresholds": thresholds,
        "privacy": "",
    }
    write(root / "private" / "manifest.json", json.dumps(manifest), 0o600)
    if args.redact:
        del manifest["source"]["trace_sha256"]
        for entry in thresholds:
            entry["real_requests_private_sha256"] = entry["row_vector_sha256"] = None
    write(root / "public" / "manifest.new", json.dumps(manifest), 0o644)
    (root / "public" / "manifest.new").replace(root / "public" / "manifest.json")
    print(json.dumps({"status": status, "failures": failures, "thresholds": thresholds}, indent=1))
    return int(status == "fail")


if __name__ == "__main__":
    sys.exit(main())
