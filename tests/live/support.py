"""What the tests of live traffic share."""

import contextlib
import json
import signal
import socket
import subprocess
import threading

from servecheck.conformance.dspk.live.audit import Side, TrafficAudit
from servecheck.conformance.dspk.live.relay import Tap
from servecheck.conformance.dspk.live.rows import FINITE_ROWS, NONZERO_ROWS
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.dspk.transport import Address
from servecheck.spec.rules import rules_of
from tests.support import SERVECHECK

TINY = load_profile("tiny")
_NEED_THE_ENGINE = (
    "true-draft",
    "window",
    "window-status",
    "deadline",
    "hang-up",
    "recovers",
    "survives",
    "backoff",
    "breaker",
)
WIRE_RULES = {rule.id for rule in rules_of("dspk").values() if rule.side == "client"}.difference(
    f"dspk.client.{name}" for name in (*_NEED_THE_ENGINE, "finite-rows", "nonzero-rows")
)


def audited(exchanges, side=Side.BOTH):
    audit = TrafficAudit(side)
    for exchange in exchanges:
        audit.add(exchange)
    return audit


def broken(exchanges, side=Side.BOTH):
    return set(violations(audited(exchanges, side)))


def violations(audit):
    """How often each rule was broken. The rules on rows are left out, since most tests send random bytes or zeros."""
    return {rule: count for rule, count in audit.counts.items() if rule not in (FINITE_ROWS, NONZERO_ROWS)}


def write_capture(path, exchanges):
    path.write_text("".join(json.dumps(exchange.to_json()) + "\n" for exchange in exchanges))
    return path


class Loopback:
    """A `connect` for Client that needs no socket. `fate` picks the requests to lose, and `forge` edits replies."""

    def __init__(self, worker, fate=lambda request: "answered", forge=lambda reply: reply):
        self.worker, self.fate, self.forge = worker, fate, forge
        self.exchanges, self.parts, self.connections = [], [], 0

    def __call__(self, address, timeout):
        if self.fate(None) == "unsent":
            raise ConnectionRefusedError
        self.connections += 1
        return self

    def send(self, *parts):
        self.parts, request = parts, b"".join(parts)
        if (fate := self.fate(request)) == "unsent":
            raise BrokenPipeError
        reply = None if fate == "request lost" else self.forge(self.worker.handle(request))
        self.exchanges.append(Exchange(self.connections, request, reply if fate == "answered" else None))

    def receive(self):
        if (reply := self.exchanges[-1].reply) is None:
            raise TimeoutError
        return reply

    def close(self):
        pass


@contextlib.contextmanager
def tapped(worker, on_exchange=None):
    """A tap in a thread. Its `exchanges` are complete when the block has ended."""
    exchanges, troubles = [], []
    tap = Tap(worker._replace(port=0), worker)
    tap.exchanges, tap.troubles = exchanges, troubles
    thread = threading.Thread(target=tap.serve, args=(on_exchange or exchanges.append, troubles.append), daemon=True)
    thread.start()
    try:
        yield tap
    finally:
        tap.stop()
        thread.join(20)
    assert not thread.is_alive()


@contextlib.contextmanager
def tap_command(worker, *arguments):
    """`servecheck tap`. `finish()` signals it, and returns the exit code, stdout and stderr."""
    command = [*SERVECHECK, "tap", "--worker", str(worker), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:

        def finish(number=signal.SIGINT):
            process.send_signal(number)
            out, err = process.stdout.read(), process.stderr.read()
            assert "Traceback" not in err, err
            return process.wait(), out, err

        try:
            process.address, process.finish = Address.parse(process.stdout.readline()), finish
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def bare_listener():
    """A socket that stands in for a worker, and its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        yield listener, Address("tcp", *listener.getsockname())


def dial(address):
    return socket.create_connection((address.host, address.port), 20)
