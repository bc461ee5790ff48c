"""Parsing and printing sizes such as 750MiB."""

import re
from collections.abc import Iterable
from fractions import Fraction

from servecheck.reference.errors import UsageError
from servecheck.reference.text import printable

MAX_BUDGETS = 10_000
_PREFIXES = "KMGT"
_UNITS = {"": 1, "b": 1} | {
    f"{prefix.lower()}{suffix}": base**power
    for power, prefix in enumerate(_PREFIXES, 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(text: str, name: str) -> int:
    """A size in bytes, rounded down. `G` (GB or GiB?) and `Gb` (bits?) are ambiguous, so both are refused."""
    match = re.fullmatch(
        r"([0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})(e\+?[0-9]{1,2})?\s*([a-z]*)", text.strip().lower()
    )
    if not match or match[3] not in _UNITS or re.search(f"[{_PREFIXES}]i?b", text):
        shown = printable(text.strip(), 40)
        raise UsageError(f"{name}: '{shown}' is not a size such as 750MiB, 1.5GiB, 2GB or a number of bytes")
    return int(Fraction(match[1] + (match[2] or "")) * _UNITS[match[3]])


def parse_budgets(words: Iterable[str]) -> list[int]:
    """Sorted, distinct budgets. Each word is a size, or a range with a step such as 1GiB-8GiB:512MiB."""
    budgets: set[int] = set()
    for word in words:
        if match := re.fullmatch(r"([^-:]+)-([^-:]+):([^-:]+)", word):
            first, last, step = (parse_bytes(part, "--budgets") for part in match.groups())
            if last < first or not step:
                raise UsageError(f"--budgets: '{printable(word, 60)}' is not a range such as 1GiB-8GiB:512MiB")
            budgets.update(range(first, last + 1, step)[: MAX_BUDGETS + 1])
        else:
            budgets.add(parse_bytes(word, "--budgets"))
        if len(budgets) > MAX_BUDGETS:
            raise UsageError(f"a plan has at most {MAX_BUDGETS} budgets")
    return sorted(budgets)


def format_bytes(size: float) -> str:
    """A size in MiB, the unit in which engines take their budgets, or in KiB or B if it is below 1 MiB."""
    scale, unit = (1 << 20, "MiB") if size >= 1 << 20 else (1 << 10, "KiB") if size >= 1 << 10 else (1, "B")
    return f"{size / scale:.{0 if size >= 100 * scale else 1}f}".removesuffix(".0") + f" {unit}"
