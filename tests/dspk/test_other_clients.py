"""The suite gives way to a live engine, and still fails a worker that loses sessions by itself."""

import contextlib
import threading
import time

import pytest

from servecheck import runner
from servecheck.conformance.dspk.driver import other_clients
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk.client import Update
from servecheck.reference.dspk.client.engine import EngineClient, Policy
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.worker import Worker
from tests.dspk.frames import TINY


@pytest.fixture(params=["local", "remote"])
def place(request, monkeypatch):
    """The socket table says nothing about a worker on another machine."""
    monkeypatch.setattr(other_clients, "FIRST_LOOK_SECONDS", 0.2)
    if request.param == "remote":
        monkeypatch.setattr(other_clients, "tcp_sockets", list)
    return request.param


@contextlib.contextmanager
def repeating(action, pause):
    stop = threading.Event()

    def loop():
        while not stop.wait(pause):
            action()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class UnhurriedWorker(Worker):
    """A case that fits between two of the engine's rounds never meets the engine. With this worker few cases do."""

    def handle(self, frame):
        time.sleep(0.005)
        return super().handle(frame)


def run(address, keyword="", **options):
    return runner.run(["dspk"], Settings(worker=str(address), profile="tiny", timeout=2), keyword=keyword, **options)


@pytest.mark.parametrize("scheme", ["tcp", "ofl"])
def test_run_stops_when_an_engine_takes_the_worker_back(scheme, place):
    with serving(UnhurriedWorker(TINY), f"{scheme}://127.0.0.1:0") as address:
        engine, drafted = EngineClient(address, TINY, policy=Policy(5, 0.01, 0.01, cooldown=0)), []
        update = Update(0, bytes(TINY.row_bytes), 1, 1, new=True)
        with contextlib.closing(engine), repeating(lambda: drafted.append(engine.round([update]) != [None]), 0.01):
            while not any(drafted):
                time.sleep(0.01)
            report = run(address)
    assert (report.exit_code, [case.findings for case in report.cases if case.findings]) == (2, [])
    (error,) = report.problems
    assert f"another client, such as a live engine, has taken the worker at {address} back" in error
    # On ofl the first cases test only the handshake and HELLO, so they cannot see that their session was ended.
    assert [case.outcome for case in report.cases].count("passed") < 60


class ForgetfulWorker(Worker):
    """Drops its session at every RESET that it accepts with a mask of 1."""

    def handle(self, frame):
        reply = super().handle(frame)
        if bytes(frame[32:]) == b"\1\0\0\0":
            self._session = None
        return reply


@pytest.mark.parametrize("scheme", ["tcp", "ofl"])
def test_worker_that_drops_its_session_at_a_request_fails(scheme, place):
    with serving(ForgetfulWorker(TINY), f"{scheme}://127.0.0.1:0") as address:
        report = run(address, "reset_empties_the_masked_slots[first]")
    assert (report.exit_code, report.problems) == (1, [])


@pytest.mark.parametrize("scheme", ["tcp", "ofl"])
def test_local_worker_that_drops_its_session_on_a_timer_fails(scheme):
    worker = Worker(TINY)
    with serving(worker, f"{scheme}://127.0.0.1:0") as address, repeating(lambda: setattr(worker, "_session", 0), 0.02):
        report = run(address, "values_of_many_drafts or dspk.draft.dead-data", exit_first=True)
    assert (report.exit_code, report.errors) == (1, [])
