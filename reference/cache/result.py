"""What a replay counts."""

from dataclasses import asdict, dataclass
from typing import Any

from servecheck.reference.cache.options import Options
from servecheck.spec.cache.constants import Policy

RESULT_FORMAT = 1
OPEN_LOOP = "replay is open-loop: at lambda above 0, a re-routed token would have changed later routing"
NO_BOUND = "belady at lambda above 0 is no bound: it looks ahead at the picks before re-routing, and can be beaten"


@dataclass(frozen=True, slots=True)
class LayerCounts:
    """One layer's counts over the tokens after warm-up."""

    misses: int
    """Loads and unfilled picks; 0 if the layer is resident."""
    unfilled: int
    """Picks for which the keep map left no candidate."""
    rerouted: int
    """Picks that are not among the token's natural ones."""
    resident: bool
    """Whether all the layer's kept experts fit in the cache."""


@dataclass(frozen=True)
class Result:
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
        """Whether no cache of this capacity in each layer can miss less, counted from the start.

        One pool of the same size, shared by all layers, can.
        """
        return self.options.policy is Policy.BELADY and not self.options.reroutes

    @property
    def warnings(self) -> tuple[str, ...]:
        """What a reader of the two figures must know."""
        warnings = [self.top_k_warning] if self.top_k_warning else []
        if self.options.reroutes:
            warnings += [OPEN_LOOP, NO_BOUND] if self.options.policy is Policy.BELADY else [OPEN_LOOP]
        if hidden := sum(layer.unfilled for layer in self.layers if layer.resident):
            warnings.append(
                f"{hidden} picks are unfilled, as the keep map leaves too few candidates, but are not counted as "
                "misses because their layers fit in the cache; with a smaller cache they are"
            )
        return tuple(warnings)

    def line(self) -> str:
        """The two figures, as a simulator prints them."""
        return f"{self.misses_per_token:.6f} {self.hit_rate:.6f}"

    def summary(self) -> dict[str, Any]:
        """The options and the totals, flat."""
        options = {"lambda" if name == "bonus" else name: value for name, value in vars(self.options).items()}
        totals = "tokens picks misses unfilled rerouted misses_per_token hit_rate rerouted_share is_bound"
        return options | {"policy": self.options.policy.label} | {name: getattr(self, name) for name in totals.split()}

    def to_json(self) -> dict[str, Any]:
        """The document of `schemas/result.schema.json`."""
        layers = [asdict(layer) for layer in self.layers]
        return {"format": RESULT_FORMAT, **self.summary(), "layers": layers, "warnings": list(self.warnings)}
