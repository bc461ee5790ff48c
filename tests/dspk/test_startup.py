"""Workers as they start and stop: their URL, the wait for them, their log, and signals."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from servecheck import runner
from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.driver.discovery import refused_hello
from servecheck.conformance.dspk.driver.startup import UrlCandidates
from servecheck.conformance.dspk.driver.target import WorkerTarget
from servecheck.conformance.process import service
from servecheck.conformance.process.command import Command
from servecheck.conformance.process.service import Line, Service, Startup
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk import load_profile
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.reports.console import print_report
from tests.support import SERVECHECK

TINY = load_profile("tiny")
WORKER = """
import os, sys, time
from servecheck.reference.dspk import load_profile, server, transport, worker
core = worker.Worker(load_profile("tiny"))
listening = server.Server(core, transport.Address.parse({url!r}))
def on(condition, action, handle=core.handle):
    core.handle = lambda frame: (condition(frame) and action(), handle(frame))[1]
{script}
listening.serve_forever()
"""


def worker_command(script, url="tcp://127.0.0.1:0"):
    return shlex.join([sys.executable, "-P", "-u", "-c", WORKER.format(script=script, url=url)])


def run(script, keyword="dspk.ping.ok", url="tcp://127.0.0.1:0", **settings):
    settings = Settings(worker_cmd=worker_command(script, url), profile="tiny", **settings)
    return runner.run(["dspk"], settings, keyword=keyword)


def target(script, address=None, seconds=60, say=print):
    command = Command(("sh", "-c", script), 10)
    return contextlib.closing(WorkerTarget(address, command, 10, Startup(seconds, say), refused_hello(TINY)))


def free_url():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"tcp://127.0.0.1:{taken.getsockname()[1]}"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


@pytest.fixture
def older():
    with serving(Worker(TINY)) as address:
        yield address


@pytest.fixture
def live(older, monkeypatch):
    """A worker that stands for the one which the command starts."""
    monkeypatch.setattr("servecheck.conformance.dspk.driver.target.listeners", set)
    return older


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("INFO serving on tcp://127.0.0.1:9000.", ["tcp://127.0.0.1:9000"]),
        ('{"url": "ofl://0.0.0.0:9000", "pid": 7}', ["ofl://127.0.0.1:9000"]),
        ("up (tcp://*:9000), and at <TCP://localhost:9001/>", ["tcp://127.0.0.1:9000", "tcp://localhost:9001"]),
        ("at tcp://[::]:9000", ["tcp://[::1]:9000"] * socket.has_dualstack_ipv6()),
        ("at ofl://127.0.0.1.", ["ofl://127.0.0.1:18620"]),
        ("at o1tcp://0.0.0.0:9000?bind=10.0.0.1, o1rdma://*:9001", ["ofl://127.0.0.1:9000", "ofl://127.0.0.1:9001"]),
        ("init_method=tcp://127.0.0.1:29500 worker=tcp://127.0.0.1:9000", ["tcp://127.0.0.1:9000"]),
        ("rendezvous done, listening on tcp://127.0.0.1:9000", ["tcp://127.0.0.1:9000"]),
        ("connected to tcp://127.0.0.1:5555", []),
        ("listening on tcp://elsewhere.invalid:9000 and tcp://192.0.2.1:9000", []),
        ("--listen tcp://127.0.0.1:0, as tcp://HOST:PORT", []),
        ("zmq+tcp://127.0.0.1:9000 http://127.0.0.1:9000", []),
    ],
)
def test_which_urls_in_a_log_may_be_the_workers(text, found):
    leads = UrlCandidates()
    leads.read([Line("stderr", 3, text)])
    assert (list(map(str, leads.addresses)), leads.certain) == (found, False)


@pytest.mark.parametrize(("stream", "number", "trusted"), [("stdout", 0, 1), ("stdout", 1, 0), ("stderr", 0, 0)])
def test_another_host_counts_only_as_the_whole_first_line(stream, number, trusted):
    leads = UrlCandidates()
    leads.read([Line(stream, number, "tcp://elsewhere.invalid:9000")])
    assert leads.addresses == [Address("tcp", "elsewhere.invalid", 9000)] * trusted


@pytest.mark.parametrize(
    "script",
    [
        r"printf 'loading\n\033[32mon\033[0m tcp://0.0.0.0:\033[1mPORT\033[0m, pid 7\r\n' >&2",
        r"printf '10%%\r50%%\rready: tcp://127.0.0.1:PORT\r100%%'",
        r"printf '\377\376 tcp://127.0.0.1:PORT'",
        r"printf '\357\273\277tcp://127.0.0.1:PORT\r\n'",
        r"head -c 3000000 /dev/zero | tr '\0' x; echo ' tcp://127.0.0.1:PORT'",
        r"printf 'at tcp://127.0.0.1:PORT' >&2; while printf ' .' >&2; do sleep 0.05; done",
        r"(sleep 0.2; echo at tcp://127.0.0.1:PORT; sleep 60) & exit 0",
    ],
)
def test_url_is_found_anywhere(live, script):
    with target(script.replace("PORT", str(live.port)) + "; sleep 60") as found:
        assert found.address == live


@pytest.mark.parametrize("reply", [None, b"", b"HTTP/1.1 400\r\n\r\n"])
def test_another_service_in_the_log_is_not_taken_for_the_worker(live, reply):
    def answer():
        with other.accept()[0] as connection:
            connection.recv(1000)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as other:
        if reply is not None:
            threading.Thread(target=answer, daemon=True).start()
        with target(f"echo store tcp://127.0.0.1:{other.getsockname()[1]}; sleep 0.3; echo {live}; sleep 60") as found:
            assert found.address == live


@pytest.mark.parametrize(
    ("script", "seconds", "said"),
    [
        (
            "echo a; echo b >&2; echo c >&2; exit 3",
            60,
            r"URL \(exit code 3\)\n  stdout\| a\n  stderr\| b\n  stderr\| c",
        ),
        ("echo URL; kill -SEGV $$", 60, r"ended before it answered \(SIGSEGV\)"),
        ("sleep 60", 0.3, r"printed no URL within 0.3 s; --startup-timeout allows more.*--worker"),
        ("echo URL; sleep 60", 1, r"gave no answer at tcp://127.0.0.1:\d+ within 1 s; --startup-timeout"),
        ("echo on tcp://elsewhere.invalid:9", 60, "tcp://elsewhere.invalid:9 is not on this machine"),
    ],
)
def test_a_start_that_fails_says_why(script, seconds, said):
    with pytest.raises(CannotRun, match=said):
        target(script.replace("URL", free_url()), seconds=seconds)


def test_a_long_start_shows_progress_and_the_last_line(live, monkeypatch, tmp_path):
    monkeypatch.setattr(service, "FIRST_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(service, "PROGRESS_SECONDS", 0)
    go = tmp_path / "go"

    def say(line):
        if re.fullmatch(r"waited \d+ s of 60 \(--startup-timeout\) for the worker's URL; stderr\| shard 2", line):
            go.touch()

    script = rf"printf 'shard 1\rshard 2' >&2; until test -e {go}; do sleep 0.05; done; echo {live}; sleep 60"
    with target(script, say=say) as found:
        assert found.address == live


@pytest.mark.parametrize("scheme", ["tcp", "ofl"])
def test_a_worker_may_listen_long_before_it_answers(scheme, capfd, monkeypatch):
    monkeypatch.setattr(service, "FIRST_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(service, "PROGRESS_SECONDS", 0.5)
    script = "print('on', listening.address); time.sleep(3.5)"
    assert run(script, url=f"{scheme}://127.0.0.1:0", timeout=2).exit_code == 0
    assert scheme == "ofl" or "(--startup-timeout) for an answer at" in capfd.readouterr().err


def test_a_silent_worker_on_a_fixed_port_is_restarted_and_its_death_shows_its_log(capsys):
    url = free_url()
    last_words = "print('out of memory'), [print('frame', n, file=sys.stderr) for n in range(9)], os._exit(7)"
    script = f"on(lambda frame: frame[6] == 4, lambda: ({last_words}))"
    report = run(script, "stats_is_a_json or dspk.reset.length", url, worker=url)
    assert [case.status for case in report.cases] == ["failed", *["passed"] * 5]
    death = report.cases[0].findings[0]
    assert (death.rule, death.actual) == ("dspk.frame.survives", "a dead worker (exit code 7)")
    for finding in report.cases[0].findings:
        assert {"stdout| out of memory", "stderr| frame 0"} <= {message.title for message in finding.exchange}
    print_report(report)
    assert capsys.readouterr().out.count("stdout| out of memory") == 1


def test_a_worker_left_on_the_fixed_port_is_not_tested_in_the_commands_place(older):
    with socket.create_server(("127.0.0.1", 0)) as still_loading:
        for address in older, older._replace(port=still_loading.getsockname()[1]):
            with pytest.raises(CannotRun, match="before the worker command has started"):
                target("sleep 60", address)


@pytest.mark.parametrize("line", ["tcp://127.0.0.1:PORT", "last run: tcp://localhost:PORT", "on tcp://0.0.0.0:PORT"])
def test_an_older_worker_in_the_log_gets_no_request(line):
    with socket.create_server(("127.0.0.1", 0)) as older:
        echo = "echo " + line.replace("PORT", str(older.getsockname()[1]))
        with pytest.raises(CannotRun, match="had a listener before the command started"):
            target(f"{echo}; exit 1")
        older.setblocking(False)
        with pytest.raises(BlockingIOError):
            older.accept()


def test_the_commands_worker_is_found_behind_an_older_one(older):
    with target(f"echo {older}; exec {worker_command('print(listening.address)')}") as found:
        assert found.address != older


def test_a_command_may_stop_an_older_worker_and_take_its_port():
    with subprocess.Popen(shlex.split(worker_command("print(listening.address)")), stdout=subprocess.PIPE) as older:
        url = older.stdout.readline().decode().strip()
        with target(f"echo {url}; sleep 0.2; kill {older.pid}; sleep 0.2; exec {worker_command('', url)}") as found:
            assert (str(found.address), older.poll()) == (url, -signal.SIGTERM)


@pytest.mark.slow
def test_a_hang_does_not_shorten_the_wait_for_later_answers():
    script = "print(listening.address); pauses = [0, 0, 0, 0, 1.5, 4]\n"
    script += "on(lambda frame: frame[6] == 3 and len(frame) != 36, lambda: time.sleep(pauses.pop()))"
    report = run(script, "dspk.reset.length", timeout=3)
    assert [case.status for case in report.cases] == ["failed", *["passed"] * 4]
    assert report.cases[0].findings[0].actual == "nothing within 3 s (--timeout allows more)"


@pytest.mark.parametrize("stubborn", [False, True])
def test_every_process_gets_sigterm_and_time_to_clean_up(tmp_path, monkeypatch, stubborn):
    monkeypatch.setattr(service, "STOP_SECONDS", 2 if stubborn else 60)
    child = f"trap 'sleep 0.2; touch {tmp_path}/clean; {'' if stubborn else 'exit'}' TERM; echo pid $$; exec >&- 2>&-"
    child += "; while :; do sleep 0.05; done"
    running = Service(Command(("sh", "-c", f"sh -c {shlex.quote(child)} & wait"), 10), re.compile(r"pid \d"))
    until(running.matches)
    running.close()
    assert (tmp_path / "clean").exists()
    until(lambda: is_gone(running.matches()[0].text.split()[1]))


def test_ctrl_c_during_the_start_lets_the_worker_clean_up(tmp_path):
    script = "trap 'sleep 0.2; touch clean; exit' TERM; echo $$ > pid; while :; do sleep 0.05; done"
    command = [*SERVECHECK, "run", "--worker-cmd", shlex.join(["sh", "-c", script])]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        until((tmp_path / "pid").exists)
        os.kill(process.pid, signal.SIGTERM)
    assert (process.returncode, (tmp_path / "clean").exists()) == (130, True)
    assert is_gone((tmp_path / "pid").read_text().strip())
