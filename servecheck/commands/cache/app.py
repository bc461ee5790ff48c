"""The `servecheck cache` commands that can afford typer."""

from servecheck.commands.cache import replay, sweep, traces
from servecheck.commands.common import command_line

app = command_line()


@app.callback()
def cache() -> None:
    """Replay router traces through an expert cache."""


@app.command("replay", help=replay.SUMMARY)
def _replay(arguments: list[str]) -> None:
    raise SystemExit(replay.main(arguments))


app.command("sweep")(sweep.sweep)
app.command("record")(traces.record)
app.command("import")(traces.import_)
app.command("info")(traces.info)
