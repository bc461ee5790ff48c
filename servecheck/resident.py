"""Runs one servecheck command many times without paying for Python's start-up each time.

`python -m servecheck.resident gate check` imports that command once, and then forks for each line on stdin. A line is
a JSON list of the further arguments and a timeout. It is answered by a JSON list of the exit code, stdout and stderr.
Each fork runs `servecheck/__main__.py` to its end, so the runs share nothing but the imports.
"""

import gc
import json
import os
import runpy
import signal
import sys
import tempfile
from importlib import import_module

from servecheck.cli import load_app


def serve(words: list[str]) -> None:
    load_app(words[0])
    import_module("jsonschema_rs")  # The commands import it lazily, which each fork would repeat.
    gc.freeze()  # Otherwise each fork's garbage collector would write to, and so copy, every imported object.
    for line in sys.stdin:
        arguments, timeout = json.loads(line)
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            if not (child := os.fork()):
                standard = os.open(os.devnull, os.O_RDONLY), stdout.fileno(), stderr.fileno()
                for number, descriptor in enumerate(standard):
                    os.dup2(descriptor, number)
                signal.setitimer(signal.ITIMER_REAL, timeout)
                sys.argv[1:] = *words, *arguments
                runpy.run_module("servecheck", run_name="__main__")
                sys.exit()
            answer: list[object] = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
            for stream in stdout, stderr:
                stream.seek(0)
                answer.append(stream.read().decode(errors="replace"))
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1:])
