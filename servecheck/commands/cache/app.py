"""The subcommands of `servecheck cache`."""

from servecheck.commands.cache import plan, replay, sweep, traces
from servecheck.commands.common import command_line

app = command_line("Replay router traces through an expert cache, and plan its size.")
app.command("replay", cls=replay.CommandWithNegativeNumbers)(replay.replay_)
app.command("sweep")(sweep.sweep)
app.command("plan")(plan.plan)
app.command("record")(traces.record)
app.command("import")(traces.import_)
app.command("info")(traces.info)
