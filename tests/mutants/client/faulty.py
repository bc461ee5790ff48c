"""Clients with one bug each: FAULTS break a MUST, and SHOULD_VIOLATIONS a SHOULD."""

from tests.mutants.client.variant import (
    adapter,
    before,
    client,
    engine,
    on_answer,
    on_entry,
    transport,
    unchecked,
    variant,
    window,
)

IS_OFL = "self._address.scheme == 'ofl'"
REBUILDS = "entry.req_flags & 4"
LOSES_SYNC = "if result.status not in APPLIED or result.window_rows < window.end - window.lo:"
JOINS = "joins = self.lo < self.end and first <= self.end"
METAS = "SampleMeta(update.seed or 0, update.seed is not None)"
STOPS = "self.stopped = isinstance(error, RefusedError) and error.status in FATAL"
BUDGET = "room = max_rows = min(terms.limits.max_rows, self._profile.max_rows_per_step)"
ON_FAILURE = "if session_is_gone := isinstance"
STAYS_CONNECTED = client(
    "self.close()\n                " + ON_FAILURE,
    "(None if self._terms and isinstance(error, TimeoutError) else self.close())\n                " + ON_FAILURE,
)


def write_limit(seconds):
    """An edit that gives each write this limit, in place of the time that is left in the round."""
    sending = "\n            self.socket.sendall"
    return transport("settimeout(self.time_limit())" + sending, f"settimeout({seconds})" + sending)


SENDS_ROWS_WHILE_PROBING = engine("if update.draft or not probing", "")
LARGE_BUFFER = before(
    transport, "sock.setsockopt(socket.IPPROTO_TCP", "sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)"
)
_CONNECT_IN_A_THREAD = """    def _is_ready(self):
        if (dialler := vars(self).get("dialler")) and dialler.is_alive():
            return False
        if self._terms is None:
            self.dialler = threading.Thread(target=self._open_in_time, daemon=True)
            self.dialler.start()
            return False
        return True

    def _open_in_time(self):
        self.dial_ends_at = time.monotonic() + {seconds}
        with contextlib.suppress(Exception):  # `start` may close it meanwhile
            self._open_now()

    def _open_now(self):
"""


def in_the_background(seconds):
    """The edits for a client that connects and sends HELLO in a thread, with a time limit of its own."""
    own_limit = "if threading.current_thread().daemon: return max(self.dial_ends_at - time.monotonic(), 1e-6)"
    return (
        engine("    def _is_ready(self) -> bool:\n", _CONNECT_IN_A_THREAD.format(seconds=seconds)),
        before(engine, "if self._ends_at is None:", own_limit),
    )


def shifted_rows(condition):
    rotated = "views = [memoryview((data := b''.join(views))[-(n := self._profile.row_bytes):] + data[:-n])]"
    return variant("window", on_entry(f"if {condition}: {rotated}"))


def uses_invalid(condition):
    return variant("invalid-reply", unchecked(condition))


def uses_wrong_window_status(condition):
    return variant("window-status", unchecked(f"fault.rule == 'dspk.window.partial' and {condition}"))


def skipping_header_check(condition):
    return client("header):\n            raise fault", f"header):\n            if not ({condition}): raise fault")


def skipping_hello_check(condition):
    return variant(
        "handshake", client("about):\n            raise", f"about):\n            if not ({condition}): raise")
    )


def skipping_ofl_check(condition):
    check = "if getattr(header, name) != value"
    return transport(check, f"{check} and not ({condition})")


def withholding(condition):
    kept = f"drafts = [None if d and ({condition}) else d for d, r in zip(drafts, requests)]"
    return variant("recovers", on_answer(kept))


def stopping_after(condition):
    log = "if self.stopped: print('giving up:', error, file=sys.stderr, flush=True)"
    return variant("recovers", engine(STOPS, (f"{STOPS} or {condition}", log)))


def changing(part, expression):
    return variant("true-draft", adapter(f'"{part}": draft.{part}', f'"{part}": {expression}'))


WIRE = {
    "session-zero": variant("session", client("secrets.randbelow(_MAX_SESSION) + 1", "0")),
    "seq-by-connection": variant("seq", before(client, "self._connection = self._connect(", "self._seq = 0")),
    "seq-in-a-byte": variant("seq", client("self._seq += 1", "self._seq = (self._seq + 1) % 256")),
    "reuses-connection-after-timeout": variant("one-outstanding", STAYS_CONNECTED),
    "hello-only-once": variant(
        "hello-first",
        before(client, "about = codec", "if hasattr(self, 'agreed'): self._terms = self.agreed; return self.agreed"),
        client("self._terms = Terms", "self._terms = self.agreed = Terms"),
    ),
    "ignores-row-budget": variant("well-formed", client(BUDGET, "room = max_rows = self._profile.max_rows_per_step")),
    "row-budget-one-over": variant("well-formed", client("max_rows) > room", "max_rows) > room + 1")),
    "keeps-first-row-budget": variant(
        "well-formed", client(BUDGET, "room = max_rows = vars(self).setdefault('budget', terms.limits.max_rows)")
    ),
    "private-flag-on-rebuild": variant(
        "reserved-zero", on_entry(f"if {REBUILDS}: entry = entry._replace(req_flags=entry.req_flags | 8)")
    ),
    "generation-in-a-byte": variant("generation", window("% (1 << 32)", "% 256")),
    "generation-by-request": variant("generation", before(window, "self.clear()", "self._generation = 0")),
    "sends-lost-step-again": variant(
        "no-repeat",
        client(
            "reply = codec.decode_step_reply(self._call(Op.STEP, codec.encode_step(step), *rows))",
            (
                "try: body = self._call(Op.STEP, codec.encode_step(step), *rows)",
                "except ConnectionError: self._open(); body = self._call(Op.STEP, codec.encode_step(step), *rows)",
                "reply = codec.decode_step_reply(body)",
            ),
        ),
    ),
    "ignores-partial-window": variant("resync", client(LOSES_SYNC, "if result.status not in APPLIED:")),
    "ignores-loss-of-one-row": variant("resync", client("window.end - window.lo:", "window.end - window.lo - 1:")),
    "ignores-entry-error-when-undrafted": variant(
        "resync", client(LOSES_SYNC, f"if entry.req_flags & 2 and ({LOSES_SYNC[3:-1]}):")
    ),
    "idle-slots-survive-a-reconnect": variant(
        "resync", client("for window in self._windows:\n            window.lose_sync()", "pass")
    ),
    "keeps-session-after-stale": variant(
        "new-session-after-stale", client("== EntryStatus.STALE_GENERATION", "== EntryStatus.STALE_GENERATION + 9")
    ),
    "sees-stale-only-in-first-entry": variant(
        "new-session-after-stale",
        client("== EntryStatus.STALE_GENERATION", "== EntryStatus.STALE_GENERATION and entry is entries[0]"),
    ),
}
OPENINGS = {
    "any-window": skipping_hello_check("fault.field == 'window'"),
    "any-markov-head": skipping_hello_check("fault.field == 'markov_identity'"),
    "any-identity-after-a-reconnect": skipping_hello_check("self._step_id and 'identity' in fault.field"),
    "any-depth-over-ofl-when-sampled": skipping_hello_check(
        f"fault.field == 'num_spec' and self._sampled and {IS_OFL}"
    ),
    "any-seq-in-hello": variant("handshake", skipping_header_check("op == Op.HELLO and fault.field == 'seq'")),
    "ignores-ofl-verdict": variant("handshake", transport("if answer.status:", "if False:")),
    "ignores-ofl-limits": variant("handshake", transport("*hello.grant_faults(answer)", "")),
}
REPLIES = {
    "any-token": uses_invalid("fault.rule == 'dspk.reply.token'"),
    "any-token-in-last-entry": uses_invalid("fault.rule == 'dspk.reply.token' and 0 < index == len(step.entries) - 1"),
    "any-token-when-sampled": uses_invalid("fault.rule == 'dspk.reply.token' and terms.sampled"),
    "any-token-when-partial": uses_invalid("fault.rule == 'dspk.reply.token' and reply.entries[index].status == 1"),
    "any-token-in-a-rebuild": uses_invalid(f"fault.rule == 'dspk.reply.token' and {REBUILDS}"),
    "any-first-confidence": uses_invalid("fault.rule == 'dspk.reply.confidence' and 'position 0' in str(fault)"),
    "nan-confidence-when-alone": uses_invalid("'nan' in str(fault.actual) and len(step.entries) == 1"),
    "any-generation-when-undrafted": uses_invalid("'generation' in fault.field and not entry.req_flags & 2"),
    "any-window-rows-below-w": uses_invalid("'window_rows' in fault.field and entry.anchor_pos < terms.window"),
    "any-step-id": uses_invalid("fault.field == 'step_id'"),
    "anything-unconsumed": uses_invalid("fault.rule == 'dspk.reply.unconsumed-zero'"),
    "any-q-sum": uses_invalid("fault.rule == 'pp3q.q.sum'"),
    "any-q-of-greedy-entry": uses_invalid("fault.rule == 'pp3q.q.unused-zero' and entry.req_flags & 2"),
    "any-order-of-ids-when-n-is-4": uses_invalid("fault.rule == 'pp3q.q.ascending' and terms.num_spec == 4"),
    "any-mask": uses_invalid("fault.rule == 'pp3q.trailer.mask'"),
    "ok-with-a-short-window": uses_wrong_window_status("fault.actual == 'OK'"),
    "partial-with-a-full-window": uses_wrong_window_status("fault.actual != 'OK'"),
    "any-window-status-below-w": uses_wrong_window_status("entry.anchor_pos < terms.window"),
    "any-window-status-in-later-entries": uses_wrong_window_status("index"),
    "window-rows-of-0-taken-for-unknown": uses_wrong_window_status("not reply.entries[index].window_rows"),
    "any-session-over-ofl": variant(
        "invalid-reply", skipping_header_check(f"op == Op.STEP and fault.field == 'session' and {IS_OFL}")
    ),
    "any-ofl-req-id": variant("invalid-reply", skipping_ofl_check("name == 'req_id' and header.op == 2")),
}
DRAFTS = {
    "last-draft-after-a-failure": variant(
        "true-draft",
        on_answer(
            "old = vars(self).setdefault('old', {})",
            "drafts = [d or (old.get(r['slot']) if r['draft'] else None) for d, r in zip(drafts, requests)]",
            "old.update({r['slot']: d for d, r in zip(drafts, requests)})",
        ),
    ),
    "drafts-in-slot-order": variant(
        "true-draft", on_answer("drafts = [d for _, d in sorted(zip([r['slot'] for r in requests], drafts))]")
    ),
    "half-precision-confidence": changing("confidence", "np.float16(draft.confidence).tolist()"),
    "tokens-in-a-float": changing("tokens", "np.float32(draft.tokens).astype(int).tolist()"),
    "zero-tokens-dropped": changing("tokens", "[token for token in draft.tokens if token]"),
    "q-rounded": variant("true-draft", adapter("draft.q.tolist()", "draft.q.astype(float).round(7).tolist()")),
    "q-of-first-entry": variant("true-draft", client("trailer.q[index] if", "trailer.q[0] if")),
    "zeros-for-an-error": variant("true-draft", client("entry.consumed(result.status,", "entry.consumed(0,")),
    "seed-zero-is-none": variant("pp3q.client.seed", client(METAS, "SampleMeta(update.seed or 0, bool(update.seed))")),
    "always-draws": variant("pp3q.client.seed", client(METAS, "SampleMeta(update.seed or 0, 1)")),
    "seed-through-a-double": variant(
        "pp3q.client.seed", adapter('int(request["seed"])', 'min(int(float(request["seed"])), 2**63 - 1)')
    ),
    "seeds-of-a-later-step": variant(
        "pp3q.client.seed", client("updates[: len(entries)]]", "updates[-len(entries) :]]")
    ),
}
WINDOWS = {
    "rebuild-shifted": shifted_rows(REBUILDS),
    "rebuild-shifted-over-ofl-when-sampled": shifted_rows(f"{REBUILDS} and self._sampled and {IS_OFL}"),
    "rebuild-shifted-when-undrafted": shifted_rows(f"{REBUILDS} and not update.draft"),
    "shifted-at-large-positions": shifted_rows("update.anchor_pos > 1 << 31"),
    "shifted-in-a-high-slot": shifted_rows("update.slot >= 32"),
    "shifted-in-a-second-step": shifted_rows("update is updates[0] and self._step_id and terms.limits.max_rows < 16"),
    "first-rows-of-a-prefill": variant(
        "window", window("rows[max(0, self.lo - first) * self._row_bytes :]", "rows[:]")
    ),
    "gap-closed": variant("window", window(JOINS, "joins = self.lo < self.end")),
    "gap-closed-while-out-of-sync": variant(
        "window", window(JOINS, "joins = self.lo < self.end and first <= self.end + bool(self._restart)")
    ),
    "rollback-empties-the-copy": variant("window", window(JOINS, "joins = self.lo < self.end == first")),
    "new-request-inherits-rows": variant("window", window("if new:", "if new and anchor_pos < self.end:")),
    "new-request-inherits-rows-after-a-failure": variant("window", window("if new:", "if new and not self._restart:")),
    "rows-dropped-while-paused": variant(
        "window", engine("self._keep(updates)", "self._keep([u for u in updates if u.new or not self._pause])")
    ),
    "undrafted-rows-dropped": variant(
        "window", engine("self._keep(updates)", "self._keep([u for u in updates if u.draft or u.new])")
    ),
    "rebuild-one-row-short": variant(
        "window",
        window(
            "(self.lo if self._restart else",
            "(self.lo + (self._restart > 1 < self.end - self.lo) if self._restart else",
        ),
    ),
    "anchor-token-in-16-bits": variant("window", client('": update.anchor_token}', '": update.anchor_token & 0xFFFF}')),
}
TIME = {
    "waits-3-seconds": variant("deadline", engine("_WAITING_SHARE * self._policy.deadline", "3")),
    "waits-twice": variant("deadline", engine("_WAITING_SHARE = 0.9", "_WAITING_SHARE = 2")),
    "deadline-for-each-read": variant(
        "deadline", transport("max(self._deadline - time.monotonic(), 1e-6)", "self.timeout")
    ),
    "deadline-for-each-step": variant(
        "deadline",
        before(engine, "answers = self._attempt(", "self._ends_at = time.monotonic() + self._policy.deadline"),
    ),
    "no-deadline-to-connect": variant("deadline", engine("host=host), self._left()", "host=host), 5")),
    "no-deadline-to-write": variant("deadline", write_limit("4")),
    "own-write-limit-with-a-large-buffer": variant("deadline", LARGE_BUFFER, write_limit("1")),
    "deadline-for-each-send": variant(
        "deadline",
        LARGE_BUFFER,
        write_limit("self.timeout"),
        transport("self.socket.sendall(part)", "while part: part = memoryview(part)[self.socket.send(part) :]"),
    ),
    "new-deadline-after-a-large-write": variant(
        "deadline",
        before(
            client,
            "header, reply = codec.decode_frame(",
            "if sum(map(len, body)) > 1 << 20: self._ends_at = time.monotonic() + 0.9 * self._policy.deadline",
        ),
    ),
    "sleeps-its-backoff": variant(
        "deadline", before(engine, "self._retry_at = time.monotonic() +", "time.sleep(self._wait)")
    ),
    "leaks-timed-out-connections": variant(
        "hang-up", client("self._connection.close()", "sys.__dict__.setdefault('leaked', []).append(self._connection)")
    ),
}
RECOVERY = {
    "stops-after-capacity": stopping_after("getattr(error, 'status', 0) == 7"),
    "stops-after-refused-connection": stopping_after("isinstance(error, ConnectionRefusedError)"),
    "stops-after-bad-crc-over-ofl": stopping_after(f"'crc' in getattr(error, 'rule', '') and {IS_OFL}"),
    "stops-after-many-failures": stopping_after("self._failures > 10"),
    "accepts-a-smaller-grant-but-cannot-split": variant(
        "recovers",
        engine(
            "while updates and not self._pause and self._is_ready():",
            "while updates and not self._pause and self._is_ready() and "
            "sum(self._windows[u.slot].owed for u in updates) <= self._terms.limits.max_rows:",
        ),
    ),
    "waits-for-hello-without-a-limit": variant("recovers", *in_the_background(seconds=600)),
    "backoff-without-a-cap": variant(
        "recovers", engine("min(2 * self._wait, self._policy.backoff_max)", "2 * self._wait")
    ),
    "cooldown-of-256": variant("recovers", engine("self._pause = self._policy.cooldown", "self._pause = 256")),
    "cooldown-twice": variant("recovers", engine("= self._policy.cooldown", "= 2 * self._policy.cooldown")),
    "no-draft-when-partial": withholding("d.status"),
    "no-draft-with-certainty": withholding("1 in d.confidence"),
    "no-draft-after-a-long-prefill": withholding("len(r['rows']) > 800"),
    "dies-of-4-gb": variant(
        "survives", transport('raise CodecError("dspk.tcp.framing", "length",', 'raise MemoryError("length",')
    ),
    "dies-of-an-unknown-entry-status": variant("survives", unchecked("fault.rule == 'dspk.reply.known-status'")),
    "dies-of-a-reset": variant(
        "survives", engine("_FAILURES = OSError,", "_FAILURES = TimeoutError, ConnectionRefusedError,")
    ),
}
FAULTS = WIRE | OPENINGS | REPLIES | DRAFTS | WINDOWS | TIME | RECOVERY

SHOULD_VIOLATIONS = {
    "goes-on-after-fatal": variant("fatal", engine(STOPS, "pass")),
    "goes-on-after-fatal-step": variant("fatal", engine(STOPS, f"{STOPS} and error.op == 1")),
    "no-backoff": variant("backoff", engine("time.monotonic() + self._wait", "0")),
    "no-backoff-after-hello": variant(
        "backoff", engine("monotonic() + self._wait", "monotonic() + self._wait * isinstance(error, OSError)")
    ),
    "no-breaker": variant("breaker", engine("self._pause = self._policy.cooldown", "pass")),
    "cooldown-one-short": variant("breaker", engine("= self._policy.cooldown", "= self._policy.cooldown - 1")),
    "undrafted-step-closes-the-breaker": variant(
        "breaker",
        SENDS_ROWS_WHILE_PROBING,
        engine(
            "if any(answer.tokens for",
            "if self._failures >= self._policy.trip and not sent[0].draft or any(answer.tokens for",
        ),
    ),
    "entry-errors-do-not-count": variant(
        "breaker", engine("elif any(update.draft for update in sent):", "elif False:")
    ),
    "any-success-resets": variant(
        "breaker", engine("if any(answer.tokens for answer in answers):", "if all(a.status < 2 for a in answers):")
    ),
    "success-never-resets": variant("breaker", engine("                self._failures = 0", "                pass")),
}
