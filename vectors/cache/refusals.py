"""Inputs that must be refused. Each has one defect."""

from random import Random
from typing import Any

from servecheck.reference.cache import Record
from servecheck.spec.cache.layouts import DEFAULT_WARMUP, HEADER
from servecheck.vectors.cache.builder import VectorBuilder
from servecheck.vectors.cache.traces import keep_text, random_tokens, trace_bytes

LAYERS, EXPERTS, TOP_M, TOKENS = 3, 24, 18, 70
_VALID_TOKEN = random_tokens(Random("refusals"), LAYERS, EXPERTS, TOP_M, 1)[0]


def define(build: VectorBuilder) -> None:
    for section in _header, _records, _keep, _arguments:
        section(build)


def _repeated_token(build: VectorBuilder, name: str, length: int = TOKENS, **header: Any) -> dict[str, Any]:
    """A trace that repeats one valid token `length` times."""
    return build.asset(name, trace_bytes([_VALID_TOKEN], EXPERTS, **{"tokens": length, **header}), [[0, 1, length]])


def _header(build: VectorBuilder) -> None:
    whole = trace_bytes([_VALID_TOKEN], EXPERTS)
    build.refusal("no-trace", "refuse.header", "an unchecked open", {"trace": None})
    build.refusal("empty-trace", "refuse.header", "an unchecked read", build.asset("empty", b""))
    build.refusal("half-header", "refuse.header", "a short read", build.asset("short", whole[: HEADER.sizeof() - 1]))
    for field, name in ("layers", "no-layers"), ("top_m", "no-candidates"), ("experts", "no-experts"):
        data = trace_bytes([[Record(range(10), [0.0] * 10)]] * TOKENS, EXPERTS, **{field: 0})
        trace = build.asset(name, data)
        build.refusal(name, "refuse.header", "a division by zero, or 100% hits", trace)
    for top_m in 8, 9:
        trace = build.random(f"top-{top_m}", 1, 24, top_m, 70)
        build.refusal(f"top-{top_m}", "refuse.few-candidates", "misses counted for picks that do not exist", trace)
    for name, trace in (
        ("header-alone", build.asset("header", whole[: HEADER.sizeof()])),
        ("only-warm-up", _repeated_token(build, "warm-up-only", DEFAULT_WARMUP)),
        ("count-within-warm-up", _repeated_token(build, "count-10", tokens=10)),
        ("cut-within-warm-up", _repeated_token(build, "cut-early", DEFAULT_WARMUP, tokens=TOKENS)),
    ):
        build.refusal(name, "refuse.only-warm-up", "a hit rate reported for no tokens", trace)


def _damaged(build: VectorBuilder, name: str, token: int, layer: int, record: Record) -> dict[str, Any]:
    """A trace that is valid except for this one record."""
    bad = [record if each == layer else valid for each, valid in enumerate(_VALID_TOKEN)]
    repeat = [[0, 1, token], [1, 1, 1], [0, 1, TOKENS - token - 1]]
    return build.asset(name, trace_bytes([_VALID_TOKEN, bad], EXPERTS, tokens=TOKENS), repeat)


def _records(build: VectorBuilder) -> None:
    last, unchecked = TOP_M - 1, "validation that skips some tokens, layers or ranks"
    for name, rule, token, layer, rank, value, command in (
        ("id-equals-experts", "id-range", 66, 1, 3, EXPERTS, "12 0 0 0"),
        ("id-first-in-file", "id-range", 0, 0, 0, 300, "12 5 0 0"),
        ("id-last-in-file", "id-range", TOKENS - 1, 2, last, 0xFFFF, "12 0 0 0"),
        ("id-in-resident-layer", "id-range", 17, 1, 4, 256, "24 0 0 0"),
        ("repeated-pick", "repeated-id", 66, 1, 6, _VALID_TOKEN[1].ids[5], "12 0 0 0"),
        ("repeated-in-warm-up", "repeated-id", 0, 0, 9, _VALID_TOKEN[0].ids[0], "12 1 0 0"),
        ("repeated-spare", "repeated-id", TOKENS - 1, 2, last, _VALID_TOKEN[2].ids[11], "12 0 0 0"),
        ("repeated-first-and-last", "repeated-id", 30, 1, last, _VALID_TOKEN[1].ids[0], "12 0 0.5 0"),
    ):
        ids = [value if each == rank else valid for each, valid in enumerate(_VALID_TOKEN[layer].ids)]
        trace = _damaged(build, name, token, layer, _VALID_TOKEN[layer]._replace(ids=ids))
        build.refusal(name, f"refuse.{rule}", unchecked, trace, command, (token, layer, value))
    zeros = _damaged(build, "zero-record", 65, 2, Record([0] * TOP_M, [0.0] * TOP_M))
    build.refusal("all-zeros", "refuse.repeated-id", "a broken capture counted as hits", zeros, names=(65, 2, 0))

    for name, token, layer, rank, logit, command in (
        ("nan-rerouted", 66, 1, 5, float("nan"), "12 0 0.5 0"),
        ("nan-inv-router", 3, 0, last, float("nan"), "12 4 0 0"),
        ("infinity-first", 0, 0, 0, float("inf"), "12 1 0.5 0"),
        ("infinity-last", TOKENS - 1, 2, last, float("-inf"), "12 4 0 0"),
        ("ascending-second", 66, 1, 1, 1.0, "12 4 0 0"),
        ("ascending-last", 20, 2, last, -15.5, "12 5 0.5 0"),
    ):
        logits = [logit if each == rank else -float(each) for each in range(TOP_M)]
        trace = _damaged(build, name, token, layer, _VALID_TOKEN[layer]._replace(logits=logits))
        build.refusal(name, "refuse.logits", unchecked, trace, command)


def _keep(build: VectorBuilder) -> None:
    trace, valid = _repeated_token(build, "steady"), range(14)
    text = keep_text([valid] * LAYERS)
    for name, rule, keep in (
        ("missing", "file", None),
        ("empty", "file", ""),
        ("a-group-short", "file", keep_text([valid] * (LAYERS - 1), 0)),
        ("an-id-short", "file", keep_text([valid] * LAYERS, 0).removesuffix(" 13\n")),
        ("words", "file", text.replace(" 7 ", " seven ", 1)),
        ("commas", "file", text.replace(" ", ",")),
        ("fraction", "file", text.replace(" 7 ", " 7.5 ", 1)),
        ("negative-count", "file", "-1\n" + text),
        ("id-equals-experts", "ids", keep_text([valid, valid, [*valid, EXPERTS]])),
        ("id-wraps", "ids", keep_text([[0x10000 + 20, *valid]])),
        ("id-negative", "ids", keep_text([valid, [*valid, -1]])),
        ("id-repeated", "ids", keep_text([valid, valid, [*valid, 0]])),
    ):
        build.refusal(f"keep-{name}", f"refuse.keep-{rule}", "a keep map ignored or misread", trace | {"keep": keep})


def _arguments(build: VectorBuilder) -> None:
    trace = _repeated_token(build, "steady")
    for name, capacity in ("9", 9), ("0", 0), ("negative", -12):
        build.refusal(f"capacity-{name}", "refuse.capacity", "no room for a token's picks", trace, f"{capacity} 0 0 0")
    for name, command in (
        ("five-arguments", "12 0 0"),
        ("capacity-with-unit", "12k 0 0 0"),
        ("policy-6", "12 6 0 0"),
        ("policy-negative", "12 -1 0 0"),
        ("policy-unknown", "12 nonesuch 0 0"),
        ("lambda-comma", "12 0 0,5 0"),
        ("lambda-nan", "12 0 nan 0"),
        ("lambda-infinite", "12 0 inf 0"),
        ("top-j-fraction", "12 0 0.5 1.5"),
        ("top-j-word", "12 0 0.5 two"),
    ):
        build.refusal(name, "refuse.arguments", "parsing with atoi or atof, which report no errors", trace, command)
