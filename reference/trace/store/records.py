"""The names of a bundle's files, and the exact bytes of the lines in them."""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from servecheck.reference.errors import UsageError

PUBLIC, PRIVATE = "public", "private"
MANIFEST = PurePosixPath(PUBLIC, "manifest.json")
PRIVATE_MANIFEST = PurePosixPath(PRIVATE, MANIFEST.name)
MAX_THRESHOLDS = 100
MAX_MANIFEST_BYTES = 2 << 20
PREPARED_SCHEMA, IMPORTED_SCHEMA = "qwen30-exact-trace-block16-v1", "servecheck-imported-trace-v1"
PRIVATE_DIGESTS = "real_requests_private_sha256", "row_vector_sha256"
"""The keys of a threshold's entry that are computed from its prompts."""
DELAYS, DELAYS_HEADER = "delays.csv", b"line,after_line,delay_seconds\n"
FILE_NAMES = {PUBLIC: "frontier.csv", PRIVATE: "real_requests.jsonl"}
CSV_HEADER = b"arrived_at,num_prefill_tokens,num_decode_tokens,session_id,block_hash_ids\n"


def threshold_name(threshold: float) -> str:
    """The name of a threshold's folder: `u0p25` for 0.25."""
    return "u" + format(threshold, ".12g").replace(".", "p")


def is_threshold_name(name: str) -> bool:
    try:
        threshold = float(name[1:].replace("p", "."))
    except ValueError:
        return False
    return 0 <= threshold <= 1 and threshold_name(threshold) == name


def data_file(half: str, threshold: float) -> PurePosixPath:
    """The path of a threshold's public or private file, relative to the bundle's root."""
    return PurePosixPath(half, threshold_name(threshold), FILE_NAMES[half])


def ordered_thresholds(thresholds: Iterable[float]) -> list[float]:
    """The different thresholds in rising order. Raises UsageError unless each is valid and has a folder of its own."""
    named: dict[str, float] = {}
    for threshold in dict.fromkeys(map(float, thresholds)):
        if not 0 <= threshold <= 1:
            raise UsageError(f"--sampling-u-max must be between 0 and 1, not {threshold}")
        name = threshold_name(threshold)
        if named.setdefault(name, threshold) != threshold:
            raise UsageError(f"--sampling-u-max {named[name]} and {threshold} would share the folder {name}")
    if not 0 < len(named) <= MAX_THRESHOLDS:
        raise UsageError(f"give from 1 to {MAX_THRESHOLDS} values of --sampling-u-max, not {len(named)}")
    return sorted(named.values())


def block_count(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class Request(NamedTuple):
    source_index: int
    arrival: float
    input_length: int
    output_length: int
    session_id: int
    identities: str
    """The block ids in decimal, joined by `|`."""

    def csv_line(self) -> bytes:
        head = f"{self.arrival:.12f},{self.input_length},{self.output_length},{self.session_id}"
        return f"{head},{self.identities}\n".encode()

    def vector_line(self) -> bytes:
        """The request's line of the row vector, the text whose digest is the manifest's `row_vector_sha256`."""
        head = f"{self.source_index},{self.arrival!r},{self.input_length},{self.output_length},{self.session_id}"
        return f"[{head},[{self.identities.replace('|', ',')}]]\n".encode()

    def private_line(self, served_model_name: str, prompt: str) -> bytes:
        return (
            f'{{"source_index":{self.source_index},"arrived_at":{self.arrival!r},"input_length":{self.input_length},'
            f'"output_length":{self.output_length},"session_id":{self.session_id},'
            f'"runtime_block_ids":[{self.identities.replace("|", ",")}],'
            f'"body":{{"model":{json.dumps(served_model_name)},"prompt":{json.dumps(prompt)},'
            f'"min_tokens":{self.output_length},"max_tokens":{self.output_length},"ignore_eos":true,"stream":true}}}}\n'
        ).encode()
