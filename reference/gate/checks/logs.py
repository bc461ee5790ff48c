"""Checks that a server's log shows the cold prefill, the cache hit and the extension's prefill, in that order."""

import re
from functools import cache
from itertools import pairwise

from servecheck.reference.gate.bundle import MAX_LOG_BYTES, BenchmarkRun
from servecheck.reference.gate.findings import Field
from servecheck.reference.gate.values import shown

COLD, HIT, EXTENDED = range(3)
Step = tuple[int, int]
"""A phase (COLD, HIT or EXTENDED) and how many tokens it has processed. Sorting steps gives their expected order."""


def check_log(run: BenchmarkRun, name: str, prompt: Field, prefix_measurement: Field) -> None:
    """Look for the profile's log texts in the file `name`. `prompt` is the number of tokens in the cold prompt."""
    if "log" not in run.profile.value:
        return
    log = run.bundle.data(name, MAX_LOG_BYTES)
    reused, appended = prefix_measurement["reused_prompt_tokens"], prefix_measurement["appended_prompt_tokens"]
    if log is None or not prompt:
        return
    templates, cold = run.profile["log"].value, int(prompt.value)
    prefills = {COLD: cold}
    needed = {(COLD, cold): _filled(templates["prefill_done"], tokens=cold)}
    if reused and appended:
        prefills[EXTENDED] = extended = int(reused.value + appended.value)
        needed[HIT, 0] = _filled(templates["cache_hit"], reused=int(reused.value), appended=int(appended.value))
        needed[EXTENDED, extended] = _filled(templates["prefill_done"], tokens=extended)

    first_seen: dict[Step, re.Match[bytes]] = {}
    for step, text in needed.items():
        if found := _pattern(text).search(log):
            first_seen[step] = found
        else:
            run.findings.add("gate.log.lines", Field(name), f"a line with {shown(text)}", "none")
    if "prefill_progress" in templates:
        for phase, tokens in prefills.items():
            for found in _pattern(_filled(templates["prefill_progress"], tokens=tokens)).finditer(log):
                if (done := int(found[1])) < tokens:
                    first_seen.setdefault((phase, done), found)

    for (_, earlier), (_, later) in pairwise(sorted(first_seen.items())):
        if later.start() < earlier.start() and not run.findings.full(name):
            expected = f"{_quoted(earlier)} (line {_line(earlier)}) to come first"
            run.findings.add("gate.log.order", Field(name, line=_line(later)), expected, _quoted(later))


def _filled(template: str, **numbers: int) -> str:
    for name, number in numbers.items():
        template = template.replace(f"{{{name}}}", str(number))
    return template


@cache
def _pattern(text: str) -> re.Pattern[bytes]:
    """A pattern that finds the text, but not as part of a longer number. `{done}` in the text matches any number."""
    body = re.escape(text).replace(re.escape("{done}"), r"(\d{1,16})", 1)
    # Further `{done}`s must repeat the first, or a hostile profile could make the pattern backtrack for ever.
    body = body.replace(re.escape("{done}"), r"(?:\1)")
    before = r"(?<!\d)" if text[0].isdigit() or text.startswith("{done}") else ""
    after = r"(?!\d)" if text[-1].isdigit() else ""
    return re.compile(f"{before}{body}{after}".encode(errors="replace"))


def _quoted(found: re.Match[bytes]) -> str:
    return shown(found[0].decode(errors="replace"))


def _line(found: re.Match[bytes]) -> int:
    return found.string.count(b"\n", 0, found.start()) + 1
