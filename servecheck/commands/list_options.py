"""Options that take a list of values, for the commands that try many settings."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import typer

T = TypeVar("T")
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on a Dask cluster.")]


def list_option(*flags: str, about: str) -> Any:
    return typer.Option(*flags, metavar="LIST", help=about)


def each_of(lists: Iterable[str], parse: Callable[[str], Iterable[T]]) -> list[T]:
    words = re.split(r"[,\s]+", ",".join(lists).strip(", "))
    return list(dict.fromkeys(value for word in words for value in parse(word)))
