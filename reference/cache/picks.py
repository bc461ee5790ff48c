"""The experts that each token used in each layer, from a trace or from another tool's capture."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.errors import UsageError
from servecheck.reference.text import counted

NO_PICK = 0xFFFF
"""In place of an id, where a layer has fewer picks for a token than `top_k`."""
MAX_EXPERT_BYTES = 1 << 40


@dataclass(frozen=True, eq=False)
class Picks:
    name: str
    ids: NDArray[np.uint16] = field(repr=False)
    """Contiguous, of shape [tokens, routed layers, at least `top_k`]. What follows the first `top_k` means nothing."""
    top_k: int
    experts: int
    layers: Sequence[int]
    """The number that the source gives each routed layer."""
    prompts: Sequence[tuple[int, int]] = ()
    """Each prompt's first token, and the token after its last."""
    sizes: Mapping[int, int] = field(default_factory=dict)
    """An expert's bytes by its layer's number, where they are known."""
    notes: Sequence[str] = ()
    experts_guessed: bool = False
    """Whether `experts` comes from the highest id."""

    @property
    def tokens(self) -> int:
        return len(self.ids)

    @property
    def prompt_tokens(self) -> int:
        return sum(end - first for first, end in self.prompts)

    def passes(self) -> Iterator[tuple[range, bool]]:
        """The runs of tokens that go through the layers together, each with whether it is a prompt."""
        ends, token = dict(self.prompts), 0
        while token < self.tokens:
            end = ends.get(token, token + 1)
            yield range(token, end), token in ends
            token = end

    def with_prompt(self, tokens: int) -> "Picks":
        """With the first tokens as the only prompt."""
        if not 0 <= tokens <= self.tokens:
            raise UsageError(f"--prefill must be from 0 to the {self.tokens} tokens of {self.name}, not {tokens}")
        return replace(self, prompts=((0, tokens),) if tokens else ())

    def with_sizes(self, sizes: Sequence[int]) -> "Picks":
        """With one size for all layers, one for each routed layer, or one for each layer with the dense ones."""
        routed, numbered = len(self.layers), self.layers[-1] + 1
        if len(sizes) in (1, routed):
            return replace(self, sizes=dict(zip(self.layers, list(sizes) * (routed // len(sizes)), strict=True)))
        if len(sizes) == numbered or (len(sizes) > numbered and not any(sizes[numbered:])):
            return replace(self, sizes=dict(enumerate(sizes)))
        raise UsageError(
            f"--expert-bytes has {len(sizes)} sizes, but {self.name} has {counted(routed, 'routed layer')}; "
            "give one size, or one for each layer"
        )

    def expert_bytes(self) -> list[int]:
        """An expert's size in each routed layer."""
        for layer in self.layers:
            if layer not in self.sizes:
                which = f"layer {layer}'s" if self.sizes else "its"
                raise UsageError(f"{self.name} does not say how large {which} experts are; give --expert-bytes")
            if not 0 < self.sizes[layer] <= MAX_EXPERT_BYTES:
                raise UsageError(
                    f"{self.name}: layer {layer} has picks, so an expert there takes from 1 byte to 1 TiB, "
                    f"not {self.sizes[layer]} bytes; check --expert-bytes"
                )
        return [self.sizes[layer] for layer in self.layers]

    def token_bytes(self) -> int:
        """The size of one token's experts, over all layers."""
        return self.top_k * sum(self.expert_bytes())
