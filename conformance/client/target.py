"""Drives a client's adapter, and reads its answers."""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from servecheck.conformance.cases import CannotRun, fail
from servecheck.conformance.client.faulty_worker.server import ChaosServer
from servecheck.conformance.client.generated import Ask
from servecheck.conformance.codec.target import Adapter
from servecheck.conformance.process.command import Command
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import SCHEMES
from servecheck.reference.text import printable

SURVIVES, DEADLINE = "dspk.client.survives", "dspk.client.deadline"
MODES = "greedy", "sampled"
_NOT_THE_MODEL = "name", "confidence_tolerance", "margin_tolerance", "states_tolerance"


class Setup(NamedTuple):
    scheme: str
    mode: str

    @property
    def sampled(self) -> bool:
        return self.mode == "sampled"


class Policy(NamedTuple):
    """The settings of `start`. The default deadline is far off, for scenes in which the worker answers at once."""

    deadline_ms: int = 1000
    backoff_ms: int = 1
    backoff_max_ms: int = 2
    trip: int = 3
    cooldown: int = 2


class ClientAdapter:
    """The server runs while an answer is awaited. An answer that breaks the adapter's protocol raises a Violation."""

    def __init__(self, command: Command) -> None:
        self._adapter = Adapter(command, _declared)
        declared = self._adapter.jobs
        self.setups = [Setup(scheme, mode) for scheme in SCHEMES for mode in MODES if {scheme, mode} <= declared]
        self.log = ""
        """The end of what it wrote to stderr, if its last answer was no proper one."""

    def close(self) -> None:
        self._adapter.close()

    def start(self, server: ChaosServer, profile: Profile, sampled: bool, policy: Policy) -> None:
        shape = {key: value.hex() if isinstance(value, bytes) else value for key, value in vars(profile).items()}
        shape = {key: value for key, value in shape.items() if key not in _NOT_THE_MODEL}
        request = {"op": "start", "url": str(server.address), "profile": shape, "sampled": sampled, **policy._asdict()}
        if (answer := self._ask(request, server)) is not True:
            fail("true for `start`", shown(answer), rule=SURVIVES)

    def round(self, server: ChaosServer, asks: Sequence[Ask]) -> tuple[list[dict[str, Any] | None], float]:
        """An item for each ask, and the seconds that the answer took."""
        request = {"op": "round", "requests": [ask.to_json() for ask in asks]}
        began = time.monotonic()
        items = self._ask(request, server)
        seconds = time.monotonic() - began
        if not isinstance(items, list) or len(items) != len(asks) or not all(isinstance(i, dict | None) for i in items):
            fail(f"a list of {len(asks)}, each a draft or null", shown(items), rule=SURVIVES)
        return items, seconds

    def _ask(self, request: dict[str, Any], server: ChaosServer) -> Any:
        answer = self._adapter.ask(request, server)
        self.log = "" if answer.outcome == "ok" else answer.log
        if answer.outcome != "ok":
            actual = answer.value if answer.outcome == "broke" else f"{answer.outcome}: {shown(answer.value)}"
            hung = request["op"] == "round" and actual.startswith("a hang")
            fail(f"an answer to `{request['op']}`", actual, rule=DEADLINE if hung else SURVIVES)
        return answer.value


def shown(value: object) -> str:
    return printable(json.dumps(value), 200)


def _declared(declared: object) -> frozenset[str]:
    advice = f"list at least one of {' and '.join(SCHEMES)}, at least one of {' and '.join(MODES)}, and nothing else"
    known = isinstance(declared, list) and all(name in (*SCHEMES, *MODES) for name in declared)
    names = frozenset(declared) if known and isinstance(declared, list) else frozenset()
    if names.isdisjoint(SCHEMES) or names.isdisjoint(MODES):
        raise CannotRun(f"the adapter declares {shown(declared)}: {advice}")
    return names
