"""`servecheck vectors`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from servecheck import spec
from servecheck.commands.common import chosen_contracts, command_line
from servecheck.reference.errors import InputError
from servecheck.reference.text import counted
from servecheck.terminal import complain, warn
from servecheck.vectors import lifecycle, store
from servecheck.vectors.export import export as export_vectors

app = command_line("Check, regenerate or export the golden vectors.")
Contracts = Annotated[list[str] | None, typer.Argument(metavar="[CONTRACT]...", help="By default, all of them.")]


@app.command()
def check(contracts: Contracts = None) -> None:
    """Fail if a golden file, a rule, a layout or a schema differs from its released version."""
    failed = False
    for contract in chosen_contracts(contracts):
        problems = lifecycle.check(contract)
        failed |= bool(problems)
        for problem in problems:
            complain(problem)
        state = "FAILED" if problems else f"{counted(len(store.all_vectors(contract)), 'vector')}, as released"
        print(f"{contract} v{spec.version(contract)}: {state}", flush=True)
    raise typer.Exit(InputError.exit_code if failed else 0)


@app.command()
def regenerate(
    contracts: Contracts = None,
    release: Annotated[
        bool | None,
        typer.Option(
            "--release/--draft",
            help="Freeze the current spec version, or keep it open to changes. By default a raised version is frozen.",
        ),
    ] = None,
) -> None:
    """Rebuild the golden files and the tables in spec.md, and show what changed.

    A released version may gain vectors. Any other change to it needs a higher VERSION.
    """
    plans = [lifecycle.plan(contract, release=release) for contract in chosen_contracts(contracts)]
    if refused := [plan for plan in plans if plan.refusals]:
        for plan in refused:
            _show(plan, "refused")
            for refusal in plan.refusals:
                complain(refusal)
        raise InputError("nothing was written")
    for plan in plans:
        outcome = "written" if lifecycle.apply(plan) else "unchanged"
        _show(plan, f"{outcome}, {'released' if plan.release else 'a draft'}")
        for warning in plan.warnings:
            warn(warning)


@app.command()
def export(folder: Annotated[Path, typer.Argument(metavar="DIR")], contracts: Contracts = None) -> None:
    """Copy every version's vectors, their schemas and the spec to DIR/CONTRACT."""
    print(f"{folder}: {counted(export_vectors(folder, chosen_contracts(contracts)), 'file')}")


def _show(plan: lifecycle.Plan, outcome: str) -> None:
    print(f"{plan.contract} v{plan.version}: {outcome}")
    by_rule = defaultdict(list)
    for change in plan.changes:
        if not change.rules:
            print(f"  {change}")
        for rule in change.rules:
            by_rule[rule].append(change)
    for rule, changes in by_rule.items():
        print(f"  {rule}", *(f"    {change}" for change in changes), sep="\n", flush=True)
