"""Collects the cache vectors and their files from the modules that define them."""

from collections.abc import Iterable
from functools import cache

from servecheck.vectors.cache import extended, plans, refusals, valid
from servecheck.vectors.cache.builder import VectorBuilder
from servecheck.vectors.store import Vector


@cache
def _built() -> VectorBuilder:
    builder = VectorBuilder()
    for module in valid, extended, refusals, plans:
        module.define(builder)
    return builder


def groups() -> dict[str, Iterable[Vector]]:
    return dict(_built().groups)


def assets() -> dict[str, bytes]:
    return _built().assets
