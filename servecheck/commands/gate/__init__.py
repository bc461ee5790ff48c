"""`servecheck gate`."""

import gc

from servecheck.commands.gate.output import print_audit
from servecheck.reference.gate import check_bundle
from servecheck.terminal import progress


def main(arguments: list[str]) -> int:
    # `check DIR [BINARY]` has nothing to parse, and importing typer takes longer than the whole check.
    if len(arguments) in (2, 3) and arguments[0] == "check" and not any(word.startswith("-") for word in arguments):
        gc.freeze()  # or Python spends a tenth of the run on collecting its modules at exit
        directory, *binary = arguments[1:]
        return print_audit(check_bundle(directory, binary[0] if binary else None, progress=progress), directory)

    from servecheck.commands.gate.options import app

    app(arguments, prog_name="servecheck gate")
    return 0
