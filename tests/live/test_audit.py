import io
import json

import pytest

from servecheck.conformance.dspk.live.audit import Side
from servecheck.conformance.results import Status
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange, append_exchange, read_capture
from servecheck.reference.dspk.messages import Missing
from servecheck.reference.errors import InputError
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import FrameStatus, Op
from servecheck.vectors.dspk.script import Script, rows
from tests.live.support import audited, broken, write_capture
from tests.support import ROOT, rules_with, servecheck

HOSTILE = "<script>alert(1)</script>\x1b[2J\x07"


@pytest.fixture
def script():
    script = Script()
    script.hello()
    script.step(rows(0, 2, 2))
    return script


def report_of(exchanges, side=Side.BOTH, strict=False):
    return audited(exchanges, side).report("capture", strict=strict)


def statuses(report):
    return {result.rule.id: result.status for result in report.rules()}


def test_only_exercised_rules_pass(script):
    found = statuses(report_of(script.exchanges))
    assert found["dspk.window.append"] is found["dspk.client.seq"] is Status.PASSED
    assert found["dspk.window.gap"] is found["dspk.client.resync"] is Status.NOT_APPLICABLE
    assert "dspk.codec.decode" not in found


def test_each_side_is_judged_alone(script):
    script.send(Op.PING, flags=1)
    assert [report_of(script.exchanges, side).exit_code for side in Side] == [0, 1, 1]
    assert {result.rule.side for result in report_of(script.exchanges, Side.WORKER).rules()} == {"worker"}


def test_a_should_fails_only_when_strict(script):
    script.amend(reply=codec.encode_frame(Op.STEP, script.seq, script.session, status=FrameStatus.INTERNAL))
    assert [report_of(script.exchanges, strict=strict).exit_code for strict in (False, True)] == [0, 1]


def test_a_capture_with_nothing_to_judge_does_not_pass(script):
    assert [report_of([], side).exit_code for side in Side] == [2, 2, 2]
    assert report_of(script.exchanges[1:], Side.WORKER).exit_code == 2


def test_pings_alone_pass_without_a_hello():
    probe = Script()
    probe.send(Op.PING)
    assert [report_of(probe.exchanges, side).exit_code for side in Side] == [0, 0, 0]


def test_a_null_reply_is_undecided_until_a_later_request_on_its_connection_is_answered(script):
    script.amend(reply=None)
    script.reconnect()
    assert statuses(report_of(script.exchanges))["dspk.frame.one-reply"] is Status.UNDECIDED
    script.connection = 1
    script.send(Op.PING)
    assert broken(script.exchanges, Side.WORKER) == {"dspk.frame.one-reply"}


def test_the_workers_state_is_forgotten_after_unseen_traffic(script):
    script.step(rows(2, 4, 4))
    oversize = Finding("dspk.client.well-formed", "less", "more")
    script.exchanges[-1] = Exchange(1, None, missing=Missing.UNSEEN, faults=(oversize,))
    script.reconnect()
    script.step(rows(4, 5, 5))
    assert broken(script.exchanges, Side.WORKER) == set()


def test_a_capture_as_people_save_it(script):
    lines = [json.dumps({**each.to_json(), "connection": 1.0, "time": 1.5}) for each in script.exchanges]
    text = "\ufeff" + "\r\n\r\n".join(lines).replace(
        script.exchanges[0].request.hex(), script.exchanges[0].request.hex(" ").upper()
    )
    assert list(read_capture(io.BytesIO(text.encode()), "c")) == list(zip((1, 3), script.exchanges, strict=True))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"connection": 1, "request": "00"}', '"reply" must be a frame in hex, or null if none came, but is missing'),
        ('{"connection": 1, "request": null, "reply": null}', '"request" must be a frame in hex'),
        ('{"connection": 1, "request": "0", "reply": null}', '"request" is not pairs of hex digits'),
        ('{"connection": 1, "request": "", "reply": "é"}', '"reply" is not pairs of hex digits'),
        ('{"connection": Infinity}', '"connection" must be a whole number'),
        ('{"connection": true}', '"connection" must be a whole number'),
        ('{"connection": 1, "pipelined": "no"}', '"pipelined" must be'),
        ('{"connection": 1, "missing": []}', '"missing" must be'),
        ('{"connection": 1, "faults": [{"rule": "x", "expected": "", "actual": ""}]}', '"faults" must be'),
        ('{"format": 2}', '"format" must be 1'),
        ('{"connection": 1, "requ', "not JSON"),
    ],
)
def test_a_wrong_line_is_named(line, message):
    with pytest.raises(InputError, match=f"^c, line 2: {message}"):
        list(read_capture(io.BytesIO(b"\n" + line.encode()), "c"))


def test_lines_of_any_size_are_read_back_as_written(tmp_path):
    fault = Finding("dspk.tcp.framing", '"request": "', "é")
    exchanges = [Exchange(1, b"\xa7" * size, b"\1") for size in (0, 1 << 20, (2 << 20) + 1)]
    exchanges.append(Exchange(2, None, faults=(fault,)))
    with io.FileIO(tmp_path / "capture.jsonl", "w") as file:
        for exchange in exchanges:
            append_exchange(file, exchange)
    with (tmp_path / "capture.jsonl").open("rb") as stream:
        assert [exchange for _, exchange in read_capture(stream, "c")] == exchanges


def test_a_line_that_does_not_fit_leaves_nothing_behind(tmp_path, script):
    class Cramped(io.FileIO):
        def write(self, data):
            if self.tell() >= 1000:
                raise OSError(28, "No space left on device")
            return super().write(data[:50])

    with Cramped(tmp_path / "capture.jsonl", "w") as file, pytest.raises(OSError, match="No space"):
        for exchange in script.exchanges:
            append_exchange(file, exchange)
    assert (tmp_path / "capture.jsonl").read_text() == json.dumps(script.exchanges[0].to_json()) + "\n"


def test_hostile_text_stays_text(tmp_path):
    script = Script()
    script.hello(client_name=HOSTILE.encode() + b"\xff")
    script.amend(reply=script.exchanges[-1].reply[:-40] + (HOSTILE.encode() + b"\x9b").ljust(40, b"\0"))
    script.send(Op.STATS)
    script.amend(reply=codec.encode_frame(Op.STATS, script.seq, script.session, HOSTILE.encode()))
    script.exchanges.append(Exchange(1, None, faults=(Finding("dspk.tcp.framing", HOSTILE, "\ud800"),)))
    capture = write_capture(tmp_path / "capture.jsonl", script.exchanges)
    done = servecheck("audit", capture, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    failed = {"dspk.client.well-formed", "dspk.hello.name", "dspk.stats.json", "dspk.tcp.framing"}
    assert (done.returncode, rules_with(json.loads((tmp_path / "r.json").read_text()), "failed")) == (1, failed)
    page = (tmp_path / "r.html").read_text()
    assert "<script>" not in page
    for text in (page, done.stdout, servecheck("decode", capture, "--full").stdout):
        assert "alert(1)" in text
        assert not {"\x1b", "\x07", "\x9b"} & set(text)


def test_bad_usage_gives_an_error_and_writes_nothing(tmp_path, script):
    capture, report = write_capture(tmp_path / "capture.jsonl", script.exchanges), tmp_path / "report.json"
    for arguments, code, message in (
        ([tmp_path / "none"], 2, "No such file"),
        ([ROOT / "LICENSE", "--json", report], 1, "not JSON"),
        ([capture, "--json", capture], 2, "is an input"),
    ):
        done = servecheck("audit", *arguments)
        assert (done.returncode, done.stdout) == (code, "")
        assert message in done.stderr
    assert [*tmp_path.iterdir()] == [capture]
    assert servecheck("audit", "-", input=capture.read_text()).returncode == 0


@pytest.mark.parametrize(("name", "expected"), [("capture", set()), ("no-resync", {"dspk.client.resync"})])
def test_the_example_captures(name, expected):
    with (ROOT / "examples" / "dspk" / f"{name}.jsonl").open("rb") as stream:
        assert broken(exchange for _, exchange in read_capture(stream, name)) == expected
