"""`bench` and `parity` give way to a live engine, and still fail a worker that loses sessions by itself."""

import contextlib

import pytest

from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.reference.dspk.client import Client
from tests.fitness.support import TINY
from tests.fitness.workers import OnStep
from tests.support import rules_with


@pytest.fixture
def engine_returns(monkeypatch):
    """After our 30th request to a URL, an engine opens a session there. Gives the list of our requests."""

    def arrange(url):
        exchange, sent = TimedConnection._exchange, []

        def counting(connection, op, frame):
            if str(connection.address) == url:
                if len(sent) == 30:
                    stack.enter_context(Client(url, TINY)).stats()
                sent.append(op)
            return exchange(connection, op, frame)

        monkeypatch.setattr(TimedConnection, "_exchange", counting)
        return sent

    with contextlib.ExitStack() as stack:
        yield arrange


@pytest.mark.parametrize(("scheme", "option"), [("tcp", "--rounds=9"), ("ofl", "--duration=60"), ("tcp", "--ping")])
def test_bench_stops_at_once_and_shows_no_times(serve, command, engine_returns, scheme, option):
    sent = engine_returns(url := serve(scheme=scheme))
    code, report = command("bench", "--worker", url, "--profile", "tiny", "--deadline-ms", 0.001, option)
    assert (code, "has taken the worker" in report["err"], len(sent)) == (2, True, 31)
    assert (rules_with(report, "failed"), report.get("figures")) == (set(), None)


@pytest.mark.parametrize(("scheme", "side"), [("tcp", "--worker"), ("ofl", "--trusted")])
def test_parity_stops_at_once(serve, command, engine_returns, scheme, side):
    urls = {"--worker": serve(scheme=scheme), "--trusted": serve(scheme=scheme)}
    sent = engine_returns(urls[side])
    code, report = command("parity", "--profile", "tiny", *(word for pair in urls.items() for word in pair))
    assert (code, f"has taken the worker at {urls[side]}" in report["err"], len(sent)) == (2, True, 31)


def test_a_worker_that_forgets_its_session_still_fails(serve, command):
    worker = OnStep(TINY, lambda number, _: setattr(worker, "_session", None) if number == 20 else None)
    code, report = command("bench", "--worker", serve(worker, "ofl"), "--profile", "tiny", "--rounds=1", "--timeout=1")
    assert (code, report["errors"]) == (1, [])
