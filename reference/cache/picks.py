"""The experts that each token used in each layer, read from a trace or from another tool's capture."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.errors import UsageError
from servecheck.reference.text import counted

NO_PICK = 0xFFFF
"""Fills the unused places when a token has fewer than `top_k` picks in a layer."""
MAX_EXPERT_BYTES = 1 << 40


@dataclass(frozen=True, eq=False)
class Picks:
    """The input of a plan. A routed layer is one that has experts; dense layers are left out."""

    name: str
    ids: NDArray[np.uint16] = field(repr=False)
    """A contiguous array of shape [tokens, routed layers, n]. Only the first `top_k` of the n values are picks."""
    top_k: int
    experts: int
    layers: Sequence[int]
    """Each routed layer's number in the source file."""
    prompts: Sequence[tuple[int, int]] = ()
    """The range of tokens (first, end) that each prompt covers, with `end` excluded."""
    sizes: Mapping[int, int] = field(default_factory=dict)
    """The size of one expert in bytes, by layer number, for the layers whose size is known."""
    notes: Sequence[str] = ()
    experts_guessed: bool = False
    """Whether `experts` was inferred from the highest id, because the source does not state it."""

    @property
    def tokens(self) -> int:
        return len(self.ids)

    @property
    def prompt_tokens(self) -> int:
        return sum(end - first for first, end in self.prompts)

    def forward_passes(self) -> Iterator[tuple[range, bool]]:
        """The tokens of each forward pass, and whether it is a prompt. A decoded token has a pass of its own."""
        ends, token = dict(self.prompts), 0
        while token < self.tokens:
            end = ends.get(token, token + 1)
            yield range(token, end), token in ends
            token = end

    def with_prompt(self, tokens: int) -> "Picks":
        """A copy whose only prompt is the first `tokens` tokens. Raises UsageError if there are not that many."""
        if not 0 <= tokens <= self.tokens:
            raise UsageError(f"--prefill must be from 0 to the {self.tokens} tokens of {self.name}, not {tokens}")
        return replace(self, prompts=((0, tokens),) if tokens else ())

    def with_sizes(self, sizes: Sequence[int]) -> "Picks":
        """A copy with these expert sizes in bytes. Raises UsageError if their number does not fit the layers.

        Give one size for all layers, one for each routed layer, or one for each layer including the dense ones.
        """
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
        """The size of one expert in each routed layer. Raises UsageError if a size is missing or out of range."""
        for layer in self.layers:
            if layer not in self.sizes:
                which = f"layer {layer}'s" if self.sizes else "its"
                raise UsageError(f"{self.name} does not say how large {which} experts are; give --expert-bytes")
            if not 0 < self.sizes[layer] <= MAX_EXPERT_BYTES:
                raise UsageError(
                    f"{self.name}: layer {layer} has picks, so its expert size must be from 1 byte to 1 TiB, "
                    f"not {self.sizes[layer]} bytes; check --expert-bytes"
                )
        return [self.sizes[layer] for layer in self.layers]

    def token_bytes(self) -> int:
        """The total size of the experts that one token uses in all layers."""
        return self.top_k * sum(self.expert_bytes())
