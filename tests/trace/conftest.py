import json
import signal

import pytest

from servecheck.cli import main
from servecheck.reference.trace import ImportOptions, PrepareOptions, import_trace, prepare, verify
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


@pytest.fixture
def imported(write_rows, tmp_path):
    def run(trace_format, rows, **options):
        if trace_format == "bailian":
            rows = [{"chat_id": index, "parent_chat_id": -1} | row for index, row in enumerate(rows)]
        import_trace(write_rows(*rows), trace_format, tmp_path / "out", ImportOptions(**options))
        assert verify(tmp_path / "out").problems == []
        return tmp_path / "out"

    return run
