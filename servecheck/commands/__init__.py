"""The options of each command. A module defines the Typer `app`, and calls the code that does the work."""
