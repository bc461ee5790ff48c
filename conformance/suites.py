"""The suites. Each is a folder beside this file, and one row here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Target(NamedTuple):
    """A setting that names the implementation to test."""

    setting: str
    help: str
    metavar: str = "CMD"


@dataclass(frozen=True)
class Suite:
    name: str
    contracts: tuple[str, ...]
    """A user's own case counts with the first suite that has the contract of its rule."""
    targets: tuple[Target, ...]
    """If several are given, the last is the target."""
    reference: tuple[str, ...] = ()
    """What `python -m` runs if none is given."""
    repeated: tuple[str, ...] = ()
    """The settings that the command which repeats a case needs, beside the targets and those of every suite."""
    former_names: Mapping[str, str] = field(default_factory=dict)
    """By the start of their ids, cases that find a fault which older known-failures files list under another case."""


_ROWS = (
    Suite(
        "dspk",
        ("dspk", "pp3q"),
        (
            Target("worker", "A DSPK worker: tcp://HOST:PORT, or the same with ofl:// or o1tcp://.", "URL"),
            Target("worker_cmd", "Starts a worker. Its URL is in its output, or in --worker."),
        ),
        repeated=("profile", "startup_timeout"),
        former_names={"dspk:larger_offset[": "dspk:route_does_not_matter[larger-offset]"},
    ),
    Suite(
        "codec",
        ("dspk", "pp3q"),
        (Target("codec_cmd", "Starts an adapter for a DSPK codec."),),
        ("servecheck.reference.dspk.adapter",),
    ),
    Suite("trace", ("trace",), (Target("trace_cmd", "Runs a trace preparer."),), ("servecheck", "trace", "prepare")),
    Suite("cache", ("cache",), (Target("cache_cmd", "Runs a cache simulator."),), ("servecheck", "cache", "replay")),
    Suite("gate", ("gate",), (Target("gate_cmd", "Runs a gate checker."),), ("servecheck", "gate", "check")),
    Suite(
        "client",
        ("dspk", "pp3q"),
        (Target("client_cmd", "Starts an adapter for a DSPK client."),),
        ("servecheck.reference.dspk.client.adapter",),
    ),
    Suite(
        "server",
        ("server",),
        (
            Target("server", "An OpenAI-style server: http://HOST:PORT. Its key comes from SERVECHECK_API_KEY.", "URL"),
            Target("server_cmd", "Starts an OpenAI-style server on the port that replaces {port}."),
        ),
        ("servecheck", "server", "--port", "{port}"),
        repeated=("model", "startup_timeout"),
    ),
)
BY_NAME = {suite.name: suite for suite in _ROWS}


def suite_of(case_id: str) -> Suite:
    return BY_NAME[case_id.partition(":")[0]]
