"""How a long job tells its caller how far it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Advance = Callable[[float], None]
Progress = Callable[[str, float | None], AbstractContextManager[Advance]]
"""Opens a progress display for a step's description and total, and yields the function that advances it."""


def unheard(amount: float) -> None:
    """The `Advance` of a caller that shows no progress."""


def no_progress(description: str, total: float | None) -> AbstractContextManager[Advance]:
    return nullcontext(unheard)
