"""What a whole command costs, start-up and all threads included."""

import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

SERVECHECK = (sys.executable, "-P", "-m", "servecheck")


class Cost(NamedTuple):
    seconds: float
    """CPU time, user and system."""
    mebibytes: float
    """Peak resident memory. Linux starts a child's count at its parent's."""
    stdout: str


def cost_of(*command, **variables):
    # An installed Python program starts from compiled modules, so a first run must be free to write them.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True, env=env) as process,
    ):
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}{' '.join(process.args)} exited with status {process.returncode}")
    return Cost(
        usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)), stdout
    )
