"""Clients that use the spec's freedoms. Each has to pass under --strict."""

from tests.mutants.client.faulty import (
    BUDGET,
    LOSES_SYNC,
    METAS,
    ON_FAILURE,
    SENDS_ROWS_WHILE_PROBING,
    STOPS,
    in_the_background,
    skipping_hello_check,
    skipping_ofl_check,
)
from tests.mutants.client.variant import adapter, before, client, engine, on_answer, on_entry, on_round, variant, window


def legal(*edits):
    return variant("", *edits)


def before_each_step(statement):
    return before(client, "entries: list[Entry] = []", statement)


def refusing_grants_below(rows):
    return client("if about.max_slots < len(self._windows):", f"if about.max_rows_per_step < {rows}:")


STOPS_AT_A_SMALLER_GRANT = (
    refusing_grants_below("self._profile.max_rows_per_step"),
    engine(STOPS, f"{STOPS} or getattr(error, 'status', None) == 0"),
)
RETRIES = engine(
    "self._count_failure()\n                return",
    "self._count_failure()\n                if self._ends_at < time.monotonic(): return\n                continue",
)
WHOLE_WINDOWS = before(client, "if min(window.owed", "window.lose_sync()")
SAME_GENERATION = window("if flags:  #", "if flags == 1:  #")
KEEPS_MORE = (
    client("ClientWindow(profile.window,", "ClientWindow(3 * profile.window,"),
    client(BUDGET, (BUDGET, "max_rows = min(max_rows, self._profile.window)")),
    client("window.end - window.lo:", "min(window.end - window.lo, self._profile.window):"),
)
STEP_FOR_EACH_REQUEST = client("if min(window.owed, max_rows) > room:", "if entries:")
STAYS_CONNECTED = client(
    "self.close()\n                " + ON_FAILURE,
    "(None if self._terms and getattr(error, 'status', 0) in (6, 7, 8) and isinstance(error, RefusedError) "
    "else self.close())\n                " + ON_FAILURE,
)
ROWS_FIRST = before(
    engine,
    "answers = self._attempt(",
    "if len(updates) == 1 and updates[0].draft and not self._failures and self._attempt(",
    "    partial(self._step, [updates[0]._replace(draft=False)], False))[0].status > 1: self._count_failure(); return",
    "if self._terms is None: return",
)

LEGAL = {
    "connects-at-start": legal(
        before(adapter, "self._names: dict", "self.client._timeout = 0.05", "self.client._is_ready()")
    ),
    "connects-in-the-background": legal(*in_the_background(seconds=0.2)),
    "like-the-deployed-client": legal(
        *in_the_background(seconds=2),
        SAME_GENERATION,
        SENDS_ROWS_WHILE_PROBING,
        STAYS_CONNECTED,
        *STOPS_AT_A_SMALLER_GRANT,
        skipping_ofl_check("name == 'op'"),
        before(
            engine, "self._count_failure()\n                return", "self._retry_at = time.monotonic() + self._wait"
        ),
    ),
    "stops-at-a-smaller-grant": legal(*STOPS_AT_A_SMALLER_GRANT),
    "keeps-asking-for-its-full-grant": legal(refusing_grants_below("self._profile.max_rows_per_step")),
    "needs-a-grant-of-two-windows": legal(
        refusing_grants_below("min(2 * about.window, self._profile.max_rows_per_step)")
    ),
    "ignores-the-ofl-op": legal(skipping_ofl_check("name == 'op'")),
    "sends-rows-while-probing": legal(SENDS_ROWS_WHILE_PROBING),
    "refuses-unasked-margins": legal(
        before(client, "validate_step_reply(step", "if reply.margin is not None: raise ConnectionAbortedError")
    ),
    "new-session-for-each-connection": legal(
        before(
            client, "self._connection = self._connect(", "self._session, self._seq = random.randint(1, 2**32 - 1), 0"
        )
    ),
    "same-generation-in-a-rebuild": legal(SAME_GENERATION),
    "generations-wrap": legal(window("self._generation = 0", "self._generation = 2**32 - 3")),
    "newer-generation-without-new-gen": legal(
        before(
            window, "self._restart, self._unsent =", "if flags == 1 and not self.doubt: flags = 0", "self.doubt = False"
        ),
        before(window, "self._restart = self._restart or", "self.doubt = True"),
        before(window, "self._generation = 0", "self.doubt = False"),
    ),
    "keeps-more-than-w-rows": legal(*KEEPS_MORE),
    "whole-windows": legal(WHOLE_WINDOWS),
    "whole-windows-of-more-rows": legal(WHOLE_WINDOWS, SAME_GENERATION, *KEEPS_MORE),
    "entries-in-any-order": legal(
        engine(
            "self._ask([update for update in updates",
            "self._ask([update for update in random.sample(updates, len(updates))",
        )
    ),
    "step-for-each-request": legal(STEP_FOR_EACH_REQUEST),
    "rows-first-then-the-draft": legal(ROWS_FIRST),
    "one-step-a-round": legal(
        engine("updates[len(answers) :]", "[]"),
        engine(
            "self._ask([update for update in updates",
            "self._ask([update for update in random.sample(updates, len(updates))",
        ),
    ),
    "holds-undrafted-rows-back": legal(engine("if update.draft or not probing", "if update.draft")),
    "tries-again-within-the-round": legal(RETRIES),
    "hints-margins-and-n-out": legal(
        on_round("updates = [u._replace(n_out=self._profile.num_spec if self._sampled else 2) for u in updates]"),
        engine("updates, False)", "updates, not self._sampled)"),
        on_entry("entry = entry._replace(k_window=200, req_flags=entry.req_flags | 4)"),
    ),
    "larger-rows-offset": legal(
        client("want_margin=want_margin, metas", "extra_padding=128, want_margin=want_margin, metas")
    ),
    "pings-and-stats": legal(
        before(client, "about = codec", "self._call(Op.PING)"),
        before_each_step("self._call(random.choice((Op.PING, Op.STATS)))"),
    ),
    "resets-for-a-new-request": legal(
        before_each_step(
            "if mask := sum(1 << u.slot for u in updates if u.new and u.slot < 32 and self._windows[u.slot]._restart):"
            " self._call(Op.RESET, codec.encode_reset(mask))"
        )
    ),
    "refuses-a-round-for-one-error": legal(
        before(client, "return [_draft(", "if any(r.status > 1 for r in reply.entries): raise ConnectionAbortedError")
    ),
    "closes-after-any-fault": legal(client(LOSES_SYNC, (f"{LOSES_SYNC} self.close()", LOSES_SYNC))),
    "stays-connected-after-a-refusal": legal(STAYS_CONNECTED),
    "rebuilds-after-any-partial-window": legal(client(LOSES_SYNC, "if result.status:")),
    "refuses-reserved-bits-and-undrafted-masks": legal(
        before(client, "if header.status != FrameStatus.OK", "if header.flags: raise ConnectionAbortedError"),
        before(
            client,
            "validate_step_reply(step",
            "if reply.header.reserved: raise ConnectionAbortedError",
            "masks = reply.trailer.mask if reply.trailer else ()",
            "if any(m and not e.req_flags & 2 for m, e in zip(masks, entries)): raise ConnectionAbortedError",
        ),
    ),
    "any-proto-or-capabilities": legal(*skipping_hello_check("fault.field in ('proto', 'capabilities')").edits),
    "stops-for-another-worker": legal(engine(STOPS, f"{STOPS} or getattr(error, 'rule', '') == 'dspk.hello.reply'")),
    "jittered-backoff": legal(engine("monotonic() + self._wait", "monotonic() + self._wait * random.random()")),
    "uses-all-of-its-deadline": legal(engine("_WAITING_SHARE = 0.9", "_WAITING_SHARE = 1")),
    "uses-a-third-of-its-deadline": legal(engine("_WAITING_SHARE = 0.9", "_WAITING_SHARE = 0.33")),
    "seed-beside-mask-0": legal(client(METAS, METAS.replace("or 0", "if update.seed is not None else 99"))),
    "constant-step-id": legal(client("self._step_id += 1", "self._step_id = 2**64 - 1")),
    "short-floats": legal(
        adapter('"confidence": draft.confidence', '"confidence": [float(str(np.float32(c))) for c in draft.confidence]')
    ),
    "pauses-now-and-then": legal(on_answer("if random.random() < 0.002: time.sleep(0.3)")),
    "only-ofl-and-sampled": legal(adapter('["tcp", "ofl", "greedy", "sampled"]', '["ofl", "sampled"]')),
    "only-tcp-and-greedy": legal(adapter('["tcp", "ofl", "greedy", "sampled"]', '["tcp", "greedy"]')),
}
