import pytest

from servecheck.cli import main
from servecheck.reference.dspk import CodecError, codec
from servecheck.reference.dspk.describe import describe
from servecheck.reference.dspk.transport import OFL_HELLO, OflHello
from servecheck.spec.dspk.layouts import OflKind, Op
from servecheck.vectors.dspk.script import Script, rows
from tests.live.support import write_capture
from tests.live.test_pairing import ofl, tcp

TITLES = [
    title
    for seq, op in enumerate(("HELLO", "STEP", "PING", "RESET", "STATS"), 1)
    for title in (f"> {op} seq {seq}", f"< {op} seq {seq} OK")
]


@pytest.fixture(scope="module")
def exchanges():
    script = Script(sampled=True)
    script.hello()
    script.step(rows(0, 2, 2, req_flags=0x83))
    script.send(Op.PING)
    script.reset(1)
    script.send(Op.STATS)
    return script.exchanges


@pytest.fixture
def decode(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *arguments: None)

    def run(data, *options):
        (tmp_path / "input").write_bytes(data.encode() if isinstance(data, str) else data)
        return main(["decode", str(tmp_path / "input"), *options]), *capsys.readouterr()

    return run


def titles(out):
    return [line.strip() for line in out.splitlines() if line.startswith(("    > ", "    < "))]


FORMS = {
    "bare": b"".join,
    "tcp": lambda frames: b"".join(map(tcp, frames)),
    "ofl": lambda frames: (
        ofl(OflKind.HELLO, OFL_HELLO.pack(OflHello()))
        + b"".join(ofl(OflKind.REQUEST + at % 2, frame, op=frame[6]) for at, frame in enumerate(frames))
    ),
    "hex lines": lambda frames: "\ufeff# a session\r\n" + "\r\n\r\n".join(frame.hex(" ").upper() for frame in frames),
    "hex with tcp": lambda frames: b"".join(map(tcp, frames)).hex("\n", -30),
    "C array": lambda frames: ", ".join(f"{byte:#04x}" for byte in b"".join(frames)),
    "colons": lambda frames: b"".join(frames).hex(":"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_frames(decode, exchanges, form):
    code, out, _ = decode(FORMS[form]([frame for each in exchanges for frame in (each.request, each.reply)]))
    assert (code, titles(out)) == (0, TITLES)
    assert "req_flags=NEW_GEN|NEED_DRAFT|0x80" in out


def test_a_capture_in_full_shows_every_q(decode, exchanges, tmp_path):
    code, out, _ = decode(write_capture(tmp_path / "capture", exchanges).read_bytes(), "--full")
    assert (code, titles(out)) == (0, TITLES)
    (shown,) = [line.partition("q=")[2] for line in out.splitlines() if ": q=" in line]
    q = codec.decode_step_reply(exchanges[1].reply[32:]).trailer.q
    assert [q.dtype.type(value) for value in shown.replace("[", "").replace("]", "").split()] == q.ravel().tolist()


def test_the_direction_can_be_given(decode, exchanges):
    assert titles(decode(exchanges[2].reply, "--as", "reply")[1]) == ["< PING seq 3 OK"]


def test_what_is_there_is_shown_before_the_error(decode, exchanges):
    cut, after = exchanges[1].request[:-1], exchanges[2].request
    code, out, err = decode(f"{cut.hex()}\n{after.hex()}")
    assert (code, titles(out)) == (1, ["> STEP seq 2", "> PING seq 3"])
    assert "line 1: 176 bytes are announced, and only 175 are there" in err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "empty"),
        ("4453\nhello", "line 2: neither"),
        (b"\x89PNG\r\n\x1a\n\0\0", "no DSPK or ofl magic"),
        (b"DSP1\1\0", "byte 0: only 6 of a header's 32 bytes"),
        (b"DSPX\1\0" + bytes(26), "the magic is 44535058"),
        (b"\xff\xff\xff\xffDSP1\1\0", "4294967295 bytes are announced, and the limit is"),
    ],
)
def test_a_wrong_file_is_named(decode, data, message):
    code, _, err = decode(data)
    assert code == 1
    assert message in err


@pytest.mark.parametrize("offset", [0, 4, 20, -1, 112, 116, 120, 124])
def test_the_field_of_a_codec_s_error_is_among_those_shown(exchanges, offset):
    frame = bytearray(exchanges[1].reply)
    frame[offset] ^= 1
    with pytest.raises(CodecError) as raised:
        codec.decode_step_reply(codec.decode_frame(frame)[1])
    assert raised.value.field in dict(describe(frame, reply=True).fields)


@pytest.mark.parametrize("reply", [False, True])
@pytest.mark.parametrize("op", [*Op, 99])
def test_a_huge_frame_has_a_short_description(op, reply):
    body = bytes(8) + b"\xff\x0f\x40\0" + b"\1" * (4 << 20)
    assert len(str(describe(codec.encode_frame(op, 1, 1, body), reply=reply))) < 10_000
