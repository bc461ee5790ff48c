"""The subcommands of `servecheck trace`."""

from servecheck.commands.common import command_line
from servecheck.commands.trace import export, make, replay, report, verify

app = command_line("Prepare, import, export, verify, report on and replay exact prefix traces.")
app.command("prepare")(make.prepare)
app.command("import")(make.import_)
app.command("verify")(verify.verify)
app.command("export")(export.export)
app.command("report", cls=report.WithBareCapacities)(report.report)
app.command("replay")(replay.replay)
