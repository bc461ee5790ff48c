"""Reads this machine's load, power and heat, leaving out what it has no sensor for, and finds a server's program."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from servecheck.reference.gate.checks.host import BUSY, COOL, LOAD, POWER

BUSY_SECONDS, MONITOR_SECONDS = 1.0, 5.0
Reading = dict[str, float | bool]


def preflight() -> Reading:
    return {BUSY: psutil.cpu_percent(BUSY_SECONDS), **reading()}


def reading() -> Reading:
    found: Reading = {LOAD: psutil.getloadavg()[0] / (os.cpu_count() or 1)}
    with contextlib.suppress(AttributeError, OSError):  # psutil has each kind of sensor on some systems only
        if (battery := psutil.sensors_battery()) and battery.power_plugged is not None:
            found[POWER] = battery.power_plugged
    with contextlib.suppress(AttributeError, OSError):
        if sensors := [each for chip in psutil.sensors_temperatures().values() for each in chip if each.high]:
            found[COOL] = all(each.current < each.high for each in sensors)
    return found


@contextlib.contextmanager
def monitoring() -> Iterator[list[Reading]]:
    """Yield a list that gets a reading every few seconds, and one when the block ends. Needs a running event loop."""
    rows: list[Reading] = []

    async def watch() -> None:
        while True:
            await asyncio.sleep(MONITOR_SECONDS)
            rows.append(await asyncio.to_thread(reading))  # a slow sensor must not delay the timed response

    task = asyncio.create_task(watch())
    try:
        yield rows
    finally:
        task.cancel()
    rows.append(reading())


def listening_program(url: str) -> Path | None:
    """The executable of the descendant of this process that listens on the URL's port, or None if that is unclear.

    The command's first word will not do, because it is often a wrapper such as `env`, `sh` or `docker`.
    """
    port, programs = urlsplit(url).port, set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            sockets = process.net_connections("tcp")
            if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
                programs.add(process.exe())
    return Path(programs.pop()) if len(programs) == 1 else None
