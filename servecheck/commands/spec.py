"""`servecheck spec`."""

import difflib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from servecheck.commands.common import chosen_contracts, command_line
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import write_text
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted
from servecheck.spec import CONTRACTS, version
from servecheck.spec.rules import Rule, all_rules

if TYPE_CHECKING:
    from servecheck.conformance.coverage import Coverage

app = command_line("List, show and export the rules and layouts.")
Scopes = Annotated[list[str] | None, typer.Argument(metavar="[CONTRACT|SECTION|RULE]...", help="By default, all.")]


@app.command("list")
def list_rules(scopes: Scopes = None) -> None:
    """Print a line for each rule: id, level, side and text."""
    rules = _select(scopes)
    width = max(len(rule.id) for rule in rules)
    for rule in rules:
        print(f"{rule.id:{width}}  {rule.level:6}  {rule.side:9}  {rule.text}")


@app.command()
def show(scope: Annotated[str, typer.Argument(metavar="RULE|SECTION|CONTRACT")]) -> None:
    """Print a rule with its cases and vectors, or a contract's whole spec."""
    if (contract := scope.strip().lower()) in CONTRACTS:
        from servecheck.spec.prose import prose_path

        print(prose_path(contract).read_text(encoding="utf-8"), end="")
        return
    for covered in _coverage(_select([scope])):
        rule = covered.rule
        print(f"{rule.id} ({rule.level}, {rule.side}, {rule.contract} v{version(rule.contract)})\n  {rule.text}")
        _print_tests(covered)


@app.command()
def coverage(
    scopes: Scopes = None,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Name each case and vector.")] = False,
) -> None:
    """Count each rule's cases and vectors. Fails if a rule has neither, and is not exempt."""
    found = _coverage(_select(scopes))
    width = max(len(covered.rule.id) for covered in found)
    print(f"{'Rule':{width}}  Level   Cases  Vectors")
    for covered in found:
        rule = covered.rule
        remark = "  NOT COVERED" if covered.is_gap else "  exempt" if rule.exempt else ""
        print(f"{rule.id:{width}}  {rule.level:6}  {len(covered.cases):5}  {len(covered.vectors):7}{remark}")
        if verbose:
            _print_tests(covered)
    gaps = [covered.rule.id for covered in found if covered.is_gap]
    print(f"{counted(len(found), 'rule')}, {len(gaps)} not covered", flush=True)
    if gaps:
        raise InputError(f"no case and no vector for {', '.join(gaps)}")


@app.command()
def export(
    language: Annotated[str, typer.Argument(metavar="c")],
    contracts: Annotated[list[str] | None, typer.Argument(metavar="[CONTRACT]...")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="By default, stdout.")] = None,
) -> None:
    """Write a C header of packed structs, constants and static assertions: by default for dspk, pp3q and cache."""
    from servecheck.spec.c_header import BINARY_CONTRACTS, c_header

    if language.lower() != "c":
        raise UsageError(f"cannot export to {language!r}; the one language is c")
    header = c_header(chosen_contracts(contracts or BINARY_CONTRACTS))
    if output:
        check_outputs({Format.C_HEADER: output})
        write_text(output, header)
    else:
        print(header, end="")


def _select(scopes: list[str] | None) -> list[Rule]:
    rules, wanted = all_rules().values(), {scope.strip().lower() for scope in scopes or CONTRACTS}
    names = {*CONTRACTS, *(name for rule in rules for name in (rule.section, rule.id))}
    for scope in sorted(wanted - names):
        close = difflib.get_close_matches(scope, names) or sorted(name for name in names if scope in name)[:3]
        hint = f"did you mean {' or '.join(close)}?" if close else "`servecheck spec list` prints them"
        raise UsageError(f"no rule, section or contract {scope!r}; {hint}")
    return [rule for rule in rules if wanted & {rule.contract, rule.section, rule.id}]


def _coverage(rules: list[Rule]) -> list["Coverage"]:
    from servecheck import runner
    from servecheck.conformance.coverage import coverage
    from servecheck.conformance.suites import BY_NAME

    contracts = {rule.contract for rule in rules}
    suites = [suite.name for suite in BY_NAME.values() if contracts.intersection(suite.contracts)]
    found = coverage(runner.run(suites, list_only=True).cases)
    return [found[rule.id] for rule in rules]


def _print_tests(covered: "Coverage") -> None:
    if covered.rule.exempt:
        print(f"  exempt  {covered.rule.exempt}")
    for label, names in ("case", covered.cases), ("vector", covered.vectors):
        for name in names:
            print(f"  {label:6}  {name}")
