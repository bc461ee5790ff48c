"""The change between two bundles that passed, beside the noise of their samples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.gate.audit import Audit
from servecheck.reference.gate.figures import LATENCIES

__all__ = ["Change", "Comparison", "compare_audits"]

# Student's t for a two-sided 95% interval, by degrees of freedom. Between two entries the wider one serves.
_T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
_T_95 |= {12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.000, 120: 1.980}
_PHASES = ("cold", "prefix_extension")
_SPEEDUP = "cold_to_prefix_visible_speedup"


class Change(NamedTuple):
    figure: str
    """Its path in the result, such as `cold.mean_completion_seconds`."""
    old: float
    new: float
    change_pct: float
    noise_pct: float
    """Half the width of the change's 95% interval."""
    verdict: str
    """`better`, `worse`, `within noise`, `within tolerance` or `not comparable`."""


class Comparison(NamedTuple):
    changes: tuple[Change, ...]
    workload_differences: tuple[str, ...]
    """The ways in which the two runs did not measure the same thing."""

    @property
    def regressions(self) -> tuple[Change, ...]:
        """The figures that got worse. A speed-up that fell only because cold requests got faster is not one."""
        verdicts = {change.figure: change.verdict for change in self.changes}
        excused = verdicts["cold.mean_first_visible_event_seconds"] == "better"
        worse = (change for change in self.changes if change.verdict == "worse")
        return tuple(change for change in worse if not (excused and change.figure.endswith(_SPEEDUP)))


def compare_audits(old: Audit, new: Audit, *, tolerance_pct: float = 0.0) -> Comparison:
    """A figure is better or worse only if it moved by more than both the noise and the tolerance."""
    if not (old.result and new.result and old.workload and new.workload):
        raise UsageError("only bundles that passed can be compared")
    results = old.result, new.result
    changes = [
        _change(results, phase, f"mean_{key}", [(phase, cv_name)], tolerance_pct)
        for phase in _PHASES
        for key, cv_name in LATENCIES.items()
    ]
    both_phases = [(phase, "first_visible_cv_pct") for phase in _PHASES]
    changes.append(_change(results, "prefix_extension", _SPEEDUP, both_phases, tolerance_pct))
    differences = tuple(key for key, value in old.workload.items() if new.workload.get(key) != value)
    # A response that is shorter ends sooner, which says nothing of the server's speed.
    unlike = [f"{phase}.mean_completion_seconds" for phase in _PHASES if f"{phase}.completion_tokens" in differences]
    changes = [each._replace(verdict="not comparable") if each.figure in unlike else each for each in changes]
    return Comparison(tuple(changes), differences)


def _change(
    results: Sequence[dict[str, Any]], phase: str, name: str, spreads: Sequence[tuple[str, str]], tolerance_pct: float
) -> Change:
    old, new = (result[phase][name] for result in results)
    change = 100 * (new - old) / old
    # Each standard error as a percentage of the old figure, as the change is.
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
        verdict = "better" if (change > 0) == (name == _SPEEDUP) else "worse"
    return Change(f"{phase}.{name}", old, new, change, noise, verdict)


def _half_interval(errors: Sequence[tuple[float, int]]) -> float:
    """Welch's interval for a sum of independent terms, each a standard error and its degrees of freedom."""
    variance = sum(error**2 for error, _ in errors)
    if not variance:
        return 0.0
    freedom = 1 / sum((error**2 / variance) ** 2 / degrees for error, degrees in errors)
    return _T_95[max(entry for entry in _T_95 if entry <= freedom + 1e-9)] * math.sqrt(variance)
