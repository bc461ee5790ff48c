"""The host receipts of one sample."""

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.faults import Field
from servecheck.reference.text import counted

LOAD = "load_per_logical_cpu"
BUSY = "short_window_busy_cpu_percent"


def check_host(run: Run, number: int, measurements: tuple[Field, Field]) -> None:
    bundle, faults, _, gate = run
    if not gate["schema_version"]:
        return
    version = int(gate["schema_version"].value)
    threshold, tokens = gate["host_policy"]["preflight_min_tokens"], gate["prompt_tokens"]
    if version >= 2 and not (threshold and tokens):
        return
    marker = Field(f"host-monitor-{number}.failure.txt")
    if version == 1 or tokens.value < threshold.value:
        if marker.file in bundle.names:
            excuse = "gate schema 1" if version == 1 else "the prompt's size"
            faults.add("gate.doubt.excused-failure", marker, "no failure marker", f"one that {excuse} excuses")
        return
    if marker.file in bundle.names:
        faults.add("gate.host.no-failure-marker", marker, "no failure marker", "one")
    receipt = bundle.document(f"host-preflight-{number}.json", f"host-preflight-gate{version}")
    _check_limit(run, receipt, LOAD)
    if version >= 3:
        _check_limit(run, receipt, BUSY)
    if version >= 4:
        _check_power(run, receipt)
        _check_monitor(run, f"host-monitor-{number}.ndjson", measurements)


def _check_limit(run: Run, receipt: Field, reading: str) -> None:
    limit = f"max_{reading}"
    run.faults.at_most("gate.host.within-limit", receipt[reading], receipt[limit])
    run.faults.at_most("gate.host.policy-limit", receipt[limit], run.gate["host_policy"][limit])


def _check_power(run: Run, receipt: Field) -> None:
    if "power_state" in run.profile.value:
        run.faults.contains("gate.host.power", receipt["power_state"], run.profile["power_state"])


def _check_monitor(run: Run, name: str, measurements: tuple[Field, Field]) -> None:
    if (lines := run.bundle.lines(name)) is None:
        return
    rows = 0
    for row in run.bundle.rows(name, lines, "host-monitor-row"):
        rows += 1
        _check_limit(run, row, LOAD)
        _check_power(run, row)
    interval = run.gate["host_policy"]["monitor_interval_seconds"]
    times = [each["completion_seconds"] for each in measurements]
    if not rows:
        run.faults.add("gate.host.fields", Field(name), "at least one row", "only blank lines")
    elif interval and all(times) and (rows + 1) * interval.value <= (seconds := sum(each.value for each in times)):
        expected = f"a row every {interval.value} s for {seconds:g} s"
        run.faults.add("gate.doubt.few-monitor-rows", Field(name), expected, counted(rows, "row"))
