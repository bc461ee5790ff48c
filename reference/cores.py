"""How many threads are worth starting."""

import os


def cores() -> int:
    """The number of cores that this process may use. In a container it can be less than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
