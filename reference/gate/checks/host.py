"""Checks one sample's host receipts: readings of the machine's load, power and heat before and during the sample."""

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.findings import Field
from servecheck.reference.text import counted

LOAD = "load_per_logical_cpu"
BUSY = "short_window_busy_cpu_percent"
POWER, COOL = "ac_power", "no_thermal_warning"
BUSY_PERCENT = 50
"""If the bundle sets no limit of its own, a host that is busier than this before a sample earns a warning."""


def check_readings(run: BenchmarkRun, number: int) -> bool:
    """Check the readings of gate schema 5, which are all optional. Returns whether any is of power or heat."""
    bundle, findings, _, config = run
    preflight, monitor = f"host-preflight-{number}.json", f"host-monitor-{number}.ndjson"
    limits = {reading: limit for reading in (LOAD, BUSY) if (limit := config["host_policy"][f"max_{reading}"].optional)}
    _refuse_marker(run, number)
    readings = [bundle.document(preflight, "host-reading-gate5")] if limits or preflight in bundle.names else []
    for receipt in readings:
        for reading, limit in limits.items():
            if (at := receipt[reading]) and not (at.optional and at.value <= limit.value):
                findings.add("gate.host.within-limit", at, f"at most {limit}")
        if BUSY not in limits:
            findings.at_most("gate.doubt.unsteady-host", receipt[BUSY].optional, Field("an idle host", BUSY_PERCENT))
    if monitor in bundle.names:
        readings += bundle.rows(monitor, bundle.lines(monitor) or [], "host-reading-gate5")
    sensed = [each[key] for each in readings for key in (POWER, COOL) if each[key].optional]
    for each in sensed:
        findings.equal("gate.doubt.unsteady-host", each, Field("mains power and no thermal warning", True))
    return bool(sensed)


def _refuse_marker(run: BenchmarkRun, number: int) -> None:
    if (name := f"host-monitor-{number}.failure.txt") in run.bundle.names:
        run.findings.add("gate.host.no-failure-marker", Field(name), "no failure of the host monitor", "one")


def check_host(run: BenchmarkRun, number: int, measurements: tuple[Field, Field]) -> None:
    """Check the receipts of gate schemas 1 to 4. None are needed under schema 1, or for a short prompt."""
    bundle, findings, _, config = run
    if not config["schema_version"]:
        return
    version = int(config["schema_version"].value)
    threshold, tokens = config["host_policy"]["preflight_min_tokens"], config["prompt_tokens"]
    if version >= 2 and not (threshold and tokens):
        return
    marker = Field(f"host-monitor-{number}.failure.txt")
    if version == 1 or tokens.value < threshold.value:
        if marker.file in bundle.names:
            cause = "under gate schema 1" if version == 1 else "for so short a prompt"
            findings.add(
                "gate.doubt.excused-failure", marker, "no failure of the host monitor", f"one, not counted {cause}"
            )
        return
    _refuse_marker(run, number)
    receipt = bundle.document(f"host-preflight-{number}.json", f"host-preflight-gate{version}")
    _check_limit(run, receipt, LOAD)
    if version >= 3:
        _check_limit(run, receipt, BUSY)
    if version >= 4:
        _check_power(run, receipt)
        _check_monitor(run, f"host-monitor-{number}.ndjson", measurements)


def _check_limit(run: BenchmarkRun, receipt: Field, reading: str) -> None:
    limit = f"max_{reading}"
    run.findings.at_most("gate.host.within-limit", receipt[reading], receipt[limit])
    run.findings.at_most("gate.host.policy-limit", receipt[limit], run.config["host_policy"][limit])


def _check_power(run: BenchmarkRun, receipt: Field) -> None:
    if "power_state" in run.profile.value:
        run.findings.contains("gate.host.power", receipt["power_state"], run.profile["power_state"])


def _check_monitor(run: BenchmarkRun, name: str, measurements: tuple[Field, Field]) -> None:
    if (lines := run.bundle.lines(name)) is None:
        return
    rows = 0
    for row in run.bundle.rows(name, lines, "host-monitor-row"):
        rows += 1
        _check_limit(run, row, LOAD)
        _check_power(run, row)
    interval = run.config["host_policy"]["monitor_interval_seconds"]
    times = [each["completion_seconds"] for each in measurements]
    if not rows:
        run.findings.add("gate.host.fields", Field(name), "at least one row", "only blank lines")
    elif interval and all(times) and (rows + 1) * interval.value <= (seconds := sum(each.value for each in times)):
        expected = f"a row every {interval.value} s for {seconds:g} s"
        run.findings.add("gate.doubt.few-monitor-rows", Field(name), expected, counted(rows, "row"))
