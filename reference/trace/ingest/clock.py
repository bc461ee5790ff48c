"""Reads the arrival times of an imported trace, and warns if they seem to be in another unit than was assumed."""

import math
from datetime import UTC, datetime

from servecheck.reference.trace.ingest.source import Row

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Published traces have 3 to 30 requests a second, and a wrong unit changes the rate by a factor of 1,000 or more.
SLOWEST_RATE, FASTEST_RATE = 0.005, 200
FEWEST_REQUESTS = 10
_FAR_FUTURE = 1e11  # seconds, about 3,000 years


class Clock:
    def __init__(self, ticks_per_second: int) -> None:
        self.ticks_per_second = ticks_per_second
        self._count, self._first, self._last = 0, math.inf, -math.inf
        self._form, self._form_line = "", 0

    def arrival(self, row: Row) -> float:
        """The row's time in seconds. A date counts from 1970, and is in UTC unless it has a time zone."""
        if type(value := row.fields.get("timestamp")) is str:
            try:
                date = datetime.fromisoformat(value.strip()) if "-" in value else None
            except ValueError:
                date = None
            if date is None:
                row.refuse(
                    "timestamp", "must be a number or a date such as 2025-01-31T08:00:00Z, but it is some other text"
                )
            self._require_one_form(row, "a date with a time zone" if date.tzinfo else "a date without a time zone")
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        seconds = row.number("timestamp") / self.ticks_per_second
        self._require_one_form(row, "a number")
        self._count, self._first, self._last = self._count + 1, min(self._first, seconds), max(self._last, seconds)
        return seconds

    def _require_one_form(self, row: Row, form: str) -> None:
        if not self._form:
            self._form, self._form_line = form, row.line
        elif form != self._form:
            row.refuse("timestamp", f"is {form}, but in line {self._form_line} it is {self._form}")

    def warnings(self) -> list[str]:
        span = self._last - self._first
        if self._count >= FEWEST_REQUESTS and span and not SLOWEST_RATE <= self._count / span <= FASTEST_RATE:
            oddity = f"{self._count} requests arrive in {span:g} s, which is {self._count / span:.4g} a second"
        elif self._count and self._first > _FAR_FUTURE:
            oddity = "the first request arrives after thousands of years"
        else:
            return []
        unit = next(name for name, ticks in TICKS_PER_SECOND.items() if ticks == self.ticks_per_second)
        return [f"if timestamp is in {unit}, {oddity}; if it is in another unit, set --time-unit"]
