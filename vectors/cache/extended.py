"""Valid inputs that need more than the basics: large traces, policy names, options, footers and warnings."""

from functools import partial
from random import Random

from servecheck.reference.cache import Policy
from servecheck.spec.cache.layouts import (
    BASIC_EXPERTS,
    BASIC_LAYERS,
    BASIC_TOP_M,
    LARGE_EXPERTS,
    LARGE_LAYERS,
    LARGE_TOP_M,
)
from servecheck.vectors.cache.builder import VectorBuilder
from servecheck.vectors.cache.traces import keep_text, random_tokens, shuffled, trace_bytes
from servecheck.vectors.cache.valid import plain


def define(build: VectorBuilder) -> None:
    for section in _large, _options, _footers, _warnings:
        section(build)


def _large(build: VectorBuilder) -> None:
    case, random, rule = partial(build.result, "large"), Random("large"), "file.large-shapes"
    for layers in BASIC_LAYERS + 1, LARGE_LAYERS:
        trace = build.random(f"{layers}-layers", layers, 20, 10, 3, times=23)
        keep = keep_text([shuffled(random, range(20))[:17] for _ in range(layers)])
        case(f"{layers}-layers", rule, "a limit of 48 layers", trace, "12 0 0 0", keep if layers % 2 == 0 else None)
    for experts in BASIC_EXPERTS + 1, LARGE_EXPERTS:
        trace = build.random(f"{experts}-experts", 1, experts, 16, 200, skew=0.02)
        keep = keep_text([range(experts - 1, 100, -1)])
        case(f"{experts}-experts", rule, "a limit of 512 experts", trace, f"{experts // 3} 1 0.5 1")
        case(f"{experts}-experts-kept", rule, "at most 512 kept", trace, f"{experts // 3} 5 0 0", keep)
    for top_m in BASIC_TOP_M + 1, LARGE_TOP_M:
        trace = build.random(f"{top_m}-candidates", 1, 2 * top_m, top_m, 30, times=4, skew=0)
        case(f"{top_m}-candidates", rule, "a limit of 64 candidates", trace, "40 4 0 0")
        case(f"{top_m}-candidates-rerouted", rule, "low ranks never re-routed to", trace, "16 0 100 0")
    unpadded = keep_text([range(20), range(9, 30)], at_least=0)
    case("two-groups", "keep.own-length", "always reading 48 groups", plain(build), "13 0 0 0", unpadded)


def _options(build: VectorBuilder) -> None:
    case, trace = partial(build.result, "option"), plain(build)
    for policy in Policy:
        optional = "-" in policy.label
        rules = "command.policy-names command.options-offered" if optional else "command.policy-names"
        case(f"name-{policy.label}", rules, "a name read as 0", trace, f"15 {policy.label} 0 0", may_refuse=optional)
    rules = "command.options-applied command.options-offered"
    for name, command in (
        ("top-k-1", "10 0 2 0 --top-k 1"),
        ("top-k-8-rerouted", "12 0 0.5 2 --top-k 8"),
        ("top-k-8-near-pick", "12 3 0 0 --top-k 8"),
        ("top-k-8-inv-router", "12 4 0 0 --top-k 8"),
        ("top-k-8-belady", "12 5 0 0 --top-k 8"),
        ("top-k-18", "22 1 0.5 0 --top-k 18"),
        ("warmup-0", "14 0 0 0 --warmup 0"),
        ("warmup-199", "14 0 0 0 --warmup 199"),
        ("decay-half", "15 2 0 0 --decay 0.5"),
        ("decay-1", "15 2 0 0 --decay 1"),
        ("decay-rescales", "15 3 0 0 --decay 0.01"),
        ("window-13", "15 3 0 0 --window 13"),
        ("window-4", "15 3 0 0 --window 4"),
    ):
        case(name, rules, "a default still used where the option should apply", trace, command, may_refuse=True)
    rules, keep = "command.json-counts command.options-offered", keep_text([range(13), range(12, 32)])
    case("json", rules, "layers out of order", trace, "14 0 0 0 --json", may_refuse=True)
    catches = "unfilled or re-routed picks miscounted"
    case("json-rerouted", rules, catches, trace, "13 2 0.5 1 --json", keep, may_refuse=True)


def _footers(build: VectorBuilder) -> None:
    records = random_tokens(Random("footer"), 2, 24, 12, 90)
    top_6, top_10 = (build.asset(f"footer-{k}", trace_bytes(records, 24, top_k=k)) for k in (6, 10))
    build.result("valid", "footer-10", "file.token-count", "a footer read as part of a token", top_10, "12 0 0 0")
    build.result("option", "footer-6", "file.top-k", "a footer that is ignored", top_6, "12 0 0 0")
    rules, catches = "command.options-applied command.options-offered", "a footer that overrides the option"
    build.result("option", "top-k-over-footer", rules, catches, top_10, "12 0 0 0 --top-k 4", may_refuse=True)


def _warnings(build: VectorBuilder) -> None:
    case, silent = partial(build.result, "warning"), "printing figures without a warning"
    for name, rule, asset in (
        ("count-above-size", "cut-short", "count-81"),
        ("last-layer-missing", "cut-short", "half-token"),
        ("other-magic", "magic", "magic"),
        ("other-version", "magic", "version"),
    ):
        case(name, f"warn.{rule}", silent, {"trace": f"{asset}.q4rt"}, "14 0 0 0")
    case("no-top-k", "warn.default-top-k", silent, plain(build), "14 0 0 0")
    case("hidden-unfilled", "warn.hidden-unfilled", silent, plain(build), "12 0 0 0", keep_text([range(12)] * 2))
    case("belady-rerouted", "warn.no-bound", silent, plain(build), "14 5 0.5 0")
