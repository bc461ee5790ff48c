"""One module per command. Each has `app`, a Typer, or a `main(arguments)` of its own."""
