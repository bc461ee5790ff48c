"""`servecheck worker --chaos`, and the client that an engine would use against it."""

import contextlib
import itertools
import json
import signal
import socket
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from servecheck.conformance.client.faulty_worker.catalogue import FAULTS, schedule
from servecheck.conformance.dspk.judge.ofl import OflJudge
from servecheck.reference.dspk.client import Client, Update
from servecheck.reference.dspk.client.engine import EngineClient, Policy
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.transport import OFL_HELLO, OflConnection, OflHeader, OflHello
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import OflKind
from servecheck.vectors.dspk.script import Script, rows
from tests.live.engine import workload
from tests.live.support import TINY, bare_listener, broken
from tests.mutants.live.faulty import NeverResyncs
from tests.support import SERVECHECK, rules_with, servecheck

QUICK = Policy(deadline=0.03, backoff=0, backoff_max=0, cooldown=1)


def chaos(tmp_path, rounds, *options, prepare=lambda client: None):
    """The worker's exit code and report, and the drafts that a client got from it."""
    sampled, report = "--sampled" in options, tmp_path / "report.json"
    command = [*SERVECHECK, "worker", "--chaos", "--profile=tiny", "--every=2", "--deadline-ms=30", f"--json={report}"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as worker:
        try:
            with EngineClient(worker.stdout.readline(), TINY, sampled=sampled, policy=QUICK) as client:
                prepare(client)
                drafts = []
                for updates in workload(1, rounds, sampled=sampled):
                    drafts += filter(None, client.round(updates))
                    time.sleep(0.001)
        finally:
            worker.send_signal(signal.SIGTERM)
        worker.communicate(timeout=30)
    return worker.returncode, json.loads(report.read_text()), drafts


def test_the_reference_client_passes_and_so_does_the_capture(tmp_path):
    capture = tmp_path / "capture.jsonl"
    options = "--sampled", "--listen=ofl://127.0.0.1:0", "--strict", f"--capture={capture}"
    code, report, drafts = chaos(tmp_path, 400, *options)
    assert code == 0
    assert {"dspk.client.resync", "dspk.client.invalid-reply", "dspk.client.handshake"} <= rules_with(report, "passed")
    assert len(report["figures"]["chaos"]) > 20
    assert drafts
    assert all(0 <= token < TINY.vocab_size for draft in drafts for token in draft.tokens)
    assert servecheck("audit", "--judge=client", capture).returncode == 0


def test_a_client_that_never_rebuilds_fails(tmp_path):
    def spoil(client):
        client._windows = [NeverResyncs(TINY.window, TINY.row_bytes) for _ in client._windows]

    code, report, _ = chaos(tmp_path, 100, prepare=spoil)
    assert code == 1
    assert {"dspk.client.resync", "dspk.client.invalid-reply"} <= rules_with(report, "failed")


def test_options_of_chaos_need_it():
    done = servecheck("worker", "--seed", 0)
    assert (done.returncode, "need --chaos" in done.stderr) == (2, True)


def test_the_schedule_follows_its_seed_and_has_every_recoverable_fault():
    def names(seed):
        return [planned.fault.name for planned in itertools.islice(schedule(seed, "ofl", sampled=True, every=5), 300)]

    assert names(1) == names(1) != names(2)
    assert set(names(1)) == {name for name, fault in FAULTS.items() if not fault.final}


def test_a_round_gives_no_draft_and_keeps_the_error_when_the_worker_is_silent():
    with bare_listener() as (_, address), contextlib.closing(EngineClient(address, TINY, policy=QUICK)) as client:
        assert client.round([Update(0, bytes(TINY.row_bytes), 1, 1)]) == [None]
        assert isinstance(client.error, TimeoutError)
        with pytest.raises(ValueError, match="anchor_token"):
            client.round([Update(0, bytes(TINY.row_bytes), -1, 2)])


def test_a_slow_name_lookup_costs_drafts_and_does_not_hold_up_the_round(monkeypatch):
    answered, look_up = threading.Event(), socket.getaddrinfo

    def slow_lookup(host, *arguments, **options):
        assert host != "drafter.test" or answered.wait(5), "the round waited for the lookup"
        return look_up("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slow_lookup)
    update = Update(0, bytes(TINY.row_bytes), 1, 1)
    with (
        serving(Worker(TINY)) as address,
        EngineClient(f"tcp://drafter.test:{address.port}", TINY, policy=QUICK) as client,
    ):
        assert client.round([update]) == [None]
        assert isinstance(client.error, TimeoutError)
        answered.set()
        assert any(client.round([update])[0] for _ in range(300))


def test_the_plain_client_sends_nothing_after_an_ofl_handshake_that_grants_too_little(monkeypatch):
    receive = OflConnection.receive_answer
    monkeypatch.setattr(OflConnection, "receive_answer", lambda self: receive(self)._replace(max_req=1024))
    with (
        serving(Worker(TINY), "ofl://127.0.0.1:0") as address,
        Client(address, TINY) as client,
        pytest.raises(ConnectionRefusedError, match="max_req"),
    ):
        client.ping()


@pytest.mark.parametrize(("trip", "attempts"), [(0, 6), (2, 2)])
def test_a_trip_of_0_turns_the_breaker_off(trip, attempts):
    tried = []
    failing = SimpleNamespace(absorb=lambda row, position: tried.append(position) or 1 / 0)
    policy = Policy(deadline=5, trip=trip)
    with serving(Worker(TINY, drafter=failing)) as address, EngineClient(address, TINY, policy=policy) as client:
        for _ in range(6):
            assert client.round([Update(0, bytes(TINY.row_bytes), 1, 1)]) == [None]
    assert len(tried) == attempts


@pytest.mark.parametrize(("field", "client_breaks"), [("op", set()), ("req_id", {"dspk.client.resync"})])
def test_an_audit_lets_a_client_use_a_reply_whose_only_fault_is_its_ofl_op(field, client_breaks):
    judge, asked = OflJudge(set()), OflHeader(kind=OflKind.REQUEST, op=2, req_id=1)
    assert not list(judge.request_faults(OflHeader(kind=OflKind.HELLO), OFL_HELLO.pack(OflHello())))
    faults = judge.response_faults(asked, b"", asked._replace(kind=OflKind.RESPONSE, **{field: 3}), b"")
    script = Script()
    script.hello()
    script.step(rows(0, 2, 2))
    script.amend(faults=tuple(faults))
    script.step(rows(2, 3, 3))
    assert broken(script.exchanges) == {"dspk.ofl.response", *client_breaks}


@pytest.mark.parametrize("fields", [{"deadline": 0}, {"trip": -1}, {"backoff": -1}, {"deadline": float("nan")}])
def test_an_invalid_policy_is_refused(fields):
    with pytest.raises(ValueError, match="needs a deadline"):
        EngineClient("tcp://127.0.0.1:1", TINY, policy=Policy(**fields))
