import json
import signal

import pytest

from servecheck.cli import main
from servecheck.reference.trace import PrepareOptions, prepare
from tests.trace.samples import TOKENIZER, vector


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(vector("plain").input["trace"].encode())
    return path


@pytest.fixture
def bundle(tmp_path, trace):
    prepare(trace, TOKENIZER, tmp_path / "bundle", PrepareOptions(sampling_u_max=[0.5, 1]))
    return tmp_path / "bundle"


@pytest.fixture
def write_rows(tmp_path):
    def write(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def cli(capsys):
    """`servecheck trace` in this process, which has transformers loaded already."""

    def run(*arguments):
        capsys.readouterr()
        code = main(["trace", *map(str, arguments)])
        return code, *capsys.readouterr()

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
