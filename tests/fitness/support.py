"""Workers in this process, and the commands against them."""

import contextlib
import json
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from servecheck import cli
from servecheck.conformance.dspk.deployment import bench, timed_connection
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.worker import Worker

TINY = load_profile("tiny")
SMALL = replace(TINY, hidden=16, window=16, max_rows_per_step=64)


@pytest.fixture
def serve():
    """Serves a worker until the test ends, and gives its URL."""
    with contextlib.ExitStack() as stack:

        def start(worker=None, scheme="tcp"):
            return str(stack.enter_context(serving(worker or Worker(TINY), f"{scheme}://127.0.0.1:0")))

        yield start


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Runs a command, and gives its exit code and its JSON report, with the output as `out` and `err`."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        code = cli.main([*map(str, words), "--json", str(path)])
        out, err = capsys.readouterr()
        return code, (json.loads(path.read_text()) if path.exists() else {}) | {"out": out, "err": err}

    return run


@pytest.fixture
def clock(monkeypatch):
    """A fake clock for `bench`. It advances only when a test adds to its `ms`."""
    clock = SimpleNamespace(ms=0)
    clock.perf_counter = clock.monotonic = lambda: clock.ms / 1000
    for module in (timed_connection, bench):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def small(tmp_path):
    """The file of the profile SMALL."""
    names = "hidden", "tap_layer_ids", "noise_token_id", "vocab_size", "max_model_len"
    path = tmp_path / "small.json"
    path.write_text(json.dumps({name: getattr(SMALL, name) for name in names}))
    return path


def findings(report, rule):
    return [finding for case in report["cases"] for finding in case["findings"] if finding["rule"] == rule]
