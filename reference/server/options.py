"""The settings of the engine."""

from dataclasses import dataclass

from servecheck.reference.errors import UsageError


@dataclass(frozen=True)
class Options:
    model: str = "reference"
    adapters: int = 1
    """How many further models share the base model's weights and cache pool."""
    context: int = 2048
    """The most tokens in a prompt and its reply together."""
    block_size: int = 16
    pool_tokens: int = 4096
    """The size of the KV cache, which all sequences and all cached prefixes share."""
    chunk: int = 256
    """The most prompt tokens that one step computes."""
    speculate: int = 2
    """How many draft tokens each decoding sequence adds to a step."""
    seed: int = 0
    """Chooses the weights."""

    def __post_init__(self) -> None:
        if self.context > self.blocks * self.block_size:
            held = f"{self.blocks} blocks of {self.block_size} tokens"
            raise UsageError(f"a context of {self.context} tokens does not fit into a pool of {held}")

    @property
    def blocks(self) -> int:
        return self.pool_tokens // self.block_size

    @property
    def models(self) -> list[str]:
        """The base model's name, then the adapters' names."""
        return [self.model, *(f"{self.model}-adapter-{number + 1}" for number in range(self.adapters))]
