"""Checks a measurement's times against the times of its stream's events and the server's own timings."""

from itertools import pairwise

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.checks.measurements import TIMES
from servecheck.reference.gate.checks.streams import Response
from servecheck.reference.gate.findings import Field
from servecheck.reference.text import counted

BURST_EVENTS, BURST_GAP_SECONDS = 8, 20e-6
"""No model generates this many tokens this close together, so such events were buffered and delivered at once."""
CLOCK_SHARE, CLOCK_SECONDS = 0.01, 0.001
"""The server's clock and the client's may disagree by this share of a duration, plus this many seconds."""
WAIT_FACTOR, WAIT_SECONDS = 2, 1.0
"""A first token later than this multiple of the server's prefill time, plus this many seconds, earns a warning."""
OPENING_SECONDS = 0.005
"""An event that arrives this soon after the HTTP headers was probably sent together with them."""


def check_times(run: BenchmarkRun, response: Response, measurement: Field) -> bool:
    """Returns whether the stream had the server's own timings to compare with."""
    if not (response.visible and all(measurement[key] for key in TIMES)):
        return False
    timed = _check_server_timings(run, response, measurement)
    if run.is_schema_5:
        _check_event_times(run, response, measurement)
    else:
        _warn_of_odd_times(run, response, measurement, timed)
    return timed


def is_burst(visible_events: int, seconds: float) -> bool:
    return visible_events >= BURST_EVENTS and seconds < (visible_events - 1) * BURST_GAP_SECONDS


def _check_server_timings(run: BenchmarkRun, response: Response, measurement: Field) -> bool:
    prefill, decoding = response.timings["prompt_ms"], response.timings["predicted_ms"]
    _, visible, complete = (measurement[key] for key in TIMES)
    if not _is_time(prefill):
        return False
    for claimed, spent in (visible, [prefill]), (complete, list(filter(_is_time, [prefill, decoding]))):
        if claimed.value < sum(each.value for each in spent) / 1000 * (1 - CLOCK_SHARE) - CLOCK_SECONDS:
            expected = f"at least the server's own {' + '.join(map(str, spent))} ms"
            run.findings.add("gate.stream.server-timings", claimed, expected)
    if visible.value > WAIT_FACTOR * prefill.value / 1000 + WAIT_SECONDS:
        run.findings.add("gate.doubt.unexplained-wait", visible, f"little more than the server's own {prefill} ms")
    return True


def _is_time(field: Field) -> bool:
    return type(field.value) in (int, float) and 0 <= field.value <= 1e12


def _check_event_times(run: BenchmarkRun, response: Response, measurement: Field) -> None:
    findings, times = run.findings, measurement["event_seconds"]
    headers, visible, complete = (measurement[key] for key in TIMES)
    if not (times and set(map(type, times.value)) <= {int, float}):
        return
    if len(times.value) != response.events:
        expected = f"a time for each of the {counted(response.events, 'event')} of {response.file}"
        findings.add("gate.stream.event-times", times, expected, str(len(times.value)))
        return
    for index, (earlier, later) in enumerate(pairwise([headers.value, *times.value])):
        if not earlier <= later <= 1e9:
            findings.add("gate.stream.event-times", times[index], f"a time of {earlier} or later")
            return
    first, last = times[response.visible[0]], times[response.visible[-1]]
    findings.equal("gate.stream.event-times", visible, first)
    findings.equal("gate.stream.event-times", complete, times[response.events - 1])
    if is_burst(len(response.visible), span := last.value - first.value):
        actual = f"{len(response.visible)} visible events within {span * 1000:.3f} ms, as if from a buffer"
        findings.add("gate.stream.unbuffered", times, "events that come one by one", actual)


def _warn_of_odd_times(run: BenchmarkRun, response: Response, measurement: Field, timed: bool) -> None:
    headers, visible, complete = (measurement[key] for key in TIMES)
    if is_burst(len(response.visible), complete.value - visible.value):
        expected = f"enough time after {visible} to generate {len(response.visible)} events"
        run.findings.add("gate.doubt.event-times", complete, expected)
    if response.visible[0] and not timed and 0 < visible.value - headers.value < OPENING_SECONDS:
        expected = f"the time of the first text, not that of an empty chunk sent with the headers at {headers}"
        run.findings.add("gate.doubt.event-times", visible, expected)
