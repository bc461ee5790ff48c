import json
import signal
from typing import NamedTuple

import pytest
from tokenizers import Tokenizer

from servecheck.cli import main
from tests.mutants.replay.stand_in import StandIn
from tests.replay import traces
from tests.trace.samples import TOKENIZER


class Done(NamedTuple):
    code: int
    out: str
    err: str
    report: dict | None = None


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("SERVECHECK_API_KEY", raising=False)


@pytest.fixture(autouse=True)
def patient_with_a_busy_host(monkeypatch):
    """The server shares this process, so a send lag says nothing about the product."""
    monkeypatch.setattr("servecheck.conformance.trace.replay.measuring.MAX_LAG_SECONDS", 60)


@pytest.fixture(scope="session")
def tokenizer():
    tokenizer = Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@pytest.fixture(scope="session")
def with_text(tmp_path_factory, tokenizer):
    return traces.prepared(tmp_path_factory.mktemp("text"), traces.chats(StandIn(tokenizer=tokenizer)), TOKENIZER)


@pytest.fixture(scope="session")
def without_text(tmp_path_factory):
    return traces.imported(tmp_path_factory.mktemp("ids"), traces.chats(StandIn()))


@pytest.fixture
def cli(capsys):
    """The command, in this process."""

    def run(*arguments):
        capsys.readouterr()
        return Done(main(list(map(str, arguments))), *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def replay_at(cli, tmp_path):
    def run(bundle, url, *arguments):
        (path := tmp_path / "report.json").unlink(missing_ok=True)
        done = cli("trace", "replay", bundle, "--url", url, "--json", path, *arguments)
        return done._replace(report=json.loads(path.read_text())) if path.exists() else done

    return run


@pytest.fixture
def replay(replay_at):
    def run(bundle, server, *arguments):
        with server.running() as url:
            return replay_at(bundle, url, *arguments)

    return run
