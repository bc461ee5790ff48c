"""The options of one replay, and their checks."""

import re
from dataclasses import KW_ONLY, dataclass, replace
from struct import Struct

from servecheck.reference.cache.keep import KeepMap, check_keep_map
from servecheck.reference.cache.q4rt.records import Trace
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.text import counted, printable
from servecheck.spec.cache.layouts import (
    DEFAULT_DECAY,
    DEFAULT_TOP_K,
    DEFAULT_WARMUP,
    DEFAULT_WINDOW,
    MIN_DECAY,
    Policy,
)

_FLOAT32 = Struct("f")
_FLOAT32_MAX = float.fromhex("0x1.fffffep127")


def f32(value: float) -> float:
    """Round to the nearest float32. For float32 values a and b, f32(a + b) is exactly what float32 addition gives."""
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(value))[0])
    except OverflowError:
        return value * float("inf")


@dataclass(frozen=True)
class Options:
    """The options of one replay. Raises UsageError for a value that is out of range.

    capacity: the number of experts that each layer's cache holds.
    policy: the eviction policy, as a `Policy`, its number or its name.
    bonus: λ, how strongly the router is steered towards cached experts. With 0 or less, routing is unchanged.
    top_j: this many of the best candidates get the bonus even when they are not cached.
    top_k: the picks per token. None means the number that the trace states, or 10 if it states none.
    warmup: the number of tokens at the start that are replayed but not counted.
    decay: the share of an expert's score that is left after each token.
    window: the number of best candidates that the near-pick policy gives a credit.
    """

    capacity: int
    policy: Policy = Policy.LRU
    bonus: float = 0.0
    top_j: int = 0
    _: KW_ONLY
    top_k: int | None = None
    warmup: int = DEFAULT_WARMUP
    decay: float = DEFAULT_DECAY
    window: int = DEFAULT_WINDOW

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", parse_policy(str(self.policy)))
        for name, value, least in ("top-k", self.k, 1), ("warmup", self.warmup, 0), ("window", self.window, 1):
            if value < least:
                raise UsageError(f"--{name} must be at least {least}, not {value}")
        if self.top_k is not None and self.capacity < self.top_k:
            raise UsageError(f"capacity {self.capacity} is below a token's {counted(self.top_k, 'pick')} (--top-k)")
        if not abs(self.bonus) <= _FLOAT32_MAX:
            raise UsageError(f"lambda must be a finite float32, not {self.bonus}")
        if not MIN_DECAY <= self.decay <= 1:
            raise UsageError(f"--decay must be from {MIN_DECAY} to 1, not {self.decay}")

    @property
    def k(self) -> int:
        """The picks per token, under the name that the spec uses."""
        return DEFAULT_TOP_K if self.top_k is None else self.top_k

    @property
    def reroutes(self) -> bool:
        return f32(self.bonus) > 0

    @property
    def uses_logits(self) -> bool:
        return self.reroutes or self.policy is Policy.INV_ROUTER

    def for_trace(self, trace: Trace, keep: KeepMap | None = None) -> "Options":
        """These options with `top_k` filled in. Raises InputError if they do not suit the trace or the keep map."""
        top_k = self.top_k or trace.top_k or DEFAULT_TOP_K
        if trace.top_m < top_k:
            raise InputError(
                f"{trace.name}: has {counted(trace.top_m, 'candidate')} per record, fewer than a token's {top_k} "
                f"picks; give the model's own number, such as --top-k {trace.top_m}"
            )
        if trace.ids_only and (reason := self.needs_more_than_ids):
            raise InputError(
                f"{trace.name}: holds ids only, and {reason}; it supports lru, lfu, ema and belady at lambda 0"
            )
        if keep is not None:
            check_keep_map(keep, trace)
        return replace(self, top_k=top_k)

    def top_k_warning(self, trace: Trace) -> str | None:
        """A warning if the picks per token are a guess, or differ from what the trace says."""
        if self.top_k is None and trace.top_k is None:
            return (
                f"{trace.name} does not say how many experts the model picks for a token; assuming {DEFAULT_TOP_K}. "
                "Give --top-k if it picks another number"
            )
        if None in (self.top_k, trace.top_k) or self.top_k == trace.top_k:
            return None
        unranked = ", which an ids-only trace may not list best first" if trace.ids_only else ""
        return f"{trace.name}: using the first {self.top_k} candidates in place of the {trace.top_k} picks{unranked}"

    def counted_tokens(self, trace: Trace) -> int:
        """The tokens after the warm-up. Call this last, so that an invalid record is reported before a short trace."""
        if trace.tokens <= self.warmup:
            raise InputError(
                f"{trace.name}: has {counted(trace.tokens, 'token')}, so none is left after a warm-up of "
                f"{self.warmup}; record more, or lower --warmup"
            )
        return trace.tokens - self.warmup

    @property
    def needs_more_than_ids(self) -> str | None:
        """Why an ids-only trace cannot be replayed with these options, or None if it can."""
        if self.policy is Policy.NEAR_PICK:
            return "near-pick needs the candidates that were not picked, in rank order"
        if self.policy is Policy.INV_ROUTER:
            return "inv-router needs the router's logits"
        return "lambda above 0 needs the router's logits" if self.reroutes else None


def parse_policy(text: str) -> Policy:
    """The policy with this number or name. Raises UsageError if there is none."""
    word = text.strip().lower().replace("_", "-")
    for policy in Policy:
        if word in (str(policy.value), policy.label):
            return policy
    known = ", ".join(f"{policy.label} ({policy.value})" for policy in Policy)
    raise UsageError(f"no policy '{printable(text.strip(), 40)}'; the policies are {known}")


def parse_decimal(text: str, name: str) -> float:
    if not re.fullmatch(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?", text.strip()):
        raise UsageError(f"{name} must be a decimal number such as 0.5, not '{printable(text.strip(), 40)}'")
    return float(text)
