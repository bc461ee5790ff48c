import json
import random
import signal
import socket
import sys
import threading

import pytest

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.client import Client
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.transport import Address, connect, open_stream
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import Op
from tests.live.engine import drive, workload
from tests.live.support import TINY, bare_listener, broken, dial, tap_command, tapped
from tests.live.test_pairing import RDMA, handshake
from tests.support import rules_with, servecheck


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def send_and_end(sock, data):
    def send():
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()


@pytest.mark.parametrize("scheme", ["tcp", "ofl"])
@pytest.mark.parametrize("start", [b"", b"\xff\xff\xff\xff", b"\0\0\0\1", b"OFL1\1\0"])
def test_any_bytes_pass_unchanged_and_so_does_a_half_close(scheme, start):
    up, down = (start + random.Random(seed).randbytes(3 << 20) for seed in (1, 2))
    with (
        bare_listener() as (listener, address),
        tapped(address._replace(scheme=scheme)) as tap,
        dial(tap.address) as client,
        listener.accept()[0] as worker,
    ):
        send_and_end(client, up)
        assert read_to_end(worker) == up
        send_and_end(worker, down)
        assert read_to_end(client) == down
    assert not tap.failure


def test_part_of_a_frame_is_passed_on_at_once():
    with (
        bare_listener() as (listener, address),
        tapped(address) as tap,
        dial(tap.address) as client,
        listener.accept()[0] as worker,
    ):
        worker.settimeout(20)
        client.sendall(b"\x20")
        assert worker.recv(9) == b"\x20"


def test_a_worker_that_does_not_read_holds_the_client_back():
    with (
        bare_listener() as (listener, address),
        tapped(address) as tap,
        dial(tap.address) as client,
        listener.accept()[0],
    ):
        client.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                client.sendall(b"\xff" * (1 << 20))


def test_traffic_outlives_a_judge_that_raises():
    with (
        serving(Worker(TINY)) as address,
        tapped(address, lambda exchange: 1 / 0) as tap,
        Client(tap.address, TINY, retries=0) as client,
    ):
        assert None not in drive(client, workload(0, 3))
    assert tap.troubles == [tap.failure]
    assert "ZeroDivisionError" in tap.failure


def test_the_newest_connection_still_wins():
    with (
        serving(Worker(TINY)) as address,
        tapped(address) as tap,
        dial(tap.address) as first,
        Client(tap.address, TINY, retries=0) as second,
    ):
        second.ping()
        assert first.recv(1) == b""
    assert [exchange.connection for exchange in tap.exchanges] == [2, 2]
    assert broken(tap.exchanges) == set()


def test_an_unreachable_worker_closes_the_client_and_is_reported_once():
    with socket.socket() as unlistening, bare_listener() as (_, address):
        unlistening.bind(("127.0.0.1", 0))
        with tapped(address._replace(port=unlistening.getsockname()[1])) as tap:
            for _ in range(3):
                with dial(tap.address) as client:
                    assert client.recv(1) == b""
    assert tap.troubles == [f"cannot reach the worker at {tap.worker}: Connection refused"]


@pytest.mark.parametrize(("scheme", "stop"), [("tcp", signal.SIGINT), ("ofl", signal.SIGTERM), ("tcp", signal.SIGHUP)])
def test_a_legal_session_passes_and_its_capture_too(tmp_path, scheme, stop):
    capture, report = tmp_path / "capture.jsonl", tmp_path / "report.json"
    with (
        serving(Worker(TINY), f"{scheme}://:0") as address,
        tap_command(address, "--capture", capture, "--json", report) as tap,
        Client(tap.address, TINY) as client,
    ):
        for index, updates in enumerate(workload(0, 20)):
            client.step(updates)
            if index % 5 == 0:
                client.close()
        code, out, err = tap.finish(stop)
    assert (code, err) == (0, "")
    assert out.endswith("Verdict  PASSED\n")
    transport_rule = "dspk.tcp.framing" if scheme == "tcp" else "dspk.ofl.handshake"
    assert {transport_rule, "dspk.client.resync"} <= rules_with(json.loads(report.read_text()), "passed")
    assert [[*json.loads(line)] for line in capture.read_text().splitlines()] == [
        ["connection", "request", "reply", "sent_at", "round_trip_ms"]
    ] * 25
    assert servecheck("audit", capture).returncode == 0


def test_findings_come_as_they_happen_without_a_flood_and_the_capture_agrees(tmp_path):
    capture, live, later = tmp_path / "capture.jsonl", tmp_path / "live.json", tmp_path / "later.json"
    with serving(Worker(TINY)) as address, tap_command(address, "--capture", capture, "--json", live) as tap:
        connection = connect(tap.address)
        frames = [codec.encode_frame(Op.HELLO, 1, 5, codec.encode_hello(TINY.hello()))]
        frames += [codec.encode_frame(Op.PING, seq, 5) for seq in range(2, 152)]
        connection.stream.write(*(part for frame in frames for part in connection.wrap(frame)))
        assert [connection.receive() for _ in frames][1:] == frames[1:]
        assert tap.stdout.readline().startswith("FAILED  dspk.client.one-outstanding: ")
        code, out, _ = tap.finish()
        connection.close()
    assert (code, out.count("times now")) == (1, 2)
    assert servecheck("audit", capture, "--json", later).returncode == 1
    findings = [[case["findings"] for case in json.loads(path.read_text())["cases"]] for path in (live, later)]
    assert findings[0] == findings[1]


def test_a_full_disk_ends_the_capture_but_not_the_traffic():
    with serving(Worker(TINY)) as address, tap_command(address, "--capture", "/dev/full") as tap:
        with Client(tap.address, TINY, retries=0) as client:
            assert None not in drive(client, workload(0, 3))
        code, _, err = tap.finish()
    assert code == 2
    assert "/dev/full: No space left on device" in err


def test_a_tap_without_traffic_does_not_pass():
    with bare_listener() as (_, address), tap_command(address) as tap:
        code, out, err = tap.finish()
    assert (code, out) == (2, "")
    assert "no request to judge" in err


def test_bad_usage_leaves_an_earlier_capture_alone(tmp_path):
    capture = tmp_path / "capture.jsonl"
    capture.write_text(earlier := '{"connection": 1, "request": "", "reply": null}\n')
    with bare_listener() as (_, closed):
        pass
    with bare_listener() as (_, taken):
        for arguments, message in (
            (["--worker", taken, "--listen", taken], "cannot listen"),
            (["--worker", closed, "--listen", closed], "its own worker"),
            (["--worker", taken, "--listen", "ofl://:0"], "must listen on tcp://"),
            (["--worker", taken, "--json", capture], "is named twice"),
            (["--worker", taken, "--html", tmp_path / "no" / "page.html"], "No such file"),
        ):
            done = servecheck("tap", "--capture", capture, *arguments, timeout=60)
            assert (done.returncode, done.stdout) == (2, "")
            assert message in done.stderr
    assert capture.read_text() == earlier


def test_rdma_is_neither_failed_nor_passed_by_tap_or_audit(tmp_path):
    capture, ((_, hello), (_, answer)) = tmp_path / "rdma.jsonl", handshake(RDMA)
    with (
        bare_listener() as (listener, address),
        tap_command(f"o1tcp://127.0.0.1:{address.port}", "--capture", capture) as tap,
        dial(tap.address) as client,
        listener.accept()[0] as worker,
    ):
        for sender, receiver, data in (client, worker, hello), (worker, client, answer):
            send_and_end(sender, data)
            assert read_to_end(receiver) == data
        code, out, err = tap.finish()
    assert "warning: connection 1 uses RDMA" in err
    again = servecheck("audit", capture)
    for exit_code, said in (code, out + err), (again.returncode, again.stdout + again.stderr):
        assert exit_code == 2
        assert "never crosses the socket" in said
        assert "FAILED" not in said and "PASSED" not in said


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_the_tap_and_a_client_connect_from_the_bind_address():
    with bare_listener() as (listener, address):
        bound = Address.parse(f"o1tcp://127.0.0.1:{address.port}?bind=127.0.0.2")
        with tapped(bound) as tap, dial(tap.address), open_stream(bound, 20).socket:
            for _ in range(2):
                with listener.accept()[0] as accepted:
                    assert accepted.getpeername()[0] == "127.0.0.2"
