"""Compares the latencies of two bundles that passed, and tells a real change from the noise of their samples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from servecheck.reference.gate.checker import CheckedBundle
from servecheck.reference.gate.figures import LATENCIES, PHASES, SPEEDUP

# Student's t for a two-sided 95% interval, by degrees of freedom. A value between two keys uses the lower.
_T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
_T_95 |= {12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.000, 120: 1.980}


class Change(NamedTuple):
    figure: str
    """The figure's path in the checker's result, such as `cold.mean_completion_seconds`."""
    old: float
    new: float
    change_pct: float
    noise_pct: float
    """Half the width of the change's 95% confidence interval."""
    verdict: str
    """`better`, `worse`, `within noise`, `within tolerance` or `not comparable`."""


class Comparison(NamedTuple):
    changes: tuple[Change, ...]
    workload_differences: tuple[str, ...]
    """The settings, such as the model or the prompt, in which the two runs differ."""

    @property
    def regressions(self) -> tuple[Change, ...]:
        """The figures that got worse. A speed-up that fell only because cold requests got faster is not one."""
        verdicts = {change.figure: change.verdict for change in self.changes}
        cold_got_faster = verdicts["cold.mean_first_visible_event_seconds"] == "better"
        worse = (change for change in self.changes if change.verdict == "worse")
        return tuple(change for change in worse if not (cold_got_faster and change.figure.endswith(SPEEDUP)))

    def verdict(self, fail_on_regression: bool, strict: bool) -> str | None:
        """`failed`, `passed`, or None if the user did not ask for the changes to be judged."""
        if fail_on_regression:
            return "failed" if self.regressions or self.workload_differences else "passed"
        return "failed" if strict and self.workload_differences else None


def compare_bundles(old: CheckedBundle, new: CheckedBundle, *, tolerance_pct: float = 0.0) -> Comparison | None:
    """None if either bundle was refused. A figure is better or worse only beyond both the noise and the tolerance."""
    if not (old.result and new.result and old.workload and new.workload):
        return None
    results = old.result, new.result
    changes = [
        _change(results, phase, f"mean_{key}", [(phase, cv_name)], tolerance_pct)
        for phase in PHASES
        for key, cv_name in LATENCIES.items()
    ]
    both_phases = [(phase, "first_visible_cv_pct") for phase in PHASES]
    changes.append(_change(results, "prefix_extension", SPEEDUP, both_phases, tolerance_pct))
    differences = tuple(key for key, value in old.workload.items() if new.workload.get(key) != value)
    # A response that is shorter ends sooner, which says nothing of the server's speed.
    incomparable = [
        f"{phase}.mean_completion_seconds" for phase in PHASES if f"{phase}.completion_tokens" in differences
    ]
    changes = [each._replace(verdict="not comparable") if each.figure in incomparable else each for each in changes]
    return Comparison(tuple(changes), differences)


def _change(
    results: Sequence[dict[str, Any]], phase: str, name: str, spreads: Sequence[tuple[str, str]], tolerance_pct: float
) -> Change:
    old, new = (result[phase][name] for result in results)
    change = 100 * (new - old) / old
    # Like the change itself, each standard error is expressed as a percentage of the old figure.
    noise = _half_interval(
        [
            (scale * result[part][cv_name] / math.sqrt(result["repetitions"]), result["repetitions"] - 1)
            for result, scale in zip(results, (1, new / old), strict=True)
            for part, cv_name in spreads
        ]
    )
    if abs(change) <= noise:
        verdict = "within noise"
    elif abs(change) <= tolerance_pct:
        verdict = "within tolerance"
    else:
        verdict = "better" if (change > 0) == (name == SPEEDUP) else "worse"
    return Change(f"{phase}.{name}", old, new, change, noise, verdict)


def _half_interval(errors: Sequence[tuple[float, int]]) -> float:
    """Half the width of Welch's 95% interval for a sum of terms, given their standard errors and degrees of freedom."""
    variance = sum(error**2 for error, _ in errors)
    if not variance:
        return 0.0
    freedom = 1 / sum((error**2 / variance) ** 2 / degrees for error, degrees in errors)
    return _T_95[max(entry for entry in _T_95 if entry <= freedom + 1e-9)] * math.sqrt(variance)
