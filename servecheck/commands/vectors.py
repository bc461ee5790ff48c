"""`servecheck vectors`."""

import shutil

from servecheck.commands.common import command_line
from servecheck.reference.files import write_text
from servecheck.spec.prose import prose_path, refreshed_prose
from servecheck.vectors import store

app = command_line()


@app.callback()
def vectors() -> None:
    """Check, regenerate or export the golden vectors."""


@app.command()
def regenerate(contracts: list[str]) -> None:
    """Rebuild the golden files, and the tables in the prose."""
    for contract in contracts:
        files, folder = store.build(contract), store.golden_folder(contract)
        shutil.rmtree(folder, ignore_errors=True)
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        write_text(prose_path(contract), refreshed_prose(contract))
