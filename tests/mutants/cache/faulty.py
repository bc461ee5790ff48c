"""Faulty and legal simulators. Each is the real command line over the Python model, with one piece of source replaced.

python faulty.py NAME TRACE KEEP CAPACITY POLICY LAMBDA TOP_J
python faulty.py NAME plan TRACE ...
"""

# ruff: noqa: E501

import sys
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[3]))

from tests.mutants.patching import import_patched, patched


class Fault(NamedTuple):
    rule: str
    module: str
    old: str
    new: str


def _faults(module, *rows):
    return {name: Fault(rule and f"cache.{rule}", module, old, new) for name, rule, old, new in rows}


OPEN = "trace = open_trace(path)"
REFUSE = "raise InputError('refused')"
MODEL, TRACE, RECORDS, KEEP, OPTIONS, RESULT = (
    f"reference/cache/{name}.py" for name in ("model", "q4rt/trace", "q4rt/records", "keep", "options", "result")
)
COMMAND = "commands/cache/replay.py"
POOL_MODEL, POOLS, PICKS, ROUTES = (
    f"reference/cache/{name}.py" for name in ("pool_model", "pools", "picks", "importing/routes")
)
CHECK = "options.for_trace(trace, keep)\n"
PRINT = "print(result.line())"
VALUES = "Record(values[: self.top_m], values[self.top_m :])"


def _logits(expression):
    return f"Record(values[: self.top_m], [{expression} for z in values[self.top_m :]])"


FAULTS = {
    **_faults(
        "spec/cache/layouts.py",
        ("count-ignored", "file.token-count", "min(context.header.tokens or held, held)", "held"),
        ("count-zero-is-empty", "file.count-zero", "context.header.tokens or held", "context.header.tokens"),
        ("footer-ignored", "file.top-k", "this.header.tokens == this.tokens", "False"),
    ),
    **_faults(
        TRACE,
        ("cut-file-refused", "file.cut-short", "if tokens > MAX_TOKENS", "if header.tokens > tokens"),
        ("magic-refused", "file.any-magic", "if tokens > MAX_TOKENS", "if wrong_magic"),
        ("256-experts-at-most", "file.basic-shapes", "MAX_DIMENSION = 0xFFFF", "MAX_DIMENSION = 256"),
        ("512-experts-at-most", "file.large-shapes", "MAX_DIMENSION = 0xFFFF", "MAX_DIMENSION = 512"),
        ("no-layers-divides", "refuse.header", "if not 0 < count", "if not 0 < 1 / layers * count or not 0 < count"),
        ("silent-cut", "warn.cut-short", "elif len(data) > end and not header.tokens", "elif False"),
        ("silent-magic", "warn.magic", "if (header.magic, header.version) != (MAGIC, FORMAT_VERSION)", "if False"),
    ),
    **_faults(
        RECORDS,
        ("layer-major", "file.layout", "token * self.layers + layer", "layer * self.tokens + token"),
        ("subnormals-flushed", "file.fp16", VALUES, _logits("z * (abs(z) >= 2**-14)")),
        ("negatives-clamped", "file.fp16", VALUES, _logits("max(z, 0.0)")),
        ("id-equal-to-experts", "refuse.id-range", "expert < experts", "expert <= experts"),
        ("only-picks-in-range", "refuse.id-range", "if not 0 <= expert", "if rank < 10 and not 0 <= expert"),
        ("only-picks-distinct", "refuse.repeated-id", "if expert in seen", "if rank < 10 and expert in seen"),
        ("infinity-accepted", "refuse.logits", "not isfinite(logit)", "logit != logit"),
        ("ascent-accepted", "refuse.logits", "if rank and logit >", "if False and logit >"),
        ("logits-always-checked", "refuse.only-used-logits", "if check_logits else", "if True else"),
        ("plan-guesses-10-picks", "plan.top-k", "self.top_k if given is None", "(self.top_k or 10) if given is None"),
        ("no-place-named", "refuse.says-why", "token {token}, layer {layer}: {fault}", "bad record"),
    ),
    **_faults(
        KEEP,
        ("keep-sorted", "keep.order", "return tuple(groups)", "return tuple(map(sorted, groups))"),
        ("count-zero-keeps-none", "keep.count-zero", " and len(keep[layer])", ""),
        ("spaces-only", "keep.white-space", 'r"\\S+"', 'r"[^ \\n]+"'),
        ("extra-groups-read", "keep.extra-groups", "    check_keep_map(groups,", f"    if ' 41 41' in text: {REFUSE}\n    check_keep_map(groups,"),
        ("48-groups-wanted", "keep.own-length", "    groups = []", f"    groups = []\n    if len(text.split()) < 48: {REFUSE}"),
        ("short-group-accepted", "refuse.keep-file", "if len(groups[-1]) < count", "if False"),
        ("repeated-keep-id", "refuse.keep-ids", "if expert in seen", "if False"),
    ),
    **_faults(
        MODEL,
        ("logits-keep-their-ranks", "keep.filter", "[record.logits[rank] for rank in ranks]", "record.logits[: len(ranks)]"),
        ("ties-sorted-by-id", "route.natural", "return ids[:top_k]", "return [e for _, e in sorted(zip((-z for z in logits), ids))][:top_k]"),
        ("spread-to-first-spare", "route.bonus", "logits[top_k - 1]", "logits[top_k]"),
        ("bonus-floor-higher", "route.spread-floor", "spread(logits[0], logits[top_k - 1])", "max(1.001e-4, spread(logits[0], logits[top_k - 1]))"),
        ("top-j-inclusive", "route.top-j", "rank < self.options.top_j", "rank <= self.options.top_j"),
        ("ties-to-higher-rank", "route.ties", "(-steered[rank], rank)", "(-steered[rank], -rank)"),
        ("fused-bonus", "route.float32", "bonus = f32(f32(", "bonus = (f32("),
        ("lambda-in-float64", "route.float32", "f32(self.options.bonus)", "self.options.bonus"),
        ("sum-in-float64", "route.float32", "f32(logit + bonus)", "logit + bonus"),
        ("one-slot-more", "evict.capacity", "- self.options.capacity)", "- self.options.capacity - 1)"),
        ("picks-evicted", "evict.picks-stay", "self.cached.difference(picks)", "self.cached & self.last_used.keys()"),
        ("lru-highest-name", "evict.lru", "return self.last_used[expert], expert", "return self.last_used[expert], -expert"),
        ("lfu-ignores-time", "evict.lfu", "self.uses[expert], self.last_used[expert]", "self.uses[expert]"),
        ("score-ignores-time", "evict.score", "self.score[expert], self.last_used[expert]", "self.score[expert]"),
        ("belady-highest-name", "evict.belady", 'float("-inf"), expert', 'float("-inf"), -expert'),
        ("ema-credits-natural-picks", "evict.rerouted-picks", "(expert, 1.0) for expert in picks", "(expert, 1.0) for expert in ids[:top_k]"),
        ("decay-0.991", "score.ema", "1.0 / self.options.decay", "1.0 / 0.991"),
        ("window-47", "score.near-pick", "ids[: self.options.window]", "ids[: self.options.window - 1]"),
        ("no-natural-credit", "score.inv-router", "(1.0 if rank < top_k else 0.0)", "0.0"),
        ("credit-floor-higher", "score.spread-floor", "span = spread(logits[0], logits[-1])", "span = max(1.0001e-4, spread(logits[0], logits[-1]))"),
        ("credit-in-float32", "score.arithmetic", "else NEAR_CREDIT", "else f32(NEAR_CREDIT)"),
        ("division-in-float64", "score.arithmetic", "f32(f32(logits[rank]", "(f32(logits[rank]"),
        ("weight-divided", "score.arithmetic", "*= 1.0 / self.options.decay", "/= self.options.decay"),
        ("fused-score", "score.arithmetic", "self.score[expert] += credit * self.weight", "from fractions import Fraction as F; self.score[expert] = float(F(self.score[expert]) + F(credit) * F(self.weight))"),
        ("no-rescale", "score.rescale", "self.weight > RESCALE_ABOVE", "False"),
        ("rescale-a-token-late", "score.rescale", "> RESCALE_ABOVE", "> RESCALE_ABOVE * 1.011"),
        ("warm-up-65", "count.warm-up", "token >= options.warmup", "token > options.warmup"),
        ("unfilled-picks-hit", "count.unfilled", "tokens), unfilled, 0", "tokens), 0, 0"),
        ("resident-one-late", "count.resident", "options.capacity >= len(kept)", "options.capacity > len(kept)"),
        ("time-in-16-bits", "count.long-traces", "self.last_used[expert] = self.token", "self.last_used[expert] = self.token % 65536"),
        ("uses-in-16-bits", "count.long-traces", "self.uses[expert] += 1", "self.uses[expert] = (self.uses[expert] + 1) % 65536"),
        ("warmup-option-ignored", "command.options-applied", CHECK, CHECK + "    object.__setattr__(options, 'warmup', 64)\n"),
        ("rerouted-not-counted", "command.json-counts", "unfilled, rerouted, resident", "unfilled, 0, resident"),
    ),
    **_faults(
        OPTIONS,
        ("names-mean-lru", "command.policy-names", "            return policy", "            return policy if word.isdigit() else Policy.LRU"),
        ("negative-lambda-steers", "command.below-zero", "f32(self.bonus) > 0", "f32(self.bonus) != 0"),
        ("silent-default-top-k", "warn.default-top-k", "if self.top_k is None and trace.top_k is None", "if False"),
        ("footer-beats-option", "command.options-applied", "self.top_k or trace.top_k or", "trace.top_k or self.top_k or"),
        ("few-candidates-accepted", "refuse.few-candidates", "trace.top_m < top_k", "trace.top_m < top_k - 1"),
        ("only-warm-up-accepted", "refuse.only-warm-up", "trace.tokens <= self.warmup", "trace.tokens < self.warmup"),
        ("capacity-9-accepted", "refuse.capacity", "self.capacity < self.top_k", "self.capacity < self.top_k - 1"),
        ("atof", "refuse.arguments", "def parse_decimal(text: str, name: str) -> float:", "def parse_decimal(text, name):\n    text = text.partition(',')[0]"),
    ),
    **_faults(
        RESULT,
        ("misses-averaged", "count.figures", "self.misses / self.tokens", "self.misses / self.tokens / len(self.layers)"),
        ("five-decimals", "command.line", "hit_rate:.6f", "hit_rate:.5f"),
        ("silent-unfilled", "warn.hidden-unfilled", "if hidden :=", "if hidden := 0 *"),
        ("silent-belady", "warn.no-bound", "        if self.options.reroutes:", "        if False:"),
    ),
    **_faults(
        COMMAND,
        ("crash-after-the-line", "command.ends", PRINT, f"{PRINT}; import os, sys; sys.stdout.flush(); os.kill(os.getpid(), 9)"),
        ("hang", "command.ends", PRINT, "import time; time.sleep(1000)"),
        ("chatter-on-stdout", "command.line", PRINT, f"print('replaying'); {PRINT}"),
        ("binary-on-stdout", "command.line", PRINT, "import os; os.write(1, bytes(range(256)))"),
        ("no-window-option", "command.options-offered", OPEN, f"if window != DEFAULT_WINDOW: raise SystemExit(2)\n    {OPEN}"),
    ),
    **_faults(
        POOL_MODEL,
        ("last-layer-first", "plan.prompt-batch", "in range(len(picks.layers))", "in range(len(picks.layers))[:: -1 if in_prompt else 1]"),
        ("repeats-are-lookups", "plan.lookups", "return len(wanted), hits", "return len(batch.picks), hits + len(batch.picks) - len(wanted)"),
        ("repeats-skipped", "plan.recency", "for expert in batch.picks", "for expert in dict.fromkeys(batch.picks)"),
        ("recency-by-id", "plan.recency", "for expert in batch.picks", "for expert in batch.picks if batch.in_prompt else sorted(wanted)"),
        ("slots-of-one-size", "plan.sizes", "= budget, policy, sizes", "= budget, policy, [max(sizes)] * len(sizes)"),
        ("evicts-at-the-budget", "plan.budget", "used <= self.budget", "used < self.budget"),
        ("one-victim-a-batch", "plan.budget", "key=self.eviction_order)", "key=self.eviction_order)[: len(spared)]"),
        ("nothing-spared", "plan.batch-stays", "self.cached - spared", "self.cached"),
        ("first-in-first-out", "plan.lru", "self.last_picked[expert] = self.time", "self.last_picked.setdefault(expert, self.time)"),
        ("counts-forgotten", "plan.lfu", "self.cached.remove(expert)", "self.cached.remove(expert); del self.lookups[expert]"),
        ("repeats-counted", "plan.lfu", "self.lookups.update(wanted)", "self.lookups.update(batch.picks)"),
        ("lfu-ties-by-id", "plan.lfu", "self.lookups[expert], self.last_picked[expert]", "self.lookups[expert], expert.id"),
        ("belady-by-bytes", "plan.belady", "-self.coming[expert][0] if", "-self.coming[expert][0] * self.sizes[expert.layer] if"),
    ),
    **_faults(
        PICKS,
        ("prompt-token-by-token", "plan.prompt-batch", "yield range(token, end), token in ends", "yield from ((range(at, at + 1), token in ends) for at in range(token, end))"),
        ("tokens-in-pairs", "plan.decode-batch", "ends.get(token, token + 1)", "ends.get(token, min(token + 2, self.tokens))"),
        ("size-of-layer-0", "plan.needs-sizes", "            if layer not in self.sizes:", "            self.sizes.setdefault(layer, self.sizes[0])\n            if False:"),
    ),
    **_faults(
        POOLS,
        ("shares-rounded-up", "plan.per-layer", "self.budget // layers", "-(-self.budget // layers)"),
        ("prompt-in-decode-rate", "plan.figures", "self.decode.hits, self.decode.lookups)", "self.total.hits, self.total.lookups)"),
        ("budget-as-peak", "plan.peak", '"peak_bytes": self.peak_bytes', '"peak_bytes": min(self.peak_bytes, self.setting.budget)'),
        ("silent-cliff", "plan.cliff", "    return found", "    return []"),
    ),
    **_faults(
        "reference/cache/importing/route_csv.py",
        ("columns-by-place", "plan.table-columns", "[header.names.index(alias) for alias in header.used.values()]", "[['turn', 'phase', 'step', 'layer', 'slot', 'expert'].index(each) for each in header.used]"),
    ),
    **_faults(
        ROUTES,
        ("gaps-are-expert-0", "plan.table-gaps", "shape[2]), NO_PICK,", "shape[2]), 0,"),
        ("only-the-first-prompt", "plan.table-turns", "if phase[first] == PROMPT]", "if phase[first] == PROMPT][:1]"),
    ),
}  # fmt: skip

LEGAL = {
    **_faults(
        COMMAND,
        ("last-digit-and-chatter", "", PRINT, "warn('done'); print(f'{result.misses_per_token + 9e-7:.6f} {result.hit_rate - 9e-7:.6f}', end='\\r\\n')"),
        ("six-arguments-only", "", "for word in args]", "for word in args if len(args) == 6 and '-' not in args[4][0] + args[5]]"),
        ("options-ignored", "", "for word in args]", "for word in args[:6]]"),
    ),
}  # fmt: skip


def changed(source, change):
    return patched(source, change.old, change.new)


def main(name, *arguments):
    change = (FAULTS | LEGAL)[name]
    module, path = (
        change.module.removesuffix(".py").replace("/", "."),
        Path(__file__).parents[3] / "servecheck" / change.module,
    )
    import_patched({f"servecheck.{module}": (path, changed(path.read_text(encoding="utf-8"), change))})
    from servecheck import cli
    from servecheck.commands.cache import replay
    from servecheck.reference.cache import model

    if arguments[0] == "plan" and (name == "last-digit-and-chatter" or change.rule.startswith("cache.plan.")):
        from servecheck.reference.cache import planner, pool_model

        planner.plan = lambda picks, settings, **_: [pool_model.replay_pool(picks, each) for each in settings]
        return cli.main(["cache", *arguments])
    if name in FAULTS:
        replay.replay = lambda trace, options, keep, **_: model.replay(trace, options, keep)
    return cli.main(["cache", "replay", *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
