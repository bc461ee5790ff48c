"""Runs the checks on one sample (a cold request and its extension), and those that compare samples."""

from collections.abc import Sequence
from typing import NamedTuple

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.checks import copies, host, measurements, requests
from servecheck.reference.gate.checks.logs import check_log
from servecheck.reference.gate.checks.streams import Response, check_stream
from servecheck.reference.gate.checks.summaries import check_speedup, check_summaries
from servecheck.reference.gate.checks.timing import check_times
from servecheck.reference.gate.findings import Field


class CheckedSample(NamedTuple):
    cold: Field
    prefix: Field
    cold_messages: Field
    responses: tuple[Response, Response]
    has_server_timings: bool
    has_sensors: bool


def check_sample(run: BenchmarkRun, number: int, prompt: str) -> CheckedSample:
    form = "measurement-gate5" if run.is_schema_5 else "measurement"
    cold = run.bundle.document(f"measurement-{number}.json", form)
    measurements.check_cold(run, cold)
    first, first_timed = _check_response(run, f"stream-{number}.sse", cold)
    messages = requests.check_requests(run, number, prompt)
    prefix = run.bundle.document(f"prefix-measurement-{number}.json", f"prefix-{form}")
    measurements.check_prefix(run, prefix, cold)
    second, second_timed = _check_response(run, f"prefix-stream-{number}.sse", prefix)
    check_log(run, f"server-{number}.log", measurements.cold_tokens(run, cold), prefix)
    if not run.is_schema_5:
        host.check_host(run, number, (cold, prefix))
    has_sensors = run.is_schema_5 and host.check_readings(run, number)
    return CheckedSample(cold, prefix, messages, (first, second), first_timed and second_timed, has_sensors)


def _check_response(run: BenchmarkRun, name: str, measurement: Field) -> tuple[Response, bool]:
    response = check_stream(run, name, measurement)
    copies.check_identity(run, response, measurement)
    return response, check_times(run, response, measurement)


def check_across_samples(run: BenchmarkRun, samples: Sequence[CheckedSample], min_speedup: float | None) -> None:
    cold, prefix = [each.cold for each in samples], [each.prefix for each in samples]
    check_summaries(run, cold, prefix)
    check_speedup(run, cold, prefix, min_speedup)
    measurements.check_distinct(run, cold)
    measurements.check_distinct(run, prefix)
    measurements.check_no_extra_samples(run)
    requests.check_new_prompts(run, [each.cold_messages for each in samples])
    copies.check_copies(run, [response for each in samples for response in each.responses], cold)
