"""`servecheck cache replay`."""

import argparse
import json
from pathlib import Path

from servecheck.reference.cache import KeepMap, Options, Trace, read_keep_map, read_trace, replay
from servecheck.reference.cache.options import parse_decimal, parse_integer, parse_policy
from servecheck.spec.cache.constants import DEFAULT_DECAY, DEFAULT_TOP_K, DEFAULT_WARMUP, DEFAULT_WINDOW, Policy
from servecheck.terminal import warn

SUMMARY = "Replay a trace through one cache a layer. Prints misses per token and the hit rate."
NO_KEEP_MAP = "NONE"
HELP = {
    "top_j": "The best candidates that get the bonus even when they are not cached.",
    "top_k": "The model's picks a token.",
    "warmup": "Tokens that are replayed but not counted.",
    "decay": "What a score keeps from one token to the next.",
    "window": "Candidates that near-pick credits.",
    "threads": "Threads across layers; by default one a core.",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("servecheck cache replay", description=SUMMARY, allow_abbrev=False)
    parser.add_argument("trace", metavar="TRACE", help="A Q4RT file.")
    parser.add_argument("keep", metavar="KEEP", help=f"A keep map, or {NO_KEEP_MAP}.")
    parser.add_argument("capacity", metavar="CAPACITY", help="Experts in each layer's cache.")
    parser.add_argument("policy", metavar="POLICY", help=", ".join(f"{each.label} or {each.value}" for each in Policy))
    parser.add_argument("bonus", metavar="LAMBDA", help="The bonus for cached experts; 0 leaves routing alone.")
    parser.add_argument("top_j", metavar="TOP_J", help=HELP["top_j"])
    defaults = {"top_k": DEFAULT_TOP_K, "warmup": DEFAULT_WARMUP, "decay": DEFAULT_DECAY, "window": DEFAULT_WINDOW}
    for name, default in defaults.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, default=str(default), metavar="N", help=f"{HELP[name]} Default: {default}.")
    parser.add_argument("--threads", type=int, metavar="N", help=HELP["threads"])
    parser.add_argument("--no-simd", action="store_true", help="Use the portable code. The result is the same.")
    parser.add_argument("--json", action="store_true", help="Print integer counts for each layer instead.")
    return parser


def open_trace(path: str) -> Trace:
    trace = read_trace(path)
    for warning in trace.warnings:
        warn(warning)
    return trace


def open_keep_map(path: str, trace: Trace) -> KeepMap | None:
    if path == NO_KEEP_MAP or (path.upper() == NO_KEEP_MAP and not Path(path).exists()):
        return None
    return read_keep_map(path, trace)


def warn_of_unranked_picks(trace: Trace, top_k: int) -> None:
    if trace.ids_only and top_k < trace.top_m:
        warn(f"{trace.name}: using the first {top_k} of {trace.top_m} picks, which an ids-only trace may not rank")


def main(arguments: list[str]) -> int:
    given = _parser().parse_intermixed_args(arguments)
    options = Options(
        parse_integer(given.capacity, "the capacity"),
        parse_policy(given.policy),
        parse_decimal(given.bonus, "lambda"),
        parse_integer(given.top_j, "top-j"),
        top_k=parse_integer(given.top_k, "--top-k"),
        warmup=parse_integer(given.warmup, "--warmup"),
        decay=parse_decimal(given.decay, "--decay"),
        window=parse_integer(given.window, "--window"),
    )
    trace = open_trace(given.trace)
    result = replay(trace, options, open_keep_map(given.keep, trace), threads=given.threads, simd=not given.no_simd)
    warn_of_unranked_picks(trace, options.top_k)
    for warning in result.warnings:
        warn(warning)
    if given.json:
        print(json.dumps(result.to_json() | {"warnings": [*trace.warnings, *result.warnings]}))
    else:
        print(result.line())
    return 0
