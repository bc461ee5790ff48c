"""An adapter for `servecheck run client` to start from. The three lines marked YOURS are where your client goes."""

import json
import sys

from servecheck.reference.dspk.client import Update
from servecheck.reference.dspk.client.engine import EngineClient, Policy
from servecheck.reference.dspk.profile import Profile


class Adapter:
    def __init__(self):
        self.client, self.owners = None, {}

    def describe(self, **_):
        return ["tcp", "greedy"]  # and "ofl" and "sampled", if your client has them

    def start(self, url, profile, deadline_ms, backoff_ms, backoff_max_ms, trip, cooldown, **_):
        if self.client:
            self.client.close()  # YOURS: drop the earlier client
        for key in "drafter_identity", "markov_identity":
            profile[key] = bytes.fromhex(profile[key])
        policy = Policy(deadline_ms / 1000, backoff_ms / 1000, backoff_max_ms / 1000, trip, cooldown)
        self.client = EngineClient(url, Profile(**profile), policy=policy)  # YOURS: it need not connect yet
        self.owners = {}
        return True

    def round(self, requests, **_):
        drafts = self.client.round([self.update(**request) for request in requests])  # YOURS
        return [draft and {"tokens": draft.tokens, "confidence": draft.confidence} for draft in drafts]

    def update(self, slot, request, rows, anchor_pos, anchor_token, draft, **_):
        is_new, self.owners[slot] = self.owners.get(slot) != request, request
        return Update(slot, bytes.fromhex(rows), anchor_token, anchor_pos, new=is_new, draft=draft)


if __name__ == "__main__":
    adapter = Adapter()
    for line in sys.stdin:
        message = json.loads(line)
        try:
            answer = {"ok": getattr(adapter, message["op"])(**message)}
        except Exception as error:  # noqa: BLE001 - the suite reports it
            answer = {"crashed": repr(error)}
        print(json.dumps({"id": message["id"], **answer}), flush=True)
