"""A capture is private, survives a restart of the tap, and never delays the traffic."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading

import pytest

from servecheck.conformance.dspk.live import background
from servecheck.conformance.dspk.live.audit import TrafficAudit
from servecheck.conformance.dspk.live.recorder import Recorder
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import CaptureWriter, Exchange, read_capture
from servecheck.reference.dspk.client import Client
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.errors import UsageError
from servecheck.spec.dspk.layouts import Op
from tests.live.engine import drive, workload
from tests.live.support import TINY, audited, tap_command, tapped
from tests.support import ROOT, SERVECHECK

RELEASED = [ROOT / "tests/fitness/stored/released-capture.jsonl", ROOT / "tests/live/stored/capture-64b87d1.jsonl"]
PING = Exchange(1, codec.encode_frame(Op.PING, 1, 1), codec.encode_frame(Op.PING, 1, 1))


def exchanges_in(path):
    with path.open("rb") as stream:
        return [exchange for _, exchange in read_capture(stream, str(path))]


def record(path, exchanges):
    warnings = []
    with contextlib.closing(Recorder(TrafficAudit(), path, print, warnings.append)) as recorder:
        for exchange in exchanges:
            recorder.add(exchange)
    return recorder, warnings


@pytest.mark.parametrize("existed", [False, True])
def test_a_capture_is_private(tmp_path, existed):
    path = tmp_path / "capture.jsonl"
    if existed:
        path.touch()
        path.chmod(0o644)
    record(path, [PING])
    assert (path.stat().st_mode & 0o777, exchanges_in(path)) == (0o600, [PING])


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.stem)
def test_a_restart_appends_and_the_whole_file_passes(tmp_path, released):
    """The second run repeats the first one's connection numbers, session id and seqs."""
    path, earlier = shutil.copy(released, tmp_path / "capture.jsonl"), exchanges_in(released)
    record(path, earlier)
    both = exchanges_in(path)
    assert path.read_bytes().startswith(released.read_bytes())
    assert [exchange.restart for exchange in both].index(True) == len(earlier) == len(both) / 2
    assert not {each.connection for each in earlier} & {each.connection for each in both[len(earlier) :]}
    assert audited(both).counts == audited(earlier).counts + audited(earlier).counts
    assert "dspk.client.seq" not in audited(both).counts


def test_a_finding_after_a_restart_names_its_line_in_the_file(tmp_path):
    record(path := tmp_path / "capture.jsonl", [PING, PING])
    recorder, _ = record(path, [Exchange(1, b"junk")])
    assert recorder.audit.findings["dspk.client.well-formed"][0].where.startswith("line 3, connection 2")


@pytest.mark.parametrize("whole_lines", [0, 2])
@pytest.mark.parametrize("kept", [1, 9, 40, -2, -1])
def test_a_restart_after_a_cut_off_line(tmp_path, whole_lines, kept):
    path, line = tmp_path / "capture.jsonl", json.dumps(PING.to_json()) + "\n"
    path.write_text(line * whole_lines + line[:kept])
    _, warnings = record(path, [PING])
    lacks_only_its_line_ending = kept == -1
    assert len(exchanges_in(path)) == whole_lines + 1 + lacks_only_its_line_ending
    assert len(warnings) == (not lacks_only_its_line_ending)


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b'{"connection": "postgres://db"}',
        b'{"prompt": "cut',
        b'{\n "connection": 1\n}\n',
        b"[1]\n",
        b'{"connection": 1, "request": "", "reply": null}\nnotes\n',
        '{"connection": 1, "request": "", "reply": null}\n'.encode("utf-16"),
    ],
)
def test_a_file_of_another_format_is_left_alone(tmp_path, content):
    path = tmp_path / "other"
    path.write_bytes(content)
    path.chmod(0o644)
    with pytest.raises(UsageError, match=f"not a capture .{path}, line"):
        CaptureWriter(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (content, 0o644)


def test_a_second_recorder_is_refused_under_any_name(tmp_path):
    (tmp_path / "link").symlink_to(path := tmp_path / "capture.jsonl")
    with contextlib.closing(CaptureWriter(path)), pytest.raises(UsageError, match="another process is recording"):
        CaptureWriter(tmp_path / "link")
    CaptureWriter(path).close()


def test_a_pipe_that_nobody_reads_delays_no_round_and_loses_no_line(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with serving(Worker(TINY)) as address, tap_command(address, "--capture", pipe) as tap:
        with Client(tap.address, TINY, retries=0) as client:
            assert None not in drive(client, workload(0, 100))
        tap.send_signal(signal.SIGHUP)
        captured = pipe.read_bytes()
        code, out, _ = tap.finish(signal.SIGHUP)
    assert len(captured) > 1 << 16  # more than a pipe holds
    assert (code, f", {len(captured.splitlines())} requests" in out) == (0, True)


def test_a_pipe_that_stays_stalled_ends_the_capture_but_not_the_judging(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "STALL_SECONDS", 0.5)
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    recorder, warnings = record(pipe, [PING] * 1000)
    os.close(reader)
    assert recorder.errors == warnings == [f"{pipe}: it made no progress for 0.5 s, so the capture ends early"]
    assert recorder.audit.exchanges == 1000


@pytest.mark.parametrize("stalled", ["stdout", "judge"])
def test_stalled_printing_or_judging_delays_no_round(stalled):
    released, audit = threading.Event(), TrafficAudit()
    if stalled == "judge":
        audit.add = lambda *given: (released.wait(), TrafficAudit.add(audit, *given))[1]
    recorder = Recorder(audit, None, lambda line: released.wait(), print)
    recorder.add(Exchange(9, b"junk"))  # this gives a finding to print
    with (
        serving(Worker(TINY)) as address,
        tapped(address, recorder.add) as tap,
        Client(tap.address, TINY, retries=0) as client,
    ):
        assert None not in drive(client, workload(0, 10))
    released.set()
    recorder.close()
    assert (audit.exchanges > 10, recorder.errors) == (True, [])


def test_the_backlog_is_bounded_and_has_no_gap():
    released, done, failures = threading.Event(), [], []
    work = background.BackgroundQueue(failures.append)
    for number in range(9):
        work.put(lambda number=number: (released.wait(), done.append(number)), background.MAX_BACKLOG_BYTES // 4)
    released.set()
    work.close()
    assert (done, failures) == ([0, 1, 2, 3], ["it fell more than 256 MiB behind the traffic"])


def test_a_chaos_worker_that_never_misbehaved_reports_at_sighup_and_does_not_pass(tmp_path):
    report = tmp_path / "report.json"
    command = [*SERVECHECK, "worker", "--chaos", "--profile=tiny", "--every=100000", "--seed=1", f"--json={report}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as worker:
        try:
            with Client(worker.stdout.readline(), TINY) as client:
                drive(client, workload(0, 3))
        finally:
            worker.send_signal(signal.SIGHUP)
        _, err = worker.communicate(timeout=30)
    assert (worker.returncode, "never misbehaved" in err) == (2, True)
    assert json.loads(report.read_text())["verdict"] == "not-run"
