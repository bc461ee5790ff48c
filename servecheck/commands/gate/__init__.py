"""`servecheck gate`."""

import shlex
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line, file_option
from servecheck.commands.gate.record import record
from servecheck.reference.errors import UsageError
from servecheck.reference.files import filling_folder, write_text
from servecheck.reference.gate import Audit, check_bundle
from servecheck.reference.gate.compare import Comparison, compare_audits
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted, printable
from servecheck.terminal import complain, progress, warn

app = command_line("Record, check and compare benchmark gate bundles.")
app.command()(record)

Profile = Annotated[
    str | None, typer.Option(metavar="NAME|FILE", help="The engine.  [default: the bundle's own, or gem]")
]
Strict = Annotated[bool, typer.Option("--strict", help="A warning fails too.")]
Model = Annotated[Path | None, file_option("--model", "Where the model lies now.")]
Prompt = Annotated[Path | None, file_option("--prompt", "Where the prompt lies now.")]
Json = Annotated[Path | None, file_option("--json", "Write the findings and figures as JSON.")]


@app.command()
def check(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="The bundle.")],
    binary: Annotated[str | None, typer.Argument(metavar="[BINARY]", help="The frozen server binary.")] = None,
    profile: Profile = None,
    strict: Strict = False,
    model: Model = None,
    prompt: Prompt = None,
    json: Json = None,
    junit: Annotated[Path | None, file_option("--junit", "Write the findings as JUnit XML.")] = None,
) -> None:
    """Check that a bundle's figures follow from its evidence.

    A pass prints the result as JSON. Exit code: 0 it passes, 1 it is refused, 2 bad usage.
    """
    check_outputs({Format.JSON: json, Format.JUNIT: junit}, [binary, profile, model, prompt])
    audit = check_bundle(
        directory, binary, profile=profile, strict=strict, model=model, prompt=prompt, progress=progress
    )
    check_outputs({Format.JSON: json, Format.JUNIT: junit}, audit.files)
    if json or junit:
        from servecheck.commands.gate import documents  # a plain check can spare the rules and XML

        if json:
            write_text(json, dumps(documents.audit_document(audit, directory, strict), indent=1) + "\n")
        if junit:
            write_text(junit, documents.junit_text(audit, directory, strict))
    print_findings(audit, directory)
    if not audit.passed:
        raise typer.Exit(1)
    print(dumps(audit.result, indent=2))


def print_findings(audit: Audit, directory: str, *, prefix: str = "") -> None:
    for fault in audit.faults:
        (warn if fault.is_warning else complain)(printable(f"{prefix}{fault}"))
    if not audit.passed:
        warnings = sum(fault.is_warning for fault in audit.faults)
        tally = f"{counted(len(audit.faults) - warnings, 'fault')}, {counted(warnings, 'warning')}"
        rules = ", ".join(dict.fromkeys(fault.rule for fault in audit.faults))
        complain(f"{printable(directory)} is refused: {tally} ({rules}); `servecheck spec show RULE` explains a rule")


@app.command()
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The bundle to compare with.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The bundle to judge.")],
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit 1 if a figure got worse, or the workloads differ.")
    ] = False,
    tolerance: Annotated[float, typer.Option(metavar="PERCENT", help="A change up to this does not count.")] = 0.0,
    profile: Profile = None,
    old_profile: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="OLD's profile, if another.")] = None,
    strict: Strict = False,
    model: Model = None,
    prompt: Prompt = None,
    json: Json = None,
) -> None:
    """Check two bundles, then show how the latencies and the speed-up changed, beside the noise."""
    from servecheck.commands.gate.documents import audit_document, comparison_document

    if not tolerance >= 0:
        raise UsageError(f"the tolerance must be 0 or more, not {tolerance}")
    check_outputs({Format.JSON: json}, [profile, old_profile, model, prompt])
    audits, reports = [], []
    for directory, engine in ((old, old_profile or profile), (new, profile)):
        audit = check_bundle(directory, profile=engine, strict=strict, model=model, prompt=prompt, progress=progress)
        check_outputs({Format.JSON: json}, audit.files)
        print_findings(audit, directory, prefix=f"{directory}: ")
        audits.append(audit)
        reports.append(audit_document(audit, directory, strict))
    comparison = compare_audits(*audits, tolerance_pct=tolerance) if all(each.passed for each in audits) else None
    passed = comparison is not None and _print_comparison(comparison, fail_on_regression, strict)
    if json:
        # Without --fail-on-regression nothing judged the changes, so there is no verdict to give.
        verdict = "failed" if not passed else "passed" if fail_on_regression else None
        write_text(json, dumps(comparison_document(reports[0], reports[1], comparison, verdict), indent=1) + "\n")
    raise typer.Exit(0 if passed else 1)


def _print_comparison(comparison: Comparison, fail_on_regression: bool, strict: bool) -> bool:
    """Returns whether it passes."""
    width = max(len(change.figure) for change in comparison.changes)
    print(f"{'figure':{width}} {'old':>9} {'new':>9} {'change':>8} {'noise':>7}  verdict")
    for figure, old, new, change, noise, verdict in comparison.changes:
        print(f"{figure:{width}} {old:9.3f} {new:9.3f} {change:+7.1f}% {noise:6.1f}%  {verdict}", flush=True)
    passed = True
    if comparison.workload_differences:
        passed = not (fail_on_regression or strict)
        fields = ", ".join(comparison.workload_differences)
        (warn if passed else complain)(f"the two runs did not measure the same thing: they differ in {fields}")
    if fail_on_regression and comparison.regressions:
        passed = False
        complain(f"a regression in {', '.join(change.figure for change in comparison.regressions)}")
    return passed


@app.command()
def unpack(
    vector: Annotated[str, typer.Argument(metavar="VECTOR", help="A vector's id, or its case's: schema-4.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write out a conformance vector's bundle, and print the arguments that a checker gets for it."""
    from servecheck.vectors.gate.unpack import find_vector, unpack_vector

    found = find_vector(vector)
    with filling_folder(directory):
        arguments = unpack_vector(found.input, directory)
    print(shlex.join(map(str, arguments)))
