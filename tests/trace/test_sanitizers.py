import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

FLAGS = "-std=c11 -O1 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover -shared -fPIC"
SCRIPT = """
import sys, pytest
sys.path.insert(0, sys.argv.pop(1))
for name in ("bpe", "blocks"):
    sys.modules[f"servecheck.native.traces.{name}"] = __import__(name)
sys.exit(pytest.main())
"""


@pytest.mark.sanitizers
def test_the_c_code_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    tests, include = Path(__file__).parent, f"-I{sysconfig.get_path('include')}"
    for source in (tests.parents[1] / "native/traces").glob("*.c"):
        subprocess.run(["gcc", *FLAGS.split(), include, source, "-o", tmp_path / f"{source.stem}.so"], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # With Python's own allocator, a read past the end of a small buffer would go unseen.
    environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    files = tests / "test_identity.py", tests / "test_tokenising.py"
    chosen = "test_identity or merges_are or (every_ascii and (qwen or digits))"
    command = [sys.executable, "-c", SCRIPT, tmp_path, *files, "-k", chosen]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
