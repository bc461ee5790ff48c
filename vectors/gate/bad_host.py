"""Bundles with a fault in their host receipts, the readings of the machine's load, power and heat."""

from collections.abc import Iterator
from itertools import cycle

from servecheck.vectors.gate.edits import drop, put, write
from servecheck.vectors.gate.packing import invalid
from servecheck.vectors.store import Vector

LOAD, BUSY = "load_per_logical_cpu", "short_window_busy_cpu_percent"
DROP = object()

# The name, rule, field and value of each fault that a preflight and a monitor row can both have.
_COMMON = (
    ("load-high", "within-limit", LOAD, 0.41),
    ("load-above-own-limit", "within-limit", f"max_{LOAD}", 0.05),
    ("load-missing", "fields", LOAD, DROP),
    ("load-null", "fields", LOAD, None),
    ("load-negative", "fields", LOAD, -0.1),
    ("load-limit-string", "fields", f"max_{LOAD}", "0.4"),
    ("load-limit-missing", "fields", f"max_{LOAD}", DROP),
    ("load-limit-loose", "policy-limit", f"max_{LOAD}", 0.45),
    ("on-battery", "power", "ac_power", False),
    ("mains-missing", "power", "ac_power", DROP),
    ("thermal-warning", "power", "no_thermal_warning", False),
    ("battery-state", "power", "power_state", "Now drawing from 'Battery Power'"),
    ("old-schema", "fields", "schema_version", 1),
)
_PREFLIGHT = (
    ("failed", "preflight-passed", "status", "fail"),
    ("busy-high", "within-limit", BUSY, 20.5),
    ("busy-missing", "fields", BUSY, DROP),
    ("busy-negative", "fields", BUSY, -1),
    ("busy-limit-string", "fields", f"max_{BUSY}", "20"),
    ("busy-limit-loose", "policy-limit", f"max_{BUSY}", 21),
    ("mains-as-number", "power", "ac_power", 1),
)
_MONITOR = (
    ("overloaded", "not-overloaded", "overloaded", True),
    ("overloaded-missing", "not-overloaded", "overloaded", DROP),
)
_IN_OLDER_SCHEMAS = {
    2: ("failed", "load-high", "load-missing", "load-limit-loose"),
    3: ("failed", "busy-high", "busy-missing", "busy-limit-loose"),
}


def _fault(prefix: str, place: str, fault: tuple[str, str, str, object], schema: int = 4) -> Vector:
    name, rule, key, value = fault
    edit = drop(f"{place}/{key}") if value is DROP else put(f"{place}/{key}", value)
    # A missing field always breaks gate.host.fields, and not the rule that applies to its value.
    rule = "fields" if value is DROP else rule
    return invalid(f"{prefix}-{name}", f"host.{rule}", f"not checking {place}/{key}", edit, schema=schema)


def vectors() -> Iterator[Vector]:
    # Spread the faults over all samples and rows, to catch a checker that reads only some of them.
    receipts = cycle(f"host-preflight-{number}.json" for number in (1, 2, 3))
    rows = cycle(f"host-monitor-{number}.ndjson/{row}" for number, row in ((1, 1), (2, 0), (3, 2), (2, 1)))
    preflight = {fault[0]: fault for fault in _COMMON + _PREFLIGHT}
    for fault in preflight.values():
        yield _fault("preflight", next(receipts), fault)
    for fault in _COMMON + _MONITOR:
        yield _fault("monitor", next(rows), fault)
    marker = "host-monitor-{}.failure.txt"
    for schema, names in _IN_OLDER_SCHEMAS.items():
        prefix = f"schema-{schema}-preflight"
        for fault in (*map(preflight.__getitem__, names), ("new-schema", "fields", "schema_version", 2)):
            yield _fault(prefix, next(receipts), fault, schema)
        failure = write(marker.format(schema), "load 0.9 twice\n")
        catches = "looking for marker files only if there is a monitor log"
        yield invalid(f"schema-{schema}-failure-marker", "host.no-failure-marker", catches, failure, schema=schema)
    yield invalid("failure-marker-empty", "host.no-failure-marker", "ignoring it if empty", write(marker.format(1), ""))
    yield invalid("monitor-no-rows", "host.fields", "passing zero rows", write("host-monitor-2.ndjson", "\n\n"))
    failed = put("host-preflight-3.json/status", "fail")
    yield invalid("failed-at-threshold", "host.preflight-passed", "an exclusive limit", failed, threshold=6000)
