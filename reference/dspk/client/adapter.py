"""The reference client behind the adapter protocol of `servecheck run client` (docs/client.md)."""

import json
import sys
from typing import Any, TypeAlias

from servecheck.reference.dspk.client import Draft, Update
from servecheck.reference.dspk.client.engine import EngineClient, Policy
from servecheck.reference.dspk.profile import Profile

Json: TypeAlias = dict[str, Any]


class StartedClient:
    """The client that one `start` request creates, and that handles the rounds after it."""

    def __init__(self, start: Json) -> None:
        shape = start["profile"]
        identities: Json = {key: bytes.fromhex(shape[key]) for key in ("drafter_identity", "markov_identity")}
        profile = Profile(**shape | identities | {"tap_layer_ids": tuple(shape["tap_layer_ids"])})
        deadline, backoff, longest = (start[key] / 1000 for key in ("deadline_ms", "backoff_ms", "backoff_max_ms"))
        policy = Policy(deadline, backoff, longest, start["trip"], start["cooldown"])
        self.client = EngineClient(start["url"], profile, sampled=start["sampled"], policy=policy)
        self._names: dict[int, str] = {}

    def round(self, requests: list[Json]) -> list[Json | None]:
        drafts = self.client.round([self._update(request) for request in requests])
        return [draft and _shown(draft) for draft in drafts]

    def _update(self, request: Json) -> Update:
        slot, rows = request["slot"], bytes.fromhex(request["rows"])
        new = self._names.get(slot) != request["request"]
        self._names[slot] = request["request"]
        seed = None if request["seed"] is None else int(request["seed"])
        return Update(slot, rows, request["anchor_token"], request["anchor_pos"], new, request["draft"], seed=seed)


def _shown(draft: Draft) -> Json:
    shown: Json = {"tokens": draft.tokens, "confidence": draft.confidence}
    if draft.ids is not None and draft.q is not None:
        shown |= {"ids": draft.ids.tolist(), "q": draft.q.tolist()}
    return shown


def main() -> None:
    engine: StartedClient | None = None
    for line in sys.stdin:
        message = json.loads(line)
        result: object = ["tcp", "ofl", "greedy", "sampled"]
        if message["op"] == "start":
            if engine:
                engine.client.close()
            engine, result = StartedClient(message), True
        elif message["op"] == "round" and engine:
            result = engine.round(message["requests"])
        print(json.dumps({"id": message["id"], "ok": result}), flush=True)


if __name__ == "__main__":
    main()
