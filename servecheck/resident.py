"""`python -m servecheck.resident WORD...` runs `servecheck WORD... ARGUMENT...` many times, each in a fork.

A line on stdin is one run, as JSON: its arguments and its timeout. The line that answers it has the exit code, stdout
and stderr. The fork goes through `servecheck/__main__.py` and exits as Python does, so only the imports are shared.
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
    for name in "jsonschema", "jsonschema_rs":  # a command imports these only once it needs them
        import_module(name)
    gc.freeze()  # or each fork's collector would touch, and so copy, all that was imported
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
