import pytest

from servecheck.reference.gate import CheckedBundle, check_bundle
from servecheck.reference.gate.compare import compare_bundles
from servecheck.vectors.gate.edits import drop, put
from tests.gate.support import make_bundle

STEADY = (0.5, 0.5, 0.5)


def compared(tmp_path, old, new):
    shapes = ({"cold_seconds": cold, "prefix_seconds": prefix} for cold, prefix in (old, new))
    return compare_bundles(*(check_bundle(make_bundle(tmp_path / str(n), **shape)) for n, shape in enumerate(shapes)))


def test_noise_is_welchs_interval(tmp_path):
    # Both have a standard deviation of 1, so 4 degrees of freedom and t = 2.776.
    cold, *_ = compared(tmp_path, ((9, 10, 11), STEADY), ((11, 12, 13), STEADY)).changes
    assert cold.change_pct == pytest.approx(20)
    assert cold.noise_pct == pytest.approx(100 * 2.776 * (2 / 3) ** 0.5 / 10)
    assert cold.verdict == "within noise"


def test_a_slower_prefix_is_a_regression_of_the_speed_up_too(tmp_path):
    comparison = compared(tmp_path, ((10, 10.1, 10.2), STEADY), ((10, 10.1, 10.2), (1, 1, 1)))
    assert [change.verdict for change in comparison.changes] == ["within noise"] * 2 + ["worse"] * 3
    assert comparison.regressions == comparison.changes[2:]


def test_faster_cold_requests_are_no_regression(tmp_path):
    comparison = compared(tmp_path, ((10, 10.1, 10.2), STEADY), ((5, 5.1, 5.2), STEADY))
    assert (comparison.changes[0].verdict, comparison.changes[-1].verdict) == ("better", "worse")
    assert comparison.regressions == ()


def test_a_refused_bundle_cannot_be_compared():
    refused = CheckedBundle("run", False, ())
    assert compare_bundles(refused, refused) is None


def test_a_shorter_response_is_not_a_faster_one(tmp_path):
    edits = put("measurement-?.json/usage/completion_tokens", 2), put("measurement-?.json/visible_event_count", 2)
    edits += put("measurement-?.json/finish_reason", "stop"), drop("stream-?.sse/1"), drop("stream-?.sse/1")
    old = check_bundle(make_bundle(tmp_path / "old", cold_seconds=(10, 10.1, 10.2)))
    comparison = compare_bundles(old, check_bundle(make_bundle(tmp_path / "new", *edits, cold_seconds=(5, 5.1, 5.2))))
    assert [change.verdict for change in comparison.changes[:2]] == ["better", "not comparable"]
    assert comparison.workload_differences == ("cold.completion_tokens",)
