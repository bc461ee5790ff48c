"""The files and the manifest that a preparer must write for a vector."""

import hashlib
import json
from pathlib import Path
from typing import Any

from servecheck.conformance.trace.target import Run
from servecheck.reference.trace.store.records import CSV_HEADER, MANIFEST, PREPARED_SCHEMA, PRIVATE, PUBLIC, data_file
from servecheck.spec.trace.layouts import DEFAULT_WINDOW_SECONDS
from servecheck.vectors.store import Vector

DIGESTS = ("frontier_csv_sha256", "real_requests_private_sha256", "row_vector_sha256")
PATHS = ("frontier_csv", "real_requests_private")


def data_files(run: Run, threshold: dict[str, Any]) -> list[Path]:
    """The paths of a threshold's public file and of its private file."""
    return [run.root / data_file(half, threshold["sampling_u_max"]) for half in (PUBLIC, PRIVATE)]


def selected_rows(expect: dict[str, Any], threshold: dict[str, Any]) -> list[dict[str, Any]]:
    selected = set(threshold["selected"])
    return [row for row in expect["eligible"] if row["source_index"] in selected]


def contents(expect: dict[str, Any], threshold: dict[str, Any]) -> list[bytes]:
    """The bytes of the two `data_files` when the bundle is not redacted."""
    rows = selected_rows(expect, threshold)
    return [CSV_HEADER + "".join(row["csv"] for row in rows).encode(), "".join(row["request"] for row in rows).encode()]


def facts(expect: dict[str, Any]) -> dict[str, Any]:
    """The part of the manifest that every preparer must agree on, apart from rates, digests and paths."""
    sizes = ("source_block_size", "runtime_block_size", "unique_runtime_identities", "unique_source_relations")
    return {
        "schema": PREPARED_SCHEMA,
        "status": expect["status"],
        "source": {
            "requests": expect["requests"],
            "eligible_requests": len(expect["eligible"]),
            "max_model_len": expect["max_model_len"],
        },
        "block_contract": {name: expect[name] for name in (*sizes, "failures")},
        "thresholds": [
            {
                "sampling_u_max": threshold["sampling_u_max"],
                "selected_requests": len(threshold["selected"]),
            }
            for threshold in expect["thresholds"]
        ],
    }


def write_earlier_bundle(run: Run, vector: Vector) -> None:
    """Put another vector's bundle where the run will write, as an earlier run would have left it."""
    manifest: dict[str, Any] = {**facts(vector.expect), "selection_contract": "", "privacy": ""}
    manifest["execution"] = {"host": "", "python": "", "transformers": "", "tokenizer": "", "elapsed_seconds": 0}
    trace_sha256 = hashlib.sha256(vector.input["trace"].encode()).hexdigest()
    manifest["source"] |= {"trace": str(run.trace), "model": str(run.model), "trace_sha256": trace_sha256}
    manifest["block_contract"]["identity"] = ""
    for entry, threshold in zip(manifest["thresholds"], vector.expect["thresholds"], strict=True):
        entry |= {name: threshold[name] for name in DIGESTS}
        entry["request_rate"] = entry["selected_requests"] / DEFAULT_WINDOW_SECONDS
        for name, path, data in zip(PATHS, data_files(run, threshold), contents(vector.expect, threshold), strict=True):
            entry[name] = str(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            path.chmod(0o644)
    (run.root / MANIFEST).write_text(json.dumps(manifest, indent=2))
