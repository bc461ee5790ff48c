"""The settings of a plan (a budget in bytes, the kind of pool and a policy), and the result of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from servecheck.reference.cache.options import parse_policy
from servecheck.reference.cache.picks import Picks
from servecheck.reference.cache.units import format_bytes
from servecheck.reference.errors import UsageError
from servecheck.reference.text import counted
from servecheck.spec.cache.layouts import Policy

PLAN_FORMAT = 1
POOL_POLICIES = Policy.LRU, Policy.LFU, Policy.BELADY
MAX_BUDGET = 1 << 60


class Pool(StrEnum):
    SHARED = "shared"
    PER_LAYER = "per-layer"


@dataclass(frozen=True)
class Setting:
    """One cache to simulate.

    budget: the bytes available for the experts of all layers.
    pool: "shared" for one pool for all layers, or "per-layer" for an equal share of the budget in each.
    policy: "lru", "lfu" or "belady".

    Raises UsageError for another policy or a budget that is out of range, and ValueError for another kind of pool.
    """

    budget: int
    pool: Pool = Pool.SHARED
    policy: Policy = Policy.LRU

    def __post_init__(self) -> None:
        object.__setattr__(self, "pool", Pool(self.pool))
        object.__setattr__(self, "policy", parse_policy(str(self.policy)))
        if self.policy not in POOL_POLICIES:
            known = ", ".join(policy.label for policy in POOL_POLICIES)
            raise UsageError(f"a plan supports the policies {known}, but not {self.policy.label}")
        if not 0 <= self.budget <= MAX_BUDGET:
            raise UsageError(f"a budget must be from 0 to {MAX_BUDGET} bytes, not {self.budget}")

    def pool_bytes(self, layers: int) -> int:
        """The budget of one pool: all of it if the pool is shared, and otherwise one layer's share."""
        return self.budget if self.pool is Pool.SHARED else self.budget // layers


class PhaseCounts(NamedTuple):
    """The counts of one phase: either the prompts, or the tokens that were decoded one at a time."""

    tokens: int
    lookups: int
    hits: int
    read_bytes: int


@dataclass(frozen=True)
class Device:
    """A simple speed model: for each token, the device first reads the missing experts and then computes."""

    bandwidth: float
    """The read speed in bytes per second."""
    compute_ms: float = 0.0


@dataclass(frozen=True)
class PlanResult:
    """The result of one setting. A rate is None if its denominator is 0, as when every token is in a prompt."""

    setting: Setting
    prompt: PhaseCounts
    decode: PhaseCounts
    peak_bytes: int
    """The most bytes that the pool really held, or the sum of that over per-layer caches. It can exceed the budget."""
    decode_peak_bytes: int
    """The same, counting only the moments after a decoded token."""

    @property
    def total(self) -> PhaseCounts:
        return PhaseCounts(*map(sum, zip(self.prompt, self.decode, strict=True)))

    @property
    def hit_rate(self) -> float | None:
        return _ratio(self.total.hits, self.total.lookups)

    @property
    def decode_hit_rate(self) -> float | None:
        return _ratio(self.decode.hits, self.decode.lookups)

    @property
    def read_bytes_per_token(self) -> float | None:
        """The mean number of bytes that a decoded token's misses read."""
        return _ratio(self.decode.read_bytes, self.decode.tokens)

    def tokens_per_second(self, device: Device) -> float | None:
        if self.read_bytes_per_token is None:
            return None
        return _ratio(1, self.read_bytes_per_token / device.bandwidth + device.compute_ms / 1000)

    def row(self, device: Device | None = None) -> dict[str, Any]:
        """This result as a row of the JSON and CSV outputs (see `schemas/plan.schema.json`)."""
        return {
            "budget_bytes": self.setting.budget,
            "pool": self.setting.pool.value,
            "policy": self.setting.policy.label,
            "hit_rate": self.hit_rate,
            "decode_hit_rate": self.decode_hit_rate,
            "read_bytes": self.total.read_bytes,
            "read_bytes_per_token": self.read_bytes_per_token,
            "tokens_per_second": device and self.tokens_per_second(device),
            "lookups": self.total.lookups,
            "hits": self.total.hits,
            "decode_lookups": self.decode.lookups,
            "decode_hits": self.decode.hits,
            "peak_bytes": self.peak_bytes,
            "decode_peak_bytes": self.decode_peak_bytes,
        }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def plan_warnings(picks: Picks, outcomes: Sequence[PlanResult]) -> list[str]:
    """Warnings about settings whose figures are easy to misread."""
    settings = [each.setting for each in outcomes]
    token, sizes, found = picks.token_bytes(), picks.expert_bytes(), []
    if any(each.pool is Pool.SHARED and each.policy is Policy.LRU and each.budget < token for each in settings):
        found.append(
            f"the LRU cliff: one token's experts take {format_bytes(token)}. With a smaller budget, a shared LRU pool "
            "evicts each expert before the next token reaches its layer, and gets almost no hits"
        )
    if over_budget := sum(each.peak_bytes > each.setting.budget for each in outcomes):
        found.append(
            f"in {over_budget} of {len(outcomes)} rows the cache takes more than its budget, because it always keeps "
            "the experts that it is using; compare those rows by their peak, not by their budget"
        )
    if (least := min(each.budget for each in settings)) < min(sizes):
        found.append(f"a budget of {counted(least, 'byte')} holds no expert; a number without a unit is in bytes")
    return found
