"""A measurement's times, against those of the stream's events and those that the server gives itself."""

from itertools import pairwise

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.checks.measurements import TIMES
from servecheck.reference.gate.checks.streams import Response
from servecheck.reference.gate.faults import Field
from servecheck.reference.text import counted

BURST_EVENTS, BURST_GAP_SECONDS = 8, 20e-6
"""No model generates so many tokens at such intervals."""
CLOCK_SHARE, CLOCK_SECONDS = 0.01, 0.001
"""By how much the server's clock and the client's may disagree."""
WAIT_FACTOR, WAIT_SECONDS = 2, 1.0
OPENING_SECONDS = 0.005
"""An event so soon after the headers came with them."""


def check_times(run: Run, response: Response, measurement: Field) -> bool:
    """Returns whether the server's own timings were there to compare."""
    if not (response.visible and all(measurement[key] for key in TIMES)):
        return False
    timed = _check_server_timings(run, response, measurement)
    if run.is_open:
        _check_event_times(run, response, measurement)
    else:
        _doubt_event_times(run, response, measurement, timed)
    return timed


def is_burst(visible_events: int, seconds: float) -> bool:
    return visible_events >= BURST_EVENTS and seconds < (visible_events - 1) * BURST_GAP_SECONDS


def _check_server_timings(run: Run, response: Response, measurement: Field) -> bool:
    prefill, decoding = response.timings["prompt_ms"], response.timings["predicted_ms"]
    _, visible, complete = (measurement[key] for key in TIMES)
    if not _is_time(prefill):
        return False
    for claimed, spent in (visible, [prefill]), (complete, list(filter(_is_time, [prefill, decoding]))):
        if claimed.value < sum(each.value for each in spent) / 1000 * (1 - CLOCK_SHARE) - CLOCK_SECONDS:
            expected = f"at least the server's own {' + '.join(map(str, spent))} ms"
            run.faults.add("gate.stream.server-timings", claimed, expected)
    if visible.value > WAIT_FACTOR * prefill.value / 1000 + WAIT_SECONDS:
        run.faults.add("gate.doubt.unexplained-wait", visible, f"little more than the server's own {prefill} ms")
    return True


def _is_time(field: Field) -> bool:
    return type(field.value) in (int, float) and 0 <= field.value <= 1e12


def _check_event_times(run: Run, response: Response, measurement: Field) -> None:
    faults, times = run.faults, measurement["event_seconds"]
    headers, visible, complete = (measurement[key] for key in TIMES)
    if not (times and set(map(type, times.value)) <= {int, float}):
        return
    if len(times.value) != response.events:
        expected = f"a time for each of the {counted(response.events, 'event')} of {response.file}"
        faults.add("gate.stream.event-times", times, expected, str(len(times.value)))
        return
    for index, (earlier, later) in enumerate(pairwise([headers.value, *times.value])):
        if not earlier <= later <= 1e9:
            faults.add("gate.stream.event-times", times[index], f"a time from {earlier} on")
            return
    first, last = times[response.visible[0]], times[response.visible[-1]]
    faults.equal("gate.stream.event-times", visible, first)
    faults.equal("gate.stream.event-times", complete, times[response.events - 1])
    if is_burst(len(response.visible), span := last.value - first.value):
        actual = f"{len(response.visible)} visible events within {span * 1000:.3f} ms, as if from a buffer"
        faults.add("gate.stream.unbuffered", times, "events that come one by one", actual)


def _doubt_event_times(run: Run, response: Response, measurement: Field, timed: bool) -> None:
    headers, visible, complete = (measurement[key] for key in TIMES)
    if is_burst(len(response.visible), complete.value - visible.value):
        expected = f"time for {len(response.visible)} visible events after {visible}"
        run.faults.add("gate.doubt.event-times", complete, expected)
    if response.visible[0] and not timed and 0 < visible.value - headers.value < OPENING_SECONDS:
        expected = f"the time of the first content, not of the empty chunk that may have come with {headers}"
        run.faults.add("gate.doubt.event-times", visible, expected)
