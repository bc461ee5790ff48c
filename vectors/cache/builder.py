"""Helpers for defining cache vectors. The expected counts come from the reference simulator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from random import Random
from typing import Any

from servecheck.reference.cache import KeepMap, Options, Trace, parse_trace, replay
from servecheck.reference.cache.keep import parse_keep_map
from servecheck.reference.cache.options import parse_policy
from servecheck.reference.cache.result import Result
from servecheck.vectors.cache.traces import expanded, random_tokens, trace_bytes
from servecheck.vectors.store import Vector

Replay = Callable[[Trace, Options, KeepMap | None], Result]


def options_of(arguments: Sequence[str], words: Sequence[str] = ()) -> Options:
    capacity, policy, bonus, top_j = arguments
    words = [word for word in words if word != "--json"]
    further: dict[str, Any] = {
        flag[2:].replace("-", "_"): float(value) if flag == "--decay" else int(value)
        for flag, value in zip(words[::2], words[1::2], strict=True)
    }
    return Options(int(capacity), parse_policy(policy), float(bonus), int(top_j), **further)


def expectation(data: bytes, given: dict[str, Any], simulate: Replay = replay) -> dict[str, Any]:
    """A vector's `expect`, computed from its `input` (`given`) and the bytes of its trace (`data`)."""
    trace = parse_trace(data)
    keep = parse_keep_map(given["keep"], trace) if "keep" in given else None
    result = simulate(trace, options_of(given["arguments"], given.get("options", ())), keep)
    layers = [asdict(layer) for layer in result.layers]
    return {
        "outcome": "result",
        "line": result.line(),
        "tokens": result.tokens,
        "picks": result.picks,
        "layers": layers,
    }


@dataclass
class VectorBuilder:
    assets: dict[str, bytes] = field(default_factory=dict)
    groups: dict[str, list[Vector]] = field(default_factory=lambda: defaultdict(list))

    def asset(self, name: str, data: bytes, repeat: list[list[int]] | None = None) -> dict[str, Any]:
        """Store a trace file, and return the fields by which a vector's `input` refers to it."""
        if self.assets.setdefault(f"{name}.q4rt", data) != data:
            raise ValueError(f"two assets are called {name}")
        return {"trace": f"{name}.q4rt"} | ({"repeat": repeat} if repeat else {})

    def random(
        self, name: str, layers: int, experts: int, top_m: int, tokens: int, times: int = 1, **style: Any
    ) -> dict[str, Any]:
        """Store a random trace, whose tokens are repeated `times` times when the case runs."""
        records = random_tokens(Random(name), layers, experts, top_m, tokens, **style)
        data = trace_bytes(records, experts, tokens=tokens * times)
        return self.asset(name, data, [[0, tokens, times]] if times > 1 else None)

    def result(
        self,
        group: str,
        name: str,
        rules: str,
        catches: str,
        trace: dict[str, Any],
        command: str,
        keep: str | None = None,
        misses: int | None = None,
        may_refuse: bool = False,
    ) -> None:
        """Add a vector with valid input. `misses`, if given, was worked out by hand, and the reference must agree."""
        words = command.split()
        given: dict[str, Any] = trace | {"arguments": words[:4]} | ({"keep": keep} if keep is not None else {})
        data = expanded(self.assets[trace["trace"]], trace.get("repeat"))
        expect = expectation(data, given | {"options": words[4:]})
        if may_refuse:
            expect["may_refuse"] = True
        if words[4:]:
            expect["line_without_options"] = expectation(data, given)["line"]
            given["options"] = words[4:]
        if misses is not None and misses != (counted := sum(layer["misses"] for layer in expect["layers"])):
            raise ValueError(f"{name}: the definition says {misses} misses, and the reference {counted}")
        self.groups[group].append(Vector(name, _rule_ids(rules), catches, given, expect))

    def refusal(
        self,
        name: str,
        rule: str,
        catches: str,
        trace: dict[str, Any],
        command: str = "12 0 0 0",
        names: Sequence[int] = (),
    ) -> None:
        expect = {"outcome": "refusal"} | ({"names": list(names)} if names else {})
        given = trace | {"arguments": command.split()}
        self.groups["refusal"].append(Vector(name, _rule_ids(f"{rule} refuse.says-why"), catches, given, expect))


def _rule_ids(rules: str) -> tuple[str, ...]:
    return tuple(f"cache.{rule}" for rule in rules.split())
