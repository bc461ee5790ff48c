"""Valid traces of up to 48 layers, 512 experts and 64 candidates, run with only the six positional arguments."""

from collections.abc import Iterable, Sequence
from functools import partial
from random import Random
from typing import Any

from servecheck.reference.cache import Policy, Record
from servecheck.spec.cache.layouts import BASIC_EXPERTS, BASIC_LAYERS, BASIC_TOP_M, DEFAULT_WARMUP
from servecheck.vectors.cache.builder import VectorBuilder
from servecheck.vectors.cache.near_ties import CAPACITY, near_tie_trace
from servecheck.vectors.cache.traces import keep_text, random_tokens, shuffled, trace_bytes

SCORED = Policy.EMA, Policy.NEAR_PICK, Policy.INV_ROUTER
POLICY_RULES = {
    Policy.LRU: "evict.lru",
    Policy.LFU: "evict.lfu",
    Policy.EMA: "score.ema evict.score",
    Policy.NEAR_PICK: "score.near-pick evict.score",
    Policy.INV_ROUTER: "score.inv-router evict.score",
    Policy.BELADY: "evict.belady",
}


def define(build: VectorBuilder) -> None:
    for section in _counted_by_hand, _policies, _routing, _keep, _file, _numbers, _long:
        section(build)


def plain(build: VectorBuilder) -> dict[str, Any]:
    return build.random("plain", 2, 32, 20, 200)


def _from_picks(
    build: VectorBuilder, name: str, *tokens: Iterable[int], warmup: int = DEFAULT_WARMUP
) -> dict[str, Any]:
    """A trace of one layer with 40 experts, whose tokens pick the given ids. The first is repeated `warmup` times."""
    records = [[Record(list(ids), [0.0] * 10)] for ids in tokens]
    data = trace_bytes(records, 40, tokens=warmup + len(records) - 1)
    return build.asset(name, data, [[0, 1, warmup], [1, len(records) - 1, 1]])


def _counted_by_hand(build: VectorBuilder) -> None:
    case = partial(build.result, "valid")
    first, second, third, eight = range(10), range(10, 20), range(20, 30), range(2, 10)
    same = _from_picks(build, "same", first, first)
    case("all-hits", "command.line command.ends", "a wrong output format", same, "10 0 0 0", misses=0)
    swap = _from_picks(build, "swap", first, second, first)
    case("all-misses", "evict.capacity", "a cache that is too large", swap, "10 0 0 0", misses=20)
    case("one-short", "evict.capacity", "a capacity off by one", swap, "19 0 0 0", misses=11)
    case("just-fits", "evict.capacity", "eviction from a cache with room", swap, "20 0 0 0", misses=10)
    edge = _from_picks(build, "warm-up", first, second, [*range(10, 17), 0, 1, 2], third, warmup=DEFAULT_WARMUP - 1)
    case("warm-up-edge", "count.warm-up", "a warm-up off by one", edge, "10 0 0 0", misses=13)
    one = _from_picks(build, "one", first, second)
    case("one-counted-token", "count.warm-up", "dividing by the wrong number of tokens", one, "10 0 0 0", misses=10)
    apart = [[Record(ids, [0.0] * 10) for ids in token] for token in ((first, first), (second, range(7, 17)))]
    summed = build.asset("summed", trace_bytes(apart, 40, tokens=0), [[0, 1, DEFAULT_WARMUP], [1, 1, 1]])
    case("two-layers", "count.figures", "misses averaged over the layers", summed, "10 0 0 0", misses=17)
    late = _from_picks(build, "late-hit", first, [20, *range(9)], [21, 22, *range(8)])
    for policy in Policy:
        catches = "evicting an expert that the same token also picks"
        case(f"picks-stay-{policy.label}", "evict.picks-stay", catches, late, f"10 {policy.value} 0 0", misses=3)
    pair = _from_picks(
        build, "pair", first, [21, 20, *eight], first, [21, *range(9)], [22, 23, *eight], first, [23, *range(9)]
    )
    for policy in Policy.LFU, *SCORED:
        rule = POLICY_RULES[policy].split()[-1]
        catches = "an eviction tie broken by rank or by cache slot instead of by name"
        case(f"lowest-name-{policy.label}", rule, catches, pair, f"11 {policy.value} 0 0", misses=6)
    cold = _from_picks(build, "cold", first, second, third)
    case("resident", "count.resident", "misses counted although all experts fit", cold, "40 0 0 0", misses=0)
    case("resident-with-room", "count.resident", "== instead of >= for 'all fit'", cold, "1000 5 0 0", misses=0)
    case("resident-vast-cache", "count.resident", "a 16-bit capacity", cold, "65546 1 0 0", misses=0)
    case("almost-resident", "count.resident", "'all experts fit' off by one", cold, "39 0 0 0", misses=20)
    seven, none = keep_text([[*range(7), *range(30, 40)]]), keep_text([range(20, 40)])
    case("unfilled", "count.unfilled", "unfilled picks not counted as misses", swap, "10 0 0 0", seven, misses=13)
    case("no-candidates", "count.unfilled", "reading an empty record", swap, "10 4 0.5 1", none, misses=20)
    case("resident-unfilled", "count.resident", "pruned experts counted", swap, "17 0 0 0", seven, misses=0)
    case("keeps-one", "count.resident", "a short group ignored", swap, "10 0 0 0", keep_text([[3]]), misses=0)


def _file(build: VectorBuilder) -> None:
    case = partial(build.result, "valid")
    case("layers", "file.layout count.figures", "layers mixed up", build.random("layers", 5, 20, 12, 90), "13 0 0 0")
    records = random_tokens(Random("counts"), 2, 24, 10, 80)

    def trace(name: str, cut: int | None = None, extra: bytes = b"", **header: Any) -> dict[str, Any]:
        return build.asset(name, trace_bytes(records, 24, **header)[:cut] + extra)

    for name, rule, catches, given in (
        ("count-below-size", "token-count", "the header's token count ignored", trace("count-70", tokens=70)),
        ("count-one-below", "token-count", "a count off by one", trace("count-79", tokens=79)),
        ("bytes-after-the-end", "token-count", "bytes after the end read", trace("junk", extra=b"\xff" * 203)),
        ("count-zero", "count-zero", "a token count of 0 read as no tokens", trace("count-0", tokens=0)),
        ("count-above-size", "cut-short", "reading past the end", trace("count-81", tokens=81)),
        ("count-far-above-size", "cut-short", "a 16-bit token count", trace("count-65606", tokens=65606)),
        ("last-byte-missing", "cut-short", "header bytes counted as records", trace("one-byte-short", -1)),
        ("last-layer-missing", "cut-short", "half a token replayed", trace("half-token", -40, tokens=0)),
        ("other-magic", "any-magic", "refusing another recorder's file", trace("magic", magic=b"MOE\0")),
        ("other-version", "any-magic", "refusing another version", trace("version", version=7)),
    ):
        case(name, f"file.{rule}", catches, given, "14 0 0 0")

    deep = build.random("48-layers", BASIC_LAYERS, 24, 12, 7, times=11)
    case("48-layers", "count.figures file.basic-shapes", "figures summed in float32", deep, "11 0 0 0")
    random = Random("48 groups")
    groups = keep_text([shuffled(random, range(24))[: 11 + layer % 12] for layer in range(BASIC_LAYERS)])
    case("48-groups", "file.basic-shapes keep.filter", "the last group not read", deep, "12 1 0.5 1", groups)
    broad = build.random("512-experts", 1, BASIC_EXPERTS, BASIC_TOP_M, 220, skew=0.1)
    for policy, capacity in zip(Policy, (300, 256, 130, 64, 33, 100), strict=True):
        rules, command = f"file.basic-shapes {POLICY_RULES[policy]}", f"{capacity} {policy.value} 0 0"
        case(f"512-experts-{policy.label}", rules, "ids or cache slots stored in 8 bits", broad, command)
    case("64-candidates", "file.basic-shapes route.bonus", "low ranks never re-routed to", broad, "40 0 50 0")
    backwards = keep_text([range(BASIC_EXPERTS - 1, -1, -1)])
    case("512-kept", "file.basic-shapes keep.order", "keep map positions in 8 bits", broad, "25 0 0 0", backwards)

    bad_logits = [
        [Record(ids, [float("nan"), 1, 2, float("inf"), *logits[4:]]) for ids, logits in token] for token in records
    ]
    unused = build.asset("bad-logits", trace_bytes(bad_logits, 24))
    for policy in Policy.LRU, Policy.LFU, Policy.EMA, Policy.BELADY:
        catches = "checking, or sorting by, logits that the run does not use"
        case(f"unused-logits-{policy.label}", "refuse.only-used-logits", catches, unused, f"14 {policy.value} 0 0")


def _policies(build: VectorBuilder) -> None:
    case = partial(build.result, "valid")
    even, windowed = build.random("even", 2, 26, 10, 250, skew=0), build.random("window", 1, 80, 56, 300, skew=0.1)
    for policy, rules in POLICY_RULES.items():
        label, number = policy.label, policy.value
        case(label, rules, "a wrong eviction order", plain(build), f"15 {number} 0 0")
        case(f"{label}-ties", rules, "a wrong tie-break", even, f"17 {number} 0 0")
        # Belady's tie-break affects the counts only with re-routing, so this case names Belady's rule first.
        rules = f"{rules} evict.rerouted-picks" if policy is Policy.BELADY else f"evict.rerouted-picks {rules}"
        case(f"{label}-rerouted", rules, "using picks from before re-routing", plain(build), f"14 {number} 0.3 1")
    for capacity in 20, 35, 50:
        case(f"near-pick-window-{capacity}", "score.near-pick", "a wrong window", windowed, f"{capacity} 3 0 0")
    case("inv-router-all-ranks", "score.inv-router", "no credit for ranks past the 48th", windowed, "35 4 0 0")
    eleven = build.random("11-candidates", 1, 24, 11, 250, skew=0.1)
    case("near-pick-one-spare", "score.near-pick", "a wrong divisor in the credit", eleven, "15 3 0 0")
    case("one-spare", "route.bonus", "no re-routing with k + 1 candidates", eleven, "15 0 2 0")
    case("no-spares", "route.natural", "reading past the candidates", even, "14 0 2 1")


def _routing(build: VectorBuilder) -> None:
    case, trace = partial(build.result, "valid"), plain(build)
    case("lambda-zero", "route.natural", "TOP_J acting without a bonus", trace, "14 0 0.0 3")
    bonuses = {"small": "0.01", "half": "0.5", "exponent": "2.5e-1", "above-one": "1.75", "vast": "1000"}
    for name, bonus in bonuses.items():
        case(f"lambda-{name}", "route.bonus", "a wrong bonus, or λ misread or capped", trace, f"12 0 {bonus} 0")
    for top_j in 1, 2, 5, 9, 10, 11, 64, 300:
        case(f"top-j-{top_j}", "route.top-j", "TOP_J off by one, capped or added twice", trace, f"12 0 1.5 {top_j}")
    ties = build.random("ties", 1, 32, 24, 200, logits="ties")
    for name, command in ("half", "13 0 0.5 0"), ("one", "12 0 1 2"):
        case(f"steered-ties-{name}", "route.ties", "an unstable sort, or ties broken by id", ties, command)
    case("ties-unsteered", "route.natural", "reordering equal logits", ties, "13 0 0 0")
    case("lambda-minute", "route.float32", "a tiny bonus not rounded to float32", ties, "13 0 1e-9 0")
    case("negative-lambda", "command.below-zero", "a negative λ that steers", trace, "14 0 -0.5 1", may_refuse=True)
    case("negative-top-j", "command.below-zero", "an unsigned TOP_J", trace, "14 0 0.5 -1", may_refuse=True)


def _keep(build: VectorBuilder) -> None:
    case, trace, random = partial(build.result, "valid"), plain(build), Random("keep")
    orders: list[Sequence[int]] = [shuffled(random, range(32)) for _ in range(2)]
    most, half = ([sorted(order[:count]) for order in orders] for count in (25, 17))
    for policy, rules in POLICY_RULES.items():
        label, number = policy.label, policy.value
        catches = "using ranks or logits from before the keep map was applied"
        case(f"keep-{label}", f"keep.filter {rules}", catches, trace, f"14 {number} 0 0", keep_text(most))
        catches, command = "mishandling a record that has k or fewer candidates left", f"12 {number} 0.4 2"
        case(f"keep-few-{label}", f"keep.filter count.unfilled {rules}", catches, trace, command, keep_text(half))
    case("keep-rerouted", "keep.filter route.bonus", "pruned logits in use", trace, "12 0 0.5 3", keep_text(most))
    sparse = build.random("sparse", 1, 120, 12, 400, skew=0)
    for policy in Policy:
        catches = "not advancing the time or the weight when a token has no candidate left"
        rules, keep = f"keep.filter {POLICY_RULES[policy]}", keep_text([range(0, 120, 8)])
        case(f"keep-sparse-{policy.label}", rules, catches, sparse, f"10 {policy.value} 0 0", keep)
    for policy, bonus in (Policy.LRU, 0), (Policy.LFU, 0), (Policy.BELADY, 0.5):
        command = f"13 {policy.value} {bonus} 0"
        case(f"keep-order-{policy.label}", "keep.order", "ties broken by id", trace, command, keep_text(orders))
    case("keep-all", "keep.count-zero", "count 0 keeping none", trace, "13 0 0 0", keep_text([]))
    case("keep-second-only", "keep.count-zero", "a stop at an empty group", trace, "13 0 0 0", keep_text([[], most[1]]))
    case("keep-first-only", "keep.count-zero", "a group reused for count 0", trace, "13 0 0 0", keep_text([most[0]]))
    mixed = keep_text([orders[0][:13], orders[1][:14]])
    case("one-layer-resident", "count.resident count.figures", "resident layers left out", trace, "13 0 0 0", mixed)
    text = keep_text(most)
    for name, spaced in (
        ("one-line", " ".join(text.split())),
        ("one-a-line", "\n".join(text.split()) + "\n"),
        ("crlf-and-tabs", "\r\n  " + text.replace(" ", " \t").replace("\n", "\r\n\r\n")),
    ):
        case(f"keep-{name}", "keep.white-space", "assuming one line per layer", trace, "13 0 0 0", spaced)
    extra = keep_text([*most, [40, 41, 41], [1]], 50)
    case("keep-extra-groups", "keep.extra-groups", "checking unused groups", trace, "13 0 0 0", extra)


def _numbers(build: VectorBuilder) -> None:
    case = partial(build.result, "valid")
    for kind, catches in (
        ("negative", "the sign of a logit lost"),
        ("mixed", "logits compared as integers"),
        ("close", "the low bits of a logit lost"),
        ("huge", "the highest exponents misread"),
        ("subnormal", "subnormals flushed or misread"),
        ("tiny", "a jump in value between subnormal and normal fp16"),
        ("wide", "a wrong exponent"),
        ("zeros", "zero misread, or -0 taken as less than 0"),
    ):
        trace = build.random(kind, 1, 26, 16, 200, logits=kind, skew=0.1)
        case(f"{kind}-logits-rerouted", "file.fp16", catches, trace, f"12 0 {'0.0009' if kind == 'zeros' else '0.6'} 0")
        case(f"{kind}-logits-scored", "file.fp16", catches, trace, "15 4 0 0")
    brink = build.random("brink", 1, 26, 14, 120, logits="brink")
    case("bonus-floor", "route.spread-floor", "a minimum spread that is off by 0.05%", brink, "12 0 1 0")
    tiny = build.random("tiny", 1, 26, 16, 200, logits="tiny", skew=0.1)
    case("bonus-floor-scaled", "route.spread-floor", "the minimum spread misapplied", tiny, "12 0 0.2 0")
    tenths = build.random("tenths", 1, 26, 18, 200, logits="tenths")
    for tenth in 1, 3, 7:
        case(f"float32-bonus-{tenth}", "route.float32", "float64, or a fused multiply-add", tenths, f"12 0 0.{tenth} 0")

    # In float32, 0.3 x 100 is just above 30, so a cached runner-up beats the last pick. In float64 they only tie.
    steps = [100.0, *[0.0] * 9, *[-30.0] * 4]
    hundred = [[Record(ids, steps)] for ((ids, _),) in random_tokens(Random("hundred"), 1, 24, 14, 100)]
    trace = build.asset("hundred", trace_bytes(hundred, 24))
    case("float32-lambda", "route.float32", "λ kept in float64", trace, "12 0 0.3 0")

    def near_ties(name: str, rule: str, catches: str, policies: Sequence[Policy], **how: Any) -> None:
        trace = build.asset(name, *near_tie_trace(policies[0], **{"start": 4000, "ties": 30, "top_m": 17, **how}))
        for policy in policies:
            suffix = f"-{policy.label}" if len(policies) > 1 else ""
            case(name + suffix, rule, catches, trace, f"{CAPACITY} {policy.value} 0 0")

    near_ties("equal-scores", "evict.score", "no tie-break by the last pick", SCORED, top_m=10, stagger=True)
    near_ties("last-bit-ema", "score.arithmetic", "float32, or multiplying old scores", [Policy.EMA], top_m=10)
    near_ties("last-bit-near-pick", "score.arithmetic", "float32, or reordered arithmetic", [Policy.NEAR_PICK], ties=60)
    near_ties("last-bit-inv-router", "score.arithmetic", "a division in float64", [Policy.INV_ROUTER], ties=60)
    for policy in Policy.NEAR_PICK, Policy.INV_ROUTER:
        name = f"unfused-{policy.label}"
        near_ties(name, "score.arithmetic", "a fused multiply-add", [policy], ties=60, stagger=True)
    near_ties("credit-floor", "score.spread-floor", "a wrong minimum spread", [Policy.INV_ROUTER], logits="faint")
    near_ties("rescale-moment", "score.rescale", "rescaling at the wrong token", SCORED, top_m=10, start=22_880)


def _long(build: VectorBuilder) -> None:
    trace = build.random("long", 1, 22, 12, 125, times=800, skew=1.2)
    for policy in Policy:
        rule, catches = "count.long-traces", "16-bit times or counts, or too small a value for 'never again'"
        if policy in SCORED:
            rule, catches = "score.rescale", "scores that overflow, or are rescaled in part"
        build.result("valid", f"long-{policy.label}", rule, catches, trace, f"13 {policy.value} 0 0")
