"""What the commands' argument parsers share."""

from collections.abc import Sequence
from typing import Any

import typer

from servecheck.reference.errors import UsageError
from servecheck.spec import CONTRACTS


def command_line(description: str | None = None) -> typer.Typer:
    """A Typer app with the settings that all commands share. Only a command with subcommands needs a `description`."""
    return typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def option(metavar: str, description: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=description)


def file_option(flag: str, description: str) -> Any:
    return option("FILE", description, flag)


def chosen_contracts(names: Sequence[str] | None) -> list[str]:
    """The contracts that were named, or else all."""
    chosen = list(dict.fromkeys(name.lower() for name in names or CONTRACTS))
    for name in chosen:
        if name not in CONTRACTS:
            raise UsageError(f"no contract {name!r}; the contracts are {', '.join(CONTRACTS)}")
    return chosen
