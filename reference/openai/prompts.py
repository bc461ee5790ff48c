"""Prompts that no server has seen before, made without a tokenizer."""

import random

from servecheck.reference.server.tokenizer import WORDS


def random_words(count: int, rng: random.Random | None = None) -> str:
    """Words so common that each is one token in most tokenizers. Without `rng`, they differ in every run."""
    return " ".join((rng or random.SystemRandom()).choices(WORDS, k=count))


def every_word() -> str:
    """All of those words once, in a new order. Their tokens give the average for a word of `random_words`."""
    return " ".join(random.SystemRandom().sample(WORDS, len(WORDS)))
