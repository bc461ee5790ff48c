"""The checks on each sample, and on all of them together."""

from collections.abc import Sequence
from typing import NamedTuple

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.checks import copies, host, measurements, requests
from servecheck.reference.gate.checks.logs import check_log
from servecheck.reference.gate.checks.streams import Response, check_stream
from servecheck.reference.gate.checks.summaries import check_summaries
from servecheck.reference.gate.checks.timing import check_times
from servecheck.reference.gate.faults import Field


class Sample(NamedTuple):
    cold: Field
    prefix: Field
    cold_messages: Field
    responses: tuple[Response, Response]
    has_server_timings: bool
    has_sensors: bool


def check_sample(run: Run, number: int, prompt: str) -> Sample:
    form = "measurement-gate5" if run.is_open else "measurement"
    cold = run.bundle.document(f"measurement-{number}.json", form)
    measurements.check_cold(run, cold)
    first, first_timed = _check_response(run, f"stream-{number}.sse", cold)
    messages = requests.check_requests(run, number, prompt)
    prefix = run.bundle.document(f"prefix-measurement-{number}.json", f"prefix-{form}")
    measurements.check_prefix(run, prefix, cold)
    second, second_timed = _check_response(run, f"prefix-stream-{number}.sse", prefix)
    check_log(run, f"server-{number}.log", measurements.cold_tokens(run, cold), prefix)
    if not run.is_open:
        host.check_host(run, number, (cold, prefix))
    has_sensors = run.is_open and host.check_readings(run, number)
    return Sample(cold, prefix, messages, (first, second), first_timed and second_timed, has_sensors)


def _check_response(run: Run, name: str, measurement: Field) -> tuple[Response, bool]:
    response = check_stream(run, name, measurement)
    copies.check_identity(run, response, measurement)
    return response, check_times(run, response, measurement)


def check_together(run: Run, samples: Sequence[Sample]) -> None:
    cold, prefix = [each.cold for each in samples], [each.prefix for each in samples]
    check_summaries(run, cold, prefix)
    measurements.check_distinct(run, cold)
    measurements.check_distinct(run, prefix)
    measurements.check_no_extra_samples(run)
    requests.check_new_prompts(run, [each.cold_messages for each in samples])
    copies.check_copies(run, [response for each in samples for response in each.responses], cold)
