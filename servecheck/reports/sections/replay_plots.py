"""The plots in the HTML report of `trace replay`. Each function draws on the axes that it is given."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from servecheck.conformance.trace.replay.measuring import TIMES, RequestRow, column

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS = 1000
_SENT = "sent (s)"


def hit_rates(rows: Sequence[RequestRow], axes: "Axes") -> None:
    if not (rows := [row for row in rows if row.has_true_counts]):
        return
    shown, tokens = _sample_indices(len(rows)), np.cumsum(column(rows, "prompt_tokens"))
    series = {"predicted": column(rows, "predicted_hit")}
    if column(rows, "cached_tokens"):
        series["observed"] = [row.cached_tokens or 0 for row in rows]
    for (label, hits), dashes in zip(series.items(), ("-", "--"), strict=False):
        axes.plot(shown + 1, (100 * np.cumsum(hits, dtype=float) / tokens)[shown], dashes, label=label)
    axes.set(xlabel="requests so far", ylabel="prompt tokens found cached (%)", ylim=(0, 100))
    axes.locator_params("x", integer=True)
    axes.legend()


def distributions(rows: Sequence[RequestRow], axes: "Axes") -> None:
    for name in ("ttft_seconds", "latency_seconds"):
        if times := sorted(column(rows, name)):
            shown = _sample_indices(len(times))
            axes.step(np.array(times)[shown], 100 * (shown + 1) / len(times), where="post", label=TIMES[name])
            axes.legend(loc="lower right")
    axes.set(xlabel="seconds", ylabel="responses within this time (%)", xlim=(0, None), ylim=(0, 101))


def first_tokens(rows: Sequence[RequestRow], axes: "Axes") -> None:
    _plot_maxima(rows, "ttft_seconds", 1, axes)
    if untimed := [row.sent_seconds for row in rows if row.latency_seconds is None]:
        times = np.array(untimed)[_sample_indices(len(untimed))]
        axes.plot(times, np.zeros(len(times)), "x", color="C3", label="not timed", clip_on=False)
        axes.legend()
    axes.set(xlabel=_SENT, ylabel="seconds", ylim=(0, None))


def send_lags(rows: Sequence[RequestRow], axes: "Axes") -> None:
    _plot_maxima(rows, "send_lag_seconds", 1000, axes)
    axes.set(xlabel=_SENT, ylabel="sent late by (ms)", ylim=(0, None))


def _plot_maxima(rows: Sequence[RequestRow], name: str, scale: float, axes: "Axes") -> None:
    """Plot one column against the time of sending. A long run is cut into groups, and each group's maximum is shown."""
    points = [(scale * value, row.sent_seconds) for row in rows if (value := getattr(row, name)) is not None]
    step = len(points) // MAX_POINTS + 1
    peaks = [max(points[start : start + step]) for start in range(0, len(points), step)]
    axes.plot([sent for _, sent in peaks], [value for value, _ in peaks], ".", markersize=4)
    if step > 1:
        axes.set_title(f"the slowest of every {step} requests", fontsize="small", loc="right")


def _sample_indices(count: int) -> "np.typing.NDArray[np.intp]":
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(np.intp)
