"""Detects a response stream that was copied from one sample to another.

A server that restarts may count its ids from 1 again, so an id alone proves a copy only if it is a random one.
"""

import json
import re
from collections.abc import Sequence

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.checks.streams import Response
from servecheck.reference.gate.findings import Field
from servecheck.reference.gate.values import shown

RANDOM_LENGTH, RANDOM_VARIETY = 16, 8
"""An id counts as random if it has this many letters and digits, and this many different ones."""
APART_SECONDS = 2
"""If every cold request takes this long, two real responses cannot have the same `created` second."""


def check_identity(run: BenchmarkRun, response: Response, measurement: Field) -> None:
    if run.is_schema_5 and response.visible:
        actual = Field(f"the id and time of {response.file}", response.identity)
        run.findings.equal("gate.stream.own-response", measurement["response"], actual)


def check_copies(run: BenchmarkRun, responses: Sequence[Response], cold: Sequence[Field]) -> None:
    times = [each["completion_seconds"] for each in cold]
    apart = not run.is_schema_5 and all(each and each.value >= APART_SECONDS for each in times)
    first_with: dict[str, Response] = {}
    for response in responses:
        id_, created = response.identity.values()
        if (
            not isinstance(id_, str)
            or (first := first_with.setdefault(json.dumps([id_, created]), response)) is response
        ):
            continue
        same_timings = first.timings and first.timings.value and first.timings.value == response.timings.value
        at, actual = Field(response.file), f"the id {shown(id_)} and the time of {first.file}"
        if _is_random(id_) or same_timings or (created and apart):
            run.findings.add("gate.stream.own-response", at, "a response that no other stream has", actual)
        elif not run.is_schema_5:
            run.findings.add("gate.doubt.same-response", at, "a response that no other stream has", actual)


def _is_random(id_: str) -> bool:
    tail = re.sub("[^0-9A-Za-z]", "", id_.partition("-")[2] or id_)
    return len(tail) >= RANDOM_LENGTH and len(set(tail)) >= RANDOM_VARIETY
