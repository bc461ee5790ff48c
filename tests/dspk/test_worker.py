"""The reference worker, beyond what the suite asks of every worker."""

import contextlib
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servecheck.conformance.dspk.judge.worker import WorkerJudge
from servecheck.reference import dspk
from servecheck.reference.dspk.drafter import HashDrafter, Prediction
from servecheck.reference.dspk.server import OFL_CONNECTIONS, serving
from servecheck.reference.dspk.transport import Address, OflHello, connect
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.errors import UsageError
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import EntryStatus, Op
from tests.dspk.frames import TINY, hello_frame, rows_at, step_frame
from tests.support import ROOT, SERVECHECK, servecheck

DAMAGE = st.lists(st.tuples(st.integers(0, 223), st.integers(0, 255)), max_size=3)


@given(st.booleans(), st.lists(st.tuples(st.booleans(), DAMAGE, st.none() | st.integers(0, 224)), max_size=12))
def test_damaged_frames_get_answers_that_the_rules_permit(sampled, script):
    worker, judge = Worker(TINY, sampled=sampled), WorkerJudge()
    frames = [hello_frame(1, sampled=sampled)]
    for seq, (is_hello, damage, cut) in enumerate(script, 2):
        entries = rows_at(seq, 1), rows_at(0, 2, slot=1)
        frame = bytearray(hello_frame(seq, sampled=sampled) if is_hello else step_frame(seq, *entries, sampled=sampled))
        for at, byte in damage:
            frame[at] = byte
        frames.append(bytes(frame[:cut]))
    assert [finding for frame in frames for finding in judge.observe(1, frame, worker.handle(frame))] == []


@pytest.mark.parametrize(
    "prediction", [None, Prediction(np.full(32, np.nan, np.float32), 0.5), Prediction(np.ones(32, np.float32), 2.0)]
)
def test_failing_drafter_costs_its_entry_alone(prediction):
    class Failing(HashDrafter):
        def predict(self, context, drafted):
            return prediction if context.anchor_pos == 9 and drafted else super().predict(context, drafted)

    worker = Worker(TINY, drafter=Failing(TINY))
    worker.handle(hello_frame(1))
    _, body = dspk.decode_frame(worker.handle(step_frame(2, rows_at(8, 1), rows_at(0, 2, slot=1))))
    reply = dspk.decode_step_reply(body)
    assert [each[:2] for each in reply.entries] == [(EntryStatus.INTERNAL, 0), (EntryStatus.OK, 2)]
    assert [bool(row.any()) for row in reply.draft_ids] == [False, True]


def test_ofl_keeps_four_connections_and_closes_a_fifth():
    with serving(Worker(TINY), "ofl://127.0.0.1:0") as address, contextlib.ExitStack() as stack:
        kept = [stack.enter_context(contextlib.closing(connect(address))) for _ in range(OFL_CONNECTIONS)]
        with pytest.raises(ConnectionError):
            connect(address)
        for connection in kept:
            connection.send(ping := dspk.encode_frame(Op.PING, 1, 1))
            assert connection.receive() == ping


@pytest.mark.parametrize(
    ("url", "parsed"),
    [
        ("TCP://localhost:80/\r\n", "tcp://localhost:80"),
        ("tcp://:5", "tcp://127.0.0.1:5"),
        ("ofl://box", "ofl://box:18620"),
        ("o1tcp://box", "ofl://box:18620"),
        ("o1tcp://box:5?bind=127.0.0.2", "ofl://box:5?bind=127.0.0.2"),
        ("ofl://[::1]:5?bind=[::1]", "ofl://[::1]:5?bind=::1"),
        ("tcp://[::1]:5", "tcp://[::1]:5"),
    ],
)
def test_urls(url, parsed):
    assert str(Address.parse(url)) == parsed


@pytest.mark.parametrize(
    "url", ["", "box:80", "http://box:80", "tcp://box", "tcp://box:99999", "tcp://a..b:1", "tcp://[:1"]
)
def test_bad_urls(url):
    with pytest.raises(UsageError, match="is not tcp://HOST:PORT"):
        Address.parse(url)


def test_command_serves_on_loopback_until_it_is_told_to_stop():
    with subprocess.Popen([*SERVECHECK, "worker", "--profile", "tiny"], stdout=subprocess.PIPE, text=True) as process:
        address = Address.parse(process.stdout.readline())
        with contextlib.closing(connect(address)) as connection:
            connection.send(hello_frame(1))
            status = dspk.decode_frame(connection.receive())[0].status
        process.send_signal(signal.SIGTERM)
    assert (address.host, status, process.returncode) == ("127.0.0.1", 0, 0)


def test_command_explains_a_port_in_use_and_a_missing_drafter():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = servecheck("worker", "--listen", f"tcp://127.0.0.1:{taken.getsockname()[1]}")
    assert (done.returncode, "Address already in use" in done.stderr) == (2, True)
    done = servecheck("worker", "--drafter", "nowhere:Drafter")
    assert (done.returncode, "No module named 'nowhere'" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("o1rdma://box:5?bind=127.0.0.2", "cannot speak RDMA; write o1tcp://"),
        ("o1tcp://box:5?bind=", "bind takes one IP address"),
        ("o1tcp://box:5?bind=127.0.0.2&depth=2", "the only option"),
        ("o1tcp://box:5?depth=2", "is not tcp://"),
    ],
)
def test_deployed_urls_that_cannot_be_served(url, complaint):
    with pytest.raises(UsageError, match=complaint):
        Address.parse(url)


def test_command_says_why_it_refuses():
    command = [*SERVECHECK, "worker", "--profile", "tiny", "--drafter", "transformer", "--listen", "o1tcp://:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = Address.parse(process.stdout.readline())
            with pytest.raises(CodecError):
                connect(address, ofl_hello=OflHello(service=b"\x1b[2J\nx"))
            with contextlib.closing(connect(address, ofl_hello=OflHello(max_inflight=8))) as connection:
                other = dspk.encode_hello(TINY.hello(sampled=True)._replace(window=9, max_slots=5))
                for frame in (*(dspk.encode_frame(Op.HELLO, 1, 1, body) for body in (other, b"")), hello_frame(1)):
                    connection.send(frame)
                    connection.receive()
        finally:
            process.terminate()
        handshake, mismatch, malformed = process.stderr.read().splitlines()
    assert handshake.endswith(r"ofl handshake: unknown service: theirs '\x1b[2J\nx', ours 'dspark-v1'")
    assert mismatch == (
        "servecheck: refused a HELLO with CONFIG_MISMATCH: "
        "window theirs 9, ours 8; sample_mode theirs 2, ours 1; max_slots theirs 5, ours 1 to 4"
    )
    assert "MALFORMED" in malformed and str(dspk.codec.HELLO.size) in malformed


def test_library_refuses_quietly():
    code = "from tests.dspk.test_worker import *; assert Worker(TINY).handle(hello_frame(1, sampled=True))[24]"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
