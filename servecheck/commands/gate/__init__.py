"""The `servecheck gate` commands."""

import shlex
from collections.abc import Iterable
from functools import partial
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line, file_option
from servecheck.commands.gate.record import record
from servecheck.reference.errors import UsageError
from servecheck.reference.files import filling_folder, is_private, write_text
from servecheck.reference.gate import CheckedBundle, check_bundle
from servecheck.reference.gate.compare import compare_bundles
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted, printable
from servecheck.terminal import complain, progress, warn

app = command_line("Record, check and compare benchmark gate bundles.")
app.command()(record)

Profile = Annotated[
    str | None, typer.Option(metavar="NAME|FILE", help="The engine's profile.  [default: the bundle's, or gem]")
]
Strict = Annotated[bool, typer.Option("--strict", help="Also refuse a bundle that has only warnings.")]
Model = Annotated[Path | None, file_option("--model", "The model file, if it has moved.")]
Prompt = Annotated[Path | None, file_option("--prompt", "The prompt file, if it has moved.")]
Json = Annotated[Path | None, file_option("--json", "Write the findings and figures as JSON.")]


@app.command()
def check(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="The bundle's folder.")],
    binary: Annotated[str | None, typer.Argument(metavar="[BINARY]", help="The server's executable, to hash.")] = None,
    profile: Profile = None,
    strict: Strict = False,
    min_speedup: Annotated[
        float | None, typer.Option(metavar="FACTOR", help="Refuse a bundle whose speed-up is below this.")
    ] = None,
    model: Model = None,
    prompt: Prompt = None,
    json: Json = None,
    html: Annotated[Path | None, file_option("--html", "Write the findings and figures as one HTML page.")] = None,
    junit: Annotated[Path | None, file_option("--junit", "Write the findings as JUnit XML.")] = None,
) -> None:
    """Check that the latencies which a benchmark's bundle claims follow from its logs and responses.

    A pass prints the result as JSON. Exit code: 0 it passes, 1 it is refused, 2 bad usage.
    """
    outputs = {Format.JSON: json, Format.HTML: html, Format.JUNIT: junit}
    check_outputs(outputs, [binary, profile, model, prompt])
    checked = check_bundle(
        directory,
        binary,
        profile=profile,
        strict=strict,
        min_speedup=min_speedup,
        model=model,
        prompt=prompt,
        progress=progress,
    )
    check_outputs(outputs, checked.files)
    if json or html or junit:
        # These are imported here to keep a check without report files fast.
        from servecheck.reports.html import report_html
        from servecheck.reports.junit import report_junit
        from servecheck.reports.sections.gate import findings_document, gate_report, json_text

        if json:
            _write_report(json, json_text(findings_document(checked)), checked.files)
        for path, write in (html, report_html), (junit, report_junit):
            if path:
                _write_report(path, write(gate_report(checked, min_speedup)), checked.files)
    print_findings(checked)
    if not checked.passed:
        raise typer.Exit(1)
    print(dumps(checked.result, indent=2))


def _write_report(path: Path, text: str, files: Iterable[Path]) -> None:
    """A finding may quote any of the bundle's files, so the report is private if one of them is."""
    write_text(path, text, 0o600 if any(file.is_file() and is_private(file, path.parent) for file in files) else 0o666)


def print_findings(checked: CheckedBundle, prefix: str = "") -> None:
    for finding in checked.faults:
        (warn if finding.is_warning else complain)(printable(f"{prefix}{finding}"))
    if not checked.passed:
        warnings = sum(finding.is_warning for finding in checked.faults)
        tally = f"{counted(len(checked.faults) - warnings, 'fault')}, {counted(warnings, 'warning')}"
        rules = ", ".join(dict.fromkeys(finding.rule for finding in checked.faults))
        complain(
            f"{printable(checked.directory)} is refused: {tally} ({rules}); `servecheck spec show RULE` explains a rule"
        )


@app.command()
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The baseline bundle.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The bundle to judge.")],
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit 1 if a figure got worse, or the workloads differ.")
    ] = False,
    tolerance: Annotated[float, typer.Option(metavar="PERCENT", help="Ignore a change up to this size.")] = 0.0,
    profile: Profile = None,
    old_profile: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="OLD's profile, if different.")] = None,
    strict: Strict = False,
    model: Model = None,
    prompt: Prompt = None,
    json: Json = None,
) -> None:
    """Check two bundles, then show how the latencies and the speed-up changed, and how much of that could be noise."""
    from servecheck.reports.sections.gate import comparison_document, json_text, print_comparison

    if not tolerance >= 0:
        raise UsageError(f"the tolerance must be 0 or more, not {tolerance}")
    check_outputs({Format.JSON: json}, [profile, old_profile, model, prompt])
    check = partial(check_bundle, strict=strict, model=model, prompt=prompt, progress=progress)
    bundles = check(old, profile=old_profile or profile), check(new, profile=profile)
    for checked in bundles:
        check_outputs({Format.JSON: json}, checked.files)
        print_findings(checked, f"{checked.directory}: ")
    comparison = compare_bundles(*bundles, tolerance_pct=tolerance)
    verdict = comparison.verdict(fail_on_regression, strict) if comparison else "failed"
    if comparison:
        print_comparison(comparison)
        if fields := ", ".join(comparison.workload_differences):
            say = complain if verdict == "failed" else warn
            say(f"the two runs did not measure the same thing: they differ in {fields}")
        if fail_on_regression and comparison.regressions:
            complain(f"a regression in {', '.join(change.figure for change in comparison.regressions)}")
    if json:
        text = json_text(comparison_document(*bundles, comparison, verdict))
        _write_report(json, text, bundles[0].files + bundles[1].files)
    raise typer.Exit(1 if verdict == "failed" else 0)


@app.command()
def unpack(
    vector: Annotated[str, typer.Argument(metavar="VECTOR", help="A vector's id or case id, such as schema-4.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write out one of the suite's test bundles, and print the arguments with which a checker is run on it."""
    from servecheck.vectors.gate.unpack import find_vector, unpack_vector

    found = find_vector(vector)
    with filling_folder(directory):
        arguments = unpack_vector(found.input, directory)
    print(shlex.join(map(str, arguments)))
