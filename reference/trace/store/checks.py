"""The five contract checks, which compare a trace's stated lengths and block ids with its tokenised prompts."""

from operator import ne
from typing import Any

from servecheck.reference.trace.store.collisions import Collisions

LENGTHS = "input_length_mismatches"
HASH_COUNTS = "source_hash_count_mismatches"
COLLISIONS = "runtime_identity_collisions"
SOURCE_TO_RUNTIME = "source_to_runtime_relation_conflicts"
RUNTIME_TO_SOURCE = "runtime_to_source_relation_conflicts"
CHECK_DESCRIPTIONS = {
    LENGTHS: "input_length is not the prompt's number of tokens",
    HASH_COUNTS: "hash_ids does not have one id for each source block",
    COLLISIONS: "two different blocks have the same identity",
    SOURCE_TO_RUNTIME: "an id in hash_ids is used for two different prefixes",
    RUNTIME_TO_SOURCE: "one prefix has two different ids in hash_ids",
}
MAX_NAMED_LINES = 10


class ContractChecks:
    def __init__(self) -> None:
        self._counts = dict.fromkeys(CHECK_DESCRIPTIONS, 0)
        self._lines: dict[str, list[int]] = {}
        self._prefix_of_id: dict[int, bytes] = {}
        self._id_of_prefix: dict[bytes, int] = {}

    def _fail(self, check: str, line: int) -> None:
        self._counts[check] += 1
        lines = self._lines.setdefault(check, [])
        if len(lines) < MAX_NAMED_LINES and line not in lines:
            lines.append(line)

    def check(self, line: int, input_length: int, hash_ids: list[int], tokens: int, prefixes: list[bytes]) -> None:
        """Check a row whose prompt has so many `tokens`. `prefixes` has the last identity in each source block."""
        if input_length != tokens:
            self._fail(LENGTHS, line)
        if len(hash_ids) != len(prefixes):
            self._fail(HASH_COUNTS, line)
            prefixes = (prefixes + [b""] * len(hash_ids))[: len(hash_ids)]
        for _ in filter(None, map(ne, map(self._prefix_of_id.setdefault, hash_ids, prefixes), prefixes)):
            self._fail(SOURCE_TO_RUNTIME, line)
        for _ in filter(None, map(ne, map(self._id_of_prefix.setdefault, prefixes, hash_ids), hash_ids)):
            self._fail(RUNTIME_TO_SOURCE, line)

    def conclude(self, collisions: Collisions) -> dict[str, Any]:
        """Return the counts and the failing lines, as keys of the manifest's `block_contract`."""
        for line in collisions.lines:
            self._fail(COLLISIONS, line)
        return {
            "unique_runtime_identities": collisions.unique,
            "unique_source_relations": len(self._prefix_of_id),
            "failures": self._counts,
            "failure_lines": self._lines,
        }
