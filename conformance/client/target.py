"""Drives a client's adapter, and reads its answers."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from servecheck.conformance.cases import CannotRun, fail
from servecheck.conformance.client.faulty_worker.server import ChaosServer
from servecheck.conformance.client.generated import RoundRequest
from servecheck.conformance.process.adapter import Adapter, shown
from servecheck.conformance.process.command import Command
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import SCHEMES

SURVIVES, DEADLINE = "dspk.client.survives", "dspk.client.deadline"
MODES = "greedy", "sampled"
_STDERR_LINES = 8
PROFILE_KEYS = (
    *("hidden", "tap_layer_ids", "noise_token_id", "vocab_size", "max_model_len", "num_spec", "window"),
    *("max_slots", "max_rows_per_step", "tp_size", "drafter_identity", "markov_identity"),
)


class Setup(NamedTuple):
    scheme: str
    mode: str

    @property
    def sampled(self) -> bool:
        return self.mode == "sampled"


class ClientSettings(NamedTuple):
    """The settings sent with `start`. The default deadline is long, for scenarios in which the worker never stalls."""

    deadline_ms: int = 1000
    backoff_ms: int = 1
    backoff_max_ms: int = 2
    trip: int = 3
    cooldown: int = 2


class ClientAdapter:
    """Sends `start` and `round`, and runs the faulty worker while it waits. A malformed answer raises a Violation."""

    def __init__(self, command: Command) -> None:
        self._adapter = Adapter(command, _declared)
        declared = self._adapter.declared
        self.setups = [Setup(scheme, mode) for scheme in SCHEMES for mode in MODES if {scheme, mode} <= declared]
        self.stderr: deque[str] = deque(maxlen=_STDERR_LINES)
        """The last lines that the adapter has written to stderr since the current `start`."""

    def close(self) -> None:
        self._adapter.close()

    def start(self, server: ChaosServer, profile: Profile, sampled: bool, settings: ClientSettings) -> None:
        shape = {key: v.hex() if isinstance(v := getattr(profile, key), bytes) else v for key in PROFILE_KEYS}
        request = {"op": "start", "url": str(server.address), "profile": shape, "sampled": sampled} | settings._asdict()
        self.stderr.clear()
        if (answer := self._ask(request, server)) is not True:
            fail("true for `start`", shown(answer), rule=SURVIVES)

    def round(self, server: ChaosServer, asks: Sequence[RoundRequest]) -> tuple[list[dict[str, Any] | None], float]:
        """Return the draft or None for each request, and the seconds that the adapter took."""
        request = {"op": "round", "requests": [ask.to_json() for ask in asks]}
        began = time.monotonic()
        items = self._ask(request, server)
        seconds = time.monotonic() - began
        if not isinstance(items, list) or len(items) != len(asks) or not all(isinstance(i, dict | None) for i in items):
            fail(f"a list of {len(asks)}, each a draft or null", shown(items), rule=SURVIVES)
        return items, seconds

    def _ask(self, request: dict[str, Any], server: ChaosServer) -> Any:
        answer = self._adapter.ask(request, server)
        self.stderr.extend(answer.log.splitlines())
        if answer.outcome != "ok":
            actual = answer.value if answer.outcome == "broke" else f"{answer.outcome}: {shown(answer.value)}"
            hung = request["op"] == "round" and answer.hung
            fail(f"an answer to `{request['op']}`", actual, rule=DEADLINE if hung else SURVIVES)
        return answer.value


def _declared(declared: object) -> frozenset[str]:
    advice = f"list at least one of {' and '.join(SCHEMES)}, at least one of {' and '.join(MODES)}, and nothing else"
    names = frozenset(map(str, declared if isinstance(declared, list) else ()))
    if names.isdisjoint(SCHEMES) or names.isdisjoint(MODES) or names.difference(SCHEMES, MODES):
        raise CannotRun(f"the adapter declares {shown(declared)}: {advice}")
    return names
