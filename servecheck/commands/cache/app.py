"""The subcommands of `servecheck cache`."""

from servecheck.commands.cache import replay, sweep, traces
from servecheck.commands.common import command_line

app = command_line("Replay router traces through an expert cache.")
app.command("replay", cls=replay.TakingNegativeNumbers)(replay.replay_)
app.command("sweep")(sweep.sweep)
app.command("record")(traces.record)
app.command("import")(traces.import_)
app.command("info")(traces.info)
