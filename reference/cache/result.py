"""The result of a replay: counts for each layer, and the figures derived from them."""

from dataclasses import asdict, dataclass
from typing import Any

from servecheck.reference.cache.options import Options
from servecheck.spec.cache.layouts import Policy

RESULT_FORMAT = 1
ESTIMATE_WARNING = (
    "results at lambda above 0 are estimates: in the real model, re-routing a token changes later routing too"
)
BELADY_WARNING = (
    "belady is not optimal at lambda above 0: it plans for the recorded picks, which re-routing then changes"
)


@dataclass(frozen=True, slots=True)
class LayerCounts:
    """One layer's counts over the tokens after warm-up."""

    misses: int
    """The experts that were loaded, plus the unfilled picks. It is 0 if the layer is resident."""
    unfilled: int
    """Picks for which the keep map left no candidate."""
    rerouted: int
    """Picks that the bonus changed, and that the router would not have made on its own."""
    resident: bool
    """Whether all the layer's kept experts fit in the cache."""


@dataclass(frozen=True)
class Result:
    """The counts of one replay. `layers` has each layer's; the properties add them up."""

    options: Options
    tokens: int
    """The tokens after warm-up."""
    layers: tuple[LayerCounts, ...]
    top_k_warning: str | None = None

    @property
    def picks(self) -> int:
        return self.tokens * self.options.k * len(self.layers)

    @property
    def misses(self) -> int:
        return sum(layer.misses for layer in self.layers)

    @property
    def unfilled(self) -> int:
        return sum(layer.unfilled for layer in self.layers)

    @property
    def rerouted(self) -> int:
        return sum(layer.rerouted for layer in self.layers)

    @property
    def misses_per_token(self) -> float:
        return self.misses / self.tokens

    @property
    def hit_rate(self) -> float:
        return (self.picks - self.misses) / self.picks

    @property
    def rerouted_share(self) -> float:
        return self.rerouted / self.picks

    @property
    def is_bound(self) -> bool:
        """Whether this is a lower bound on the misses of per-layer caches of this capacity, warm-up included.

        It is not a bound for one pool of the same total size that all layers share.
        """
        return self.options.policy is Policy.BELADY and not self.options.reroutes

    @property
    def warnings(self) -> tuple[str, ...]:
        """Anything that limits how far the figures can be trusted."""
        warnings = [self.top_k_warning] if self.top_k_warning else []
        if self.options.reroutes:
            warnings.append(ESTIMATE_WARNING)
            if self.options.policy is Policy.BELADY:
                warnings.append(BELADY_WARNING)
        if hidden := sum(layer.unfilled for layer in self.layers if layer.resident):
            warnings.append(
                f"the keep map leaves no candidate for {hidden} picks. They do not count as misses here, because their "
                "layers fit in the cache, but they would with a smaller cache"
            )
        return tuple(warnings)

    def line(self) -> str:
        """Misses per token and the hit rate, as a simulator prints them."""
        return f"{self.misses_per_token:.6f} {self.hit_rate:.6f}"

    def summary(self) -> dict[str, Any]:
        """The options and the totals in one flat dict, which is also a sweep's row."""
        options = {"lambda" if name == "bonus" else name: value for name, value in vars(self.options).items()}
        totals = "tokens picks misses unfilled rerouted misses_per_token hit_rate rerouted_share is_bound"
        return options | {"policy": self.options.policy.label} | {name: getattr(self, name) for name in totals.split()}

    def to_json(self) -> dict[str, Any]:
        """What `replay --json` prints. It follows `schemas/result.schema.json`."""
        layers = [asdict(layer) for layer in self.layers]
        return {"format": RESULT_FORMAT, **self.summary(), "layers": layers, "warnings": list(self.warnings)}
