"""`servecheck cache`."""


def main(arguments: list[str]) -> int:
    # Importing typer, construct and numpy takes longer than most replays, so `replay` goes without them.
    if arguments[:1] == ["replay"]:
        from servecheck.commands.cache.replay import main as replay

        return replay(arguments[1:])

    from servecheck.commands.cache.app import app

    app(arguments, prog_name="servecheck cache")
    return 0
