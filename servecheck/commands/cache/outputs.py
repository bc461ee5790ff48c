"""A guard for the commands that write files."""

from pathlib import Path

from servecheck.reference.errors import UsageError


def refuse_overwrite(output: Path, *others: Path) -> None:
    """Refuse an output that would replace one of the command's other files."""
    if (output.is_file() or not output.exists()) and output.resolve() in map(Path.resolve, others):
        raise UsageError(f"{output}: the command already uses this file; give the output a name of its own")
