import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_broken_should_fails_no_case_of_the_whole_suite():
    command = [sys.executable, "-m", "tests.dspk.score", "--whole", "--first-seed", "1", "lapsing"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
