"""How a long job tells its caller how far it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Advance = Callable[[float], None]
Progress = Callable[[str, float | None], AbstractContextManager[Advance]]
"""Opens a progress display for a step's description and total, and yields the function that advances it."""


def ignore_progress(amount: float) -> None:
    """Ignores the progress. It is the default for a caller that shows none."""


def no_progress(description: str, total: float | None) -> AbstractContextManager[Advance]:
    return nullcontext(ignore_progress)
