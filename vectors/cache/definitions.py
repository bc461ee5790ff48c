"""The cache vectors. `valid` keeps to the basic shapes and the six arguments; the other groups go beyond."""

from collections.abc import Iterable
from functools import cache

from servecheck.vectors.cache import beyond, plans, refusals, valid
from servecheck.vectors.cache.builder import Builder
from servecheck.vectors.store import Vector


@cache
def _built() -> Builder:
    builder = Builder()
    for module in valid, beyond, refusals, plans:
        module.define(builder)
    return builder


def groups() -> dict[str, Iterable[Vector]]:
    return dict(_built().groups)


def assets() -> dict[str, bytes]:
    return _built().assets
