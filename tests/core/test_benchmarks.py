"""Each benchmark runs from a clone alone, at a tiny size. Nothing here is timed."""

import sys

import pytest

from benchmarks import cache, codec, tap, trace
from tests.support import ROOT

TINY_CACHE = ["--tokens", "80", "--layers", "1", "--capacities", "32"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@linux_only
def test_cache(capsys):
    cache.main(TINY_CACHE)
    out = capsys.readouterr().out
    assert [out.count(word) for word in ("command", "curve", "libCacheSim", "MiB", "all 72 runs")] == [12, 6, 1, 4, 1]


def test_cache_gives_no_ratio_for_other_results():
    with pytest.raises(SystemExit, match="the results differ"):
        cache.main([*TINY_CACHE, "--baseline", "sh -c 'echo 1 0.5'"])


def test_codec(capsys):
    assert codec.main(["--rounds", "1"]) == 0
    assert capsys.readouterr().out.count(" us\n") == 7


@linux_only
def test_tap(capsys):
    tap.main(["--rounds", "4"])
    assert capsys.readouterr().out.count("PASSED") == 2


def test_trace(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    trace.main(["--requests", "20"])
    assert capsys.readouterr().out.count("MiB") == 4
